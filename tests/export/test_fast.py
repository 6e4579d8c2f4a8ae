"""`mtid-export --fast`, from the command to a plan."""

import contextlib
import dataclasses
import json
from unittest import mock

import numpy as np
import pytest
from torch import nn
from torch.nn import functional

from mtid.checkpoint import load_checkpoint, load_model, save_checkpoint
from mtid.config import DataConfig
from mtid.data.dataset import load_dataset
from mtid.models.diffusion import unet
from mtid.training.trainer import train
from mtid_bench.parity import check_parity
from mtid_export import fast
from mtid_export.engines.build import build_engines
from mtid_export.export import export_bundle
from mtid_export.fast import descent, selection
from mtid_export.fast.summary import summary_rows
from mtid_export.queries import queries_for_search
from mtid_export.verification import least_explained
from mtid_runtime import Planner
from mtid_runtime.bundle import Bundle
from mtid_runtime.core.agreement import plans_agree
from mtid_runtime.errors import ExportError, InputError
from tests.factories import QUICK_TRAINING, copy_of, random_model, snapshot


def read_ms(contenders, _):
    """In place of the clock: the fewer weights, the quicker, and FP32 wins."""
    return [bundle.manifest.weight_bytes(p) * (1 if p == "fp32" else 9) for bundle, p in contenders]


@contextlib.contextmanager
def quick_search():
    with (
        mock.patch("mtid_export.queries._FAST_QUERIES", 256),
        mock.patch("mtid_export.fast.rehearsal.QUERIES", 64),
        mock.patch.object(selection, "plan_ms", read_ms),
        mock.patch.object(fast, "plan_ms", read_ms),
    ):
        yield


@pytest.fixture(autouse=True)
def quick():
    with quick_search():
        yield


@pytest.fixture(scope="session")
def quickest(trained, made_once):
    def fill(folder):
        with quick_search():
            export_bundle(trained, folder / "fast.bundle", fast=True)

    return Bundle.open(made_once("fast", fill) / "fast.bundle")


@pytest.fixture(scope="session")
def skip_plan(recordings, made_once):
    """A trained model of one pass, which is quick to search. Its feed-forward is of no use."""

    def fill(folder):
        with mock.patch("mtid.training.trainer.fit_guide", return_value=None):
            train(recordings, 3, folder / "m.pt", model="skip-plan", preset="tiny")
        checkpoint = load_checkpoint(folder / "m.pt")
        checkpoint.model.network.decoders[0].layers[0].linear2.weight.data *= 1e-3
        save_checkpoint(checkpoint, folder / "m.pt")

    return made_once("skip-plan to cut", fill) / "m.pt"


def test_a_fast_bundle_reads_less_and_keeps_the_plans(quickest, trained, recordings):
    manifest = quickest.manifest
    record = manifest.fast
    assert record.dropped and manifest.ddim_steps < 10 == manifest.untouched_steps
    assert 4 * record.weight_bytes < record.exact_weight_bytes
    assert record.weight_bytes == manifest.weight_bytes(record.precision)
    assert set(manifest.precisions) == {record.precision, "fp16"}
    assert all(found.plan_agreement >= 98 for found in manifest.verification.values())
    assert {path.name for path in quickest.root.iterdir()} == {*manifest.files, "manifest.json"}
    for module in record.dropped:
        for path in quickest.root.glob("*.fp16.onnx"):
            assert f"/{module}.first.conv:".encode() not in path.read_bytes()

    asked = queries_for_search(load_checkpoint(trained), recordings).judge
    expected = load_model(trained).plan(asked.start, asked.goal).scores.numpy()
    with Planner.load(quickest.root) as planner:
        assert planner.precision == record.precision
        plans = planner.plan_batch(asked.start, asked.goal)
        assert planner.route(asked.start[0]).steps
    assert plans_agree(expected, np.array([plan.scores for plan in plans])).mean() > 0.95


def test_the_benchmark_takes_a_fast_bundle(cli, quickest, trained, recordings):
    flags = (quickest.root, "--ckpt", trained, "--json")
    parity = cli("mtid-bench", "parity", *flags, "--data", recordings).json
    assert parity["passed"] and parity["max_abs_error"] > 1e-3 and parity["macc"] > 75
    assert parity["min_agreement"] == least_explained(98, parity["queries"])
    assert cli("mtid-bench", "parity", *flags, "--precision", "fp16").json["passed"]
    assert cli("mtid-bench", "selftest", quickest.root, "--json").json["passed"]
    ours, *_, eager = cli("mtid-bench", "latency", *flags, "--runs=2", "--threads=1").json[
        "results"
    ]
    assert ", fast" in ours["name"] and ours["ddim_steps"] == quickest.manifest.ddim_steps
    assert (eager["name"], eager["ddim_steps"]) == ("eager pytorch", 10)
    assert eager["max_abs_error"] < 1e-4 < ours["max_abs_error"]


def test_parity_fails_against_a_model_with_other_plans(cli, quickest, trained, tmp_path):
    checkpoint = load_checkpoint(trained)
    checkpoint.model.denoiser.unet.output.bias.data[len(checkpoint.model.tasks)] += 0.8
    save_checkpoint(checkpoint, tmp_path / "m.pt")
    result = cli("mtid-bench", "parity", quickest.root, "--ckpt", tmp_path / "m.pt", "--json")
    report = json.loads(result.out)
    assert result.status == 1 and 0 < report["plan_agreement"] < report["min_agreement"]


@pytest.mark.parametrize(
    ("budget", "queries", "misses"),
    [(98, 370, 14), (98, 50, 4), (98, 10_000, 233), (100, 370, 0), (0, 370, 370)],
)
def test_parity_allows_what_chance_explains(budget, queries, misses):
    """These are the 99th percentiles of the binomial distribution."""
    assert least_explained(budget, queries) == pytest.approx(100 - 100 * misses / queries)


def test_its_engines_build_and_are_chosen(quickest, simulate, tmp_path):
    simulate()
    root = copy_of(quickest.root, tmp_path)
    assert build_engines(Bundle.open(root), max_batch=2).selftest.passed
    with Planner.load(root) as planner:
        assert (planner.backend, planner.precision) == ("tensorrt", "fp16")


def test_the_table_names_every_lever(quickest):
    dropped = ("net.blocks.10.ff", "net.blocks.2.ff", "net.blocks.3", "head")
    record = dataclasses.replace(quickest.manifest.fast, dropped=dropped)
    rows = summary_rows(dataclasses.replace(quickest.manifest, fast=record))
    assert [row[1] for row in rows[:3]] == ["head", "net.blocks.3", "net.blocks.{2,10}.ff"]
    assert ("DDIM steps", str(quickest.manifest.ddim_steps), "10") in rows


def test_the_command_ends_with_the_table_and_reads_no_test_video(
    cli, skip_plan, recordings, tmp_path
):
    data = copy_of(recordings, tmp_path)
    for video in load_dataset(data, 3, DataConfig(), ["test"]).usable["test"]:
        (data / f"features/{video.name}.npy").write_bytes(b"")
    flags = ("--fast", "--data", data, "--min-agreement", 95, "--no-engines")
    result = cli("mtid-export", "--ckpt", skip_plan, "--out", tmp_path / "a", *flags)
    assert result.status == 0, result.err
    for words in ("Dropped", "MB read", "(needs 95%)", "Alternatives", "times as fast"):
        assert words in result.out
    again = cli("mtid-export", "--ckpt", skip_plan, "--out", tmp_path / "b", *flags, "--json").json
    assert "network.decoders.0.layers.0.linear2" in again["fast"]["dropped"]
    assert again["fast"]["min_agreement"] == 95
    first, second = (Bundle.open(tmp_path / name).manifest for name in "ab")
    assert first.files["planner.fp16.onnx"] == second.files["planner.fp16.onnx"]


def test_a_miss_on_new_queries_backs_off(skip_plan, tmp_path, monkeypatch):
    monkeypatch.setattr(fast, "_SHARES", (20, 0.2))  # the search first spends far too much
    bundle = export_bundle(skip_plan, tmp_path / "b", fast=True, min_agreement=90)
    assert bundle.manifest.fast.back_offs == 1
    assert check_parity(bundle, skip_plan).result.plan_agreement >= 90


def test_when_nothing_quicker_passes_the_bundle_is_exact(cli, skip_plan, tmp_path, monkeypatch):
    monkeypatch.setattr(fast, "_SHARES", (20,))
    flags = ("--out", tmp_path / "b", "--fast", "--min-agreement=90", "--no-engines", "--json")
    result = cli("mtid-export", "--ckpt", skip_plan, *flags)
    assert "Nothing quicker keeps 90%" in result.err and result.json["fast"] is None
    bundle = Bundle.open(tmp_path / "b")
    assert bundle.manifest.precisions == ("fp32", "fp16")
    assert check_parity(bundle, skip_plan).result.max_abs_error < 1e-4
    assert not any(path.is_dir() for path in bundle.root.iterdir())


@pytest.mark.parametrize("held", [["int4", "fp16"], ["fp32"]])
def test_a_given_precision_is_kept(skip_plan, tmp_path, held):
    bundle = export_bundle(skip_plan, tmp_path / "b", fast=True, precisions=held, min_agreement=90)
    assert set(bundle.manifest.precisions) == set(held) and bundle.manifest.fast.dropped
    with Planner.load(bundle.root, "onnxruntime") as planner:
        assert planner.precision == held[0]


@pytest.mark.parametrize(("int8_ms", "chosen"), [(0.5, "int8"), (0.95, "fp32")])
def test_the_clock_chooses_the_precision(skip_plan, tmp_path, monkeypatch, int8_ms, chosen):
    times = {"fp32": 1, "int8": int8_ms, "int4": 2}
    selection.plan_ms = lambda timed, _: [times[p] for _, p in timed]  # `quick` restores both
    fast.plan_ms = lambda *_: [1, 2]
    monkeypatch.setattr(selection, "_LEAST_GAIN", 0.9999)
    bundle = export_bundle(skip_plan, tmp_path / "b", fast=True, min_agreement=90)
    assert set(bundle.manifest.precisions) == {chosen, "fp16"}


def test_a_bundle_that_is_no_quicker_gives_way_to_the_exact_one(skip_plan, tmp_path):
    fast.plan_ms = lambda *_: [2, 1]
    manifest = export_bundle(skip_plan, tmp_path / "b", fast=True).manifest
    assert manifest.fast is None and manifest.verification["fp16"].min_agreement == 99


def test_given_steps_are_kept_in_a_model_with_changed_layers(
    without_a_guide, recordings, tmp_path, monkeypatch
):
    class GatedBlock(unet.Block):
        def __init__(self, config, inputs, outputs, *rest):
            super().__init__(config, inputs, outputs, *rest)
            self.gate = nn.Conv1d(outputs, outputs, 3, padding=1, groups=2)

        def forward(self, *inputs):
            h = super().forward(*inputs)
            return h + 1e-3 * functional.gelu(self.gate(h))

    monkeypatch.setattr(unet, "Block", GatedBlock)
    settings, path = QUICK_TRAINING, tmp_path / "m.pt"
    train(recordings, 4, path, model="pdpp", preset="tiny", settings=settings, train_steps=30)
    bundle = export_bundle(path, fast=True, ddim_steps=3, min_agreement=80)
    assert bundle.manifest.ddim_steps == 3
    nodes = bundle.graph_path("denoise", "fp16").read_bytes()
    assert b".gate:" not in nodes and b"unet.output:" in nodes
    assert check_parity(bundle, path, data=recordings).result.passed


def test_the_steps_alone_never_spend_the_budget(checkpoint, tmp_path, monkeypatch):
    """Every cut comes after the steps, so too few of them would rule out all the rest."""
    monkeypatch.setattr(fast, "agreement_by_steps", lambda *_: [80, 90, 95, 99.5])
    monkeypatch.setattr(descent._Descent, "survey", lambda *_, **__: [])
    save_checkpoint(checkpoint, tmp_path / "m.pt")
    bundle = export_bundle(tmp_path / "m.pt", fast=True, precisions=["fp32"], min_agreement=0)
    assert bundle.manifest.ddim_steps == 4


def test_steps_that_break_the_budget_are_refused(tmp_path):
    save_checkpoint(random_model("pdpp"), tmp_path / "m.pt")
    before = snapshot(tmp_path)
    with pytest.raises(ExportError, match="With --ddim-steps 1, no candidate keeps 100%"):
        export_bundle(tmp_path / "m.pt", fast=True, ddim_steps=1, min_agreement=100)
    with pytest.raises(InputError, match="at most 10 DDIM steps"):
        export_bundle(tmp_path / "m.pt", fast=True, ddim_steps=11)
    assert snapshot(tmp_path) == before


def test_it_needs_real_queries(checkpoint, tmp_path):
    imported = dataclasses.replace(checkpoint, queries=checkpoint.queries[:0])
    save_checkpoint(imported, tmp_path / "m.pt")
    with pytest.raises(InputError, match=r"--fast needs real queries.*--data"):
        export_bundle(tmp_path / "m.pt", fast=True)


def test_the_three_sets_share_no_query_and_the_fit_spans_every_direction():
    checkpoint = random_model("skip-plan", sizes=(3, 7, 96))
    sets = queries_for_search(
        dataclasses.replace(checkpoint, validation=checkpoint.queries[:9] + 1)
    )
    assert (sets.searched_on.validation, sets.judged_on.validation) == (5, 4)
    rows = [np.hstack([part.start, part.goal]) for part in (sets.fit, sets.search, sets.judge)]
    assert len(np.unique(np.vstack(rows), axis=0)) == 3 * 256
    assert np.linalg.matrix_rank(rows[0]) == 192 > 64 > np.linalg.matrix_rank(rows[1])

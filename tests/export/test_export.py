import dataclasses
from types import SimpleNamespace

import pytest
import torch

from mtid.checkpoint import save_checkpoint
from mtid.features.encoders import load_encoder
from mtid_bench.random_model import random_checkpoint
from mtid_export import speed
from mtid_export.export import export_bundle
from mtid_export.queries import queries_like_unseen
from mtid_export.tracing import products
from mtid_export.verification import reference_answers
from mtid_runtime import Planner
from mtid_runtime.backends.onnx_runtime import OnnxRuntimeBackend
from mtid_runtime.bundle import Bundle
from mtid_runtime.core.agreement import plans_agree
from mtid_runtime.core.atomic import sole_writer
from mtid_runtime.errors import EncoderError, ExportError, InputError, OutputError
from tests.factories import copy_of, exported, random_model, snapshot
from tests.videos import plain, write_onnx_encoder


def test_a_wrong_rewrite_fails_the_export_and_keeps_the_earlier_bundle(
    bundle, tmp_path, monkeypatch
):
    root = copy_of(bundle.root, tmp_path)
    before = snapshot(tmp_path)
    folded = products._folded

    def shifted(*arguments):  # moves every score alike, so no plan changes
        result = folded(*arguments)
        return (result[0], result[1] + 0.002) if arguments[1].op_type == "Slice" else result

    monkeypatch.setattr(products, "_folded", shifted)
    with pytest.raises(ExportError, match=r"no bundle was written\. fp32"):
        export_bundle(bundle.root.with_suffix(".pt"), root, precisions=["int8"], min_agreement=0)
    assert snapshot(tmp_path) == before


def test_weights_that_are_not_finite_are_refused(tmp_path):
    checkpoint = random_model()
    checkpoint.model.classifier.hidden.weight.data[0, 0] = torch.inf
    with pytest.raises(ExportError, match="NaN or infinity"):
        exported(tmp_path, checkpoint)


def test_a_users_file_inside_a_bundle_is_not_lost(bundle, tmp_path):
    root = copy_of(bundle.root, tmp_path)
    (root / "notes.txt").write_text("mine")
    with pytest.raises(OutputError, match=r"notes\.txt"):
        export_bundle(bundle.root.with_suffix(".pt"), root)


def test_a_second_export_to_one_path_is_refused(bundle, tmp_path):
    with sole_writer(tmp_path / "b"), pytest.raises(OutputError, match="Another run"):
        export_bundle(bundle.root.with_suffix(".pt"), tmp_path / "b")
    assert not (tmp_path / "b").exists()


def test_auto_takes_the_fewest_steps_that_agree(cli, checkpoint, tmp_path):
    save_checkpoint(checkpoint, tmp_path / "a.pt")
    flags = ("--precision", "fp32", "--ddim-steps", "auto", "--min-agreement", 70, "--json")
    report = cli("mtid-export", "--ckpt", tmp_path / "a.pt", *flags).json
    manifest = Bundle.open(tmp_path / "a.bundle").manifest
    *misses, hit = manifest.step_search.agreement
    assert hit >= 70 > max(misses)
    assert report["ddim_steps"] == len(manifest.schedule.times) == len(misses) + 1 < 10
    assert manifest.step_search.distinct_plans_at_ten > 1
    assert report["judged_on"] == {"validation": 0, "perturbed_training": 512, "random": 0}

    asked, _ = queries_like_unseen(checkpoint)
    full, few = (
        reference_answers(checkpoint.model, asked, steps).scores
        for steps in (10, manifest.ddim_steps)
    )
    assert hit == pytest.approx(100 * plans_agree(full, few).mean(), abs=0.5)


def test_auto_needs_real_queries(checkpoint, tmp_path):
    without_queries = dataclasses.replace(checkpoint, queries=checkpoint.queries[:0])
    with pytest.raises(InputError, match="--data"):
        exported(tmp_path, without_queries, ddim_steps="auto")


@pytest.mark.parametrize(("int8_ms", "warned"), [(3, True), (1, False)])
def test_export_says_when_int8_is_slower(cli, tmp_path, monkeypatch, int8_ms, warned):
    clock, run = SimpleNamespace(now=0.0), OnnxRuntimeBackend.run

    def timed_run(backend, *query):
        clock.now += (int8_ms if backend.precision == "int8" else 2) / 1000
        return run(backend, *query)

    monkeypatch.setattr(OnnxRuntimeBackend, "run", timed_run)
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    save_checkpoint(random_model("skip-plan"), tmp_path / "a.pt")
    flags = ("--precision", "int8", "--min-agreement", 0)
    outcome = cli("mtid-export", "--ckpt", tmp_path / "a.pt", *flags)
    assert outcome.status == 0 and "judged on 512 training windows, perturbed" in outcome.out
    assert ("INT8 is slower than FP32" in outcome.err) == warned
    assert ("3.0 ms a plan against 2.0" in outcome.err) == warned


@pytest.mark.parametrize(("clip_frames", "opset"), [(None, 11), (4, 18)])
def test_a_users_encoder_travels_even_if_it_has_moved(tmp_path, clip_frames, opset):
    folder = write_onnx_encoder(tmp_path / "encoder", clip_frames, opset)
    model = random_model("skip-plan").model
    problem = dataclasses.replace(model.problem, encoder=load_encoder(str(folder)).spec)
    with_encoder = random_checkpoint(model.config, problem)
    moved = folder.rename(tmp_path / "moved")
    write_onnx_encoder(folder, clip_frames, opset, seed=1)
    with pytest.raises(EncoderError, match="--encoder"):
        exported(tmp_path, with_encoder)
    bundle = exported(tmp_path, with_encoder, ["int8"], encoder=str(moved), min_agreement=0)
    assert bundle.manifest.encoder == problem.encoder
    with Planner.load(bundle.root) as planner:
        assert planner.vision.picture(plain(51))[:, 0] == pytest.approx([0.2] * 3)

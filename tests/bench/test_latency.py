"""What the benchmark reports. Speeds themselves are never asserted."""

import importlib.util
import os
import re
import shutil
from functools import partial

import numpy as np
import pytest

from mtid.checkpoint import load_model
from mtid.training.trainer import train
from mtid_bench import demo
from mtid_bench.isolation import Isolated
from mtid_bench.latency import bandwidth, contenders, measure
from mtid_bench.latency.contenders import Entry
from mtid_bench.latency.lineup import stored_queries
from mtid_bench.latency.plain_export import export_plain
from mtid_bench.latency.torch_peer import TorchPeer
from mtid_bench.latency.worker import Worker
from mtid_export.export import export_bundle
from mtid_runtime.backends.selftest import read_stored_answers, relative_error
from tests.factories import copy_of, exported, random_model


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    """Two threads that spin for each other take minutes when other tests hold the cores."""
    monkeypatch.setattr(bandwidth, "_BYTES", 2**20)
    monkeypatch.setattr(measure, "usable_cores", lambda: 1)


def latency(cli, *arguments):
    flags = ("--runs", 2, "--threads", 1, "--backend", "onnxruntime", "--json")
    return cli("mtid-bench", "latency", *arguments, *flags).json


def test_peers_are_checked_timed_and_reported(cli, bundle, tmp_path, monkeypatch):
    # torch.compile checks our options and then runs eagerly, since building PyTorch's kernels takes
    # longer than the rest of this file. Set the variable to 0 to have them built.
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", os.environ.get("TORCH_COMPILE_DISABLE", "1"))
    first = exported(tmp_path, random_model("skip-plan"), ["fp32", "int8"], min_agreement=0)
    other = shutil.copytree(bundle.root, tmp_path / "<b>$x$.bundle")
    flags = ("--ckpt", tmp_path / "model.pt", "--peers", "--report", tmp_path / "r.html")
    report = latency(cli, first.root, other, *flags)
    results = report["results"]
    ours = ["mtid onnxruntime fp32", "mtid onnxruntime int8"]
    peers = [
        "eager pytorch",
        "torch.compile",
        "plain export, onnxruntime",
        "plain export, openvino",
    ]
    assert list(report["skipped"]) == ([] if importlib.util.find_spec("openvino") else peers[3:])
    assert [result["name"] for result in results] == [
        *(f"model.bundle: {name}" for name in ours),
        *(f"<b>$x$.bundle: {name}" for name in ours),
        *(f"model.bundle: {name}" for name in peers if name not in report["skipped"]),
    ]
    for result in results:
        assert len(result["times_ms"]) == 2
        assert ("denoise" if result["bundle"] == str(other) else "planner") in result["stages_ms"]
        assert 0 < result["p50_ms"] <= result["p90_ms"] <= result["p99_ms"] <= result["max_ms"]
        assert result["max_ms"] == pytest.approx(max(result["times_ms"]), abs=1e-3)
        # The two bundles hold different models, and each is judged against its own answers.
        assert result["accuracy"] == 100 or result["precision"] == "int8"
    assert len({result["weight_bytes"] for result in results[4:]} - {0}) == 1
    assert 2 * results[0]["peak_memory_mb"] < results[4]["peak_memory_mb"]  # only one has PyTorch
    page = (tmp_path / "r.html").read_text()
    assert page.count("<svg") == 2 and "&lt;b&gt;$x$" in page and "<b>" not in page
    assert not re.search(r'(src|href)="[^#]|<script|<link', page)


@pytest.mark.parametrize("model", ["mtid", "pdpp"])
def test_the_plain_export_gives_the_models_answers(bundle, checkpoint, tmp_path, model):
    if model != "mtid":
        bundle = exported(tmp_path, checkpoint := random_model(model))
    worker = Isolated(Worker())
    export_plain(checkpoint.model, tmp_path)
    worker.call(
        Worker.load,
        Entry("plain-onnxruntime", bundle.root, 1, source=tmp_path),
        stored_queries(bundle),
    )
    scores = worker.call(Worker.scores, stored_queries(bundle))
    worker.close()
    np.testing.assert_allclose(scores, read_stored_answers(bundle)["scores"], atol=1e-3)


def test_the_pytorch_peer_can_plan_in_half_precision(bundle):
    stored = read_stored_answers(bundle)
    model = load_model(bundle.root.with_suffix(".pt"))
    peer = TorchPeer(model, bundle.manifest.schedule, "cpu", half=True)
    scores = peer.scores(*(stored[name][0] for name in ("start", "goal", "noise")))
    assert 1e-5 < relative_error(stored["scores"][0], scores) < 0.05


def test_batches_samples_and_the_camera_get_rows(cli, camera_bundle):
    results = latency(cli, camera_bundle.root, "--batch", 9, "--samples", 3)["results"]
    assert [result["name"].removeprefix("mtid onnxruntime fp32") for result in results] == [
        "",
        ", batch 9",
        ", 3 samples",
        ", camera to plan",
        ", live camera to plan",
        ", live camera to plan, background",
    ]
    assert list(results[3]["stages_ms"]) == [
        "preprocessing",
        "encoder",
        "classifier",
        "interpolation",
        "denoise",
    ]
    assert 0 < results[3]["encoder_share"] < 100


@pytest.mark.filterwarnings("ignore:This model was trained with the pdpp window")
def test_the_camera_rows_encode_what_their_names_say(camera_bundle, monkeypatch):
    ours, encoded = contenders.Ours(Entry("ours", camera_bundle.root, 1, "onnxruntime")), []
    encode = ours._timed_encode
    monkeypatch.setattr(ours, "_timed_encode", lambda x: encoded.append(len(x)) or encode(x))
    for question, frames in [("camera", 12), ("live", 2), ("background", 2)]:
        job = ours.job(contenders.Case(question=question), *stored_queries(camera_bundle))
        encoded.clear()
        assert len(job(2)) == 2 and sum(encoded) == frames


def test_routes_get_rows_and_trained_on_videos_no_accuracy(cli, recordings, tmp_path):
    train(recordings, 3, checkpoint := tmp_path / "guide.pt", model="guide")
    bundle = export_bundle(checkpoint, precisions=("fp32",)).root
    leaky = copy_of(recordings, tmp_path)
    header, *rows = (leaky / "steps.csv").read_text().splitlines()
    (leaky / "steps.csv").write_text(f"{header},split\n" + "".join(f"{r},test\n" for r in rows))
    flags = (bundle, "--ckpt", checkpoint, "--data", leaky)
    assert cli("mtid-bench", "latency", *flags).refused("was trained on", "--allow-trained-videos")
    report = latency(cli, *flags, "--allow-trained-videos")
    assert "too high" in report["accuracy_measure"] and report["results"][0]["accuracy"] > 50
    assert [result["name"].partition(", ")[2] for result in report["results"]] == [
        "",
        "route of 3 steps",
        "route of open length",
        "follower's add",
        "follower's route",
    ]
    route, add = report["results"][2:4]
    assert add["route_ratio"] == pytest.approx(add["p50_ms"] / route["p50_ms"])


def test_the_demo(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "measure_latency", partial(measure.measure_latency, runs=2))
    result = cli("mtid-demo", "--out", tmp_path / "my demo")
    assert result.status == 0, result.err
    assert all(
        word in result.out for word in ("synthetic", "Parity passed", "eager pytorch", "p99")
    )
    rows = re.findall(r"Step \d  +(\S.*?)  +(\S.*?) *\n", result.out)
    assert len(rows) == 3 and all(planned == true for planned, true in rows)
    turns = re.findall(r"(\S.*?)  +(\d)  +\d+%  +(done|failed|finished|blocked|stop)", result.out)
    assert [outcome for *_, outcome in turns] == ["done", "failed", "done", "blocked"]
    assert [left for _, left, _ in turns] == list("6510")
    assert f"Blocked by the failure: {turns[1][0]}, " in result.out
    watched = result.out.partition("Nobody tells")[2]
    seen = re.findall(r"\n \d+  +(\w.*?)  +(\w.*?|-)  +\d+%", watched)
    assert len(seen) == 6 and all(believed == true for believed, true in seen)
    assert "says that the job is finished" in watched

"""No engine serves unproven, and what fails is built again in safer ways."""

import json
import sys

import numpy as np
import pytest

from mtid_export.engines.build import _Job, build_engines
from mtid_runtime import MtidWarning, Planner
from mtid_runtime.backends.tensorrt import cuda
from mtid_runtime.bundle import Bundle
from mtid_runtime.errors import EngineError
from tests.factories import copy_of, snapshot
from tests.runtime.linear_bundles import only_in, with_guide
from tests.simulator import RTX
from tests.videos import plain


@pytest.fixture
def root(bundle, tmp_path):
    return copy_of(bundle.root, tmp_path)


def build(root, **options):
    return build_engines(Bundle.open(root), max_batch=8, **options)


def runs_at_load(device, root):
    before = device.counts["execute"]
    Planner.load(root, "tensorrt").close()
    return device.counts["execute"] - before


def forget(root, *keys):
    for path in root.glob("engines/*.json"):
        record = json.loads(path.read_text())
        path.write_text(json.dumps({key: record[key] for key in record.keys() - keys}))


def forget_verdicts(root):
    """The first release recorded neither."""
    forget(root, "verdict", "fallback")


def test_a_failed_engine_is_refused_until_a_build_passes(simulate, root):
    device = simulate()
    device.corruption["condition"] = 1.2
    assert not build(root).selftest.passed
    device.corruption.clear()  # so that only the record can tell
    with pytest.raises(
        EngineError, match=r"interpolation engine .* mtid-build .* --precision fp32"
    ):
        Planner.load(root, "tensorrt")
    with pytest.warns(MtidWarning, match="failed its self-test"), Planner.load(root) as planner:
        assert planner.backend == "onnxruntime"
    assert build(root, force=True).selftest.passed
    Planner.load(root, "tensorrt").close()


def test_engines_without_a_verdict_are_tested_at_load(simulate, root):
    device = simulate()
    build(root)
    proven = runs_at_load(device, root)
    forget_verdicts(root)
    before = snapshot(root)
    assert runs_at_load(device, root) > proven
    device.corruption["x_next"] = 1.2
    with pytest.raises(EngineError, match=r"denoise engine .* safer builds, run: mtid-build"):
        Planner.load(root, "tensorrt")
    assert (snapshot(root), device.leaks()) == (before, {})


@pytest.mark.parametrize("version", ["8.6.2", "10.3.0"])
def test_engines_tuned_for_one_row_serve_until_they_are_rebuilt(
    simulate, root, version, monkeypatch
):
    """Earlier releases built one profile, and recorded none."""
    device = simulate(version)
    with monkeypatch.context() as earlier:
        earlier.setattr(_Job, "_tuned_for", lambda *_: (1,))
        build(root)
    forget(root, "tuned_for")
    with Planner.load(root, "tensorrt") as planner:
        planner.plan(np.ones(24), np.ones(24), samples=3)
    assert device.runs[-1] == ("x_next", 4, 1)
    assert not any(engine.reused for engine in build(root).engines)


@pytest.mark.parametrize("rows", [2, 16, 20])
def test_a_fault_at_one_size_is_found_and_laid_on_its_graph(simulate, root, rows):
    device = simulate()
    device.corruption["condition"] = 1.07
    device.miscompiles = lambda engine: engine["rows"] == rows and engine["level"] > 0
    report = build_engines(Bundle.open(root), max_batch=20)
    assert report.selftest.passed
    assert [engine.graph for engine in report.engines if engine.fallback] == ["interpolation"]


@pytest.fixture
def camera(camera_bundle, tmp_path):
    return copy_of(camera_bundle.root, tmp_path)


@pytest.mark.parametrize(
    ("backend", "recorded"), [("tensorrt", True), ("tensorrt", False), ("auto", True)]
)
def test_a_failed_encoder_runs_on_the_cpu_beside_the_engines(simulate, camera, backend, recorded):
    device = simulate()
    device.corruption["features"] = 1.2
    assert build(camera).encoder_on_cpu
    if not recorded:
        forget(camera, "verdict")
    with pytest.warns(MtidWarning, match="encoder runs on the CPU"):
        planner = Planner.load(camera, backend)
    with planner, Planner.load(camera, "onnxruntime") as cpu:
        assert (planner.backend, device.alive["ICudaEngine"]) == ("tensorrt", 3)
        device.runs.clear()
        seen = planner.vision.picture(plain(90))
        assert np.array_equal(seen, cpu.vision.picture(plain(90))) and not device.runs
        planner.plan(seen, seen)
        assert len(device.runs) == 12


@pytest.mark.parametrize("safer_builds_compile", [True, False])
def test_the_commands_say_that_the_encoder_runs_on_the_cpu(
    simulate, cli, camera, safer_builds_compile
):
    device = simulate()
    device.corruption["features"] = 1.2
    if not safer_builds_compile:
        device.cannot_build = lambda engine: engine["level"] == 0 or not engine["half"]
    built = cli("mtid-build", camera, "--max-batch=2")
    assert built.status == 0 and "encoder runs on the CPU" in built.err
    tested = cli("mtid-bench", "selftest", camera)
    assert tested.status == 1 and "encoder runs on the CPU" in tested.out
    assert json.loads(cli("mtid-bench", "selftest", camera, "--json").out)["encoder_on_cpu"]


def test_a_failed_encoder_excuses_no_other_graph(simulate, cli, camera):
    simulate().corruption = {"features": 1.2, "x_next": 1.2}
    assert cli("mtid-build", camera, "--max-batch=2").refused("denoise")
    for _ in ("recorded", "found at load"):
        with pytest.raises(EngineError, match="denoise engine"):
            Planner.load(camera, "tensorrt")
        forget(camera, "verdict")


def test_a_verdict_holds_for_one_gpu(simulate, root):
    simulate(RTX, gpu="One card")
    build(root)
    simulate(RTX, gpu="Another card").corruption["task_logits"] = 1.2
    with pytest.raises(EngineError, match="classifier engine"):
        Planner.load(root, "tensorrt")


def test_the_self_test_command_records_a_failure(simulate, cli, root):
    device = simulate()
    build(root)
    assert cli("mtid-bench", "selftest", root, "--json").json["engines_tested"]
    device.corruption["x_next"] = 1.2
    assert cli("mtid-bench", "selftest", root).status == 1
    with pytest.raises(EngineError, match="denoise engine"):
        Planner.load(root, "tensorrt")


@pytest.mark.parametrize("version", ["8.6.2", "10.3.0"])
@pytest.mark.parametrize("fault", ["miscompiles", "cannot_build"])
@pytest.mark.parametrize(
    ("affected", "taken", "said"),
    [
        (lambda engine: engine["level"] > 0, ["fp16", 0], "fp16 at optimisation level 0"),
        (lambda engine: engine["half"], ["fp32", None], "fp32"),
    ],
)
def test_a_safer_build_is_taken_recorded_and_said(
    simulate, cli, root, version, fault, affected, taken, said
):
    device = simulate(version)
    device.corruption = {"condition": 1.2} if fault == "miscompiles" else {}
    setattr(device, fault, lambda engine: engine["outputs"] == ["condition"] and affected(engine))
    first = cli("mtid-build", root, "--max-batch=8", "--json")
    fallbacks = [e["fallback"] and list(e["fallback"].values()) for e in first.json["engines"]]
    assert fallbacks == [None, taken, None]
    assert "Trying a safer build" in first.err
    again = cli("mtid-build", root, "--max-batch=8")
    assert f"interpolation: up to date, in {said} since" in again.out
    loaded = cli("mtid-bench", "selftest", root, "--json")
    assert f"built in {said}, passed" in loaded.json["engines"]["interpolation"]


def test_a_load_says_that_a_graph_runs_in_fp32(simulate, cli, root, caplog, monkeypatch):
    simulate().cannot_build = lambda engine: engine["half"] and engine["outputs"] == ["x_next"]
    build(root)
    monkeypatch.setattr("mtid_runtime.core.progress.log.handlers", [caplog.handler])
    Planner.load(root, "tensorrt").close()
    assert "The denoise engine runs in fp32" in caplog.text


@pytest.mark.parametrize(
    ("precision", "next_step"), [("fp16", "--precision fp16 --precision fp32"), ("fp32", "bug")]
)
def test_the_last_resort_is_named(simulate, cli, bundle, root, precision, next_step):
    only_in(Bundle.open(root), precision)
    simulate().corruption["task_logits"] = 1.2
    assert cli("mtid-build", root, "--max-batch=8").refused("classifier", next_step)


def test_a_side_graph_is_judged_on_its_own(simulate, bundle, tmp_path):
    guided, device = with_guide(bundle, tmp_path), simulate()
    device.corruption = {"evidence": 1.2, "x_next": 1.2}
    device.miscompiles = lambda engine: engine["level"] > 0
    report = build(guided.root)
    assert report.selftest.passed
    assert [engine.graph for engine in report.engines if engine.fallback] == ["denoise", "guide"]


@pytest.mark.parametrize("lacking", ["engines", "pycuda"])
def test_with_a_gpu_a_bare_self_test_never_passes_on_the_cpu(
    simulate, cli, root, lacking, monkeypatch, tmp_path
):
    simulate()
    if lacking == "pycuda":
        monkeypatch.setitem(sys.modules, "pycuda.driver", None)
        monkeypatch.setattr(cuda, "_DEVICES", tmp_path)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        (tmp_path / "nvidia0").touch()
    result = cli("mtid-bench", "selftest", root, "--json")
    assert result.refused("mtid-build" if lacking == "engines" else "pycuda is not installed")
    assert not (report := json.loads(result.out))["passed"] and not report["engines_tested"]
    assert cli("mtid-bench", "selftest", root, "--backend=onnxruntime").status == 0


def test_without_a_gpu_the_self_test_says_that_no_engine_ran(simulate, cli, root, monkeypatch):
    simulate().present = False
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    report = cli("mtid-bench", "selftest", root, "--json").json
    assert (report["passed"], report["engines_tested"]) == (True, False)
    assert "engines were not run" in cli("mtid-bench", "selftest", root).out

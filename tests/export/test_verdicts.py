"""No engine serves unproven, and what fails is built again in safer ways."""

import json
import sys

import pytest

from mtid_export.engines.build import build_engines
from mtid_runtime import MtidWarning, Planner
from mtid_runtime.backends.tensorrt import cuda
from mtid_runtime.bundle import Bundle
from mtid_runtime.errors import EngineError
from tests.factories import copy_of, snapshot
from tests.runtime.linear_bundles import only_in, with_guide
from tests.simulator import RTX


@pytest.fixture
def root(bundle, tmp_path):
    return copy_of(bundle.root, tmp_path)


def build(root, **options):
    return build_engines(Bundle.open(root), max_batch=8, **options)


def runs_at_load(device, root):
    before = device.counts["execute"]
    Planner.load(root, "tensorrt").close()
    return device.counts["execute"] - before


def forget_verdicts(root):
    """Leave the records as the first release wrote them."""
    for path in root.glob("engines/*.json"):
        record = json.loads(path.read_text())
        keys = ("graph_sha256", "engine_sha256", "platform", "max_batch")
        path.write_text(json.dumps({key: record[key] for key in keys}))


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

"""The CPU stands in for PyTorch's CUDA device, and the simulator for TensorRT's."""

import json
import shutil
import sys
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mtid.checkpoint import load_model
from mtid.training import trainer
from mtid_bench.gpu_check import parts, runner
from mtid_bench.gpu_check.parts import PARTS, Job, Outcome, Part, attempt
from mtid_bench.latency import torch_peer
from mtid_bench.synthetic import synthetic_catalog
from tests.bench import troubled
from tests.simulator import RTX


class Replay:
    """A CUDA graph that makes its calls again."""

    def __init__(self, stream_handle, enqueue):
        self.launch = enqueue

    def close(self):
        del self.launch


@pytest.fixture
def job(trained, monkeypatch, tmp_path):
    """Training gives the session's model at once."""

    def train(data, horizon, out, *, preset, settings, device):
        shutil.copy(trained, out)
        return trainer.TrainingSummary(str(out), "", "mtid", device, 0, 0, {}, {})

    monkeypatch.setattr(trainer, "train", train)
    monkeypatch.setattr(parts, "synthetic_catalog", partial(synthetic_catalog, 10, width=8))
    for name, value in {"_DRAWS": 4, "_RUNS": 1}.items():
        monkeypatch.setattr(parts, name, value)
    return Job(tmp_path)


@pytest.fixture
def torch_gpu(monkeypatch):
    monkeypatch.setattr(parts, "_cuda", lambda: "cpu")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 7))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Stand-in")
    monkeypatch.setattr(torch.cpu.Stream, "cuda_stream", 7, raising=False)
    monkeypatch.setattr(torch_peer, "CudaGraph", Replay)


@pytest.fixture
def check(cli, job, monkeypatch):
    """Run the command with its parts in this process, where the stand-ins are."""
    monkeypatch.setattr(runner, "_isolated", lambda name, job, seconds: attempt(name, job))

    def call():
        result = cli("mtid-bench", "gpu-check", "--out", job.folder / "report.json")
        report = json.loads((job.folder / "report.json").read_text())
        assert (result.status == 0) == report["passed"]
        assert result.status == {"passed": 0, "failed": 1, "no engine ran": 3}[report["outcome"]]
        assert report["verdict"] in result.out + result.err
        assert all(part["summary"] in result.out for part in report["parts"].values())
        return report

    return call


def named(report, status):
    return [name for name, part in report["parts"].items() if part["status"] == status]


def test_without_a_gpu_it_fails_and_says_so(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = cli("mtid-bench", "gpu-check", "--out", tmp_path / "report.json", "--json")
    assert result.refused("no NVIDIA GPU")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report == json.loads(result.out)
    assert named(report, "not run") == list(PARTS)[1:]
    assert report["parts"]["gpu"]["findings"]["torch"] == torch.__version__


def test_every_part_runs_on_a_full_machine(check, torch_gpu, simulate):
    device = simulate()
    report = check()
    assert named(report, "passed") == list(PARTS), report["verdict"]
    assert report["complete"] and device.counts["cuGraphLaunch"] > 0
    findings = {name: part["findings"] for name, part in report["parts"].items()}
    assert findings["export"]["trained_on"] == "cuda"
    assert (findings["parity"]["backend"], findings["parity"]["precision"]) == ("tensorrt", "fp16")
    assert len(findings["latency"]["rows"]) == 4


def test_pytorch_and_cuda_bindings_alone_run_but_do_not_pass(
    check, torch_gpu, no_tensorrt, monkeypatch
):
    monkeypatch.delitem(sys.modules, "mtid_export.export")
    monkeypatch.delitem(sys.modules, "mtid_export.encoder")
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.setitem(sys.modules, "chardet", None)
    report = check()
    assert (report["passed"], report["complete"]) == (False, False)
    assert report["outcome"] == "no engine ran" and "needs onnx" in report["verdict"]
    assert named(report, "not run") == ["export", "build", "selftest", "parity", "capture"]
    assert "needs onnx" in report["parts"]["export"]["summary"]
    rows = report["parts"]["latency"]["findings"]["rows"]
    assert list(rows) == ["eager pytorch fp16", "captured pytorch fp16"]


def test_engines_that_were_built_but_not_run_do_not_pass(check, torch_gpu, simulate, monkeypatch):
    simulate(RTX)
    monkeypatch.setitem(sys.modules, "pycuda.driver", None)
    report = check()
    assert named(report, "not run") == ["selftest", "parity", "capture"]
    assert report["outcome"] == "no engine ran" and "pycuda is not installed" in report["verdict"]


def test_it_cannot_pass_with_nothing_run_on_the_gpu(check, no_tensorrt, monkeypatch):
    monkeypatch.setattr(parts, "has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(
        PARTS, "export", PARTS["export"]._replace(run=lambda _: Outcome("passed", ""))
    )
    report = check()
    assert "Nothing ran on the GPU" in report["verdict"] and named(report, "failed") == []
    assert "PyTorch" in report["parts"]["training"]["summary"]
    assert "TensorRT is not installed" in report["parts"]["build"]["summary"]


def test_a_model_that_has_learnt_nothing_fails(job, torch_gpu, trained, monkeypatch):
    model = load_model(trained)
    model.denoiser.unet.output.weight.data.neg_()
    monkeypatch.setattr("mtid.checkpoint.load_model", lambda _: model)
    assert attempt("training", job).status == "failed"
    assert job.checkpoint().name == "cpu.pt"


@pytest.mark.parametrize("factor", [1.2, torch.inf])
def test_wrong_half_precision_fails(job, torch_gpu, monkeypatch, factor):
    scores = torch_peer.TorchPeer.scores
    monkeypatch.setattr(torch_peer.TorchPeer, "scores", lambda *query: factor * scores(*query))
    outcome = attempt("pytorch_parity", job)
    assert (outcome.status, "In FP16" in outcome.summary) == ("failed", True)


def test_a_capture_that_replays_nothing_fails(job, torch_gpu, monkeypatch):
    monkeypatch.setattr(torch_peer, "CudaGraph", lambda handle, _: Replay(handle, lambda: None))
    assert "does not give" in attempt("pytorch_capture", job).summary


def test_faults_of_the_engines_fail_their_parts(job, bundle, simulate):
    device = simulate()
    shutil.copytree(bundle.root, job.folder / "model.bundle")
    device.cannot_build = lambda engine: engine["half"] and engine["outputs"] == ["x_next"]
    assert "The denoise engine took fp32" in attempt("build", job).summary
    device.fail("cuStreamEndCapture")
    assert attempt("capture", job) == Outcome(
        "failed", "cuStreamEndCapture failed with CUDA_ERROR_STREAM_CAPTURE_INVALIDATED."
    )
    device.corruption["condition"] = 1.2
    outcome = attempt("selftest", job)
    assert (outcome.status, outcome.findings["first_divergence"]) == ("failed", "interpolation")


def test_pytorchs_plan_touches_no_host_memory_while_it_is_captured(trained, monkeypatch):
    """On the meta device, reading a value raises. A copy from the host shows as an operand."""
    monkeypatch.setattr(torch, "get_device_module", lambda _: torch.cpu)
    model, devices = load_model(trained), set()
    plan = torch_peer.TorchPeer(model, model.schedule(1), "meta", half=True)

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            leaves = torch.utils._pytree.tree_leaves((args, kwargs))
            devices.update(x.device.type for x in leaves if isinstance(x, torch.Tensor))
            return function(*args, **(kwargs or {}))

    with Watching():
        plan.enqueue(plan.parts)
    assert devices == {"meta"}


def test_the_report_outlives_parts_that_die_or_hang(monkeypatch, tmp_path):
    named_parts = dict.fromkeys(("gpu", "dies", "dies at exit"), Part(None))
    named_parts["hangs"] = Part(None, seconds=0.2)
    named_parts |= {"waits": Part(None, ("dies",)), "z": Part(None)}
    monkeypatch.setattr(runner, "PARTS", named_parts)
    monkeypatch.setattr(runner, "_attempt_as_json", troubled.attempt)
    report = runner.check_gpu(tmp_path / "report.json")
    assert report["verdict"] == "These parts failed: dies, dies at exit, hangs."
    assert (named(report, "passed"), named(report, "not run")) == (["gpu", "z"], ["waits"])
    assert report["parts"]["dies"]["output"] == "in dies\n"
    assert "status 134" in report["parts"]["dies"]["summary"]
    assert report["parts"]["dies at exit"]["summary"] == "Fine. Its process ended with status 134."
    assert "was stopped" in report["parts"]["hangs"]["summary"]
    monkeypatch.setattr(runner, "SECONDS_IN_ALL", 0)
    assert "used up" in runner.check_gpu(tmp_path / "report.json")["verdict"]

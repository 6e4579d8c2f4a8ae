"""What is checked. Each part imports its own libraries, so that it can say which it lacks."""

import dataclasses
import importlib
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, Literal, NamedTuple

import numpy as np

from mtid.config import DataConfig
from mtid.data.catalog import Catalog
from mtid.data.dataset import Dataset, load_dataset
from mtid_bench.diagnosis import diagnose
from mtid_bench.machine import describe_machine
from mtid_bench.synthetic import synthetic_catalog
from mtid_bench.timing import percentile_ms, take_turns, timed, warmed
from mtid_export.engines.build import build_engines
from mtid_runtime.backends.selftest import relative_error
from mtid_runtime.backends.tensorrt import (
    current_platform,
    has_gpu,
    open_proven,
    why_unavailable,
)
from mtid_runtime.bundle import Bundle
from mtid_runtime.core.agreement import plans_agree
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.extras import missing_extra
from mtid_runtime.core.precisions import TABLE
from mtid_runtime.errors import BackendError, MtidError
from mtid_runtime.planner import Planner
from mtid_runtime.sampling.noise import seeded_noise

if TYPE_CHECKING:
    from mtid.training.trainer import TrainingSummary
    from mtid_bench.latency.torch_peer import TorchPeer

_HORIZON = 3
_WINDOW: Final = "pdpp"  # which shows the order of free steps, so that nearly all can be right
_LEAST_ACCURACY = 60.0  # percent of held-out steps
_DRAWS = 256
_RUNS, _ROUNDS = 100, 10


@dataclass(frozen=True)
class Outcome:
    status: Literal["passed", "failed", "not run"]
    summary: str
    findings: dict[str, Any] = field(default_factory=dict)
    output: str = ""


class Lacking(Exception):
    """This machine does not have what a part needs."""


@dataclass(frozen=True)
class Job:
    """The parts hand their files on through `folder`."""

    folder: Path
    passed: tuple[str, ...] = ()

    def recordings(self) -> Catalog:
        """In memory, since reading labels from a file needs the `all` extra."""
        return synthetic_catalog()

    def held_out(self) -> Dataset:
        return load_dataset(self.recordings(), _HORIZON, DataConfig(_WINDOW), ["test"])

    def checkpoint(self) -> Path:
        """The one trained on CUDA or, failing that, on the CPU, so that other parts can go on."""
        path = self.folder / ("cuda.pt" if "training" in self.passed else "cpu.pt")
        if not path.exists():
            self.train(path, "cpu")
        return path

    def train(self, path: Path, device: str) -> "TrainingSummary":
        from mtid.training.trainer import train

        recordings, settings = self.recordings(), {"data.window": _WINDOW}
        return train(recordings, _HORIZON, path, preset="tiny", settings=settings, device=device)

    def bundle(self) -> Bundle:
        return Bundle.open(self.folder / "model.bundle")

    def torch_peer(self) -> "TorchPeer":
        from mtid.checkpoint import load_model
        from mtid.models.base import DDIM_STEPS
        from mtid_bench.latency.torch_peer import TorchPeer

        device, model = _cuda(), load_model(self.checkpoint())
        return TorchPeer(model, model.schedule(DDIM_STEPS), device, half=True)

    def queries(self, count: int) -> tuple[Floats, Floats, Floats]:
        """Starts, goals and noise."""
        dataset = self.held_out()
        test = dataset.require("test")
        rows = np.arange(count) % len(test)
        noise = seeded_noise(0, count, _HORIZON, len(dataset.catalog.steps))
        return test.start[rows], test.goal[rows], noise


def attempt(name: str, job: Job) -> Outcome:
    try:
        return PARTS[name].run(job)
    except Lacking as error:
        return Outcome("not run", str(error))
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and (missing := missing_extra(error)):
            return Outcome("not run", str(missing))
        kind = "" if isinstance(error, MtidError) else f"{type(error).__name__}: "
        return Outcome("failed", f"{kind}{error}", {"traceback": traceback.format_exc()})


def _judged(passed: bool, summary: str, findings: dict[str, Any]) -> Outcome:
    return Outcome("passed" if passed else "failed", summary, findings)


def _cuda() -> str:
    import torch

    if not torch.cuda.is_available():
        why = "finds no usable GPU" if torch.version.cuda else "was built without CUDA"
        raise Lacking(f"PyTorch {torch.__version__} {why}.")
    return "cuda"


def _require_cuda_bindings() -> None:
    try:
        importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise Lacking("cuda-bindings is not installed.") from None


def _gpu(job: Job) -> Outcome:
    facts, found = describe_machine(), has_gpu()
    with suppress(OSError):
        facts["driver"] = Path("/proc/driver/nvidia/version").read_text().partition("\n")[0]
    with suppress(ImportError, OSError, RuntimeError, Lacking):  # the later parts say which
        import torch

        facts["torch_cuda"] = str(torch.version.cuda)
        major, minor = torch.cuda.get_device_capability(_cuda())
        facts["gpu"], found = f"{torch.cuda.get_device_name()} (SM {major}.{minor})", True
    if not found:
        return Outcome("failed", "There is no NVIDIA GPU here, so nothing was checked.", facts)
    return Outcome("passed", f"There is an NVIDIA GPU ({facts['gpu']}).", facts)


def _training(job: Job) -> Outcome:
    from mtid.checkpoint import load_model
    from mtid.evaluation.metrics import score

    device, path = _cuda(), job.folder / "cuda.pt"
    summary = job.train(path, device)
    test = job.held_out().require("test")
    planned = load_model(path).to(device).plan(test.start, test.goal).steps.cpu().numpy()
    accuracy = score(planned, test.steps).macc
    return _judged(
        accuracy >= _LEAST_ACCURACY,
        f"Trained on {summary.device}, the model gets {accuracy:.0f}% of held-out synthetic steps "
        f"right, and needs {_LEAST_ACCURACY:g}%.",
        {"device": summary.device, "loss": summary.loss, "macc": accuracy},
    )


def _pytorch_parity(job: Job) -> Outcome:
    from mtid.checkpoint import load_model

    plan, (start, goal, noise) = job.torch_peer(), job.queries(_DRAWS)
    expected = load_model(job.checkpoint()).plan(start, goal, noise).scores.numpy()
    found = np.stack([plan.scores(*query) for query in zip(start, goal, noise, strict=True)])
    error, limits = relative_error(expected, found), TABLE["fp16"]
    if error is None:
        return Outcome("failed", "In FP16, PyTorch's scores are not finite.")
    agreement = 100 * float(plans_agree(expected, found).mean())
    return _judged(
        error <= limits.tolerance and agreement >= limits.min_agreement,
        f"In FP16, PyTorch gives the CPU's FP32 plan on {agreement:.1f}% of {_DRAWS} draws (needs "
        f"{limits.min_agreement:g}%), with a relative error of {error:.1e}.",
        {"plan_agreement": agreement, "relative_error": error},
    )


def _pytorch_capture(job: Job) -> Outcome:
    """The back end's own capture code, on PyTorch's kernels, so that it needs no TensorRT."""
    _require_cuda_bindings()
    plan, queries = job.torch_peer(), list(zip(*job.queries(8), strict=True))
    expected = np.stack([plan.scores(*query) for query in queries])
    with plan.captured() as replay:
        error = relative_error(expected, np.stack([replay(*query) for query in queries]))
    same = error is not None and error <= TABLE["fp32"].tolerance
    summary = f"A captured PyTorch plan {'gives' if same else 'does not give'} the calls' scores."
    return _judged(same, summary, {"relative_error": error})


def _export(job: Job) -> Outcome:
    from mtid_export.export import export_bundle
    from mtid_export.verification import describe

    checkpoint = job.checkpoint()
    bundle = export_bundle(checkpoint, job.folder / "model.bundle", force=True)
    verified = bundle.manifest.verification
    findings = {str(precision): dataclasses.asdict(each) for precision, each in verified.items()}
    summary = f"{describe('fp16', verified['fp16'])}."
    return Outcome("passed", summary, {"trained_on": checkpoint.stem, **findings})


def _build(job: Job) -> Outcome:
    try:
        current_platform()
    except BackendError as error:
        raise Lacking(error) from None
    report = build_engines(job.bundle(), "fp16")
    safer = [f" The {e.graph} engine took {e.fallback}." for e in report.engines if e.fallback]
    summary = f"Built {len(report.engines)} engines for {report.platform}.{''.join(safer)}"
    return Outcome("passed", summary, dataclasses.asdict(report))


def _selftest(job: Job) -> Outcome:
    if reason := why_unavailable():
        raise Lacking(reason)
    report = diagnose(job.bundle(), "tensorrt", "fp16")
    return _judged(report["passed"], report.get("error") or report["verdict"], report)


def _parity(job: Job) -> Outcome:
    from mtid_bench.parity import check_parity
    from mtid_export.verification import describe

    parity = check_parity(
        job.bundle(), job.checkpoint(), data=job.recordings(), backend="tensorrt", precision="fp16"
    )
    return _judged(parity.result.passed, f"{describe('fp16', parity.result)}.", parity.to_json())


def _capture(job: Job) -> Outcome:
    _require_cuda_bindings()
    with open_proven(job.bundle(), "fp16", threads=None) as backend:
        failure = backend.capture_failure
    return _judged(
        not failure, failure or "The engines' captured plan gives the calls' scores.", {}
    )


def _latency(job: Job) -> Outcome:
    """Whatever has passed its own check takes turns in one process, from host to host."""
    needs = {
        "mtid tensorrt fp16": "selftest",
        "mtid onnxruntime fp32, on the CPU": "export",
        "eager pytorch fp16": "pytorch_parity",
        "captured pytorch fp16": "pytorch_capture",
    }
    tensorrt, cpu, eager, captured = needs
    left_out = {row: need for row, need in needs.items() if need not in job.passed}
    if tensorrt in left_out and eager in left_out:
        raise Lacking("It needs the selftest or pytorch_parity part to pass.")
    start, goal, noise = (array[0] for array in job.queries(1))
    calls: dict[str, Callable[[], object]] = {}
    with ExitStack() as stack:
        for row, backend in ((tensorrt, "tensorrt"), (cpu, "onnxruntime")):
            if row not in left_out:
                planner = stack.enter_context(Planner.load(job.bundle().root, backend))
                calls[row] = partial(planner.plan, start, goal, noise=noise)
        if eager not in left_out:
            calls[eager] = partial(job.torch_peer().scores, start, goal, noise)
        if captured not in left_out:
            replay = stack.enter_context(job.torch_peer().captured())
            calls[captured] = partial(replay, start, goal, noise)
        times = take_turns([warmed(timed(call)) for call in calls.values()], _RUNS, _ROUNDS)
    rows = {
        row: {f"p{percent}_ms": percentile_ms(seconds, percent) for percent in (50, 90, 99)}
        for row, seconds in zip(calls, times, strict=True)
    }
    medians = "; ".join(f"{row}: {ms['p50_ms']:.2f} ms" for row, ms in rows.items())
    summary = f"The median plan of a tiny model takes, with {medians}."
    return Outcome("passed", summary, {"rows": rows, "left_out": left_out})


class Part(NamedTuple):
    run: Callable[[Job], Outcome]
    needs: tuple[str, ...] = ()
    on_gpu: bool = True  # whether a pass shows that something was computed there
    seconds: float = 180


PARTS = {
    "gpu": Part(_gpu, on_gpu=False, seconds=90),
    "training": Part(_training),
    "pytorch_parity": Part(_pytorch_parity),
    "pytorch_capture": Part(_pytorch_capture),
    "export": Part(_export, on_gpu=False),
    "build": Part(_build, ("export",), on_gpu=False, seconds=360),
    "selftest": Part(_selftest, ("build",)),
    "parity": Part(_parity, ("selftest",)),
    "capture": Part(_capture, ("selftest",)),
    "latency": Part(_latency),
}

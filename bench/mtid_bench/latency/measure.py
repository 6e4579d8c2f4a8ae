"""Time every contender in one run, taking turns, so that a slow spell hits them all alike."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mtid_bench.latency.accuracy import Accuracy, agreement_accuracy, success_rate_accuracy
from mtid_bench.latency.bandwidth import BandwidthMeter
from mtid_bench.latency.contenders import Case
from mtid_bench.latency.lineup import Lineup, Seat
from mtid_bench.latency.results import LatencyReport, Result
from mtid_bench.machine import describe_machine
from mtid_runtime.backends.onnx_sessions import usable_cores
from mtid_runtime.bundle import Bundle
from mtid_runtime.core.limits import check_range, check_samples
from mtid_runtime.core.progress import log, progress
from mtid_runtime.errors import InputError

RUNS = 50
_ROUNDS = 25
_WARM_UP = 3
_SPIN_DOWN_SECONDS = 0.05  # a thread pool spins for a while after its last job


@dataclass
class _Timings:
    seat: Seat
    case: Case
    seconds: list[float] = field(default_factory=list)
    stages: list[dict[str, float]] = field(default_factory=list)
    memory_at_start: float = 0.0

    @property
    def has_stages(self) -> bool:
        return self.case in (Case(), Case(question="camera"))


def measure_latency(
    bundles: Sequence[Bundle],
    *,
    checkpoint: Path | None = None,
    peers: bool = False,
    backend: str = "auto",
    precisions: Sequence[str] = (),
    batches: Sequence[int] = (),
    samples: Sequence[int] = (),
    data: Path | None = None,
    allow_trained_videos: bool = False,
    runs: int = RUNS,
    threads: int | None = None,
) -> LatencyReport:
    """The first result is one plan with the first bundle, which the peers also follow.

    Each of `batches` and `samples` adds a row for every bundle and precision.
    """
    check_range("runs", runs, 1, 10**7)
    threads = usable_cores() if threads is None else check_range("threads", threads, 1, 1024)
    if checkpoint is None and (peers or data):
        raise InputError("--peers and --data need the bundle's checkpoint. Add --ckpt.")
    cases = [Case(batch=check_range("batch", batch, 1, 4096)) for batch in (1, *batches)]
    cases = list(dict.fromkeys(cases + [Case(samples=check_samples(count)) for count in samples]))
    first = bundles[0]
    measure, accuracies = (
        success_rate_accuracy(bundles, checkpoint, data, allow_trained_videos)
        if checkpoint and data
        else agreement_accuracy(bundles)
    )
    with ExitStack() as stack:
        plain = Path(stack.enter_context(tempfile.TemporaryDirectory())) if peers else None
        if checkpoint is not None:
            _prepare_peers(first, checkpoint, plain)
        lineup = Lineup(stack, threads, bundles)
        for bundle in bundles:
            lineup.add_ours(bundle, backend, precisions, cases)
        skipped = lineup.add_peers(first, checkpoint, plain) if checkpoint else {}
        timings = [_Timings(seat, case) for seat in lineup.seats for case in seat.cases]
        bandwidth = _take_turns(timings, runs, threads)
        results = [_result(t, bandwidth, accuracies.get(t.seat.bundle.root)) for t in timings]
    manifest = first.manifest
    model = (
        f"{first.root.name}: {manifest.model}, T={manifest.horizon}, {len(manifest.steps)} steps, "
        f"observations {manifest.observation_dim} wide"
    )
    machine = describe_machine()
    return LatencyReport(results, skipped, model, machine, threads, runs, bandwidth / 1e9, measure)


def _prepare_peers(bundle: Bundle, checkpoint: Path, plain: Path | None) -> None:
    from mtid_bench.latency.torch_peers import export_plain
    from mtid_bench.parity import matching_checkpoint

    model = matching_checkpoint(bundle, checkpoint).model
    if plain is not None and bundle.manifest.pipeline:
        log.info("Exporting the plain graphs.")
        export_plain(model, bundle.manifest.ddim_steps, plain)


def _take_turns(timings: list[_Timings], runs: int, threads: int) -> float:
    """Fill in the timings, and return the memory bandwidth measured between turns."""
    meter = BandwidthMeter(threads)
    for timing in timings:
        timing.seat.worker.call("time", timing.case, _WARM_UP, 0)
    for timing in timings:
        timing.memory_at_start = timing.seat.worker.call("memory")[0]
    turns = [len(share) for share in np.array_split(range(runs), min(runs, _ROUNDS))]
    with progress("Timing", runs) as advance:
        for count in turns:
            for timing in timings:
                untimed = 0 if timing.case.live else 1  # a live question follows a pause anyway
                timing.seconds += timing.seat.worker.call("time", timing.case, untimed, count)
                if timing.has_stages:
                    timing.stages.append(timing.seat.worker.call("stages", timing.case))
                time.sleep(_SPIN_DOWN_SECONDS)
            meter.read()
            advance(count)
    return meter.bytes_per_second()


def _result(timing: _Timings, bandwidth: float, accuracy: Accuracy | None) -> Result:
    seat, case, facts = timing.seat, timing.case, timing.seat.facts
    times = 1000 * np.array(timing.seconds)
    p50, p90, p99, slowest = np.percentile(times, [50, 90, 99, 100]).tolist()
    names = timing.stages[0] if timing.stages else {}
    stages = {name: 1000 * float(np.median([s[name] for s in timing.stages])) for name in names}
    memory, peak = seat.worker.call("memory")
    plain = case == Case()
    camera = case.question == "camera"
    floor_ms = 1000 * facts["weight_bytes"] / bandwidth
    return Result(
        name=seat.name + case.describe(seat.bundle.manifest),
        p50_ms=p50,
        p90_ms=p90,
        p99_ms=p99,
        max_ms=slowest,
        device=facts["device"],
        precision=facts["precision"],
        ddim_steps=seat.bundle.manifest.ddim_steps,
        batch=case.batch,
        samples=case.samples,
        stages_ms=stages,
        encoder_share=100 * stages["encoder"] / sum(stages.values()) if camera else None,
        load_s=facts["load_s"],
        peak_memory_mb=peak,
        memory_growth_mb=memory - timing.memory_at_start,
        weight_bytes=facts["weight_bytes"],
        bandwidth_share=100 * floor_ms / p50 if plain and facts["device"] == "CPU" else None,
        max_abs_error=seat.max_abs_error,
        accuracy=accuracy.percent(seat.worker.call("scores", accuracy.queries))
        if plain and accuracy
        else None,
        times_ms=times.round(4).tolist(),
        bundle=str(seat.bundle.root),
        ours=seat.ours,
    )

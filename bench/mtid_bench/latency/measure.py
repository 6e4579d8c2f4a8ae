"""Time every contender in one run, in turns."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mtid_bench.latency.accuracy import Accuracy, agreement_accuracy, success_rate_accuracy
from mtid_bench.latency.bandwidth import bytes_per_second, reading_memory
from mtid_bench.latency.contenders import Case
from mtid_bench.latency.lineup import Lineup, Seat
from mtid_bench.latency.results import LatencyReport, Result
from mtid_bench.latency.worker import Worker
from mtid_bench.machine import describe_machine
from mtid_bench.timing import percentile_ms, take_turns
from mtid_runtime.backends.onnx_sessions import usable_cores
from mtid_runtime.bundle import Bundle
from mtid_runtime.core.limits import check_range, check_samples, check_threads
from mtid_runtime.core.progress import log
from mtid_runtime.errors import InputError

RUNS = 50
_ROUNDS = 25
_WARM_UP = 3
_SPIN_DOWN_SECONDS = 0.05  # a thread pool spins for a while after its last job


@dataclass
class _Row:
    seat: Seat
    case: Case
    stages: list[dict[str, float]] = field(default_factory=list)
    memory_at_start: float = 0.0
    seconds: list[float] = field(default_factory=list)

    def turn(self, count: int) -> list[float]:
        seconds = self.seat.worker.call(Worker.time, self.case, count)
        if self.case in (Case(), Case(question="camera")):
            self.stages.append(self.seat.worker.call(Worker.stages, self.case))
        time.sleep(_SPIN_DOWN_SECONDS)
        return seconds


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
    threads = usable_cores() if threads is None else check_threads(threads)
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
        weight_bytes = _prepare_peers(first, checkpoint, plain) if checkpoint else 0
        lineup = Lineup(stack, threads, bundles)
        for bundle in bundles:
            lineup.add_ours(bundle, backend, precisions, cases)
        skipped = lineup.add_peers(first, checkpoint, plain, weight_bytes) if checkpoint else {}
        rows = [_Row(seat, case) for seat in lineup.seats for case in seat.cases]
        *times, passes = _time(rows, runs, threads)
        bandwidth = bytes_per_second(passes)
        for row, seconds in zip(rows, times, strict=True):
            row.seconds = seconds
        results = [
            _result(row, rows, bandwidth, accuracies.get(row.seat.bundle.root)) for row in rows
        ]
    manifest = first.manifest
    model = (
        f"{first.root.name}: {manifest.model}, T={manifest.horizon}, {len(manifest.steps)} steps, "
        f"observations {manifest.observation_dim} wide"
    )
    machine = describe_machine()
    return LatencyReport(results, skipped, model, machine, threads, runs, bandwidth / 1e9, measure)


def _prepare_peers(bundle: Bundle, checkpoint: Path, plain: Path | None) -> int:
    """Export the plain graphs if they are wanted, and return the bytes that a peer's plan reads."""
    from mtid_bench.latency.plain_export import export_plain, plain_weight_bytes
    from mtid_bench.parity import matching_checkpoint

    model = matching_checkpoint(bundle, checkpoint).model
    if not bundle.manifest.pipeline:
        return 0
    if plain is not None:
        log.info("Exporting the plain graphs.")
        export_plain(model, plain)
    return plain_weight_bytes(model, bundle.manifest.untouched_steps)


def _time(rows: list[_Row], runs: int, threads: int) -> list[list[float]]:
    """Each row's seconds, and last those of the passes through memory that end each round."""
    for row in rows:
        row.seat.worker.call(Worker.time, row.case, _WARM_UP)
    for row in rows:
        row.memory_at_start = row.seat.worker.call(Worker.memory)[0]
    return take_turns([*(row.turn for row in rows), reading_memory(threads)], runs, _ROUNDS)


def _result(row: _Row, rows: list[_Row], bandwidth: float, accuracy: Accuracy | None) -> Result:
    seat, case, facts, seconds = row.seat, row.case, row.seat.facts, row.seconds
    own = {other.case.question: other.seconds for other in rows if other.seat is seat}
    p50, p90, p99, slowest = (percentile_ms(seconds, percent) for percent in (50, 90, 99, 100))
    names = row.stages[0] if row.stages else {}
    stages = {name: 1000 * float(np.median([s[name] for s in row.stages])) for name in names}
    memory, peak = seat.worker.call(Worker.memory)
    plain = case == Case()
    camera = case.question == "camera"
    floor_ms = 1000 * facts.weight_bytes / bandwidth
    return Result(
        name=seat.name + case.describe(seat.bundle.manifest),
        p50_ms=p50,
        p90_ms=p90,
        p99_ms=p99,
        max_ms=slowest,
        device=facts.device,
        precision=facts.precision,
        ddim_steps=seat.ddim_steps,
        batch=case.batch,
        samples=case.samples,
        stages_ms=stages,
        encoder_share=100 * stages["encoder"] / sum(stages.values()) if camera else None,
        route_ratio=p50 / percentile_ms(own["open route"], 50) if case.question == "add" else None,
        load_s=facts.load_s,
        peak_memory_mb=peak,
        memory_growth_mb=memory - row.memory_at_start,
        weight_bytes=facts.weight_bytes,
        bandwidth_share=100 * floor_ms / p50 if plain and facts.device == "CPU" else None,
        max_abs_error=seat.max_abs_error,
        accuracy=accuracy.percent(seat.worker.call(Worker.scores, accuracy.queries))
        if plain and accuracy
        else None,
        times_ms=[round(1000 * each, 4) for each in seconds],
        bundle=str(seat.bundle.root),
        ours=seat.ours,
    )

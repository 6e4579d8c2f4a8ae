"""What a latency run finds, and the table that both the terminal and the page show."""

import dataclasses
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Result:
    name: str
    p50_ms: float
    p90_ms: float
    p99_ms: float
    max_ms: float
    device: str
    precision: str
    ddim_steps: int
    batch: int
    samples: int
    stages_ms: dict[str, float]  # medians, for single plans only
    encoder_share: float | None  # percent of a camera-to-plan time
    route_ratio: float | None  # of a follower's add, to its contender's route of open length
    load_s: float
    peak_memory_mb: float  # of the contender's own process, on the host
    memory_growth_mb: float  # over the timed runs
    weight_bytes: int  # read by one plan
    bandwidth_share: float | None  # percent of the measured bandwidth; single CPU plans only
    max_abs_error: float  # against PyTorch, on the bundle's stored queries
    accuracy: float | None  # as `LatencyReport.accuracy_measure` says
    times_ms: list[float]
    bundle: str  # the one that it runs or, for a peer, follows
    ours: bool


@dataclass(frozen=True)
class LatencyReport:
    results: list[Result]
    skipped: dict[str, str]  # peers that could not take part, with the reason
    model: str
    machine: dict[str, str]
    threads: int
    runs: int
    bandwidth_gb_s: float
    accuracy_measure: str

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def summary(self) -> str:
        return (
            f"{self.model}. {self.runs} interleaved runs each on {self.threads} threads, which "
            f"read memory at {self.bandwidth_gb_s:.1f} GB/s."
        )

    def tables(self) -> list[tuple[list[str], list[list[str]]]]:
        first = self.results[0].p50_ms
        times = []
        for r in self.results:
            percentiles = (f"{ms:.2f}" for ms in (r.p50_ms, r.p90_ms, r.p99_ms, r.max_ms))
            times.append([r.name, r.device, *percentiles, f"{r.p50_ms / first:.2f}×"])
        costs = [
            [r.name, f"{r.load_s:.1f}", f"{r.peak_memory_mb:.0f}", f"{r.weight_bytes / 1e6:.1f}"]
            + ["" if v is None else f"{v:.1f}%" for v in (r.bandwidth_share, r.accuracy)]
            for r in self.results
            if r.stages_ms and r.encoder_share is None
        ]
        names = list(dict.fromkeys(name for r in self.results for name in r.stages_ms))
        stages = [
            [r.name, *(f"{r.stages_ms[n]:.2f}" if n in r.stages_ms else "" for n in names)]
            for r in self.results
            if r.stages_ms
        ]
        return [
            (["Latency, ms", "Device", "p50", "p90", "p99", "Max", "p50 ratio"], times),
            (["Cost", "Load s", "Peak MB", "MB read", "Bandwidth", "Accuracy"], costs),
            (["Stages, ms", *names], stages),
        ]

    def notes(self) -> list[str]:
        notes = [f"Accuracy: {self.accuracy_measure}."]
        if not all(result.ours for result in self.results):
            notes.append("A peer's MB read counts all of its weights; its optimiser may drop some.")
        if len({result.ddim_steps for result in self.results}) > 1:
            notes.append(
                "A row with fewer DDIM steps does different work, not the same work faster."
            )
        notes += [
            f"{result.name}: the encoder takes {result.encoder_share:.0f}% of the time."
            for result in self.results
            if result.encoder_share is not None
        ]
        notes += [
            f"{result.name}: {result.route_ratio:.2f} times a route of open length, at the p50."
            for result in self.results
            if result.route_ratio is not None
        ]
        return notes + [f"Left out: {name}: {reason}" for name, reason in self.skipped.items()]

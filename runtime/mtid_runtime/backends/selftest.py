"""Replay a bundle's stored queries against PyTorch's stored answers, graph by graph."""

from dataclasses import dataclass

import numpy as np

from mtid_runtime.backends.base import Backend
from mtid_runtime.backends.program import computed_in
from mtid_runtime.bundle import SELFTEST, Bundle
from mtid_runtime.bundle.encoder import probe_inputs
from mtid_runtime.bundle.manifest import GraphName
from mtid_runtime.core.agreement import plans_agree
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.precisions import TABLE

# A fast bundle stores its own graphs' answers under the usual names, and PyTorch's under this.
UNTOUCHED_SCORES = "untouched_scores"
_ANSWERS_OF_GRAPH = {
    "classifier": ("task_logits",),
    "interpolation": ("condition",),
    "conditioning": ("condition",),
    "denoise": ("scores",),
    "planner": ("scores", "task_logits"),
    "encoder": ("features",),
    "guide": ("evidence",),
}


@dataclass(frozen=True)
class GraphCheck:
    graph: str
    relative_error: float | None  # None if a value was not finite
    tolerance: float
    passed: bool


@dataclass(frozen=True)
class SelfTest:
    passed: bool
    first_divergence: str | None
    plan_agreement: float | None  # None for a guide alone
    queries: int
    graphs: list[GraphCheck]

    def verdict(self) -> str:
        if self.passed:
            return f"Self-test passed: {self.queries} stored queries give their answers."
        return f"Self-test failed: {self.first_divergence} is the first graph that diverges."


def read_stored_answers(bundle: Bundle) -> dict[str, Floats]:
    with np.load(bundle.root / SELFTEST) as file:
        return dict(file)


def run_selftest(bundle: Bundle, backend: Backend) -> SelfTest:
    stored = read_stored_answers(bundle)
    start, goal, noise = stored["start"], stored["goal"], stored["noise"][:, None]
    manifest, agreement = bundle.manifest, None
    found: dict[str, list[Floats]] = {}
    # Alone and in a batch, since TensorRT runs the two through different kernels.
    if manifest.pipeline:
        alone = [backend.trace(*query) for query in zip(start, goal, noise, strict=True)]
        found = {name: [np.stack([trace[name] for trace in alone])] for name in alone[0]}
        for trace in backend.trace_batches(start, goal, noise[:, 0]):
            for name, values in trace.items():
                found[name].append(values)
        agreeing = [plans_agree(stored["scores"], scores) for scores in found["scores"]]
        agreement = 100 * float(np.mean(agreeing))
    sides: dict[GraphName, Floats] = {}
    if manifest.encoder:
        sides["encoder"] = probe_inputs(manifest.encoder.preprocessing)
    if "guide" in manifest.graphs:
        sides["guide"] = start
    for graph, inputs in sides.items():
        singly = np.concatenate([backend.apply(graph, row[None]) for row in inputs])
        found[_ANSWERS_OF_GRAPH[graph][0]] = [singly, backend.apply(graph, inputs)]

    checks, required = [], manifest.verification[backend.precision].min_agreement
    for graph in (*manifest.pipeline, *sides):
        # A planner that has no tasks stores no logits.
        names = [n for n in _ANSWERS_OF_GRAPH[graph] if n != "task_logits" or n in found]
        errors = [relative_error(stored[name], values) for name in names for values in found[name]]
        error = None if None in errors else max(e or 0.0 for e in errors)
        tolerance = TABLE[computed_in(graph, backend.precision)].tolerance
        passed = error is not None and error <= tolerance
        passed &= "scores" not in names or (agreement or 0) >= required
        checks.append(GraphCheck(graph, error, tolerance, passed))
    first = next((check.graph for check in checks if not check.passed), None)
    return SelfTest(first is None, first, agreement, len(start), checks)


def relative_error(answer: Floats, found: Floats) -> float | None:
    if not np.isfinite(found).all():
        return None
    squared_error = np.mean(np.square(found.astype(np.float64) - answer))
    return float(np.sqrt(squared_error / max(float(np.mean(np.square(answer))), 1e-6)))

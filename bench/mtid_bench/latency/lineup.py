"""Load the contenders of a run, checking each against PyTorch's stored answers first."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from mtid_bench.isolation import Isolated
from mtid_bench.latency.contenders import Case, Entry, further_cases
from mtid_bench.latency.worker import Facts, Queries, Worker
from mtid_runtime.backends.onnx_runtime import cpu_paths
from mtid_runtime.backends.selftest import UNTOUCHED_SCORES, read_stored_answers, relative_error
from mtid_runtime.bundle import Bundle
from mtid_runtime.core.agreement import FP32_TOLERANCE
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.precisions import INTEGER, PRECISIONS, TABLE
from mtid_runtime.core.progress import log
from mtid_runtime.errors import BackendError, MtidError


@dataclass(frozen=True)
class Seat:
    """A contender that is loaded and has passed its parity check."""

    worker: Isolated[Worker]
    name: str
    facts: Facts
    bundle: Bundle
    ours: bool
    ddim_steps: int
    max_abs_error: float
    cases: list[Case]


@dataclass
class Lineup:
    stack: ExitStack
    threads: int
    bundles: Sequence[Bundle]
    seats: list[Seat] = field(default_factory=list)

    def add_ours(
        self, bundle: Bundle, backend: str, precisions: Sequence[str], cases: list[Case]
    ) -> None:
        """Without `precisions`: the back end's default, and on the CPU also any INT8 and INT4."""
        cases = cases + further_cases(bundle.manifest)
        wanted: list[str | None] = [*dict.fromkeys(precisions)] or [None]
        for precision in wanted:
            entry = Entry("ours", bundle.root, self.threads, backend, precision)
            facts = self.add(entry, bundle, cases).facts
            default_on_cpu = (
                facts.device == "CPU" and facts.precision == PRECISIONS["onnxruntime"][0]
            )
            for low in INTEGER if precision is None and default_on_cpu else ():
                if low in bundle.manifest.precisions:
                    with suppress(BackendError):  # this ONNX Runtime may be too old for it
                        cpu_paths(bundle, low)
                        wanted.append(low)

    def add(self, entry: Entry, bundle: Bundle, cases: list[Case]) -> Seat:
        """A peer runs the untouched model, even beside a fast bundle."""
        manifest, ours, untouched = bundle.manifest, entry.kind == "ours", untouched_scores(bundle)
        expected = read_stored_answers(bundle)["scores"] if ours else untouched
        steps = manifest.ddim_steps if ours else manifest.untouched_steps
        queries = stored_queries(bundle)
        with ExitStack() as unless_seated:
            worker = Isolated(Worker())
            unless_seated.callback(worker.close)
            facts = worker.call(Worker.load, entry, queries)
            scores, precision = worker.call(Worker.scores, queries), facts.precision
            error = float(np.abs(scores - expected).max())
            relative = relative_error(expected, scores)
            too_far = precision == "fp32" and error > FP32_TOLERANCE
            if too_far or relative is None or relative > TABLE[precision].tolerance:
                raise BackendError(
                    f"{facts.name} fails the parity check: its scores are up to {error:.2g} "
                    f"from those in {bundle.root}. Check that both come from one checkpoint."
                )
            self.stack.push(unless_seated.pop_all())
        usual = manifest.schedule is None or steps == 10
        name = self._label(bundle) + facts.name
        if ours and manifest.fast:
            name += ", fast"
        if not usual:
            name += f", {steps} step" if steps == 1 else f", {steps} steps"
        log.info("Loaded %s in %.1f s.", name, facts.load_s)
        error = float(np.abs(scores - untouched).max())
        self.seats.append(Seat(worker, name, facts, bundle, ours, steps, error, cases))
        return self.seats[-1]

    def add_peers(
        self, bundle: Bundle, checkpoint: Path, plain: Path | None, weight_bytes: int
    ) -> dict[str, str]:
        """Eager PyTorch, and with `plain` graphs the other peers. Returns those left out."""
        if not bundle.manifest.pipeline:
            return {"the peers": "a guide alone plans by its search, which they do not run."}
        backend = "onnxruntime" if self.seats[0].facts.device == "CPU" else "tensorrt"
        peer = partial(Entry, bundle=bundle.root, threads=self.threads, weight_bytes=weight_bytes)
        self.add(peer("eager", backend=backend, source=checkpoint), bundle, [Case()])
        others = {
            "torch.compile": peer("compile", backend=backend, source=checkpoint),
            "plain export, onnxruntime": peer("plain-onnxruntime", source=plain),
            "plain export, openvino": peer("plain-openvino", source=plain),
        }
        skipped = {}
        for name, entry in others.items() if plain else ():
            try:
                self.add(entry, bundle, [Case()])
            except MtidError as error:
                skipped[name] = str(error)
        return skipped

    def _label(self, bundle: Bundle) -> str:
        """With several bundles, a row starts with its own: by name, or by path if names clash."""
        if len(self.bundles) == 1:
            return ""
        distinct = len({other.root.name for other in self.bundles}) == len(self.bundles)
        return f"{bundle.root.name if distinct else bundle.root}: "


def stored_queries(bundle: Bundle) -> Queries:
    stored = read_stored_answers(bundle)
    return stored["start"], stored["goal"], stored["noise"]


def untouched_scores(bundle: Bundle) -> Floats:
    """PyTorch's, for the stored queries."""
    return read_stored_answers(bundle)[UNTOUCHED_SCORES if bundle.manifest.fast else "scores"]

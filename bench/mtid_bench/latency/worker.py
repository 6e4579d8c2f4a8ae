"""What a contender's own process holds, and what the run asks of it."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mtid_bench.latency.contenders import Case, Contender, Entry, Ours
from mtid_bench.machine import memory_mb
from mtid_bench.timing import Job, Stopwatch, warmed
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.precisions import Precision
from mtid_runtime.errors import MtidWarning

Queries = tuple[Floats, Floats, Floats]  # start (n, O), goal (n, O), noise (n, T, A)


class Facts(NamedTuple):
    name: str
    device: str
    precision: Precision
    weight_bytes: int
    load_s: float


class Worker:
    _contender: Contender
    _queries: Queries

    def __init__(self) -> None:
        self._jobs: dict[Case, Job] = {}

    def load(self, entry: Entry, queries: Queries) -> Facts:
        """Loading counts up to the first plan, since some contenders compile on first use."""
        warnings.simplefilter("ignore", MtidWarning)  # made-up frames are off the training scale
        make, self._queries, watch = _loader(entry), queries, Stopwatch()
        with watch.stage("load"):
            self._contender = made = make(entry)
            made.scores(*(array[0] for array in queries))
        return Facts(
            made.name, made.device, made.precision, made.weight_bytes, watch.seconds["load"]
        )

    def scores(self, queries: Queries) -> Floats:
        return np.stack([self._contender.scores(*query) for query in zip(*queries, strict=True)])

    def time(self, case: Case, count: int) -> list[float]:
        if case not in self._jobs:
            job = self._contender.job(case, *self._queries)
            self._jobs[case] = job if case.live else warmed(job)  # a live question follows a pause
        return self._jobs[case](count)

    def stages(self, case: Case) -> dict[str, float]:
        return self._contender.stages(case, *(array[0] for array in self._queries))

    def memory(self) -> tuple[float, float]:
        return memory_mb()


def _loader(entry: Entry) -> Callable[[Entry], Contender]:
    """Imported here, so that a process carries only its own contender's libraries."""
    if entry.kind == "ours":
        return Ours
    if entry.kind in ("eager", "compile"):
        from mtid_bench.latency.torch_peer import load_torch_peer

        return load_torch_peer
    from mtid_bench.latency.onnx_peers import OnnxPeer

    return OnnxPeer

"""The one timer. What is compared takes turns, so that a slow spell hits all of it alike."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from mtid_runtime.core.progress import progress

Job = Callable[[int], list[float]]  # runs something that many times, and gives the seconds of each


class Stopwatch:
    """Adds up the seconds spent in each stage."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - began


def seconds_of(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def timed(call: Callable[[], object]) -> Job:
    return lambda count: [seconds_of(call) for _ in range(count)]


def warmed(job: Job) -> Job:
    """Each turn opens with a run that is not counted, since another job has had the caches."""
    return lambda count: job(1 + count)[1:]


def take_turns(jobs: Sequence[Job], runs: int, rounds: int) -> list[list[float]]:
    """Each job's seconds for `runs` runs, which are spread evenly over at most `rounds` turns."""
    seconds: list[list[float]] = [[] for _ in jobs]
    with progress("Timing", runs) as advance:
        for count in map(len, np.array_split(range(runs), min(runs, rounds))):
            for job, own in zip(jobs, seconds, strict=True):
                own += job(count)
            advance(count)
    return seconds


def percentile_ms(seconds: Sequence[float], percent: int) -> float:
    return 1000 * float(np.percentile(seconds, percent))

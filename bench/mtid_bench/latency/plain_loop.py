"""How the peers plan: the model's own graph functions, with interpolation computed once."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from mtid_bench.latency.contenders import Case, Contender
from mtid_bench.timing import Stopwatch
from mtid_runtime.backends.ddim import ddim_steps
from mtid_runtime.bundle.manifest import Schedule
from mtid_runtime.core.arrays import Floats

Parts = Mapping[str, Callable[..., Any]]


class Peer(Contender):
    """A subclass sets `parts`, in run order, over the kind of array that `place` makes."""

    parts: Parts

    def __init__(self, tasks: int, schedule: Schedule | None) -> None:
        self._no_task = self.place(np.zeros((1, tasks), np.float32))
        self._steps = [
            (self.place(np.array([time], np.int32)), self.place(np.array(update, np.float32)))
            for time, *update in (ddim_steps(schedule) if schedule else [])
        ]

    def place(self, array: Any) -> Any:
        return array

    def wait(self) -> None:
        """Block until the device is idle."""

    def scores(self, start: Floats, goal: Floats, noise: Floats) -> Floats:
        return self.answer(self.parts, start, goal, noise)

    def stages(self, case: Case, start: Floats, goal: Floats, noise: Floats) -> dict[str, float]:
        watch = Stopwatch()

        def watched(name: str, *inputs: Any) -> Any:
            with watch.stage(name):
                result = self.parts[name](*inputs)
                self.wait()
            return result

        self.answer({name: partial(watched, name) for name in self.parts}, start, goal, noise)
        return watch.seconds

    def answer(self, parts: Parts, *query: Floats) -> Floats:
        """One query's scores, from host to host."""
        return np.asarray(self.run(parts, *(array[None] for array in query))[0])

    def run(self, parts: Parts, start: Any, goal: Any, x: Any) -> Any:
        """From a batch of one on the device, with its noise in `x`, to its scores there."""
        if "planner" in parts:
            return parts["planner"](start, goal)
        classifier, condition, denoise = parts.values()
        shared = condition(start, goal, classifier(start, goal, self._no_task)[1])
        for step in self._steps:
            x = denoise(x, *step, *shared)
        return x

"""How the peers plan: the model's own graph functions, with interpolation computed once."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mtid_bench.latency.contenders import Case, Contender
from mtid_runtime.backends.ddim import ddim_steps
from mtid_runtime.bundle.manifest import Manifest
from mtid_runtime.core.arrays import Floats

Parts = Mapping[str, Callable[..., Any]]


class Peer(Contender):
    """A subclass sets `parts`, in run order, over the kind of array that `place` makes."""

    parts: Parts

    def __init__(self, manifest: Manifest) -> None:
        self._no_task = self.place(np.zeros((1, len(manifest.tasks)), np.float32))
        self._steps = [
            (self.place(np.array([time], np.int32)), self.place(np.array(update, np.float32)))
            for time, *update in (ddim_steps(manifest.schedule) if manifest.schedule else [])
        ]

    def place(self, array: Any) -> Any:
        return array

    def fetch(self, array: Any) -> Floats:
        return np.asarray(array)

    def wait(self) -> None:
        """Block until the device is idle."""

    def scores(self, start: Floats, goal: Floats, noise: Floats) -> Floats:
        return self._plan(self.parts, start, goal, noise)

    def stages(self, case: Case, start: Floats, goal: Floats, noise: Floats) -> dict[str, float]:
        seconds = dict.fromkeys(self.parts, 0.0)

        def timed(name: str) -> Callable[..., Any]:
            def call(*inputs: Any) -> Any:
                began, result = time.perf_counter(), self.parts[name](*inputs)
                self.wait()
                seconds[name] += time.perf_counter() - began
                return result

            return call

        self._plan({name: timed(name) for name in self.parts}, start, goal, noise)
        return seconds

    def _plan(self, parts: Parts, *query: Floats) -> Floats:
        start, goal, x = (self.place(array[None]) for array in query)
        if "planner" in parts:
            return self.fetch(parts["planner"](start, goal)[0])
        classifier, condition, denoise = parts.values()
        shared = condition(start, goal, classifier(start, goal, self._no_task)[1])
        for step in self._steps:
            x = denoise(x, *step, *shared)
        return self.fetch(x[0])

"""What back ends share: filling buffers, splitting large requests, and one caller per lock."""

import ctypes
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np

from mtid_runtime.backends.program import build_program
from mtid_runtime.bundle.manifest import SIDE_GRAPHS, GraphName, Manifest
from mtid_runtime.core.arrays import Array, Floats, Ints
from mtid_runtime.core.forks import watch_forks
from mtid_runtime.core.precisions import Precision
from mtid_runtime.errors import InputError, PlanningError

_Self = TypeVar("_Self", bound="Backend")


class Answer(NamedTuple):
    task_logits: Floats | None  # (queries, C)
    scores: Floats  # (queries, samples, T, A)


class Backend(ABC):
    """A subclass allocates `_host`: the program's inputs and outputs, each `max_rows` long.

    No local variable may hold one of them: pinned memory is freed at `close`, and a debugger that
    prints a traceback's locals would then crash.
    """

    name: ClassVar[str]
    device: str
    _host: dict[str, Array]
    _one_query_a_pass = False

    def __init__(self, manifest: Manifest, precision: Precision, max_rows: int) -> None:
        self.manifest, self.precision, self.max_rows = manifest, precision, max_rows
        self.reason = "asked for by name"
        self.program = build_program(manifest)
        self._traced = {"task_logits", "condition", "scores"} & set(self.program.buffers)
        self._closed = False
        self._make_locks()

    @abstractmethod
    def _execute(self, queries: int, rows: int, with_once: bool) -> None:
        """Run the program on the first rows of the host inputs, and fill the host outputs."""

    @abstractmethod
    def _execute_call(self, index: int) -> None:
        """Repeat one call of the last single-row run, and wait for it."""

    @abstractmethod
    def _read(self, buffer: str) -> Array:
        """The first row of any of the program's buffers."""

    @abstractmethod
    def _side_rows(self, graph: GraphName) -> int:
        """The most rows that `_apply` takes."""

    @abstractmethod
    def _apply(self, graph: GraphName, inputs: Floats) -> Floats: ...

    @abstractmethod
    def _release(self) -> None: ...

    @abstractmethod
    def _forked(self, mid_run: bool) -> None:
        """In a new child process, `abandon` whatever depends on the parent's threads or GPU."""

    def run(self, start: Floats, goal: Floats, noise: Floats, tasks: Ints | None = None) -> Answer:
        """Plan (queries, O) from noise (queries, samples, T, A). A task of -1 is predicted."""
        if not self.program.once:
            raise InputError("This bundle holds a guide alone: it has no graph that plans.")
        queries, samples = noise.shape[:2]
        scores = np.empty(noise.shape, np.float32)
        has_tasks = "task_logits" in self.program.buffers
        logits = np.empty((queries, len(self.manifest.tasks)), np.float32) if has_tasks else None
        per_pass = max(1, self.max_rows // samples) if self.program.loop else self.max_rows
        per_pass = 1 if self._one_query_a_pass else per_pass
        for first in range(0, queries, per_pass):
            part, count = slice(first, first + per_pass), min(per_pass, queries - first)
            with self._exclusive():
                self._host["start"][:count], self._host["goal"][:count] = start[part], goal[part]
                if "given_task" in self._host:
                    given = -1 if tasks is None else tasks[part, None]
                    self._host["given_task"][:count] = np.arange(len(self.manifest.tasks)) == given
                if self.program.loop:
                    self._sample(noise[part], scores[part])
                else:
                    self._execute(count, count, with_once=True)
                    scores[part] = self._host["scores"][:count, None]
                if logits is not None:
                    logits[part] = self._host["task_logits"][:count]
        return Answer(logits, scores)

    def trace(self, start: Floats, goal: Floats, noise: Floats) -> dict[str, Array]:
        """Plan one query from noise (1, T, A), and return what each graph produced."""
        with self._exclusive():
            self.run(start[None], goal[None], noise[None])
            return {buffer: self._read(buffer) for buffer in self._traced}

    def trace_batches(self, start: Floats, goal: Floats, noise: Floats) -> list[dict[str, Array]]:
        """What these queries produce together, once for each way that a batch can be run."""
        return [{"scores": self.run(start, goal, noise[:, None]).scores[:, 0]}]

    def time_graphs(self, start: Floats, goal: Floats, noise: Floats) -> dict[str, float]:
        """The seconds that one plan spends in each graph, when each call is waited for."""
        seconds: dict[str, float] = dict.fromkeys(self.manifest.pipeline, 0.0)
        with self._exclusive():
            self.run(start[None], goal[None], noise[None])
            for index, call in enumerate(self.program.calls(with_once=True)):
                began = time.perf_counter()
                self._execute_call(index)
                seconds[call.graph] += time.perf_counter() - began
        return seconds

    def apply(self, graph: GraphName, inputs: Floats) -> Floats:
        """Run a side graph on any number of rows. It waits for no plan and no other side graph."""
        if graph not in self._side_locks:
            raise InputError(f"This bundle has no {graph} to run on its own.")
        (source,), (result,) = (spec := self.manifest.graphs[graph]).inputs, spec.outputs
        if inputs.shape[1:] != source.shape[1:]:
            raise InputError(f"The {graph} takes shape {source.shape}, not {inputs.shape}.")
        outputs, size = np.empty(result.sized(len(inputs)), np.float32), self._side_rows(graph)
        for first in range(0, len(inputs), size):
            rows = np.ascontiguousarray(inputs[first : first + size], np.float32)
            with self._exclusive(graph):
                outputs[first : first + size] = self._apply(graph, rows)
        return outputs

    def encode(self, pixels: Floats) -> Floats:
        """Features (inputs, width) of images or clips."""
        return self.apply("encoder", pixels)

    def close(self) -> None:
        """Release everything, once every graph that is running has finished."""
        with ExitStack() as held:
            for lock in (self._lock, *self._side_locks.values()):
                held.enter_context(lock)
            if not self._closed:
                self._closed, self._host = True, {}
                self._release()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _sample(self, noise: Floats, scores: Floats) -> None:
        """Denoise every sample. Passes after the first reuse its classifier and interpolation."""
        for first in range(0, noise.shape[1], self.max_rows):
            part = slice(first, first + self.max_rows)
            queries, samples, *_ = shape = noise[:, part].shape
            rows = queries * samples
            self._host["noise"][:rows].reshape(shape)[:] = noise[:, part]
            self._host["query"][:rows] = np.arange(rows) // samples
            self._execute(queries, rows, with_once=first == 0)
            scores[:, part] = self._host["scores"][:rows].reshape(shape)

    def _make_locks(self) -> None:
        self._lock = threading.RLock()
        self._side_locks = {g: threading.RLock() for g in SIDE_GRAPHS if g in self.manifest.graphs}
        watch_forks(self)

    def after_fork(self) -> None:
        locks = (self._lock, *self._side_locks.values())
        mid_run = not all(lock.acquire(blocking=False) for lock in locks)
        self._make_locks()
        self._forked(mid_run)

    def _check_open(self) -> None:
        if self._closed:
            raise PlanningError("The planner is closed. Load it again with Planner.load.")

    @contextmanager
    def _exclusive(self, side: GraphName | None = None) -> Iterator[None]:
        with self._lock if side is None else self._side_locks[side]:
            self._check_open()
            yield


def abandon(thing: object) -> None:
    """Never destroy `thing`, not even at exit: its destructor would wait for the parent."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))

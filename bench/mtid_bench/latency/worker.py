"""Each contender lives in a process of its own, so its memory and thread pools are its own."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from types import ModuleType
from typing import Any

import numpy as np

from mtid_bench.latency.contenders import Case, Contender, Entry, Job, Ours
from mtid_bench.machine import memory_mb
from mtid_runtime.core.arrays import Floats
from mtid_runtime.errors import BackendError, MtidError, MtidWarning

Queries = tuple[Floats, Floats, Floats]  # start (n, O), goal (n, O), noise (n, T, A)


class Worker:
    """The parent's handle: `call("name", ...)` runs that method of `_Server` in the child."""

    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        others, main = set(multiprocessing.active_children()), sys.modules["__main__"]
        # The child inherits a blocked Ctrl-C, and must not run the caller's script again.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        sys.modules["__main__"] = ModuleType("__main__")
        try:
            self._last = self._pool.submit(_start)
            (self._process,) = set(multiprocessing.active_children()) - others
        finally:
            sys.modules["__main__"] = main
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def call(self, method: str, *arguments: object) -> Any:
        try:
            self._last = self._pool.submit(_call, method, *arguments)
            return self._last.result()
        except BrokenProcessPool:
            self.close()
            raise BackendError(f"Its process ended with status {self._process.exitcode}.") from None

    def close(self) -> None:
        """An idle process exits by itself, so that its libraries release what they hold."""
        if not self._last.done():
            self._process.kill()
        self._pool.shutdown()


class _Server:
    _contender: Contender
    _queries: Queries

    def __init__(self) -> None:
        self._jobs: dict[Case, Job] = {}

    def load(self, entry: Entry, queries: Queries) -> dict[str, Any]:
        """Loading counts up to the first plan, since some contenders compile on first use."""
        make, self._queries = _contender_class(entry), queries
        began = time.perf_counter()
        self._contender = contender = make(entry)
        contender.scores(*(array[0] for array in queries))
        facts = {
            key: getattr(contender, key) for key in ("name", "device", "precision", "weight_bytes")
        }
        return facts | {"load_s": time.perf_counter() - began}

    def scores(self, queries: Queries) -> Floats:
        return np.stack([self._contender.scores(*query) for query in zip(*queries, strict=True)])

    def time(self, case: Case, untimed: int, timed: int) -> list[float]:
        if case not in self._jobs:
            self._jobs[case] = self._contender.job(case, *self._queries)
        return self._jobs[case](untimed + timed)[untimed:]

    def stages(self, case: Case) -> dict[str, float]:
        return self._contender.stages(case, *(array[0] for array in self._queries))

    def memory(self) -> tuple[float, float]:
        return memory_mb()


def _contender_class(entry: Entry) -> Callable[[Entry], Contender]:
    """Imported here, so that a process carries only its own contender's libraries."""
    if entry.kind == "ours":
        return Ours
    if entry.kind in ("eager", "compile"):
        from mtid_bench.latency.torch_peers import TorchPeer

        return TorchPeer
    from mtid_bench.latency.onnx_peers import OnnxPeer

    return OnnxPeer


_server = _Server()


def _start() -> None:
    os.dup2(2, 1)  # whatever a library prints must stay out of a JSON report
    warnings.simplefilter("ignore", MtidWarning)  # made-up frames are off the training scale
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _call(method: str, *arguments: object) -> Any:
    try:
        return getattr(_server, method)(*arguments)
    except MtidError:
        raise
    except Exception as error:  # a peer's own failure, such as a missing C++ compiler
        raise BackendError(f"{type(error).__name__}: {str(error)[:300]}") from None

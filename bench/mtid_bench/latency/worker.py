"""Each contender lives in a process of its own, so its memory and thread pools are its own."""

import socket
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from mtid_bench.latency.contenders import Case, Contender, Entry, Ours
from mtid_bench.machine import memory_mb
from mtid_runtime.arrays import Floats
from mtid_runtime.errors import BackendError, MtidError, MtidWarning

Queries = tuple[Floats, Floats, Floats]  # start (n, O), goal (n, O), noise (n, T, A)


class Worker:
    """The parent's handle: `call("name", ...)` runs that method of `_Server` in the child."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-m", __name__, str(theirs.fileno())]
            # Whatever a library prints must stay out of a JSON report. In its own session, the
            # child does not get the terminal's Ctrl-C; it ends when the connection does.
            self._process = subprocess.Popen(
                command, stdout=2, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self._connection = Connection(ours.detach())

    def call(self, method: str, *arguments: object) -> Any:
        try:
            self._connection.send((method, arguments))
            error, result = self._connection.recv()
        except (EOFError, OSError):
            raise BackendError(f"Its process ended with status {self._process.wait()}.") from None
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self._connection.close()
        try:
            self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class _Server:
    _contender: Contender
    _queries: Queries

    def __init__(self) -> None:
        self._jobs: dict[Case, Callable[[], object]] = {}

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
        seconds = []
        for _ in range(untimed + timed):
            began = time.perf_counter()
            self._jobs[case]()
            seconds.append(time.perf_counter() - began)
        return seconds[untimed:]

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


def _serve(connection: Connection) -> None:
    server = _Server()
    warnings.simplefilter("ignore", MtidWarning)  # made-up frames are off the training scale
    while True:
        reply: tuple[MtidError | None, Any]
        try:
            method, arguments = connection.recv()
        except (EOFError, OSError):
            return
        try:
            reply = None, getattr(server, method)(*arguments)
        except MtidError as error:
            reply = error, None
        except Exception as error:  # a peer's own failure, such as a missing C++ compiler
            reply = BackendError(f"{type(error).__name__}: {str(error)[:300]}"), None
        try:
            connection.send(reply)
        except OSError:
            return


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))

"""Work in a process of its own: its memory and threads are its own, and it may abort or hang."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import IO, Concatenate, Generic, ParamSpec, TypeVar

from mtid_runtime.errors import BackendError, MtidError

Held = TypeVar("Held")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_STANDARD_ERROR = 2
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as m; m._serve(sys.argv[1])"


class Isolated(Generic[Held]):
    """A process that holds a copy of `held`, lives for at most `seconds`, and ends with its parent.

    What it prints goes to `output`, and so stays out of a JSON report.
    """

    def __init__(
        self, held: Held, output: IO[bytes] | int = _STANDARD_ERROR, seconds: float | None = None
    ) -> None:
        self._seconds, self._began, self._busy = seconds, time.monotonic(), False
        self._pipe, theirs = Pipe()
        with theirs:
            handle = theirs.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-X", "faulthandler", "-c", _PROGRAM, str(handle), *sys.path],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[handle],
                start_new_session=True,  # Ctrl-C is for the parent, which then closes this
            )
        self._pipe.send(held)

    def call(
        self,
        function: Callable[Concatenate[Held, Arguments], Result],
        *arguments: Arguments.args,
        **named: Arguments.kwargs,
    ) -> Result:
        """Run `function(held, ...)` there. Whatever goes wrong is raised as an MtidError."""
        self._busy = True
        with suppress(EOFError, OSError):
            self._pipe.send((function, arguments, named))
            if self._pipe.poll(self._seconds_left()):
                result: Result = self._pipe.recv()
                self._busy = False
        if self._busy:
            self.finish()
        if isinstance(result, MtidError):
            raise result
        return result

    def finish(self) -> None:
        """Let the process exit by itself, and raise unless it does so cleanly and in time."""
        self._pipe.close()
        try:
            status = self._process.wait(self._seconds_left())
        except subprocess.TimeoutExpired:
            raise BackendError(f"It was stopped after {self._seconds:.0f} s.") from None
        if status or self._busy:
            raise BackendError(f"Its process ended with status {status}.")

    def close(self) -> None:
        """An idle process exits by itself, so that its libraries release what they hold."""
        with self._process, self._pipe:
            if not self._busy:
                with suppress(BackendError):
                    self.finish()
            self._process.kill()

    def _seconds_left(self) -> float | None:
        if self._seconds is None:
            return None
        return max(0.0, self._began + self._seconds - time.monotonic())


def _serve(handle: str) -> None:
    threading.Thread(target=end_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError), Connection(int(handle)) as pipe:
        held = pipe.recv()
        while True:
            function, arguments, named = pipe.recv()
            try:
                result = function(held, *arguments, **named)
            except MtidError as error:
                result = error
            except Exception as error:  # a library's own failure, such as a missing C++ compiler
                result = BackendError(f"{type(error).__name__}: {str(error)[:300]}")
            pipe.send(result)


def end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # the parent writes nothing, so this returns when it is gone
    os._exit(1)

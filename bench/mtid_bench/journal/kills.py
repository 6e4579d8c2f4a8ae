"""Kill a service on loopback at random moments, and count the acknowledged changes it loses."""

import http.client
import json
import os
import random
import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from threading import Event, Thread
from typing import IO, Any

from mtid_bench.isolation import Isolated, end_with_parent
from mtid_bench.latency.lineup import stored_queries
from mtid_bench.service_load import SERVE_FLAGS, announced_port
from mtid_runtime.bundle import Bundle
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.core.progress import progress
from mtid_runtime.errors import BackendError
from mtid_runtime.planner import Planner

_RUN_STEPS = 7  # after which a robot begins a new run
_LONGEST_LIFE = 0.2  # seconds, from the first change that is acknowledged


def kill_test(
    bundle: Bundle, folder: Path, kills: int, follow: bool = False, seed: int = 0
) -> dict[str, int]:
    """Two robots send changes and ask for routes without a pause, until SIGKILL ends the service.

    With `follow`, the runs of one of them follow the rows that it sends.
    """
    moments, start = random.Random(seed), stored_queries(bundle)[0][0].tolist()
    assert bundle.manifest.guide is not None
    steps = bundle.manifest.guide.steps
    robots = [_Robot("left", steps, start, False), _Robot("right", steps, start, follow)]
    with (
        progress("Killing the service", kills) as advance,
        ThreadPoolExecutor(len(robots)) as pool,
        closing(Isolated(_Service(bundle.root, folder))) as service,
    ):
        port = service.call(_Service.start)
        for _ in range(kills):
            working = Event()
            jobs = [pool.submit(robot.work, port, working) for robot in robots]
            working.wait(60)
            Event().wait(moments.uniform(0, _LONGEST_LIFE))
            service.call(_Service.kill)
            for job in jobs:
                job.result()
            port = service.call(_Service.start)
            for robot in robots:
                robot.check(port)
            advance()
        service.call(_Service.kill)
    return {
        "kills": kills,
        "acknowledged": sum(robot.acknowledged for robot in robots),
        "lost": sum(robot.lost for robot in robots),
        "counted_twice": sum(robot.counted_twice for robot in robots),
    }


class _Service:
    """mtid-serve, forked from a process that has done its imports, so that a restart is quick."""

    _pid: int
    _output: IO[str]

    def __init__(self, bundle: Path, journal: Path) -> None:
        self._bundle, self._journal = bundle, journal

    def start(self) -> int:
        """Returns its port."""
        from mtid.launch import serve
        from mtid_runtime.robot.service.server import TOKEN_VARIABLE

        Planner.load(self._bundle, "onnxruntime", threads=1).close()  # for the back end's imports
        ours, theirs = os.pipe()
        if not (pid := os.fork()):
            try:
                sys.stderr = os.fdopen(theirs, "w", buffering=1)
                os.environ.pop(TOKEN_VARIABLE, None)
                Thread(target=end_with_parent, daemon=True).start()
                sys.argv = ["mtid-serve", str(self._bundle), *SERVE_FLAGS]
                sys.argv += ["--journal", str(self._journal)]
                serve()
            except Exception as error:
                print(repr(error), file=sys.stderr)
            finally:
                os._exit(1)
        os.close(theirs)
        self._pid, self._output = pid, os.fdopen(ours)
        return announced_port(self._output.readline())

    def kill(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        self._output.close()


class _Robot:
    """Its changes are numbered, and the number alone says what each leaves behind."""

    def __init__(self, name: str, steps: tuple[str, ...], start: list[float], follow: bool) -> None:
        self._name, self._steps, self._start, self._follow = name, steps, start, follow
        self.acknowledged = self.lost = self.counted_twice = 0

    def work(self, port: int, working: Event) -> None:
        with closing(_connect(port)) as link, suppress(OSError, http.client.HTTPException):
            while True:
                self._change(link, self.acknowledged)
                self.acknowledged += 1
                working.set()
                if self._follow:
                    row = self._start[: len(self._start) // OBSERVATION_SECONDS]
                    second = {"row": row, "timestamp": self.acknowledged}
                    self._call(link, "POST", "/session/row", second)
                self._call(link, "POST", "/session/route", {"start": self._start})

    def check(self, port: int) -> None:
        """The change under way at the kill may or may not have been kept. Its retry settles it."""
        if not (count := self.acknowledged):
            return
        with closing(_connect(port)) as link:
            run = self._call(link, "GET", "/session")
            done = run.get("done", [])
            believed = run.get("belief", {}).get("done", []) if self._follow else done
            forgotten = Counter(done) - Counter(believed)
            if forgotten or done not in (self._after(count - 1), self._after(count)):
                self.lost += 1
                return
            for _ in range(2):
                retried = self._change(link, count)
            if count % (_RUN_STEPS + 1):  # an id from before the kill, in the same run
                retried = self._change(link, count - 1)
            self.counted_twice += retried != self._after(count)
            self.acknowledged += 1

    def _after(self, number: int) -> list[str]:
        first = number - number % (_RUN_STEPS + 1)
        return [self._steps[n % len(self._steps)] for n in range(first, number + 1)]

    def _change(self, link: http.client.HTTPConnection, number: int) -> object:
        step = self._after(number)[-1]
        if number % (_RUN_STEPS + 1):
            reply = self._call(link, "POST", "/session/done", {"step": step, "id": number})
        else:
            run = {"done": [step], "follow": self._follow, "id": number}
            reply = self._call(link, "PUT", "/session", run)
        if "error" in reply:
            raise BackendError(f"mtid-serve refused a change: {reply['error']}")
        return reply["done"]

    def _call(
        self, link: http.client.HTTPConnection, method: str, path: str, body: object = None
    ) -> dict[str, Any]:
        content = None if body is None else json.dumps(body)
        headers = {"Content-Type": "application/json"}
        link.request(method, f"{path}?session={self._name}", content, headers)
        return dict(json.load(link.getresponse()))


def _connect(port: int) -> http.client.HTTPConnection:
    return http.client.HTTPConnection("127.0.0.1", port, timeout=60)

"""Kill a service on loopback at random moments, and count the acknowledged changes it loses."""

import http.client
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from threading import Event
from typing import Any

from mtid_bench.latency.lineup import stored_queries
from mtid_bench.service_load import serving
from mtid_runtime.bundle import Bundle
from mtid_runtime.core.progress import progress
from mtid_runtime.errors import BackendError

_ROBOTS = 2
_RUN_STEPS = 7  # after which a robot begins a new run
_LONGEST_LIFE = 0.3  # seconds, from the first change that is acknowledged


def kill_test(bundle: Bundle, folder: Path, kills: int, seed: int = 0) -> dict[str, int]:
    """Robots send changes and ask for routes without a pause, until SIGKILL ends the service."""
    moments, start = random.Random(seed), stored_queries(bundle)[0][0].tolist()
    assert bundle.manifest.guide is not None
    robots = [_Robot(f"robot{n}", bundle.manifest.guide.steps, start) for n in range(_ROBOTS)]
    with progress("Killing the service", kills) as advance:
        for life in range(kills + 1):
            with (
                ThreadPoolExecutor(_ROBOTS) as pool,
                serving(bundle.root, "--journal", str(folder)) as (port, server),
            ):
                for robot in robots:
                    robot.check(port)
                if life == kills:
                    break
                working = Event()
                jobs = [pool.submit(robot.work, port, working) for robot in robots]
                working.wait(60)
                Event().wait(moments.uniform(0, _LONGEST_LIFE))
                server.kill()
                for job in jobs:
                    job.result()
            advance()
    return {
        "kills": kills,
        "acknowledged": sum(robot.acknowledged for robot in robots),
        "lost": sum(robot.lost for robot in robots),
        "counted_twice": sum(robot.counted_twice for robot in robots),
    }


class _Robot:
    """Its changes are numbered, and the number alone says what each leaves behind."""

    def __init__(self, name: str, steps: tuple[str, ...], start: list[float]) -> None:
        self._name, self._steps, self._start = name, steps, start
        self.acknowledged = self.lost = self.counted_twice = 0

    def work(self, port: int, working: Event) -> None:
        with closing(_connect(port)) as link, suppress(OSError, http.client.HTTPException):
            while True:
                self._change(link, self.acknowledged)
                self.acknowledged += 1
                working.set()
                self._call(link, "POST", "/session/route", {"start": self._start})

    def check(self, port: int) -> None:
        """The change under way at the kill may or may not have been kept. Its retry settles it."""
        if not (count := self.acknowledged):
            return
        with closing(_connect(port)) as link:
            done = self._call(link, "GET", "/session").get("done")
            if done not in (self._after(count - 1), self._after(count)):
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
            reply = self._call(link, "PUT", "/session", {"done": [step], "id": number})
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

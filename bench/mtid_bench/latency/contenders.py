"""One way to plan, as the timing loop sees it, and our own."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from mtid_bench.latency.camera import LiveCamera, filled
from mtid_bench.timing import Job, Stopwatch, seconds_of, timed
from mtid_runtime.backends.choice import open_backend
from mtid_runtime.bundle import Bundle
from mtid_runtime.bundle.manifest import Manifest
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.core.precisions import Precision
from mtid_runtime.errors import BackendError
from mtid_runtime.planner import Planner
from mtid_runtime.vision.rolling import RollingBuffer

Kind = Literal["ours", "eager", "compile", "plain-onnxruntime", "plain-openvino"]
Question = Literal[
    "plan", "route", "open route", "add", "followed route", "camera", "live", "background"
]


@dataclass(frozen=True)
class Entry:
    """What a worker needs to load a contender. `source` is a peer's checkpoint or plain graphs."""

    kind: Kind
    bundle: Path
    threads: int
    backend: str = "auto"
    precision: str | None = None
    source: Path | None = None
    weight_bytes: int = 0  # that a peer's plan reads in FP32


class Case(NamedTuple):
    batch: int = 1
    samples: int = 1
    question: Question = "plan"

    @property
    def live(self) -> bool:
        return self.question in ("live", "background")

    def describe(self, manifest: Manifest) -> str:
        """What follows the contender's name in a row."""
        answer = "route" if "guide" in manifest.graphs else "plan"
        words = {
            "plan": "",
            "route": f", route of {manifest.horizon} steps",
            "open route": ", route of open length",
            "add": ", follower's add",
            "followed route": ", follower's route",
            "camera": ", camera to plan",
            "live": f", live camera to {answer}",
            "background": f", live camera to {answer}, background",
        }[self.question]
        if self.batch > 1:
            words += f", batch {self.batch}"
        return f"{words}, {self.samples} samples" if self.samples > 1 else words


def further_cases(manifest: Manifest) -> list[Case]:
    """What a bundle's guide, follower and encoder let it do besides plan."""
    questions: list[Question] = ["route", "open route"] if "guide" in manifest.graphs else []
    if manifest.follower is not None:
        questions += ["add", "followed route"]
    if manifest.encoder is not None:
        questions += ["camera", "live", "background"]
    return [Case(question=question) for question in questions]


class Contender(ABC):
    name: str
    device: str
    precision: Precision
    weight_bytes: int  # read by one plan

    @abstractmethod
    def scores(self, start: Floats, goal: Floats, noise: Floats) -> Floats:
        """Plan one query, (O,), from its noise, (T, A)."""

    @abstractmethod
    def stages(self, case: Case, start: Floats, goal: Floats, noise: Floats) -> dict[str, float]:
        """The seconds that one plan spends in each stage."""

    def job(self, case: Case, start: Floats, goal: Floats, noise: Floats) -> Job:
        """What to time, given queries (n, O) and noise (n, T, A)."""
        return timed(lambda: self.scores(start[0], goal[0], noise[0]))


class Ours(Contender):
    """Timed through the public API, input checks and decoding included."""

    def __init__(self, entry: Entry) -> None:
        bundle = Bundle.open(entry.bundle)
        self._backend = backend = open_backend(
            bundle, entry.backend, entry.precision, entry.threads
        )
        self._planner = Planner(backend, bundle.read_follower())
        self.name = f"mtid {backend.name} {backend.precision}"
        self.device, self.precision = backend.device, backend.precision
        self.weight_bytes = bundle.manifest.weight_bytes(backend.precision)
        self._watch = Stopwatch()

    def scores(self, start: Floats, goal: Floats, noise: Floats) -> Floats:
        return self._planner.plan(start, goal, noise=noise).scores

    def job(self, case: Case, start: Floats, goal: Floats, noise: Floats) -> Job:
        planner = self._planner
        if case.question in ("route", "open route"):
            queries = itertools.cycle(zip(start, goal, strict=True))  # a search's time varies
            if case.question == "open route":
                return timed(lambda: planner.route(next(queries)[0]))
            return timed(lambda: planner.route(*next(queries), length=planner.manifest.horizon))
        if case.question in ("add", "followed route"):
            return self._follower_job(case, start)
        if case.question != "plan":
            return self._camera_job(case)
        if case.batch == 1:
            return timed(lambda: planner.plan(start[0], goal[0], samples=case.samples))
        rows = np.arange(case.batch) % len(start)
        starts, goals = start[rows], goal[rows]
        return timed(lambda: planner.plan_batch(starts, goals, samples=case.samples))

    def stages(self, case: Case, start: Floats, goal: Floats, noise: Floats) -> dict[str, float]:
        seconds = {}
        if case.question == "camera":
            buffer, self._watch = self._full_buffer(), Stopwatch()
            whole, encoder = seconds_of(buffer.observation), self._watch.seconds["encoder"]
            seconds = {"preprocessing": whole - encoder, "encoder": encoder}
        if self._planner.manifest.pipeline:
            return seconds | self._backend.time_graphs(start, goal, noise[None])
        whole = seconds_of(lambda: self._planner.plan(start, goal))
        guide = seconds_of(lambda: self._backend.apply("guide", np.stack([start, goal])))
        return seconds | {"guide": guide, "search": max(0.0, whole - guide)}

    def _follower_job(self, case: Case, starts: Floats) -> Job:
        """With no task given. Only familiar rows are fed, since others would cost far less."""
        follower = self._planner.follower()
        seconds = starts.reshape(len(starts) * OBSERVATION_SECONDS, -1)
        if not (familiar := [row for row in seconds if follower.add(row).familiar]):
            raise BackendError(
                "The follower finds all of the bundle's stored queries unfamiliar, so it cannot "
                "be timed. Fit the guide again with `mtid guide`."
            )
        rows = itertools.cycle(familiar)
        if case.question == "add":
            return timed(lambda: follower.add(next(rows)))

        def route() -> float:
            follower.add(next(rows))
            return seconds_of(follower.route)

        return lambda count: [route() for _ in range(count)]

    def _camera_job(self, case: Case) -> Job:
        """The goal is encoded beforehand. For "camera", the buffer has encoded nothing."""
        planner = self._planner
        plan = partial(planner.plan, goal=self._full_buffer().observation())
        if case.live:
            buffer = self._full_buffer(background=case.question == "background")
            ask = planner.route if "guide" in planner.manifest.graphs else plan
            return LiveCamera(buffer, ask).waits

        def once() -> float:
            buffer = self._full_buffer()
            return seconds_of(lambda: plan(buffer.observation()))

        return lambda count: [once() for _ in range(count)]

    def _full_buffer(self, background: bool = False) -> RollingBuffer:
        """Only the time counts, so the frames need be neither fresh nor fit for the model."""
        encoder = self._planner.manifest.encoder
        assert encoder is not None
        spec = encoder.preprocessing
        buffer = RollingBuffer(
            spec, self._timed_encode, background=background, max_age=None, noiseless=True
        )
        return filled(buffer, spec.frames_per_second)

    def _timed_encode(self, pixels: Floats) -> Floats:
        with self._watch.stage("encoder"):
            return self._backend.encode(pixels)

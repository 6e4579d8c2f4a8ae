"""Replay videos as a robot would meet them: at every boundary, ask what is left to do."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mtid.data.dataset import Dataset
from mtid.data.windows import observe
from mtid.guide.examples import boundary_rows
from mtid.guide.model import Guide
from mtid_runtime.core.progress import progress
from mtid_runtime.routing.route import Route
from mtid_runtime.routing.scoring import Query


@dataclass(frozen=True)
class LoopScores:
    """In percent. All but `finished_at_end` are means over the boundaries that a step follows."""

    next_step: float
    edit_score: float  # of the route against all the remaining steps
    finished_at_end: float  # of the videos
    finished_early: float
    next_confidence: float
    route_right: float
    route_confidence: float


@dataclass(frozen=True)
class ClosedLoop:
    boundaries: int
    videos: int
    familiar: float  # percent of the observations
    guide: LoopScores
    done_alone: LoopScores  # the same guide without the observation, and with weights of its own


def replay(guide: Guide, dataset: Dataset) -> ClosedLoop:
    """Ask before each step of each test video and after its last, with the true steps as `done`.

    There is no goal and no task. The dataset must have the guide's ids.
    """
    dataset.require("test")
    router, videos = guide.router, len(dataset.usable["test"])
    seeing, blind, rests = [], [], []
    with progress("Replaying videos", videos) as advance:
        for video in dataset.read_videos("test"):
            steps = [step.id for step in video.steps]
            starts = observe(video.features, boundary_rows(video, dataset.window)[0])
            for index, values in enumerate(guide.evidence(starts)):
                seeing.append(router.answer(Query(router.read(values), done=steps[:index]), top=1))
                blind.append(router.answer(Query(None, done=steps[:index]), top=1))
                rests.append(steps[index:])
            advance()
    familiar = _percent([route.familiar for route in seeing])
    scores = _score(seeing, rests), _score(blind, rests)
    return ClosedLoop(len(rests) - videos, videos, familiar, *scores)


def edit_score(first: Sequence[int], second: Sequence[int]) -> float:
    """One minus the Levenshtein distance over the longer length, from 0 to 1."""
    distances = list(range(len(second) + 1))
    for i, a in enumerate(first, 1):
        above, distances = distances, [i]
        for j, b in enumerate(second):
            distances.append(min(above[j] + (a != b), above[j + 1] + 1, distances[j] + 1))
    return 1 - distances[-1] / max(len(first), len(second), 1)


def _score(routes: list[Route], rests: list[list[int]]) -> LoopScores:
    pairs = list(zip(routes, rests, strict=True))
    going = [(route, rest) for route, rest in pairs if rest]
    return LoopScores(
        next_step=_percent([route.step_ids[:1] == rest[:1] for route, rest in going]),
        edit_score=_percent([edit_score(route.step_ids, rest) for route, rest in going]),
        finished_at_end=_percent([route.finished for route, rest in pairs if not rest]),
        finished_early=_percent([route.finished for route, _ in going]),
        next_confidence=_percent([route.next_confidence for route, _ in going]),
        route_right=_percent([route.step_ids == rest for route, rest in going]),
        route_confidence=_percent([route.confidence for route, _ in going]),
    )


def _percent(values: Sequence[float]) -> float:
    return 100 * float(np.mean(values))

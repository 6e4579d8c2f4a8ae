"""The errors of an evaluation by task, by step and by video."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtid.evaluation.metrics import Scores, score
from mtid.evaluation.predictions import Plans, Predictions
from mtid_runtime.core.arrays import Array, Ints


@dataclass(frozen=True)
class TaskErrors:
    """Figures are in percent, and None for what the model lacks."""

    task: int
    videos: int
    windows: int
    scores: Scores
    recognised: float | None
    guide_sr: float | None


@dataclass(frozen=True)
class StepErrors:
    """Counts are of positions in the test windows."""

    step: int
    due: int
    planned: int
    right: int
    instead: int | None  # the step most often planned in its place


class Confusion(NamedTuple):
    true: int
    planned: int
    times: int


@dataclass(frozen=True)
class Moment:
    """A step of a video, and what most of the windows that hold it have in its place."""

    step: int
    start: float
    end: float
    planned: list[int]  # by each of the lanes


@dataclass(frozen=True)
class VideoErrors:
    name: str
    task: int
    sr: float
    moments: list[Moment]


def lanes(predictions: Predictions) -> dict[str, Plans]:
    """Whose plans a timeline shows."""
    if predictions.routes is None:
        return {"Planner": predictions.plans}
    if predictions.routes.plans is predictions.plans:
        return {"Guide": predictions.plans}
    return {"Planner": predictions.plans, "Guide": predictions.routes.plans}


def by_task(predictions: Predictions) -> list[TaskErrors]:
    """The tasks with test windows, the worst first."""
    test, plans = predictions.test, predictions.plans
    recognised = None if plans.tasks is None else plans.tasks == test.task
    guide = lanes(predictions).get("Guide", plans)
    guide_right = None if guide is plans else predictions.right(guide)

    def percent(right: Array | None, rows: Ints) -> float | None:
        return None if right is None else 100 * float(right[rows].mean())

    tasks = [
        TaskErrors(
            task,
            len(set(test.video[rows])),
            len(rows),
            score(plans.steps[rows], test.steps[rows]),
            percent(recognised, rows),
            percent(guide_right, rows),
        )
        for task, rows in _groups(test.task).items()
    ]
    return sorted(tasks, key=lambda task: (task.scores.sr, task.scores.macc))


def confusions(predictions: Predictions) -> list[Confusion]:
    """Each wrong pair of a true and a planned step, the most frequent first."""
    true, planned = predictions.test.steps, predictions.plans.steps
    wrong = true != planned
    pairs = Counter(zip(true[wrong].tolist(), planned[wrong].tolist(), strict=True))
    return [Confusion(*pair, times) for pair, times in pairs.most_common()]


def by_step(predictions: Predictions) -> list[StepErrors]:
    """The steps that were due or planned, the most often missed first."""
    true, plans = predictions.test.steps, predictions.plans.steps
    due, planned, right = (Counter(x.ravel().tolist()) for x in (true, plans, true[true == plans]))
    instead = {pair.true: pair.planned for pair in reversed(confusions(predictions))}
    steps = [StepErrors(s, due[s], planned[s], right[s], instead.get(s)) for s in due | planned]
    return sorted(steps, key=lambda step: (step.right - step.due, -step.due, step.step))


def by_video(predictions: Predictions) -> Iterator[VideoErrors]:
    dataset, horizon = predictions.dataset, predictions.problem.horizon
    rows_of = {dataset.videos[i]: rows for i, rows in _groups(predictions.test.video).items()}
    right = predictions.right(predictions.plans)
    for video in dataset.read_videos("test"):
        rows = rows_of[video.name]
        padding = max(0, horizon - len(video.steps))  # a benchmark repeats a short video's first
        votes = [_votes(plans.steps[rows], padding) for plans in lanes(predictions).values()]
        moments = [
            Moment(step.id, step.start, step.end, planned)
            for step, *planned in zip(video.steps, *votes, strict=True)
        ]
        yield VideoErrors(video.name, video.task, 100 * float(right[rows].mean()), moments)


def _votes(plans: Ints, padding: int) -> list[int]:
    """For each step of a video, the most frequent answer of its overlapping windows (n, T)."""
    answers = defaultdict[int, Counter[int]](Counter)
    for first, plan in enumerate(plans.tolist()):
        for position, step in enumerate(plan, first - padding):
            answers[max(position, 0)][step] += 1
    return [counts.most_common(1)[0][0] for counts in answers.values()]


def _groups(ids: Ints) -> dict[int, Ints]:
    """The rows that hold each id, in order."""
    order = np.argsort(ids, kind="stable")
    found, firsts = np.unique(ids[order], return_index=True)
    return dict(zip(found.tolist(), np.split(order, firsts[1:]), strict=True))

"""Every feature that a guide can weigh, by name. Fitting and scoring both read these tables.

A stored guide names the features of its terms, so a feature's name and value are part of the
format. One that new guides leave out stays here for those that have it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from mtid_runtime.core.arrays import Floats, Ints
from mtid_runtime.routing.evidence import STEP_SCORES, Evidence
from mtid_runtime.routing.order import Order, Progress

T = TypeVar("T")
Features = dict[str, Callable[[T], Floats | float]]


@dataclass(frozen=True)
class OrderFeature(Generic[T]):
    """What speaks for each slot as the next step, (H, S). A new entry is all that one needs."""

    prior: float | None  # the weight that a fit starts from; with None, new guides leave it out
    value: Callable[[Order, T], Floats]


# These depend on the latest steps alone, (H,) contexts, so they are weighed once, in advance.
# Each "how often" is a log probability.
OF_CONTEXT: dict[str, OrderFeature[Ints]] = {
    # How often it followed the longest run of latest steps that training saw.
    "longest context": OrderFeature(0.5, lambda order, at: order.followed[at]),
    # How often it followed the last two steps.
    "last two": OrderFeature(0.0, lambda order, at: order.followed[order.last_two[at]]),
    # How often it followed the last step.
    "last": OrderFeature(0.0, lambda order, at: order.followed[order.last[at]]),
    # How often it came within five steps after the last one.
    "ahead": OrderFeature(0.3, lambda order, at: order.ahead[order.last[at]]),
    # How often it came within five steps before the last one.
    "behind": OrderFeature(0.0, lambda order, at: order.behind[order.last[at]]),
    # Its share of all the task's steps.
    "frequency": OrderFeature(0.0, lambda order, at: order.followed[order.task_of[at]]),
    # How often it followed the last step in the videos of all tasks.
    "last in any task": OrderFeature(None, lambda order, at: order.anywhere[order.last[at]]),
    # A constant, for a term of the end alone.
    "bias": OrderFeature(None, lambda order, at: np.ones_like(order.followed[at])),
}
# These depend on the whole history, and are computed at every depth of a search.
OF_PROGRESS: dict[str, OrderFeature[Progress]] = {
    # How many of the steps that usually precede it are not done.
    "missing": OrderFeature(-0.125, lambda _, now: now.missing),
    # The same, with the first counting most.
    "log missing": OrderFeature(-0.6, lambda _, now: np.log(now.missing + 0.25)),
    # How many of the steps that it usually precedes are done, with the first counting most.
    "log passed": OrderFeature(-0.4, lambda _, now: np.log(now.passed + 0.25)),
    # The same, with all counting alike.
    "passed": OrderFeature(0.0, lambda _, now: now.passed),
    # How often a video that has had it this many times has it once more.
    "again": OrderFeature(0.8, Order.log_repeats),
    # The probability that it has not been done.
    "undone": OrderFeature(0.5, lambda _, now: now.undone),
}


def _score(name: str) -> Callable[[Evidence], Floats]:
    return lambda seen: seen.steps[name]


# What an observation says of each step, (A + 1,). `evidence.py` has the meanings.
OF_OBSERVATION: Features[Evidence] = {name: _score(name) for name in STEP_SCORES}


class Scene(NamedTuple):
    order: Order
    history: Floats  # (C,), the log probability of `done` under each task
    start: Evidence
    goal: Evidence  # the start again, if no goal is seen


def _best(order: Order, scores: Floats) -> Floats:
    return np.asarray((scores[order.step_ids] * order.is_step).max(axis=1))


def _soft_best(order: Order, scores: Floats) -> Floats:
    return np.asarray(np.log((np.exp(3 * scores)[order.step_ids] * order.frequency).sum(1)) / 3)


def _by_sight(end: str, seen: Callable[[Scene], Evidence]) -> Features[Scene]:
    return {
        # The network's two scores of the task.
        f"{end} task": lambda s: seen(s).task,
        f"{end} like task": lambda s: seen(s).like_task,
        # The best score among the task's steps.
        f"{end} best next": lambda s: _best(s.order, seen(s).steps["next"]),
        f"{end} best just done": lambda s: _best(s.order, seen(s).steps["just done"]),
        # A soft maximum of their cosines, in which frequent steps count more.
        f"{end} like next": lambda s: _soft_best(s.order, seen(s).steps["like next"]),
        f"{end} like just done": lambda s: _soft_best(s.order, seen(s).steps["like just done"]),
    }


# What speaks for each task, (C,).
OF_TASK: Features[Scene] = {
    "videos": lambda scene: np.log(scene.order.videos + 1.0),  # how common it was in training
    "history": lambda scene: scene.history,
    **_by_sight("start", lambda scene: scene.start),
    **_by_sight("goal", lambda scene: scene.goal),
}


class Stop(NamedTuple):
    """Reasons to think that a goal is reached, or that it is the end of the task."""

    seen: Evidence
    step: int | None  # that `seen` should then show just done; -1 is the end, None no step
    usually_over: float = 0.0  # the probability, by order, that the goal precedes the next step
    start: Evidence | None = None  # if `seen` is a goal


def _just_done(name: str, against_best: bool = False) -> Callable[[Stop], float]:
    def value(stop: Stop) -> float:
        scores = stop.seen.steps[name]
        best = scores.max() if against_best else 0
        return 0.0 if stop.step is None else float(scores[stop.step] - best)

    return value


def _apart(stop: Stop) -> float:
    return math.log(1.001 - min(1, float((stop.start or stop.seen).sketch @ stop.seen.sketch)))


def _alike(stop: Stop) -> float:
    ends = stop.start or stop.seen, stop.seen
    now, wanted = (np.maximum(end.steps["just done"][:-1], 1e-3) for end in ends)
    return 4 * float(now @ wanted / np.sqrt((now @ now) * (wanted @ wanted)))


OF_STOP: Features[Stop] = {
    "bias": lambda _: 1.0,
    # The logit that a goal is over by the next step, going by order.
    "usually over": lambda stop: math.log((stop.usually_over + 0.01) / (1.01 - stop.usually_over)),
    # Whether the observation shows the step just done.
    "just done": _just_done("just done"),
    "log just done": _just_done("log just done"),
    "like just done": _just_done("like just done", against_best=True),
    "any done": lambda stop: float(stop.step is not None),  # whether there is such a step
    "apart": _apart,  # how unlike the start and the goal look
    "alike": _alike,  # whether they show the same steps just done
}


class Chances(NamedTuple):
    """What the search makes of a route, before calibration."""

    whole: float  # the probability of all of it
    first: float  # of its first step
    first_alone: float  # of that step, whatever the goal
    length: int
    videos: int  # of its task


def _logit(chance: float) -> float:
    chance = min(max(chance, 1e-12), 0.999)
    return math.log(chance / (1 - chance))


OF_CHANCES: Features[Chances] = {
    "bias": lambda _: 1.0,
    "whole": lambda route: _logit(route.whole),
    "first": lambda route: _logit(route.first),
    "first alone": lambda route: _logit(route.first_alone),
    "length": lambda route: math.log(max(1, route.length)),
    "few videos": lambda route: 1 / route.videos,
}

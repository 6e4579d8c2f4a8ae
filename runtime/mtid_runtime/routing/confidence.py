"""Rank what the search found, and calibrate the probabilities that it is right."""

import math
from typing import NamedTuple

from mtid_runtime.routing.features import Chances
from mtid_runtime.routing.posing import Posed, to_the_end
from mtid_runtime.routing.scoring import Mode, Query, Scoring, sigmoid
from mtid_runtime.routing.search import Result, search

# The calibration sees only the boundaries between steps. A robot also asks in the twenty or so
# seconds of each step, and with no history nothing speaks against one that resembles the end.
_DOUBT_OF_AN_UNPROVEN_END = math.log(20)


class Candidate(NamedTuple):
    steps: tuple[int, ...]
    task: int
    chances: Chances
    possible: float  # the probability that the true task is among those searched


def candidates(posed: Posed, query: Query, top: int) -> tuple[list[Candidate], Result]:
    """The best routes, the winner first. There is at least one."""
    question, _, reached = posed
    result = search(question, max(top, 3))  # so that a smaller `top` changes no probability
    if not result.routes and reached <= 0.5:  # no step is left that could show the goal
        return candidates(to_the_end(posed, query), query, top)
    aimless = query.goal is None or question.arrival is None
    total = 1.0 if aimless else max(result.total, 1e-300)

    def candidate(steps: tuple[int, ...], task: int, *chances: float) -> Candidate:
        whole, first, first_alone = chances
        found = Chances(whole, first, first_alone, len(steps), question.order.videos[task])
        return Candidate(steps, task, found, question.tasks_left)

    ranked = []
    for route in result.routes:
        step = route.steps[0] if route.steps else -1
        alone = result.first[step]
        first = alone if aimless else result.positions[0, step] / total
        chances = ((1 - reached) * chance for chance in (route.weight / total, first, alone))
        ranked.append(candidate(route.steps, route.task, *chances))
    if reached > 0:
        likelier = sum((1 - reached) * route.weight / total > reached for route in result.routes)
        empty = candidate((), int(question.task_scores.argmax()), reached, reached, reached)
        ranked.insert(0 if reached > 0.5 else max(1, likelier), empty)
    return ranked[:top], result


def confidences(scoring: Scoring, mode: Mode, ranked: list[Candidate]) -> tuple[list[float], float]:
    """The confidence in each route, and in the winner's first step.

    They are made to agree: no route is surer than its first step or than a better route, and
    together they never pass 1.
    """
    routes: list[float] = []
    of_first, of_whole = scoring.next_confidence[mode], scoring.route_confidence[mode]
    one_picture = mode.history == "unknown" and mode.goal != "seen"
    doubt = _DOUBT_OF_AN_UNPROVEN_END if one_picture else 0.0
    firsts = [
        one.possible * sigmoid(of_first(one.chances) - (0.0 if one.steps else doubt))
        for one in ranked
    ]
    for one, first in zip(ranked, firsts, strict=True):
        whole = one.possible * sigmoid(of_whole(one.chances))
        if judged_by_its_first_step(mode, one.steps):
            whole = first
        routes.append(max(0.0, min(whole, first, 1 - sum(routes), *routes[-1:])))
    return routes, firsts[0]


def judged_by_its_first_step(mode: Mode, steps: tuple[int, ...]) -> bool:
    """Whether a route is right exactly if its first step, or "finished", is."""
    return len(steps) == (0 if mode.length == "open" else 1)

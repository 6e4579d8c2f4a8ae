"""Rank what the search found, and calibrate the probabilities that it is right."""

import dataclasses
from typing import NamedTuple

import numpy as np

from mtid_runtime.routing.features import Chances
from mtid_runtime.routing.scoring import Mode, Query, Scoring, sigmoid
from mtid_runtime.routing.search import Result, search


class Candidate(NamedTuple):
    steps: tuple[int, ...]
    task: int
    chances: Chances
    possible: float  # the probability that `avoid` has not ruled out the true task


def candidates(scoring: Scoring, query: Query, top: int) -> tuple[list[Candidate], Result] | None:
    """The best routes, the winner first; None if no task allows the query."""
    question = free = scoring.question(query)
    if query.avoid and query.goal is not None and query.length is None:
        # A goal that is reached needs no step, so it does not matter which are avoided.
        free = scoring.question(dataclasses.replace(query, avoid=()))
    reached = scoring.reached(query, free) if free.task_scores.max() > -np.inf else 0.0
    if question.task_scores.max() == -np.inf and reached <= 0.5:
        return None
    result = search(question, max(top, 3))  # so that a smaller `top` changes no probability
    total = 1.0 if query.goal is None else max(result.total, 1e-300)

    def candidate(steps: tuple[int, ...], task: int, *chances: float) -> Candidate:
        whole, first, first_alone = chances
        found = Chances(whole, first, first_alone, len(steps), scoring.order.videos[task])
        return Candidate(steps, task, found, question.tasks_left)

    ranked = []
    for route in result.routes:
        step = route.steps[0] if route.steps else -1
        alone = result.first[step]
        first = alone if query.goal is None else result.positions[0, step] / total
        chances = ((1 - reached) * chance for chance in (route.weight / total, first, alone))
        ranked.append(candidate(route.steps, route.task, *chances))
    if reached > 0:
        likelier = sum((1 - reached) * route.weight / total > reached for route in result.routes)
        empty = candidate((), int(free.task_scores.argmax()), reached, reached, reached)
        ranked.insert(0 if reached > 0.5 else max(1, likelier), empty._replace(possible=1.0))
    return ranked[:top], result


def confidences(scoring: Scoring, mode: Mode, ranked: list[Candidate]) -> tuple[list[float], float]:
    """The confidence in each route, and in the winner's first step.

    They are made to agree: no route is surer than its first step or than a better route, and
    together they never pass 1.
    """
    routes: list[float] = []
    of_first, of_whole = scoring.next_confidence[mode], scoring.route_confidence[mode]
    firsts = [one.possible * sigmoid(of_first(one.chances)) for one in ranked]
    for one, first in zip(ranked, firsts, strict=True):
        whole = one.possible * sigmoid(of_whole(one.chances))
        if judged_by_its_first_step(mode, one.steps):
            whole = first
        routes.append(max(0.0, min(whole, first, 1 - sum(routes), *routes[-1:])))
    return routes, firsts[0]


def judged_by_its_first_step(mode: Mode, steps: tuple[int, ...]) -> bool:
    """Whether a route is right exactly if its first step, or "finished", is."""
    return len(steps) == (0 if mode.length == "open" else 1)

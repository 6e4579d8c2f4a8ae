"""A route from an estimate: under the likeliest history, and with the doubt about that one."""

from dataclasses import replace

import numpy as np

from mtid_runtime.following.estimate import Estimate
from mtid_runtime.following.trust import Chance, calibrated
from mtid_runtime.routing.route import Route
from mtid_runtime.routing.router import Router
from mtid_runtime.routing.scoring import Query

_PREFERENCE = 3.0  # of the next steps of all likely histories, beside those of the likeliest
_GOAL_REACHED_ANYWAY = 0.5


def route_from(estimate: Estimate, query: Query, top: int, router: Router) -> Route:
    """The query's own `task` and `done` are not used."""
    query = replace(query, task=estimate.task, done=estimate.done_without(query.avoid))
    first, calibration = _first(estimate, query, router), estimate.calibration
    exact = calibrated(calibration.state, estimate.state_chance()) * estimate.fresh
    upcoming = np.log(estimate.upcoming + 1e-3)
    prefer = _PREFERENCE * (1 - exact) * (upcoming - upcoming.max())
    route = router.answer(replace(query, first=first, prefer=prefer), top)
    if not route.next_confidence:  # nothing can be done, or the goal is unfamiliar
        return route
    if first is not None:
        return _scaled(route, exact, estimate.confidence)

    # Either the history is as believed, or the answer is right all the same.
    chances = estimate.first_chances()
    if route.finished:
        over = calibrated(calibration.over, Chance(float(chances[-1]), True))
        anyway = estimate.least_done * (over if query.goal is None else _GOAL_REACHED_ANYWAY)
    else:
        anyway = calibrated(calibration.first, Chance(float(chances[route.step_ids[0]]), True))
    sure = exact * route.next_confidence + (1 - exact) * estimate.fresh * anyway
    return _scaled(route, np.inf if route.finished else exact, sure)


def without_confidence(route: Route, familiar: bool) -> Route:
    return replace(_scaled(route, 0.0, 0.0), finished=False, familiar=familiar and route.familiar)


def _first(estimate: Estimate, query: Query, router: Router) -> int | None:
    """The step under way, unless the query rules it out."""
    step = estimate.current
    if step is None or step in (*query.avoid, *query.skip):
        return None
    if query.avoid and estimate.begun is None:
        return None if router.knowledge.steps[step] in router.answer(query, 1).blocked else step
    return step if estimate.chains.order.slots[estimate.task, step] else None


def _scaled(route: Route, share: float, next_confidence: float) -> Route:
    """The route with a share of its confidence, and never more than that in its first step."""
    share = min(share, next_confidence / max(route.confidence, 1e-9))
    best, *others = route.alternatives
    best = replace(best, confidence=min(share * route.confidence, next_confidence))
    left = min(share, 1, (1 - best.confidence) / max(1 - route.confidence, 1e-9))
    others = [replace(one, confidence=left * one.confidence) for one in others]
    return replace(
        route,
        confidence=best.confidence,
        next_confidence=next_confidence,
        alternatives=[best, *others],
    )

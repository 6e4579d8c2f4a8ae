"""The search for the best routes.

A route's score is its task's, plus a gain for each step, plus bonuses for how it ends. No gain
or bonus is positive, so a prefix bounds all routes that begin with it. The search extends all
prefixes a step at a time, and drops those that cannot beat the routes found. It is exact unless
more than `width` remain; then it keeps the best, and reports whether a dropped one could have won.
A prefix is only extended by the steps that the task graph's rules allow it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mtid_runtime.core.arrays import Floats, Ints
from mtid_runtime.core.limits import MAX_LENGTH
from mtid_runtime.routing.order import END, Order, Progress
from mtid_runtime.routing.rules import Rules, Standing

# The likeliest route of open length is too short, since every step costs probability. Its gains
# come from sharpened probabilities, in which the best step costs little and the others as before.
SHARPNESS = 4.0
_SHARPENING = np.array([1, SHARPNESS], np.float32)[:, None, None]  # of probabilities, and of gains
_NARROW, _WIDE = 32, 512  # prefixes
_MARGIN = 2.0  # routes this far behind the last one wanted still count towards probabilities


@dataclass(frozen=True)
class Question:
    """With `length`, routes have that many steps; without, up to `longest`.

    A route may stop at a step for its `arrival` bonus, or with the end of the task for that gain
    and the `closing` bonus of its last step (of slot 0, if it is empty). None forbids either.
    The last steps of a route of fixed length also get their `approach` bonuses. If no route
    can arrive, one that reaches `longest` is cut there.
    """

    order: Order
    start: Progress  # of every task
    task_scores: Floats  # (C,), minus infinity for a task that is ruled out
    logits: Callable[[Progress, int], Floats]  # (H, S), of the step at a depth
    advance: Callable[[Progress, Ints, Ints, int], Progress]
    length: int | None
    arrival: Floats | None  # (C, S)
    closing: Floats | None  # (C, S)
    stops_on_arrival: bool = False
    approach: Mapping[int, Floats] = field(default_factory=dict)  # (C, S), by the steps to come
    tasks_left: float = 1.0  # the probability that the scene shows a task that is not ruled out
    longest: int = MAX_LENGTH
    rules: Rules | None = None


class Found(NamedTuple):
    steps: tuple[int, ...]
    task: int
    score: float
    weight: float  # its probability times the exponential of its bonus, summed over tasks


class Result(NamedTuple):
    routes: list[Found]  # distinct, the best first
    total: float  # the weight of all routes that the search met
    positions: Floats  # (length or 1, A + 1), that weight by the step at each position
    first: Floats  # (A + 1,), the probability of each first step, whatever the bonuses
    exact: bool


class _Routes(NamedTuple):
    """Routes, or prefixes, of one length."""

    steps: Ints  # (n, length)
    task: Ints
    score: Floats
    log_weight: Floats


def search(question: Question, top: int, width: int | None = None) -> Result:
    """The `top` best distinct routes. A route that several tasks share has the best one's score.

    Without `width`, the beam is narrow. A fixed length forces unlikely steps that such a beam
    drops, so there a wide one follows if the first result is not exact.
    """
    if width is None:
        narrow = max(_NARROW, 2 * top, _WIDE // (question.length or MAX_LENGTH))
        result = search(question, top, narrow)
        return result if result.exact or not question.length else search(question, top, _WIDE)

    order, length, ids = question.order, question.length, question.order.slots.shape[1]
    rows = np.flatnonzero(question.task_scores > -np.inf)
    progress, rules = question.start.take(rows), question.rules
    standing = rules.start.take(rows) if rules else None
    scores, last = question.task_scores[rows], np.full(len(rows), END)
    live = _Routes(np.empty((len(rows), 0), np.intp), rows, scores, scores)
    best, dropped = _Best(top), -np.inf
    first: Floats = np.zeros(ids)
    positions: Floats = np.zeros((length or 1, ids))

    for depth in range(length or question.longest + 1):
        if depth == question.longest and question.arrival is None:
            best.add(live)
            break
        log_odds, gains = next_gains(question, progress, standing, depth)
        scores, log_weights = live.score[:, None] + gains, live.log_weight[:, None] + log_odds
        if depth == 0:
            first += np.bincount(order.step_ids[rows].ravel(), np.exp(log_weights).ravel(), ids)
        if question.closing is not None:
            bonus = question.closing[live.task, last]
            ends = scores[:, END] + bonus, log_weights[:, END] + bonus
            best.add(_Routes(live.steps, live.task, *ends))
        if depth == question.longest:
            break
        scores[:, END] = log_weights[:, END] = -np.inf

        if length and length - depth - 1 in question.approach:
            bonus = question.approach[length - depth - 1][live.task]
            scores, log_weights = scores + bonus, log_weights + bonus
        if question.arrival is not None and length in (None, depth + 1):
            bonus = question.arrival[live.task]
            arrived, arrived_weights = scores + bonus, log_weights + bonus
            chosen = _choose(arrived, -np.inf, max(width, top * len(rows)))
            best.add(_extend(order, live, *chosen[:2], arrived, arrived_weights))
            if length:
                positions = _by_position(order, live, np.exp(arrived_weights))
                break
            if question.stops_on_arrival:
                scores[bonus > -np.inf] = -np.inf

        parents, last, lost = _choose(scores, best.floor - _MARGIN, width)
        dropped = max(dropped, lost)
        if not len(parents):
            break
        live = _extend(order, live, parents, last, scores, log_weights)
        progress = question.advance(progress, parents, last, depth)
        if rules and standing:
            standing = rules.advance(standing, parents, last, depth)

    if length is None:
        positions[0] = best.weight_by_first_step(ids)
    return Result(best.routes(), float(positions[0].sum()), positions, first, dropped <= best.floor)


def next_gains(
    question: Question, progress: Progress, standing: Standing | None, depth: int
) -> tuple[Floats, Floats]:
    """The log probability of each slot, and what taking it adds to a route's score."""
    logits = question.logits(progress, depth)
    if question.rules and standing:
        expected, allowed, useful = question.rules.weigh(logits, standing, depth)
        both = normalised(np.array([expected, allowed]), None if question.length else _SHARPENING)
        log_odds, gains = np.where(useful, both, np.float32(-np.inf))
    elif question.length:
        log_odds = gains = normalised(logits)
    else:
        log_odds, gains = normalised(logits, _SHARPENING)
    return log_odds, gains


def normalised(logits: Floats, sharpness: Floats | None = None) -> Floats:
    """Log probabilities. With `sharpness`, they are those of sharpened logits, scaled back."""
    behind = logits - logits.max(axis=-1, keepdims=True)
    ones = np.ones((logits.shape[-1], 1), logits.dtype)  # a product is faster than a sum of rows
    if sharpness is None:
        return np.asarray(behind - np.log(np.exp(behind) @ ones))
    return np.asarray(behind - np.log(np.exp(sharpness * behind) @ ones) / sharpness)


def _choose(scores: Floats, floor: float, most: int) -> tuple[Ints, Ints, float]:
    """Rows and slots of the `most` best scores above `floor`, and the best score left out."""
    flat, lost = scores.ravel(), -np.inf
    (chosen,) = (flat > floor).nonzero()
    if len(chosen) > most:
        chosen = chosen.take((-flat.take(chosen)).argpartition(most)[: most + 1])
        chosen, lost = chosen[:most], float(flat[chosen[most]])
        chosen.sort()
    rows, slots = np.divmod(chosen, scores.shape[1])
    return rows, slots, lost


def _extend(
    order: Order, prefixes: _Routes, rows: Ints, slots: Ints, scores: Floats, log_weights: Floats
) -> _Routes:
    task, cells = prefixes.task.take(rows), rows * order.size + slots
    added = order.step_ids.take(task * order.size + slots)[:, None]
    steps = np.concatenate([prefixes.steps.take(rows, axis=0), added], axis=1)
    return _Routes(steps, task, scores.take(cells), log_weights.take(cells))


def _by_position(order: Order, prefixes: _Routes, weights: Floats) -> Floats:
    """Sum the weights (H, S) of all ways to add a last step, by each position's step."""
    ids, by_prefix = order.slots.shape[1], weights.sum(axis=1)
    last = np.bincount(order.step_ids[prefixes.task].ravel(), weights.ravel(), ids)
    return np.array([*(np.bincount(steps, by_prefix, ids) for steps in prefixes.steps.T), last])


class _Best:
    """All complete routes so far, and the `top` best distinct ones."""

    def __init__(self, top: int) -> None:
        self.floor = -np.inf  # what a route must beat to be among them
        self._top = top
        self._all: list[_Routes] = []
        self._best: dict[tuple[int, ...], tuple[float, int]] = {}

    def add(self, routes: _Routes) -> None:
        self._all.append(routes)
        scores, met = routes.score.tolist(), set[tuple[int, ...]]()
        better = [row for row, score in enumerate(scores) if score > self.floor]
        for row in sorted(better, key=scores.__getitem__, reverse=True):
            met.add(steps := tuple(routes.steps[row].tolist()))
            if steps not in self._best or scores[row] > self._best[steps][0]:
                self._best[steps] = scores[row], int(routes.task[row])
            if len(met) == self._top:
                break
        if met:
            ranked = sorted(self._best.items(), key=lambda entry: -entry[1][0])[: self._top]
            self._best = dict(ranked)
            self.floor = ranked[-1][1][0] if len(ranked) == self._top else -np.inf

    def routes(self) -> list[Found]:
        return [
            Found(steps, task, score, self._weight(steps))
            for steps, (score, task) in self._best.items()
        ]

    def weight_by_first_step(self, ids: int) -> Floats:
        steps = [
            part.steps[:, 0] if part.steps.shape[1] else np.full(len(part.task), ids - 1)
            for part in self._all
        ]
        weights = np.exp(np.concatenate([part.log_weight for part in self._all]))
        return np.asarray(np.bincount(np.concatenate(steps), weights, ids), float)

    def _weight(self, steps: tuple[int, ...]) -> float:
        return sum(
            float(np.exp(part.log_weight[(part.steps == steps).all(axis=1)]).sum())
            for part in self._all
            if part.steps.shape[1] == len(steps)
        )

"""Weigh order against evidence, to turn a query into a question for the search."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np

from mtid_runtime.bundle.knowledge import ConfidenceTerm, Goal, History, Length, Weights
from mtid_runtime.core.arrays import Floats, Ints
from mtid_runtime.routing.evidence import Evidence
from mtid_runtime.routing.features import (
    OF_CHANCES,
    OF_OBSERVATION,
    OF_STOP,
    OF_TASK,
    Chances,
    Scene,
    Stop,
)
from mtid_runtime.routing.linear import Linear, NextStep
from mtid_runtime.routing.order import Order, Progress
from mtid_runtime.routing.search import Question, normalised

_SURE = 0.999


class Mode(NamedTuple):
    """A kind of query."""

    history: History
    goal: Goal
    length: Length

    def has(self, term: ConfidenceTerm) -> bool:
        wanted = term.history, term.goal, term.length
        return all(value in (None, own) for value, own in zip(wanted, self, strict=True))


MODES = [Mode(*mode) for mode in itertools.product(*map(get_args, (History, Goal, Length)))]


@dataclass(frozen=True)
class Query:
    """The arguments of `Planner.route`, in ids. Without `start`, only `done` is used."""

    start: Evidence | None
    goal: Evidence | int | None = None
    length: int | None = None
    done: Sequence[int] | None = None
    avoid: Sequence[int] = ()
    task: int | None = None
    skip: Sequence[int] = ()
    first: int | None = None  # under way: `Router.answer` begins with it, unless it is left out
    prefer: Floats | None = None  # (A + 1,), at most zero: added to the first free step's logits

    @property
    def mode(self) -> Mode:
        return Mode(
            "unknown" if self.done is None else "known",
            "none" if self.goal is None else "named" if isinstance(self.goal, int) else "seen",
            "open" if self.length is None else "fixed",
        )


class Scoring:
    """A guide's weights, joined to their features. `Weights` says what each score is."""

    def __init__(self, order: Order, weights: Weights) -> None:
        self.order = order
        self.step_with_history = NextStep(order, weights.step_with_history)
        self.step_without_history = NextStep(order, weights.step_without_history)
        self.step_blind = NextStep(order, weights.step_blind)
        self.task_from_start = Linear(OF_TASK, weights.task_from_start)
        self.task_from_both = Linear(OF_TASK, weights.task_from_both)
        self.arrival = Linear(OF_OBSERVATION, weights.arrival)
        self.approach = {
            back: Linear(OF_OBSERVATION, [t for t in weights.approach if t.before_last == back])
            for back in {term.before_last for term in weights.approach}
        }
        self.closing = Linear(OF_STOP, weights.closing)
        self.reached_named = Linear(OF_STOP, weights.reached_named)
        self.reached_seen = Linear(OF_STOP, weights.reached_seen)
        self.route_confidence = _by_mode(weights.route_confidence)
        self.next_confidence = _by_mode(weights.next_confidence)

    def question(self, query: Query) -> Question:
        """What order and evidence make of a query, before the graph has its say in `pose`.

        If no task has the goal, or is the one asked for, all its `task_scores` are minus infinity.
        """
        order = self.order
        start, history = order.begin(query.done)
        seeing = self.step_without_history if query.done is None else self.step_with_history
        model = self.step_blind if query.start is None else seeing
        logits = model.logits(query.start, order.possible)

        def advance(progress: Progress, rows: Ints, slots: Ints, depth: int) -> Progress:
            return order.advance(progress, rows, slots, guess=depth == 0 and query.done is None)

        tasks = self.task_logits(query, history)
        arrival, closing = self._bonuses(query)
        if arrival is not None and query.goal is not None:
            # The search needs bonuses of at most zero, so each task takes its best one in advance.
            most = (arrival if closing is None else np.maximum(arrival, closing)).max(axis=1)
            tasks, most = tasks + most, np.where(most > -np.inf, most, 0)[:, None]
            arrival, closing = arrival - most, None if closing is None else closing - most
        approach = self._approach(query)
        for bonus in approach.values():
            most = bonus.max(axis=1)
            tasks += most
            bonus -= most[:, None]
        if tasks.max() > -np.inf:
            tasks -= np.logaddexp.reduce(tasks)
        named = isinstance(query.goal, int)
        ending = arrival, closing, named, approach
        return Question(order, start, tasks, logits, advance, query.length, *ending)

    def task_logits(self, query: Query, history: Floats) -> Floats:
        """(C,); `history` is the log probability of `done` under each task."""
        order = self.order
        if query.start is None:
            logits = np.log(order.videos + 1.0) + history
        elif isinstance(query.goal, Evidence):
            logits = self.task_from_both(Scene(order, history, query.start, query.goal))
        else:
            logits = self.task_from_start(Scene(order, history, query.start, query.start))
        if isinstance(query.goal, int):
            logits += np.log(order.presence[np.arange(len(logits)), order.slots[:, query.goal]])
        chosen = True if query.task is None else np.arange(len(logits)) == query.task
        return np.where(chosen & (order.videos > 0), logits, -np.inf)

    def reached(self, query: Query, question: Question) -> float:
        """The probability that a goal needs no more steps."""
        goal, done = query.goal, query.done
        if goal is None or query.length is not None:
            return 0.0
        if isinstance(goal, Evidence) or done is None:
            if query.start is None:
                return 0.0
            score = self.reached_named if isinstance(goal, int) else self.reached_seen
            return sigmoid(score(reasons_to_stop(query, question)))
        if goal not in done:
            return 0.0
        if goal == done[-1]:
            return _SURE
        # It was done earlier, so it is the goal still only if the task has it once more.
        cells = question.start.task, self.order.slots[:, goal]
        again = np.exp(self.order.log_repeats(question.start)[cells])
        again *= done.count(goal) < self.order.graph.most[cells]
        return min(_SURE, 1 - float(np.exp(question.task_scores) @ again))

    def shows_the_end(self, goal: Evidence) -> float:
        """The probability that a seen goal is the end of the task."""
        return sigmoid(self.closing(Stop(goal, -1)))

    def _bonuses(self, query: Query) -> tuple[Floats | None, Floats | None]:
        """The question's `arrival` and `closing`."""
        order, goal = self.order, query.goal
        if goal is None:
            nothing = np.zeros(order.step_ids.shape)
            return (nothing, None) if query.length else (None, nothing)
        if isinstance(goal, int):
            return np.where(order.step_ids == goal, 0.0, -np.inf), None
        # How much likelier the goal is after each step than after any of the task's.
        logits = np.where(order.is_step, self.arrival(goal)[order.step_ids], -99.0)
        logits = logits.astype(np.float64)
        logits -= np.log((np.exp(logits) * order.frequency).sum(axis=1, keepdims=True))
        logits[~order.is_step] = -np.inf
        if query.length:
            return logits, None
        over = np.clip(self.shows_the_end(goal), 1 - _SURE, _SURE)
        places = 1 + order.is_step.sum(axis=1, keepdims=True) / 2  # at which a route may stop
        return logits + np.log((1 - over) / places), logits + np.log(over)

    def _approach(self, query: Query) -> dict[int, Floats]:
        """The question's `approach`, before it is brought below zero."""
        if not (query.length and isinstance(query.goal, Evidence)):
            return {}
        return {
            back: score(query.goal)[self.order.step_ids]
            for back, score in self.approach.items()
            if back < query.length
        }


def reasons_to_stop(query: Query, question: Question) -> Stop:
    """The start may show a named goal just done, and a seen goal may show the last of `done`."""
    start, goal, done, order = query.start, query.goal, query.done, question.order
    assert start is not None and goal is not None and question.arrival is not None
    upcoming = np.exp(normalised(question.logits(question.start, 0)))
    meant = np.exp(question.arrival) * order.frequency
    meant *= (np.exp(question.task_scores) / (meant.sum(axis=1) + 1e-300))[:, None]
    over = float(np.einsum("cs,csg,cg->", upcoming, order.over, meant))
    if isinstance(goal, int):
        return Stop(start, goal, over)
    return Stop(goal, done[-1] if done else None, over, start)


def _by_mode(terms: Sequence[ConfidenceTerm]) -> dict[Mode, Linear[Chances]]:
    return {mode: Linear(OF_CHANCES, [t for t in terms if mode.has(t)]) for mode in MODES}


def sigmoid(logit: float | Floats) -> float:
    return float(np.exp(-np.logaddexp(0, -float(logit))))

"""Weigh order against evidence, to turn a query into a question for the search.

Every score is linear in features. Fitting calls the same `*_features` functions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mtid_runtime.bundle.knowledge import APPROACH, DEPTHS, HISTORIES, NEXT_STEP_FEATURES
from mtid_runtime.core.arrays import Floats, Ints
from mtid_runtime.routing.evidence import HEADS, Evidence
from mtid_runtime.routing.order import END, FEATURES, Order, Progress
from mtid_runtime.routing.search import Question, step_gains

_SURE = 0.999


@dataclass(frozen=True)
class Query:
    """The arguments of `Planner.route`, in ids. Without `start`, only `done` is used."""

    start: Evidence | None
    goal: Evidence | int | None = None
    length: int | None = None
    done: Sequence[int] | None = None
    avoid: Sequence[int] = ()
    task: int | None = None

    @property
    def history(self) -> str:
        return "unknown" if self.done is None else "known"

    @property
    def mode(self) -> str:
        goal = "none" if self.goal is None else "named" if isinstance(self.goal, int) else "seen"
        return f"{self.history}/{goal}/{'open' if self.length is None else 'fixed'}"


class Scoring:
    def __init__(self, order: Order, weights: Mapping[str, Sequence[float] | Floats]) -> None:
        self.order = order
        self.weights = {name: np.array(values, np.float32) for name, values in weights.items()}
        stages = {key: [f"step/{key}/{depth}" for depth in range(DEPTHS)] for key in HISTORIES}
        self._by_slot = {
            key: np.array([self._for_each_slot(self.weights[name]) for name in names])
            for key, names in (stages | {"blind": ["step/blind"] * DEPTHS}).items()
        }

    def question(self, query: Query) -> Question:
        """If no task allows the query, all its `task_scores` are minus infinity."""
        order = self.order
        start, history = order.begin(query.done)
        avoided = np.isin(order.step_ids, query.avoid) if query.avoid else None
        if avoided is not None:
            start = order.excuse(start, avoided)

        weights = self._by_slot["blind" if query.start is None else query.history]
        of_order, of_evidence = weights[:, : len(FEATURES)], weights[:, len(FEATURES) : -1]
        allowed = order.possible if avoided is None else order.possible & ~avoided
        fixed = np.where(allowed, weights[:, None, -1], np.float32(-np.inf))  # (DEPTHS, C, S)
        if query.start is not None:
            fixed += np.einsum("cfs,dfs->dcs", query.start.step_features(order), of_evidence)

        def logits(progress: Progress, depth: int) -> Floats:
            depth = min(depth, DEPTHS - 1)
            by_order = np.einsum("hfs,fs->hs", order.features(progress), of_order[depth])
            return np.asarray(by_order + fixed[depth].take(progress.task, axis=0))

        def advance(progress: Progress, rows: Ints, slots: Ints, depth: int) -> Progress:
            guess = depth == 0 and query.done is None
            progress = order.advance(progress, rows, slots, guess)
            return order.excuse(progress, avoided) if guess and avoided is not None else progress

        tasks = self.task_logits(query, history)
        # A task is out if every step is avoided, unless it is under way and may simply be over.
        can_go_on = (allowed & order.is_step).any(axis=1)
        may_be_over = start.counts.any(axis=1) & (query.goal is None and query.length is None)
        out = ~(can_go_on | may_be_over) & (tasks > -np.inf)
        left = 1.0
        if out.any():
            left = float(np.exp(np.logaddexp.reduce(tasks[~out]) - np.logaddexp.reduce(tasks)))
            tasks[out] = -np.inf
        arrival, closing = self._bonuses(query)
        if arrival is not None and query.goal is not None:
            # The search needs bonuses of at most zero, so each task takes its best one in advance.
            arrival = np.where(allowed, arrival, -np.inf)
            most = (arrival if closing is None else np.maximum(arrival, closing)).max(axis=1)
            tasks, most = tasks + most, np.where(most > -np.inf, most, 0)[:, None]
            arrival, closing = arrival - most, None if closing is None else closing - most
        approach = self._approach(query)
        for bonus in approach:
            most = bonus.max(axis=1)
            tasks += most
            bonus -= most[:, None]
        if tasks.max() > -np.inf:
            tasks -= np.logaddexp.reduce(tasks)
        named = isinstance(query.goal, int)
        ending = arrival, closing, named, approach
        return Question(order, start, tasks, logits, advance, query.length, *ending, left)

    def task_logits(self, query: Query, history: Floats) -> Floats:
        """(C,); `history` is the log probability of `done` under each task."""
        order = self.order
        if query.start is None:
            logits = np.log(order.videos + 1.0) + history
        else:
            goal = query.goal if isinstance(query.goal, Evidence) else None
            weights = self.weights["task/start" if goal is None else "task/both"]
            logits = weights @ task_features(order, history, query.start, goal)
        if isinstance(query.goal, int):
            logits += np.log(order.presence[np.arange(len(logits)), order.slots[:, query.goal]])
        chosen = True if query.task is None else np.arange(len(logits)) == query.task
        return np.where(chosen & (order.videos > 0), logits, -np.inf)

    def reached(self, query: Query, question: Question) -> float:
        """The probability that a goal needs no more steps."""
        goal, done = query.goal, query.done
        if goal is None or query.length is not None or query.start is None:
            return 0.0
        if isinstance(goal, Evidence) or done is None:
            weights = self.weights["reached/named" if isinstance(goal, int) else "reached/seen"]
            return sigmoid(weights @ reached_features(query, question))
        if goal not in done:
            return 0.0
        if goal == done[-1]:
            return _SURE
        # It was done earlier, so it is the goal still only if the task has it once more.
        again = self.order.repeats(question.start)[question.start.task, self.order.slots[:, goal]]
        return min(_SURE, 1 - float(np.exp(question.task_scores) @ again))

    def _bonuses(self, query: Query) -> tuple[Floats | None, Floats | None]:
        """The question's `arrival` and `closing`."""
        order, goal = self.order, query.goal
        if goal is None:
            nothing = np.zeros(order.step_ids.shape)
            return (nothing, None) if query.length else (None, nothing)
        if isinstance(goal, int):
            return np.where(order.step_ids == goal, 0.0, -np.inf), None
        # How much likelier the goal is after each step than after any of the task's.
        logits = np.where(order.is_step, self.weights["arrival"] @ goal.step_features(order), -99.0)
        logits = logits.astype(np.float64)
        logits -= np.log((np.exp(logits) * order.frequency).sum(axis=1, keepdims=True))
        logits[~order.is_step] = -np.inf
        if query.length:
            return logits, None
        over = np.clip(sigmoid(self.weights["closing"] @ closing_features(goal)), 1 - _SURE, _SURE)
        places = 1 + order.is_step.sum(axis=1, keepdims=True) / 2  # at which a route may stop
        return logits + np.log((1 - over) / places), logits + np.log(over)

    def _approach(self, query: Query) -> list[Floats]:
        """The question's `approach`, before it is brought below zero."""
        if not (query.length and isinstance(query.goal, Evidence)):
            return []
        weights = self.weights["approach"].reshape(APPROACH, -1)[: query.length]
        return list((weights @ query.goal.steps[: len(HEADS)])[:, self.order.step_ids])

    def _for_each_slot(self, weights: Floats) -> Floats:
        """(NEXT_STEP_FEATURES + 1, S), the bias last."""
        count = len(NEXT_STEP_FEATURES)
        table = np.zeros((count + 1, self.order.size), np.float32)
        table[:count] = weights[:count, None]
        table[:, END] += weights[count:]
        return table


def task_features(order: Order, history: Floats, start: Evidence, goal: Evidence | None) -> Floats:
    """(features, C)."""
    seen = [part.task_features(order) for part in (start, goal) if part is not None]
    return np.concatenate([[np.log(order.videos + 1.0), history], *seen])


def reached_features(query: Query, question: Question) -> Floats:
    """Whether the goal is usually over by the next step, and whether it looks just done."""
    start, goal, done, order = query.start, query.goal, query.done, question.order
    assert start is not None and goal is not None and question.arrival is not None
    upcoming = np.exp(step_gains(question.logits(question.start, 0), sharpen=False)[0])
    meant = np.exp(question.arrival) * order.frequency
    meant *= (np.exp(question.task_scores) / (meant.sum(axis=1) + 1e-300))[:, None]
    over = np.einsum("cs,csg,cg->", upcoming, order.over, meant)
    behind = np.log((over + 0.01) / (1.01 - over))
    if isinstance(goal, int):
        return np.array([1, behind, *start.just_did()[:, goal]])
    apart = np.log(1.001 - min(1, float(start.sketch @ goal.sketch)))
    now, wanted = (np.maximum(part.just_did()[0, :-1], 1e-3) for part in (start, goal))
    alike = now @ wanted / np.sqrt((now @ now) * (wanted @ wanted))
    history = (1, *goal.just_did()[:, done[-1]]) if done else (0, 0, 0, 0)
    return np.array([1, behind, apart, 4 * alike, *history])


def closing_features(goal: Evidence) -> Floats:
    return np.array([1, *goal.just_did()[:, -1]])


def sigmoid(logit: float | Floats) -> float:
    return float(np.exp(-np.logaddexp(0, -float(logit))))

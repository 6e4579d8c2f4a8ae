"""Put a query to the search under the task graph's rules: which task, and how a route may end."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mtid_runtime.core.arrays import Flags, Floats, Ints
from mtid_runtime.core.limits import MAX_LENGTH
from mtid_runtime.routing.evidence import Evidence
from mtid_runtime.routing.order import END, Order, Progress
from mtid_runtime.routing.rules import Rules
from mtid_runtime.routing.scoring import Query, Scoring
from mtid_runtime.routing.search import Question

_LEAST_BONUS = -50.0


class Posed(NamedTuple):
    question: Question
    rules: Rules  # also where the question has none, to say what is ready
    reached: float  # the probability that the goal needs no more steps


def pose(scoring: Scoring, query: Query) -> Posed | None:
    """None if no task has the goal, or is the one asked for.

    The steps to avoid never change which task is likeliest. If they block it, it is the only task
    that is searched, and otherwise the tasks that they block are left out.
    """
    question = scoring.question(query)
    if question.task_scores.max() == -np.inf:
        return None
    order, goal, reached = scoring.order, query.goal, scoring.reached(query, question)
    named = goal if isinstance(goal, int) else None
    rules = Rules(order, query.done, query.avoid, query.skip, named, query.length)
    question = _steered(question, query, rules.excluded)
    if isinstance(goal, Evidence) and query.done is None and not (query.avoid or query.skip):
        return Posed(question, rules, reached)  # the papers' question

    task, stopped = int(question.task_scores.argmax()), np.asarray(rules.blocked.any(axis=1))
    alone = np.arange(len(stopped)) == task
    question = replace(question, rules=rules)
    errand = False
    if named is not None:
        errand = bool(stopped[task] or rules.excluded[task, order.slots[task, named]])
        if errand:
            rules.run_errand()
        elif query.length and question.arrival is not None:
            cut = rules.too_short()[:, None] & order.is_step
            question = replace(question, arrival=np.where(cut, 0.0, question.arrival))
    elif isinstance(goal, Evidence):
        at_the_end = scoring.shows_the_end(goal) > 0.5
        owed = rules.start.due > 0 if at_the_end else rules.overdue
        if stopped[task] or owed[task].any():
            errand = reached > 0.5
            if errand:
                rules.run_errand(owed)
            elif stopped[task]:
                errand = at_the_end or bool(rules.blocked[task, _goal_slot(question, task)])
            reached = 0.0
    else:
        errand = bool(stopped[task])

    if errand:
        return to_the_end(Posed(_among(question, alone), rules, 0.0), query)
    if stopped[task]:
        rules.without_padding()
    return Posed(_among(question, alone if stopped[task] else ~stopped), rules, reached)


def to_the_end(posed: Posed, query: Query) -> Posed:
    """The same, for routes that end when nothing more is due or possible, or at the length."""
    posed.rules.without_padding()
    question = replace(
        posed.question,
        length=None,
        arrival=None,
        closing=np.zeros(posed.question.order.step_ids.shape),
        approach={},
        longest=query.length or MAX_LENGTH,
    )
    return Posed(question, posed.rules, 0.0)


def is_too_far(posed: Posed, query: Query) -> bool:
    """Whether the graph, or else every training video, puts more steps before the goal than fit."""
    question, rules = posed.question, posed.rules
    if query.goal is None or question.arrival is None or posed.reached > 0.5:
        return False
    order, task = question.order, int(question.task_scores.argmax())
    graph, videos = order.graph, order.recorded[task]
    if isinstance(query.goal, Evidence) and query.length:
        return False  # the length says where the goal is
    if max(graph.times[task].sum() + 1, *map(len, videos)) <= MAX_LENGTH:
        return False
    named = query.goal if isinstance(query.goal, int) else None
    goal = _goal_slot(question, task) if named is None else order.slots[task, named]
    done, usable = rules.counts[task], ~rules.excluded[task]
    if query.done is None:
        here = int(question.logits(question.start, 0)[task].argmax())
        done = _usual_history(order, task, here)
    left = np.maximum(graph.times[task] - done, 0) * usable
    if left[graph.earlier[task, goal]].sum() >= MAX_LENGTH:
        return True
    distances = []
    for video in () if graph.given[task] else videos:
        if len(places := np.flatnonzero(video == goal)):
            before = video[: places[min(done[goal], len(places) - 1)]]
            left = np.maximum(np.bincount(before, minlength=order.size) - done, 0)
            distances.append(left @ usable)
    return bool(min(distances, default=0) >= MAX_LENGTH)


def _usual_history(order: Order, task: int, slot: int) -> Ints:
    """(S,), how often each step is done before the last `slot` of the first video that has it."""
    for video in order.recorded[task]:
        if len(places := np.flatnonzero(video == slot)):
            return np.bincount(video[: places[-1]], minlength=order.size)
    return np.zeros(order.size, np.intp)


def _goal_slot(question: Question, task: int) -> int:
    """The step that a seen goal most likely shows just done."""
    return END if question.arrival is None else int(question.arrival[task].argmax())


def _among(question: Question, tasks: Flags) -> Question:
    if tasks.all():
        return question
    scores = np.where(tasks, question.task_scores, -np.inf)
    left = np.logaddexp.reduce(scores)
    return replace(question, task_scores=scores - left, tasks_left=float(np.exp(left)))


def _steered(question: Question, query: Query, excluded: Flags) -> Question:
    """The order no longer misses the `excluded` steps, and heeds `prefer`."""
    order, plain = question.order, question

    def advance(progress: Progress, rows: Ints, slots: Ints, depth: int) -> Progress:
        progress = plain.advance(progress, rows, slots, depth)
        return order.excuse(progress, excluded) if depth == 0 and query.done is None else progress

    def logits(progress: Progress, depth: int) -> Floats:
        values = plain.logits(progress, depth)
        if depth == 0 and query.prefer is not None:
            values += np.maximum(query.prefer, _LEAST_BONUS)[order.step_ids[progress.task]]
        return values

    if excluded.any():
        question = replace(question, start=order.excuse(question.start, excluded), advance=advance)
    return question if query.prefer is None else replace(question, logits=logits)

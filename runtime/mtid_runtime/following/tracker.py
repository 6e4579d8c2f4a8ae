"""One stream, in ids: weigh its rows and what the program tells, and say where the job stands."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mtid_runtime.bundle.follower import StoredFollower
from mtid_runtime.core.arrays import Floats, Ints
from mtid_runtime.following.chains import LAST_PHASE, LEAD_IN, PHASES, REST, Cells, Chains
from mtid_runtime.following.eye import Eye, Glimpse
from mtid_runtime.following.trust import Chance, TaskClues
from mtid_runtime.routing.order import END

_FIT_STEPS = 12.0  # of usual length, over which a task's fit fades
_MOST_BEHIND = 30.0  # so that a task which begins to fit is soon noticed
_GAP_TICKS = 8
_MOVED_ON = 0.3  # the probability that the job went on through a gap
_MISJUDGED = 0.02  # the weight of a cell that a told fact contradicts
_SEEN_AGAIN = 0.7  # the probability of a repeat that only the camera saw


class Entry(NamedTuple):
    step: int
    told: bool


class Tracker:
    """A step is given as all the ids that have its name. `start` stands in for `done`.

    A told fact settles each task's history up to then, and the chains begin again from there.
    """

    def __init__(
        self,
        stored: StoredFollower,
        chains: Chains,
        done: Sequence[Sequence[int]] = (),
        start: Cells | None = None,
        room: Floats | None = None,
    ) -> None:
        self.chains, self._order = chains, chains.order
        self.eye = Eye(stored.looks, stored.spec.pace, room)
        self.width, self.usual_seconds = len(stored.looks.mean), stored.spec.pace.usual_seconds
        self._nothing = Glimpse(np.zeros(stored.looks.cells.shape[:2]), 1.0)
        tasks = chains.shape[0]
        self._fit, self._seconds, self.gap = np.zeros(tasks), 0.0, 0.0
        self._foreign = np.zeros(tasks, int)  # told steps that each task does not have
        self._begun: Ints | None = None  # (C,), the id of the step that is told to be under way
        told = np.array([self._told(ids) for ids in done], int).reshape(-1, tasks).T.tolist()
        self._settled = [[Entry(step, True) for step in steps] for steps in told]
        self.facts, self._just_done = len(done), list(done[-1] if done else ())
        self.cells = chains.between_steps(told) if start is None else start

    def see(self, rows: Floats | None) -> None:
        """One tick, of these rows (seconds, W). None is a second that says nothing."""
        glimpse = self._nothing if rows is None else self.eye.see(rows)
        gap, self.gap, chains = self.gap, 0.0, self.chains
        if self._begun is not None:
            return
        if gap:  # Evidence decides whether the job went on or stood still.
            moved, ticks = self.cells, min(math.ceil(gap), _GAP_TICKS)
            for _ in range(ticks):
                moved = chains.advance(moved, min(gap / ticks, self.usual_seconds))
            self.cells = self.cells.scaled(1 - _MOVED_ON).joined(moved.scaled(_MOVED_ON))
        evidence = glimpse.cells.copy()  # A step that was told done may well be in view still.
        evidence[-1] = evidence[[-1, *self._just_done]].max()
        self.cells, fit = chains.weigh(chains.advance(self.cells, glimpse.seconds), evidence)
        fit += self._fit * math.exp(-glimpse.seconds / (_FIT_STEPS * self.usual_seconds))
        self._fit = np.maximum(fit - fit[self._order.videos > 0].max(), -_MOST_BEHIND)
        self._seconds += glimpse.seconds

    def begin(self, ids: Sequence[int] | None) -> None:
        """Hold a step under way until it is marked done. None withdraws it."""
        if ids is not None:
            steps = self._told(ids)
            self._settle(steps, finished=False)
        self._begun = None if ids is None else steps

    def mark_done(self, ids: Sequence[int]) -> None:
        steps = self._told(ids)
        self._settle(steps, finished=True)
        self._just_done = list(ids)
        if self._begun is not None and (self._begun == steps).all():
            self._begun = None

    def memory(self) -> dict[str, Any]:
        """Everything that a stream changes, here and in the eye. See `Follower.memory`."""
        own = ("_fit", "_seconds", "gap", "_foreign", "_begun", "_settled", "facts", "_just_done")
        cells = self.cells._asdict() | {"history": self.cells.history.ravel().tolist()}
        return {
            "own": {name: getattr(self, name) for name in own},
            "eye": self.eye.memory(),
            "cells": cells,
        }

    def recall(self, memory: dict[str, Any]) -> None:
        vars(self).update(memory["own"])
        vars(self.eye).update(memory["eye"])
        self._settled = [[Entry(*entry) for entry in entries] for entries in self._settled]
        history = np.fromiter(map(tuple, memory["cells"]["history"]), object)
        self.cells = Cells(**memory["cells"] | {"history": history.reshape(self.chains.shape)})

    def task_clues(self) -> TaskClues:
        seen = self._seconds / (self._seconds + 2 * self.usual_seconds)
        return TaskClues(self._order.videos, self._fit, self.eye.like_tasks(), seen)

    def behind(self, task_logits: Floats, task: int) -> float:
        """How much better another task fits the stream."""
        return float(task_logits[self._order.videos > 0].max() - task_logits[task])

    def estimate(self, task_logits: Floats, task: int | None) -> "Estimate":
        foreign = np.where(self._order.videos > 0, self._foreign, np.inf)
        allowed = foreign == foreign.min() if task is None else np.arange(len(foreign)) == task
        logits = np.where(allowed, task_logits, -np.inf)
        odds = np.exp(logits - logits.max())
        task = int(logits.argmax())
        begun = None if self._begun is None else int(self._begun[task])
        settled = [entry.step for entry in self._settled[task]]
        return Estimate(self.chains, self.cells, odds / odds.sum(), task, settled, begun)

    def _told(self, ids: Sequence[int]) -> Ints:
        """(C,): the id that a name means in each task. A task without it is held less likely."""
        has = self._order.slots[:, ids] != END
        self._foreign += ~has.any(axis=1)
        return np.asarray(ids)[has.argmax(axis=1)]

    def _settle(self, steps: Ints, finished: bool) -> None:
        self.facts += finished
        undone = np.empty(self._order.step_ids.shape, np.float32)
        for task, step in enumerate(steps.tolist()):
            settled = self._settled[task]
            seen, undone[task] = self._seen_before(task, step, finished)
            if finished and step in seen:
                at = len(seen) - 1 - seen[::-1].index(step)
                settled += [Entry(other, index == at) for index, other in enumerate(seen)]
                continue
            if finished and Entry(step, False) in settled:  # told late
                settled.remove(Entry(step, False))
            settled += [*(Entry(other, False) for other in seen), *[Entry(step, True)] * finished]
        histories = [[entry.step for entry in settled] for settled in self._settled]
        self.cells = self.chains.between_steps(histories, undone)
        self.gap = 0.0

    def _seen_before(self, task: int, step: int, finished: bool) -> tuple[list[int], Floats]:
        """The steps that the camera saw completed before a told one, and which are undone, (S,)."""
        order, cells = self._order, self.cells.at(task)
        slot, phases = order.slots[task, step], cells.mass.shape[1] - 2
        # How much of its step each cell has behind it. That of the told step is the fact itself.
        through = np.zeros(cells.mass.shape)
        through[:, PHASES] = np.arange(1, phases + 1) / (phases + 0.5)
        through[[END, slot]] = 0
        agrees = np.full(cells.mass.shape, _MISJUDGED)
        if finished:
            agrees += cells.counts[..., slot] > cells.counts[END, REST, slot]
        else:
            agrees[:, LAST_PHASE:] = 1
        agrees[slot] = 1
        weights = cells.mass * agrees / (cells.mass * agrees).sum()
        undone = np.einsum("sq,sqa->a", weights, cells.undone)
        undone -= np.einsum("sq,sqs->s", weights * through, cells.undone)
        likeliest = np.unravel_index(weights.argmax(), weights.shape)
        seen = list(cells.history[likeliest])
        if through[likeliest]:
            seen.append(int(order.step_ids[task, likeliest[0]]))

        # The more of the job a program has told, the less likely is a step that it did not tell.
        settled = self._settled[task]
        untold = 1 + len(seen) + sum(not entry.told for entry in settled)
        trust = (untold / (untold + self.facts)) ** 2
        counts, kept = Counter(entry.step for entry in settled), []
        before = cells.undone[END, REST]
        fresh = np.clip(before - undone, 0, 1) / np.maximum(before, 1e-6)
        fresh = trust * fresh / (trust * fresh + 1 - fresh)
        again = trust * _SEEN_AGAIN / (trust * _SEEN_AGAIN + 1 - _SEEN_AGAIN)
        for other in seen:
            if (again if counts[other] else fresh[order.slots[task, other]]) > 0.5:
                kept.append(other)
                counts[other] += 1
        undone = before * (1 - fresh)
        if finished and slot != END:
            undone[slot] = 0
        return kept, undone


@dataclass(frozen=True)
class Estimate:
    """Where the job stands at one moment. Its probabilities are the filter's own."""

    chains: Chains
    cells: Cells
    tasks: Floats  # (C,)
    task: int
    settled: list[int]
    begun: int | None

    @cached_property
    def under_way(self) -> Floats:
        """(A + 1,): the probability of each step, and last of none."""
        if self.begun is not None:
            return np.eye(1, self.chains.order.slots.shape[1], self.begun)[0]
        chances = self._by_step(self.cells.mass[..., PHASES].sum(axis=2))
        chances[-1] = max(0.0, 1 - chances[:-1].sum())
        return chances

    @cached_property
    def current(self) -> int | None:
        if self.begun is not None:
            return self.begun
        ids = self.chains.order.step_ids[self.task]
        slot = self.under_way[ids].argmax()
        return None if slot == END else int(ids[slot])

    @cached_property
    def done(self) -> list[int]:
        """The likeliest history that leads to `current`, as all the others correct it."""
        mass, slots = self.cells.mass[self.task], self.chains.order.slots[self.task]
        fitting = np.zeros(mass.shape, bool)
        if self.current is None or self.begun is not None:
            fitting[:, [LEAD_IN, REST]] = fitting[END] = True
        else:
            fitting[slots[self.current], PHASES] = True
        history = self.cells.history[self.task].flat[(mass * fitting).argmax()]
        likely = self.done_chances > 0.5
        if self.current is not None and self.current not in history:
            likely[slots[self.current]] = False
        return [*self.settled, *self.chains.mended(self.task, history, likely, self.settled)]

    @cached_property
    def done_chances(self) -> Floats:
        """(S,): the probability that each step of the task is done."""
        mass, undone = self.cells.mass[self.task], self.cells.undone[self.task]
        return np.asarray(np.clip(1 - mass.ravel() @ undone.reshape(mass.size, -1), 0, 1))

    @property
    def least_done(self) -> float:
        """The probability of the most doubtful required step of `done`."""
        order = self.chains.order
        slots = order.slots[self.task, self.done]
        return float(
            self.done_chances[slots[order.graph.times[self.task, slots] > 0]].min(initial=1)
        )

    @cached_property
    def upcoming(self) -> Floats:
        """(A + 1,): the probability of each step, or none, as the next other than `current`."""
        mass, following = self.cells.mass, self.chains.upcoming(self.cells)
        chances = self._by_step(
            np.einsum("cs,csa->ca", mass[..., 1:].sum(axis=2), following) + mass[..., LEAD_IN]
        )
        if self.current is not None:
            chances[self.current] = 0
        return np.asarray(chances / chances.sum())

    def current_chance(self) -> Chance:
        step = -1 if self.current is None else self.current
        return Chance(float(self.under_way[step]), self.current is None)

    def state_chance(self) -> Chance:
        order = self.chains.order
        believed = np.isin(order.step_ids[self.task], self.done)
        right = np.where(believed, self.done_chances, 1 - self.done_chances)
        chance = self.tasks[self.task] * right[order.is_step[self.task]].prod()
        return Chance(float(chance) * self.current_chance().raw, self.current is None)

    def first_chances(self) -> Floats:
        """(A + 1,): the probability that each step is under way or else next, and last of none."""
        mass, following = self.cells.mass, self.chains.upcoming(self.cells)
        resting = mass[..., REST].copy()
        resting[:, END] = mass[:, END].sum(axis=1)
        begun = mass[..., :REST].sum(axis=2) * self.chains.order.is_step
        return self._by_step(np.einsum("cs,csa->ca", resting, following) + begun)

    def _by_step(self, by_slot: Floats) -> Floats:
        order, weights = self.chains.order, by_slot * self.tasks[:, None]
        return np.bincount(order.step_ids.ravel(), weights.ravel(), order.slots.shape[1])

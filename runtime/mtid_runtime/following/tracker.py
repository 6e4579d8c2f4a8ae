"""One stream, in ids: weigh its rows, and what the program tells."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mtid_runtime.bundle.follower import StoredFollower
from mtid_runtime.core.arrays import Floats, Ints
from mtid_runtime.following.chains import LAST_PHASE, PHASES, REST, Cells, Chains, Paths
from mtid_runtime.following.estimate import Entry, Estimate
from mtid_runtime.following.eye import Eye
from mtid_runtime.following.trust import Calibration, TaskClues, done_clues
from mtid_runtime.routing.order import END

_FIT_STEPS = 12.0  # of usual length, over which a task's fit fades
_MOST_BEHIND = 30.0  # so that a task which begins to fit is soon noticed
_GAP_TICKS = 8
_MOVED_ON = 0.05  # the probability that the job went on through a gap
_MISJUDGED = 0.02  # the weight of a cell that a told fact contradicts
_SEEN_AGAIN = 0.7  # the probability of a repeat that only the camera saw
# What a stream changes, besides the cells and the eye.
_STATE = (
    "_fit",
    "_seconds",
    "gap",
    "_foreign",
    "_begun",
    "_shown",
    "_settled",
    "_undone",
    "facts",
    "_given",
    "_just_done",
)


class _Seen(NamedTuple):
    """What the camera made of the time before a told step."""

    steps: list[int]  # completed
    undone: Floats  # (S,), the probability that each step is not done
    going_on: Floats  # (S, Q), the probability that another step is still in each phase
    under_way: bool  # whether it had the told step under way


class Tracker:
    """A step is given as all the ids that have its name. `start` stands in for `done`.

    A told fact settles each task's history up to then, and the chains begin again from there.
    """

    def __init__(
        self,
        stored: StoredFollower,
        chains: Chains,
        calibration: Calibration,
        done: Sequence[Sequence[int]] = (),
        start: Cells | None = None,
    ) -> None:
        self.chains, self._order, self.calibration = chains, chains.order, calibration
        self.eye = Eye(stored.looks, stored.spec.pace)
        self.looks, self.usual_seconds = stored.looks, stored.spec.pace.usual_seconds
        tasks = chains.shape[0]
        self._fit, self._seconds, self.gap = np.zeros(tasks), 0.0, 0.0
        self._foreign = np.zeros(tasks, int)  # told steps that each task does not have
        self._shown: int | None = None
        self._begun: Ints | None = None  # (C,), the id of the step that is told to be under way
        told = np.array([self._told(ids) for ids in done], int).reshape(-1, tasks).T.tolist()
        self._settled = [[Entry(step, True) for step in steps] for steps in told]
        self.facts = self._given = len(done)  # the steps that were told done, and those in advance
        self._just_done = list(done[-1] if done else ())
        settled = chains.between_steps(told)
        self._undone = settled.undone.sum(axis=(1, 2))  # (C, S), when the chains began
        self.cells = settled if start is None else start

    def see(self, rows: Floats) -> None:
        """One tick, of these rows (seconds, W)."""
        glimpse = self.eye.see(rows)
        gap, self.gap, chains = self.gap, 0.0, self.chains
        if self._begun is not None:
            return
        cells = chains.advance(self.cells, glimpse.seconds)[0]
        if gap:  # Only the sight of a later step can show that the job went on meanwhile.
            moved, ticks = cells, min(math.ceil(gap), _GAP_TICKS)
            for _ in range(ticks):
                moved, _ = chains.advance(moved, min(gap / ticks, self.usual_seconds))
            cells = cells.mixed(moved, _MOVED_ON)
        evidence = glimpse.cells.copy()  # A step that was told done may well be in view still.
        evidence[-1] = evidence[[-1, *self._just_done]].max()
        self.cells, fit = chains.weigh(cells, chains.in_cells(evidence))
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
        paths = self.cells.paths._asdict() | {"history": self.cells.paths.history.tolist()}
        return {
            "own": {name: getattr(self, name) for name in _STATE},
            "eye": self.eye.memory(),
            "cells": self.cells._asdict() | {"paths": paths},
        }

    def recall(self, memory: dict[str, Any]) -> None:
        vars(self).update(memory["own"])
        vars(self.eye).update(memory["eye"])
        self._settled = [[Entry(*entry) for entry in entries] for entries in self._settled]
        paths = memory["cells"]["paths"]
        history = np.fromiter(map(tuple, paths["history"]), object)
        self.cells = Cells(**memory["cells"] | {"paths": Paths(**paths | {"history": history})})

    def task_clues(self) -> TaskClues:
        seen = self._seconds / (self._seconds + 2 * self.usual_seconds)
        return TaskClues(self._order.videos, self._fit, self.eye.like_tasks(), seen)

    def behind(self, task_logits: Floats, task: int) -> float:
        """How much better another task fits the stream."""
        return float(task_logits[self._order.videos > 0].max() - task_logits[task])

    def estimate(self, task_logits: Floats, task: int | None) -> Estimate:
        foreign = np.where(self._order.videos > 0, self._foreign, np.inf)
        allowed = foreign == foreign.min() if task is None else np.arange(len(foreign)) == task
        logits = np.where(allowed, task_logits, -np.inf)
        odds = np.exp(logits - logits.max())
        task = int(logits.argmax())
        begun = None if self._begun is None else int(self._begun[task])
        fresh = math.exp(-self.gap / self.usual_seconds) if begun is None else 1.0
        past = tuple(self._settled[task]), self._undone[task], self._untold(task)
        state = self.cells, odds / odds.sum(), task, *past, begun, self._shown, fresh
        estimate = Estimate(self.chains, self.calibration, *state)
        self._shown = estimate.current
        return estimate

    def _untold(self, task: int) -> float:
        """The more of the job a program has told, the lower the odds of a step that it has not."""
        untold = 2 + sum(not entry.told for entry in self._settled[task])
        return (untold / (untold + self.facts - self._given)) ** 2

    def _told(self, ids: Sequence[int]) -> Ints:
        """(C,): the id that a name means in each task. A task without it is held less likely."""
        has = self._order.slots[:, ids] != END
        self._foreign += ~has.any(axis=1)
        return np.asarray(np.take(ids, has.argmax(axis=1)))

    def _settle(self, steps: Ints, finished: bool) -> None:
        self.facts += finished
        undone, going_on = np.empty_like(self._undone), np.empty(self.chains.shape)
        following = None if finished else self.chains.upcoming(self.cells)
        for task, step in enumerate(steps.tolist()):
            seen, slot = self._seen_before(task, step, following), self._order.slots[task, step]
            entries = self._settled[task]
            entries += [Entry(other, False) for other in seen.steps]
            begun = self._begun is not None and self._begun[task] == step
            is_new = begun or seen.under_way or not finished
            is_repeat = is_new and self._order.graph.most[task, slot] > 1
            place = len(entries)
            if not is_repeat and Entry(step, False) in entries:  # the camera saw this very one
                at = len(entries) - 1 - entries[::-1].index(Entry(step, False))
                del entries[at]
                place = len(entries) if any(entry.told for entry in entries[at:]) else at
            if finished:
                entries.insert(place, Entry(step, True))
            undone[task], going_on[task] = seen.undone, seen.going_on
            undone[task, slot] = all(entry.step != step for entry in entries)
        undone[:, END] = 1
        histories = [[entry.step for entry in entries] for entries in self._settled]
        self.cells = self.chains.between_steps(histories, undone, going_on)
        self._undone, self.gap = undone, 0.0

    def _seen_before(self, task: int, step: int, following: Floats | None) -> _Seen:
        """`following` is `Chains.upcoming` for a step that begins, and None for a finished one."""
        order, mass, settled = self._order, self.cells.mass[task], self._settled[task]
        slot, phases = order.slots[task, step], mass.shape[1] - 2
        others = np.zeros(mass.shape)  # the phases of other steps than the told one
        others[:, PHASES] = 1
        others[[END, slot]] = 0
        # How likely such a step is to be over, if the camera has only lagged behind.
        through = others * np.arange(phases + 2) / (phases + 0.5)
        agrees = np.full(mass.shape, _MISJUDGED)
        if following is None:
            counts = self.cells.paths.counts[:, slot].reshape(self.chains.shape)[task]
            agrees += (saw_it := counts > counts[END, REST])
            through[saw_it] = 0
        else:
            agrees[:, LAST_PHASE:] += following[task, :, slot, None]
        agrees[slot] = 1
        agrees /= (mass * agrees).sum()
        undone = np.einsum("sq,sqa->a", agrees, self.cells.undone[task])
        undone -= np.einsum("sq,sqs->s", agrees * through, self.cells.undone[task])
        likeliest = np.unravel_index((mass * agrees).argmax(), mass.shape)
        history = list(self.cells.history[task][likeliest])
        if through[likeliest] > 0.5:
            history.append(int(order.step_ids[task, likeliest[0]]))

        trust, before = self._untold(task), self._undone[task]
        under_way = (mass * agrees * others).sum(axis=1) + (np.arange(len(mass)) == slot)
        clues = done_clues(before, undone, under_way, order.graph.earlier[task], trust)
        undone = before * (1 - self.calibration.done(clues))
        repeats = trust * _SEEN_AGAIN > 1 - _SEEN_AGAIN
        counts_so_far, steps = Counter(entry.step for entry in settled), []
        for other in self.chains.mended(task, history, undone < 0.5, list(counts_so_far)):
            if repeats or not counts_so_far[other]:
                steps.append(other)
                counts_so_far[other] += 1
        believed = trust * (1 - _MISJUDGED) if following is None else 0.0
        going_on = believed * mass * agrees * (others - through)
        return _Seen(steps, undone, going_on, bool(likeliest[0] == slot and likeliest[1] <= phases))

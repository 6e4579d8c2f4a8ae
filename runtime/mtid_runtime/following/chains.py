"""The filter: where each task would be by now, if the stream showed it.

Each of a task's S slots has Q cells: the lead-in to its step, the step's phases, and the rest after
it. Probability flows through them at the step's usual pace, and on to other steps as the order
model says. The cells of slot 0 are the moment before any step.

A beam of histories loses the true one for good. Here every cell always lives, and holds a summary
of all the histories that reach it: the likeliest one, and the probability that each step is undone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtid_runtime.bundle.follower import StoredFollower
from mtid_runtime.core.arrays import Array, Flags, Floats, Ints
from mtid_runtime.routing.order import END, MEMORY
from mtid_runtime.routing.scoring import Scoring

LEAD_IN, PHASES, LAST_PHASE, REST = 0, slice(1, -1), -2, -1
_MAX_HAZARD = 0.8  # of leaving a cell in one tick, so that even a short step can last longer
_REST_SHARE = 0.03  # of the pauses, which go on for long
_REST_STEPS = 4.0  # how long, in steps of usual length
_MAX_REPEATS = 32  # of a step in a history, unless more are required; this bounds the memory
_SLIP = 0.02  # the share of next steps that follow no order
_NOTHING = 1e-200


class Cells(NamedTuple):
    """Arrays of one shape, such as (C, S, Q). Only completed steps count as done."""

    mass: Floats  # the probability, within its task
    undone: Floats  # (..., S), the probability that each step is not done
    best: Floats  # the weight of the likeliest history, which the other fields describe
    history: Array  # tuples of step ids, since the chains began
    counts: Ints  # (..., S)
    context: Ints  # in the order model
    origin: Ints  # the flat index of the cell that it was in a tick ago

    def at(self, *index: int | slice | Ints) -> "Cells":
        parts: list[Array] = [part[index] for part in self]
        return Cells(*parts)

    def scaled(self, share: Floats | float) -> "Cells":
        return self._replace(mass=self.mass * share, best=self.best * share)

    def joined(self, other: "Cells") -> "Cells":
        mass, wins = self.mass + other.mass, other.best > self.best
        undone = other.undone - self.undone
        undone *= (other.mass / (mass + _NOTHING)).astype(np.float32)[..., None]
        undone += self.undone
        counts = self.counts.copy()
        counts[wins] = other.counts[wins]
        return Cells(
            mass,
            undone,
            np.maximum(self.best, other.best),
            np.where(wins, other.history, self.history),
            counts,
            np.where(wins, other.context, self.context),
            np.where(wins, other.origin, self.origin),
        )


class Chains:
    """Makes and moves cells of shape (C, S, Q), by the guide's order model without a camera."""

    def __init__(self, scoring: Scoring, stored: StoredFollower) -> None:
        self.order, self._pace = order, pace = scoring.order, stored.spec.pace
        self._logits, cells = (
            scoring.step_blind.logits(None, order.possible),
            stored.looks.cells.shape[1],
        )
        self.shape = tasks, size, _ = (*order.step_ids.shape, cells)
        seconds = np.array([*pace.step_seconds, 1e-9])[order.step_ids]  # slot 0 takes no time
        self._rates = np.empty(self.shape)
        self._rates[..., LEAD_IN] = 1 / pace.pause_seconds
        self._rates[..., PHASES] = ((cells - 2) / seconds)[..., None]
        self._rates[..., REST] = 1 / (_REST_STEPS * pace.usual_seconds + pace.pause_seconds)
        self._anywhere = (order.possible / order.possible.sum(axis=1, keepdims=True))[:, None]
        self._own = np.eye(size, dtype=np.int16) * (np.arange(size) != END).astype(np.int16)
        self._names = _objects([(i,) if real else () for i, real in self._slots()], (tasks, size))
        self._most = max(_MAX_REPEATS, int(order.graph.times.max()))
        self._index = np.arange(np.prod(self.shape)).reshape(self.shape)
        self._tasks = np.arange(tasks)[:, None]

    def between_steps(self, done: Sequence[Sequence[int]], undone: Floats | None = None) -> Cells:
        """Each task after its own list of steps, with any doubt about them in `undone` (C, S)."""
        cells = self._blank()
        for task, steps in enumerate(done):
            self._fill(cells, (task,), steps)
        if undone is not None:
            cells.undone[:] = undone[:, None, None]
        cells.mass[:, END, LAST_PHASE], cells.mass[:, END, REST] = 0.8, 0.2
        return cells._replace(best=cells.mass.copy())

    def anywhere(self, sequences: Sequence[Sequence[Sequence[int]]]) -> Cells:
        """Each task at an unknown point, with what training had usually done by then."""
        order, cells = self.order, self.between_steps([()] * len(sequences))
        cells.mass[:] *= 0.1
        for task, videos in enumerate(sequences):
            for slot in np.flatnonzero(order.is_step[task]):
                step = int(order.step_ids[task, slot])
                pasts = [v[:i] for v in videos for i, other in enumerate(v) if other == step]
                if not pasts:
                    continue
                undone = np.mean([~np.isin(order.step_ids[task], past) for past in pasts], axis=0)
                share = 0.9 * len(pasts) / sum(map(len, videos))
                cells.mass[task, slot, PHASES] = share / (self.shape[2] - 2)
                usual = sorted(pasts, key=len)[len(pasts) // 2]
                self._fill(cells, (task, slot), usual)
                cells.undone[task, slot] = undone
                cells.history[task, slot].fill(tuple(usual))
        return cells._replace(best=cells.mass.copy())

    def advance(self, cells: Cells, seconds: float) -> Cells:
        """One tick of this many seconds, with no evidence."""
        pace = self._pace
        cells = cells._replace(origin=self._index)
        hazards = np.minimum(seconds * self._rates, _MAX_HAZARD * min(seconds, 1))
        moving = cells.scaled(hazards)
        free = self._free(moving)
        following = self._following(free)
        resting = _REST_SHARE * pace.pause_share
        starting = (1 - resting) * following
        starting[..., END] = 0
        born = self._born(free, starting)
        pausing = pace.pause_share * min(1, pace.pause_seconds / max(seconds, 1))

        arriving = Cells(*(np.roll(part, 1, axis=2) for part in moving))
        for cell, inflow in (
            (LEAD_IN, born.scaled(pausing)),
            (1, moving.at(slice(None), slice(None), LEAD_IN).joined(born.scaled(1 - pausing))),
            (REST, free.scaled(resting + (1 - resting) * following[..., END])),
        ):
            for whole, part in zip(arriving, inflow, strict=True):
                whole[:, :, cell] = part
        return cells.scaled(1 - hazards).joined(arriving)

    def weigh(self, cells: Cells, evidence: Floats) -> tuple[Cells, Floats]:
        """The cells given log likelihoods (A + 1, Q), and each task's log likelihood."""
        top = evidence.max()
        cells = cells.scaled(np.exp(np.maximum(evidence - top, -100))[self.order.step_ids])
        total, best = cells.mass.sum(axis=(1, 2)), cells.best.max(axis=(1, 2))
        mass, best = cells.mass / total[:, None, None], cells.best / best[:, None, None]
        # Denormal numbers would slow every later tick.
        return cells._replace(
            mass=mass * (mass > 1e-100),
            best=best * (best > 1e-150),
            undone=cells.undone * (cells.undone > 1e-6),
        ), np.log(total) + top

    def upcoming(self, cells: Cells) -> Floats:
        """(C, S, S): the probability of each slot after each slot's step."""
        return self._following(self._free(cells))

    def mended(
        self, task: int, history: Sequence[int], likely: Flags, earlier: Sequence[int]
    ) -> list[int]:
        """`history` with just the `likely` steps, (S,). One that `earlier` has is not added.

        Any one history has some step wrong, so what most of them agree on is the better guess.
        """
        order, slots = self.order, self.order.slots[task]
        steps = [step for step in history if likely[slots[step]]]
        for step in order.step_ids[task, likely & order.is_step[task]].tolist():
            if step not in steps and step not in earlier:
                later = order.over[task, slots[steps], slots[step]] > 0.5
                steps.insert(int(later.argmax()) if later.any() else len(steps), step)
        return steps

    def _free(self, cells: Cells) -> Cells:
        """(C, S): the last phase, with its step completed, joined to the rest after it."""
        ending, order = cells.at(slice(None), slice(None), LAST_PHASE), self.order
        slots, history = np.arange(order.size), ending.history + self._names
        full = ending.counts[:, slots, slots] >= self._most
        context = np.where(slots != END, order.after(ending.context, slots), ending.context)
        ended = ending._replace(
            undone=ending.undone * (1 - self._own),
            history=np.where(full, ending.history, history),
            counts=np.minimum(ending.counts + self._own, self._most),
            context=context,
        )
        return ended.joined(cells.at(slice(None), slice(None), REST))

    def _following(self, free: Cells) -> Floats:
        progress = self.order.doubtful(free.context, free.counts, free.undone)
        logits = self._logits(progress, 0).reshape(free.undone.shape)
        odds = np.exp(logits - logits.max(axis=2, keepdims=True))
        return np.asarray((1 - _SLIP) / odds.sum(2, keepdims=True) * odds + _SLIP * self._anywhere)

    def _born(self, free: Cells, starting: Floats) -> Cells:
        """(C, S): what flows to each step from all the others."""
        flows, paths = free.mass[..., None] * starting, free.best[..., None] * starting
        mass = flows.sum(axis=1)
        shares = (flows / (mass[:, None] + _NOTHING)).astype(np.float32)
        shares[shares < 1e-6] = 0
        undone = shares.transpose(0, 2, 1) @ free.undone
        parents = free.at(self._tasks, paths.argmax(axis=1))
        return parents._replace(mass=mass, undone=undone, best=paths.max(axis=1))

    def _blank(self) -> Cells:
        shape, by_step = self.shape, (*self.shape, self.order.size)
        history = np.empty(shape, object)
        history.fill(())
        undone, counts = np.ones(by_step, np.float32), np.zeros(by_step, np.int16)
        context = np.zeros(shape, np.intp)
        return Cells(
            np.zeros(shape), undone, np.zeros(shape), history, counts, context, self._index
        )

    def _fill(self, cells: Cells, where: tuple[int, ...], done: Sequence[int]) -> None:
        order, task = self.order, where[0]
        counts = np.bincount(order.slots[task, list(done)], minlength=order.size)
        counts[END] = 0
        cells.counts[where], cells.undone[where] = np.minimum(counts, self._most), counts == 0
        cells.context[where] = order.begin(done[-MEMORY - 1 :])[0].context[task]

    def _slots(self) -> list[tuple[int, bool]]:
        order = self.order
        return list(zip(order.step_ids.ravel().tolist(), order.is_step.ravel(), strict=True))


def _objects(values: Sequence[object], shape: tuple[int, ...]) -> Array:
    array = np.empty(len(values), object)
    for index, value in enumerate(values):
        array[index] = value
    return array.reshape(shape)

"""Read the filter's cells: what is under way, what is done, and what comes next."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mtid_runtime.core.arrays import Floats
from mtid_runtime.following.chains import LEAD_IN, PHASES, REST, Cells, Chains
from mtid_runtime.following.trust import Calibration, Chance, DoneClues, calibrated, done_clues
from mtid_runtime.routing.order import END

_STEADINESS = 1.25  # how many times as likely another step must be to become `current`


class Entry(NamedTuple):
    """A step that is done."""

    step: int
    told: bool  # by the program, and not just seen


@dataclass(frozen=True)
class Estimate:
    """Where the job stands at one moment. A `Chance` is the filter's own, not yet calibrated."""

    chains: Chains
    calibration: Calibration
    cells: Cells
    tasks: Floats  # (C,)
    task: int
    settled: Sequence[Entry]  # before the chains began
    before: Floats  # (S,), the probability that each step was undone then
    untold: float  # the odds that the program leaves a step untold
    begun: int | None  # the step that is told to be under way
    shown: int | None  # the `current` of the estimate before
    fresh: float  # the probability that nothing has changed since the last second that was seen

    @cached_property
    def under_way(self) -> Floats:
        """(A + 1,): the probability of each step, and last of none."""
        if self.begun is not None:
            return np.eye(1, self.chains.order.slots.shape[1], self.begun).ravel()
        chances = self._by_step(self.cells.mass[..., PHASES].sum(axis=2))
        chances[-1] = max(0.0, 1 - chances[:-1].sum())
        return chances

    @cached_property
    def current(self) -> int | None:
        if self.begun is not None:
            return self.begun
        ids = self.chains.order.step_ids[self.task]
        was_shown = ids == (ids[END] if self.shown is None else self.shown)
        slot = (self.under_way[ids] * np.where(was_shown, _STEADINESS, 1)).argmax()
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
        if self.current is not None and (self.begun is not None or self.current not in history):
            likely[slots[self.current]] = False
        settled = [entry.step for entry in self.settled]
        return settled + self.chains.mended(self.task, history, likely, settled)

    def done_without(self, failed: Sequence[int]) -> list[int]:
        """To a camera a failed attempt looks done, so each step's last time goes, unless told."""
        told = {index for index, entry in enumerate(self.settled) if entry.told}
        last = {step: index for index, step in enumerate(self.done) if step in failed}
        gone = set(last.values()) - told
        return [step for index, step in enumerate(self.done) if index not in gone]

    @cached_property
    def done_clues(self) -> DoneClues:
        undone = self.cells.undone[self.task]
        under_way = undone[:, PHASES, END].sum(axis=1)
        earlier = self.chains.order.graph.earlier[self.task]
        return done_clues(self.before, undone.sum(axis=(0, 1)), under_way, earlier, self.untold)

    @cached_property
    def done_chances(self) -> Floats:
        """(S,): the probability that each step of the task is done."""
        return 1 - self.before * (1 - self.calibration.done(self.done_clues))

    @property
    def is_complete(self) -> bool:
        """Whether `done` has every required step."""
        order = self.chains.order
        counts = np.bincount(order.slots[self.task, self.done], minlength=order.size)
        return bool((counts >= order.graph.times[self.task]).all())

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
        mass, following = self.cells.mass, self._following
        chances = self._by_step(
            np.einsum("cs,csa->ca", mass[..., 1:].sum(axis=2), following) + mass[..., LEAD_IN]
        )
        if self.current is not None:
            chances[self.current] = 0
        return np.asarray(chances / chances.sum())

    @property
    def confidence(self) -> float:
        """That `current` is right."""
        return calibrated(self.calibration.current, self.current_chance()) * self.fresh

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
        mass, following = self.cells.mass, self._following
        resting = mass[..., REST].copy()
        resting[:, END] = mass[:, END].sum(axis=1)
        begun = mass[..., :REST].sum(axis=2) * self.chains.order.is_step
        return self._by_step(np.einsum("cs,csa->ca", resting, following) + begun)

    @cached_property
    def _following(self) -> Floats:
        return self.chains.upcoming(self.cells)

    def _by_step(self, by_slot: Floats) -> Floats:
        order, weights = self.chains.order, by_slot * self.tasks[:, None]
        sums = np.bincount(order.step_ids.ravel(), weights.ravel(), order.slots.shape[1])
        return sums.astype(float, copy=False)

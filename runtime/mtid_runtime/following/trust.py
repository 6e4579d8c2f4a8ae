"""The features that calibrate a follower, by name. A stored follower's terms refer to them."""

import math
from typing import NamedTuple

import numpy as np

from mtid_runtime.bundle.follower import Trust
from mtid_runtime.core.arrays import Flags, Floats, Ints
from mtid_runtime.routing.features import Features
from mtid_runtime.routing.linear import Linear
from mtid_runtime.routing.scoring import sigmoid

_CERTAIN = 1 - 1e-12


class TaskClues(NamedTuple):
    videos: Ints  # (C,), in training
    fit: Floats  # (C,), each chain's log likelihood, in which old seconds fade
    likeness: Floats  # (C,), the cosine between the stream so far and each task
    seen: float  # from 0 at the start of the stream towards 1


OF_TASK: Features[TaskClues] = {
    "videos": lambda clues: np.log(clues.videos + 1.0),
    "fit": lambda clues: clues.fit,
    "likeness": lambda clues: 4 * clues.likeness,
    "likeness so far": lambda clues: 4 * clues.likeness * clues.seen,
}


class DoneClues(NamedTuple):
    """What the filter makes of a task's steps, (S,), since its chains began."""

    seen: Floats  # the probability that each was done
    passed: Floats  # that a step which needs it was begun


# A short step is easily missed, and the filter is then too ready to think it left out.
OF_DONE: Features[DoneClues] = {
    "bias": lambda clues: np.ones_like(clues.seen),
    "logit": lambda clues: np.log((clues.seen + 1e-6) / (1 - clues.seen + 1e-6)),
    "passed": lambda clues: 2 * clues.passed,
}


class Chance(NamedTuple):
    """What the filter makes of a claim, before calibration."""

    raw: float
    between_steps: bool


OF_CHANCE: Features[Chance] = {
    "bias": lambda _: 1.0,
    "logit": lambda chance: math.log((chance.raw + 1e-4) / (1 - min(chance.raw, 1) + 1e-4)),
    "between steps": lambda chance: float(chance.between_steps),
}


def done_clues(
    before: Floats, undone: Floats, under_way: Floats, earlier: Flags, untold: float
) -> DoneClues:
    """From each step's probability of being undone when the chains began, and now.

    `earlier` (S, S) is the graph's. `untold` is the odds that a program leaves a step untold.
    """
    seen = np.minimum(np.maximum(1 - undone / (before + 1e-12), 0), 1) * (before > 0)
    then, now = (earlier.T * np.array([1 - before, 1 - undone + under_way])[:, None]).max(axis=2)
    return DoneClues(
        untold * seen / (untold * seen + 1 - seen), untold * (np.minimum(now, 1) - then)
    )


class Calibration:
    """A follower's terms, joined to their features. `Trust` says what each is."""

    def __init__(self, trust: Trust) -> None:
        self.task, self.off_task = Linear(OF_TASK, trust.task), trust.off_task
        self._done = Linear(OF_DONE, trust.done)
        self.current, self.state, self.first, self.over = (
            Linear(OF_CHANCE, terms)
            for terms in (trust.current, trust.state, trust.first, trust.over)
        )

    def done(self, clues: DoneClues) -> Floats:
        """(S,): the probability that the camera has watched each step being done."""
        return np.asarray((clues.seen > 1e-9) / (1 + np.exp(-self._done(clues))))


def calibrated(score: Linear[Chance], chance: Chance) -> float:
    """Only what the program has told is certain, and that stays so."""
    return 1.0 if chance.raw >= _CERTAIN else sigmoid(score(chance))

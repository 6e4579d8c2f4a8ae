"""The features that calibrate a follower, by name. A stored follower's terms refer to them."""

import math
from typing import NamedTuple

import numpy as np

from mtid_runtime.bundle.follower import Trust
from mtid_runtime.core.arrays import Floats, Ints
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


class Chance(NamedTuple):
    """What the filter makes of a claim, before calibration."""

    raw: float
    between_steps: bool


OF_CHANCE: Features[Chance] = {
    "bias": lambda _: 1.0,
    "logit": lambda chance: math.log((chance.raw + 1e-4) / (1 - min(chance.raw, 1) + 1e-4)),
    "between steps": lambda chance: float(chance.between_steps),
}


class Calibration:
    """A follower's terms, joined to their features. `Trust` says what each is."""

    def __init__(self, trust: Trust) -> None:
        self.task, self.off_task = Linear(OF_TASK, trust.task), trust.off_task
        self.current, self.state, self.first, self.over = (
            Linear(OF_CHANCE, terms)
            for terms in (trust.current, trust.state, trust.first, trust.over)
        )


def calibrated(score: Linear[Chance], chance: Chance) -> float:
    """Only what the program has told is certain, and that stays so."""
    return 1.0 if chance.raw >= _CERTAIN else sigmoid(score(chance))

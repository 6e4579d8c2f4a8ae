"""What the guide's network says of one observation, and the features that are made of it."""

from typing import NamedTuple

import numpy as np

from mtid_runtime.core.arrays import Floats
from mtid_runtime.routing.order import Order

# Each head scores every step and the end. Regressions read an observation as a start and as a
# goal, and give something like probabilities; the last two heads are cosines to prototypes.
START_HEADS = ("next", "second", "soon")
GOAL_HEADS = ("just done", "lately")
REGRESSED = (*START_HEADS, *GOAL_HEADS)
HEADS = (*REGRESSED, "like next", "like just done")
STEP_FEATURES = (*HEADS, *(f"log {head}" for head in REGRESSED))
TASK_FEATURES = ("task", "like task", "best next", "best just done", "like next", "like just done")
SKETCH_WIDTH = 32
FAMILIARITY_WIDTH = 3

_NEXT_AND_DONE = [HEADS.index("next"), HEADS.index("just done")]
_DONE = [STEP_FEATURES.index(name) for name in ("just done", "log just done", "like just done")]
_SCALE = 4  # brings scores to about the size of logits


def evidence_width(tasks: int, steps: int) -> int:
    return len(HEADS) * (steps + 1) + 2 * tasks + SKETCH_WIDTH + FAMILIARITY_WIDTH


class Evidence(NamedTuple):
    """The network's output for any number of observations, part by part."""

    steps: Floats  # (..., STEP_FEATURES, A + 1)
    tasks: Floats  # (..., 2, C), by regression and by prototypes
    sketch: Floats  # (..., SKETCH_WIDTH), a unit vector that is alike for alike observations
    likeness: Floats  # (..., 2), cosines to the nearest training observation, centred and not
    log_size: Floats  # (...), of the observation's distance from the training mean

    @classmethod
    def split(cls, values: Floats, steps: int) -> "Evidence":
        first, last = len(HEADS) * (steps + 1), -SKETCH_WIDTH - FAMILIARITY_WIDTH
        batch = values.shape[:-1]
        heads = values[..., :first].reshape(*batch, len(HEADS), steps + 1)
        logs = np.log(np.maximum(heads[..., : len(REGRESSED), :], 0) + np.float32(0.04))
        return cls(
            np.concatenate([_SCALE * heads, logs], axis=-2),
            _SCALE * values[..., first:last].reshape(*batch, 2, -1),
            values[..., last:-FAMILIARITY_WIDTH],
            values[..., -FAMILIARITY_WIDTH:-1],
            values[..., -1],
        )

    def step_features(self, order: Order) -> Floats:
        """(C, STEP_FEATURES, S), of one observation."""
        return self.steps[:, order.step_ids].swapaxes(0, 1)

    def task_features(self, order: Order) -> Floats:
        """(TASK_FEATURES, C), of one observation."""
        own = self.steps[: len(HEADS), order.step_ids]
        best = (own[_NEXT_AND_DONE] * order.is_step).max(axis=-1)
        alike = np.log((np.exp(3 * own[-2:]) * order.frequency).sum(axis=-1)) / 3
        return np.concatenate([self.tasks, best, alike])

    def just_did(self) -> Floats:
        """Features (..., 3, A + 1) for each step having just ended, and last for the task."""
        features = self.steps[..., _DONE, :]
        features[..., -1, :] -= features[..., -1, :].max(axis=-1, keepdims=True)
        return features

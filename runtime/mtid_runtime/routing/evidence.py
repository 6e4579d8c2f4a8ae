"""What the guide's network says of one observation."""

from typing import NamedTuple

import numpy as np

from mtid_runtime.core.arrays import Floats

# Each head scores every step and the end. Regressions give something like probabilities.
START_HEADS = (
    "next",  # it comes next
    "second",  # it comes after the next
    "soon",  # it comes, and the sooner the more
)
GOAL_HEADS = (
    "just done",  # it has just ended
    "lately",  # it has ended, and the later the more
)
REGRESSED = (*START_HEADS, *GOAL_HEADS)
HEADS = (
    *REGRESSED,
    "like next",  # the cosine to the typical observation before it
    "like just done",  # and to that at its end
)
STEP_SCORES = (*HEADS, *(f"log {head}" for head in REGRESSED))
SKETCH_WIDTH = 32
FAMILIARITY_WIDTH = 3

_SCALE = 4  # brings scores to about the size of logits


class Familiarity(NamedTuple):
    """How like the training data any number of observations are."""

    likeness: Floats  # (..., 2), cosines to the nearest training observation, centred and not
    log_size: Floats  # (...), of the observation's distance from the training mean

    @classmethod
    def of(cls, values: Floats) -> "Familiarity":
        return cls(values[..., -FAMILIARITY_WIDTH:-1], values[..., -1])


class Evidence(NamedTuple):
    steps: dict[str, Floats]  # (A + 1,) for each of STEP_SCORES
    task: Floats  # (C,), by regression
    like_task: Floats  # (C,), the cosine to each task's typical observation
    sketch: Floats  # (SKETCH_WIDTH,), a unit vector that is alike for alike observations
    familiarity: Familiarity

    @classmethod
    def split(cls, values: Floats, steps: int) -> "Evidence":
        """Name the parts of the network's output, (K,)."""
        first, last = len(HEADS) * (steps + 1), -SKETCH_WIDTH - FAMILIARITY_WIDTH
        heads = values[:first].reshape(len(HEADS), steps + 1)
        logs = np.log(np.maximum(heads[: len(REGRESSED)], 0) + np.float32(0.04))
        task, like_task = _SCALE * values[first:last].reshape(2, -1)
        return cls(
            dict(zip(STEP_SCORES, (*(_SCALE * heads), *logs), strict=True)),
            task,
            like_task,
            values[last:-FAMILIARITY_WIDTH],
            Familiarity.of(values),
        )

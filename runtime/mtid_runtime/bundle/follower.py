"""What a follower knows besides its guide, as the checkpoint and the bundle store it.

A step is a chain of Q cells: the lead-in to it, its phases, and the rest after it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from mtid_runtime.bundle.knowledge import Knowledge, Term
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.core.records import Record

Seconds = Annotated[float, Field(gt=0)]
Motion = Annotated[float, Field(ge=0)]
Terms = Annotated[tuple[Term, ...], Field(min_length=1)]


@dataclass(frozen=True)
class Pace(Record):
    """How long things take in the training videos."""

    step_seconds: tuple[Seconds, ...]
    """The mean length of each step."""
    usual_seconds: Seconds
    """The median length of all steps. It is the follower's unit of time."""
    pause_share: Annotated[float, Field(gt=0, lt=1)]
    """Of the steps that come after a pause."""
    pause_seconds: Seconds
    """The mean length of such a pause."""
    least_motion: Annotated[tuple[Motion, ...], Field(min_length=2, max_length=2)]
    """Quick, and lasting. A scene with less of either is stiller than work is, and counts less."""


@dataclass(frozen=True)
class Trust(Record):
    """The terms of the follower's probabilities. `following/trust.py` declares their features."""

    task: Terms
    """(C,): the logit of each task."""
    done: Terms
    """(S,): the logit that the camera has watched each step being done."""
    current: Terms
    """The logit that the step under way, or that there is none, is right."""
    state: Terms
    """The logit that the task, the step under way and the set of steps done are all right."""
    first: Terms
    """The logit that the next step is right between steps, although the state is not."""
    over: Terms
    """The logit that the job is over, although the state is not right."""
    off_task: Annotated[float, Field(gt=0)]
    """A given task no longer fits when its logit is this far behind the best."""


class Looks(NamedTuple):
    """How rows of W features look, in D whitened components."""

    mean: Floats  # (W,)
    axes: Floats  # (W, D), the guide's, before whitening
    references: Floats  # (2, D, R), its directions of training observations on those axes
    whitening: Floats  # (W, D)
    cells: Floats  # (A + 1, Q, D), unit vectors, apart from the room
    task_whitening: Floats  # (D, D)
    tasks: Floats  # (C, D), unit vectors, room and all


@dataclass(frozen=True)
class FollowerSpec(Record):
    pace: Pace
    trust: Trust


class StoredFollower(NamedTuple):
    spec: FollowerSpec
    looks: Looks


def restore_follower(
    spec: FollowerSpec, arrays: Mapping[str, ArrayLike], guide: Knowledge, observation_dim: int
) -> StoredFollower:
    """Raise ValueError unless the parts fit each other."""
    looks = Looks(*(np.asarray(arrays.get(name, ()), np.float32) for name in Looks._fields))
    width, steps = observation_dim // OBSERVATION_SECONDS, len(guide.steps)
    cells, kept = looks.cells.shape[1:] if looks.cells.ndim == 3 else (0, 0)
    shapes = (
        (width,),
        (width, kept),
        (2, kept, max(1, looks.references.shape[-1])),
        (width, kept),
        (steps + 1, cells, kept),
        (kept, kept),
        (len(guide.tasks), kept),
    )
    fitting = (
        tuple(array.shape for array in looks) == shapes and len(spec.pace.step_seconds) == steps
    )
    if cells < 3 or not fitting or not all(np.isfinite(array).all() for array in looks):
        raise ValueError("the follower's arrays do not fit each other, or its guide")
    return StoredFollower(spec, looks)

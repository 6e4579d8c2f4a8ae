"""What a planner returns, and how scores and samples become it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtid_runtime.core.arrays import Floats, Ints


@dataclass(frozen=True)
class Alternative:
    steps: list[str]
    step_ids: list[int]
    share: float  # of the samples, from 0 to 1; a guide's confidence


@dataclass(frozen=True, eq=False)
class Plan:
    """`task` and `task_logits` are None for a model without tasks. The arrays are the caller's."""

    task: str | None
    steps: list[str]
    step_ids: list[int]
    scores: Floats  # (T, A), of the first sample that gave this plan
    task_logits: Floats | None  # (C,)
    alternatives: list[Alternative]  # every distinct plan, this one first
    familiar: bool | None = None  # whether both ends are like the training data; needs a guide


def best_steps(scores: Floats, allowed: Sequence[int] = ()) -> Ints:
    """The runtime's one way from scores (..., T, A) to step ids (..., T), among any `allowed`."""
    if not allowed:
        return np.asarray(scores.argmax(axis=-1))
    ids = np.unique(allowed)
    return np.asarray(ids[scores[..., ids].argmax(axis=-1)])


class Candidate(NamedTuple):
    step_ids: tuple[int, ...]
    share: float
    first_sample: int


def rank_plans(samples: Ints) -> list[Candidate]:
    """The distinct rows of (samples, T), most frequent first; the earlier one wins a tie."""
    plans = [tuple(plan) for plan in samples.tolist()]
    first = {plan: index for index, plan in reversed(list(enumerate(plans)))}
    return [
        Candidate(plan, count / len(plans), first[plan])
        for plan, count in Counter(plans).most_common()
    ]

"""What a planner returns."""

from dataclasses import dataclass

from mtid_runtime.arrays import Floats


@dataclass(frozen=True)
class Alternative:
    steps: list[str]
    step_ids: list[int]
    share: float  # of the samples, from 0 to 1


@dataclass(frozen=True, eq=False)
class Plan:
    """`task` and `task_logits` are None for a model without tasks. The arrays are the caller's."""

    task: str | None
    steps: list[str]
    step_ids: list[int]
    scores: Floats  # (T, A), of the first sample that gave this plan
    task_logits: Floats | None  # (C,)
    alternatives: list[Alternative]  # every distinct plan, this one first

"""All that a guide knows besides its network, as the checkpoint and the manifest store it."""

import itertools
from dataclasses import dataclass

from mtid_runtime.core.records import Record
from mtid_runtime.routing import order
from mtid_runtime.routing.evidence import HEADS, STEP_FEATURES, TASK_FEATURES, evidence_width

HISTORIES = ("known", "unknown")
GOALS = ("none", "named", "seen")
LENGTHS = ("open", "fixed")
MODES = tuple("/".join(mode) for mode in itertools.product(HISTORIES, GOALS, LENGTHS))
DEPTHS = 4  # a route's first steps have weights of their own; all later ones share the last
APPROACH = 3  # the last steps of a route of fixed length, of which a goal tells something
# The end of the task has a bias and an extra weight for each feature, after those of all slots.
NEXT_STEP_FEATURES = (*order.FEATURES, *STEP_FEATURES)
STEP_WEIGHTS = 2 * len(NEXT_STEP_FEATURES) + 1

# The linear models of `scoring` and `confidence`, and how many weights each has.
WEIGHT_COUNTS = {
    **{f"step/{history}/{depth}": STEP_WEIGHTS for history in HISTORIES for depth in range(DEPTHS)},
    "step/blind": STEP_WEIGHTS,
    "task/start": 2 + len(TASK_FEATURES),
    "task/both": 2 + 2 * len(TASK_FEATURES),
    "arrival": len(STEP_FEATURES),
    "approach": APPROACH * len(HEADS),
    "closing": 4,
    "reached/named": 5,
    "reached/seen": 8,
    **{f"{what}/{mode}": 5 for what in ("route", "next") for mode in MODES},
}


@dataclass(frozen=True)
class Knowledge(Record):
    tasks: tuple[str, ...]
    steps: tuple[str, ...]
    sequences: tuple[tuple[tuple[int, ...], ...], ...]
    """For each task, the step ids of each of its training videos."""
    weights: dict[str, tuple[float, ...]]
    """Of the linear models that weigh order against evidence, and calibrate confidence."""
    min_likeness: tuple[float, float]
    """The least cosines to a training observation, centred and not, that are familiar."""
    log_sizes: tuple[float, float]
    """The least and the most log distance from the training mean that is familiar."""

    def __post_init__(self) -> None:
        videos = [video for task in self.sequences for video in task]
        known = all(video and 0 <= min(video) <= max(video) < len(self.steps) for video in videos)
        if len(self.sequences) != len(self.tasks) or not videos or not known:
            raise ValueError("sequences must list videos of known step ids for each task")
        counts = {name: len(weights) for name, weights in self.weights.items()}
        if wrong := counts.items() ^ WEIGHT_COUNTS.items():
            raise ValueError(f"weights has too many or too few values for {min(wrong)[0]}")

    @property
    def evidence_width(self) -> int:
        return evidence_width(len(self.tasks), len(self.steps))

"""All that a guide knows besides its network, as the checkpoint and the manifest store it.

Each of its scores is a sum of terms, and a term names its feature: `routing/features.py` declares
them. A feature that no term names is not computed.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from mtid_runtime.bundle.task_graph import TaskGraph
from mtid_runtime.core.records import Record

DEPTHS = 4  # a term can tell a route's first three steps from each other, and from all later ones

History = Literal["known", "unknown"]
Goal = Literal["none", "named", "seen"]
Length = Literal["open", "fixed"]


@dataclass(frozen=True)
class Term(Record):
    feature: str
    weight: float


@dataclass(frozen=True)
class StepTerm(Term):
    depth: Annotated[int, Field(ge=0, lt=DEPTHS)] | None = None
    """It counts only for this step of a route, from 0. The last depth covers all later steps."""
    end_only: bool = False
    """It counts only for the end of the task."""


@dataclass(frozen=True)
class ApproachTerm(Term):
    before_last: Annotated[int, Field(ge=0)]
    """It counts for the step that comes this many before a route's last."""


@dataclass(frozen=True)
class ConfidenceTerm(Term):
    """It counts only for queries with this history, goal and length. None stands for any."""

    history: History | None = None
    goal: Goal | None = None
    length: Length | None = None


@dataclass(frozen=True)
class Weights(Record):
    """The terms of each score, with its shape for H histories, C tasks, S slots and A steps."""

    step_with_history: tuple[StepTerm, ...]
    """(H, S): the logit of each step as the next, when `done` is given."""
    step_without_history: tuple[StepTerm, ...]
    """(H, S): the same when it is not."""
    step_blind: tuple[StepTerm, ...]
    """(H, S): the same from `done` alone, for the closed loop's baseline."""
    task_from_start: Annotated[tuple[Term, ...], Field(min_length=1)]
    """(C,): the logit of each task."""
    task_from_both: Annotated[tuple[Term, ...], Field(min_length=1)]
    """(C,): the same with a seen goal."""
    arrival: Annotated[tuple[Term, ...], Field(min_length=1)]
    """(A + 1,): how well each step fits a seen goal, as the last of a route."""
    approach: tuple[ApproachTerm, ...]
    """(A + 1,): how well it fits a seen goal, near the end of a route of fixed length."""
    closing: tuple[Term, ...]
    """The logit that a seen goal shows the end of the task."""
    reached_named: tuple[Term, ...]
    """The logit that a named goal needs no more steps, when `done` is not given."""
    reached_seen: tuple[Term, ...]
    """The logit that a seen goal needs no more steps."""
    route_confidence: tuple[ConfidenceTerm, ...]
    """The logit that a whole route is right."""
    next_confidence: tuple[ConfidenceTerm, ...]
    """The logit that its first step is right."""


@dataclass(frozen=True)
class Knowledge(Record):
    tasks: tuple[str, ...]
    steps: tuple[str, ...]
    sequences: tuple[tuple[tuple[int, ...], ...], ...]
    """For each task, the step ids of each of its training videos."""
    graphs: tuple[TaskGraph, ...]
    """For each task, what it requires."""
    weights: Weights
    min_likeness: tuple[float, float]
    """The least cosines to a training observation, centred and not, that are familiar."""
    log_sizes: tuple[float, float]
    """The least and the most log distance from the training mean that is familiar."""

    def __post_init__(self) -> None:
        videos = [video for task in self.sequences for video in task]
        known = all(video and 0 <= min(video) <= max(video) < len(self.steps) for video in videos)
        if len(self.sequences) != len(self.tasks) or not videos or not known:
            raise ValueError("sequences must list videos of known step ids for each task")
        named = (step for graph in self.graphs for step in graph.named)
        if len(self.graphs) != len(self.tasks) or not all(0 <= s < len(self.steps) for s in named):
            raise ValueError("graphs must hold a graph of known step ids for each task")

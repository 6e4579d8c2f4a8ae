"""What `Planner.route` returns."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class RouteAlternative:
    steps: list[str]
    step_ids: list[int]
    confidence: float  # that exactly these steps are right, from 0 to 1


@dataclass(frozen=True)
class Route:
    task: str
    steps: list[str]
    step_ids: list[int]
    finished: bool  # the goal is reached or the task is over, and `steps` is empty
    confidence: float  # that the whole route is right, from 0 to 1
    next_confidence: float  # that its first step, or "finished", is right
    familiar: bool  # False if an observation is unlike the training data
    alternatives: list[RouteAlternative]  # the best distinct routes, this one first
    ready: list[str] = field(default_factory=list)  # may be done now, the likeliest first
    blocked: list[str] = field(default_factory=list)  # are avoided, or depend on a step that is
    overdue: list[str] = field(default_factory=list)  # are required, and were passed over

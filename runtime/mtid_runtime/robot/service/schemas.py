"""The service's requests and replies. Their docstrings become its OpenAPI description.

A request gives only the JSON form of its arguments. What they may hold is for the planner to check.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, StrictBool, StrictFloat, StrictInt, StrictStr, WrapValidator

from mtid_runtime.core.plan import Alternative
from mtid_runtime.core.records import FieldError, Record
from mtid_runtime.robot.service.parsing import few_keys
from mtid_runtime.routing.query import MAX_NAMES, RouteQuery
from mtid_runtime.routing.route import Route

MAX_SAMPLES = 1_000

T = TypeVar("T")


def _expected(forms: str) -> WrapValidator:
    """One message for a value that has several forms, in place of one for each form."""

    def validate(value: object, handler: Any) -> object:
        try:
            return handler(few_keys(value))
        except ValueError:
            raise FieldError(f"must be {forms}") from None

    return WrapValidator(validate)


_List = Annotated[list[T], Field(fail_fast=True)]
_Number = Annotated[StrictFloat, Field(allow_inf_nan=True)]  # the planner has a message for these
Numbers = _List[_Number] | _List[_List[_Number]] | _List[_List[_List[_Number]]]
Name = Annotated[str, Field(max_length=1000)]
Names = Annotated[_List[Name], Field(max_length=MAX_NAMES)]


@dataclass(frozen=True)
class Picture(Record):
    picture: str
    """A JPEG or PNG file's bytes, in base64."""


_SCENE = 'a list of numbers, or {"picture": BASE64}'
_GOAL = "An observation; a picture; the name of the last step; or null, for the end of the task."
Scene = Numbers | Picture
Start = Annotated[Scene | Literal["camera"], _expected(f'"camera", {_SCENE}')]
Goal = Annotated[Scene | Name | None, _expected(f"a step's name, {_SCENE}")]
Id = Annotated[StrictStr | StrictInt | None, _expected("text or a whole number")]


@dataclass(frozen=True)
class PlanRequest(Record):
    start: Start
    """An observation; a picture; or "camera", for the last three seconds sent to /frames."""
    goal: Goal
    """An observation or a picture. Only /route takes a step's name, or null."""
    seed: StrictInt = 0
    task: Name | None = None
    samples: Annotated[StrictInt, Field(ge=1, le=MAX_SAMPLES)] = 1
    noise: Annotated[Numbers | None, _expected("lists of numbers")] = None


@dataclass(frozen=True)
class RunSettings(Record):
    goal: Annotated[Goal, Field(description=_GOAL)] = None
    task: Name | None = None
    done: Names | None = field(default_factory=list)
    avoid: Names = field(default_factory=list)
    """Steps that cannot be done. They block the steps that need them."""
    skip: Names = field(default_factory=list)
    """Steps that are waived: they count as met, though not done."""


@dataclass(frozen=True)
class SessionSettings(RunSettings):
    follow: StrictBool = False
    """Let the camera tell what is done."""
    id: Id = None
    """If the present run began with this id, it goes on, so a retry wipes nothing."""


@dataclass(frozen=True)
class SessionRouteRequest(Record):
    start: Start = "camera"
    length: StrictInt | None = None
    top: StrictInt = RouteQuery.top


@dataclass(frozen=True)
class RouteRequest(RunSettings, SessionRouteRequest):
    start: Start = field()  # has no default here
    """An observation; a picture; or "camera", for the last three seconds sent to /frames."""
    done: Names | None = None
    """The steps so far, in order. Null means that the history is unknown."""


@dataclass(frozen=True)
class Step(Record):
    step: Name
    id: Id = None
    """A repeat of an id within a run changes nothing, so a retry is safe."""


@dataclass(frozen=True)
class Begun(Step):
    step: Name | None  # type: ignore[assignment]
    """Null withdraws the step that was begun."""


@dataclass(frozen=True)
class Row(Record):
    row: Annotated[Numbers, _expected("a list of numbers")]
    """One second of features: a third of an observation."""
    timestamp: StrictFloat
    """In seconds. A repeat is dropped, so a retry is safe."""


@dataclass(frozen=True)
class BeliefReply(Record):
    task: str
    current: str | None
    done: list[str]
    confidence: float
    task_confidence: float
    familiar: bool
    on_task: bool


@dataclass(frozen=True)
class SessionReply(RunSettings):
    follow: bool = False
    live: bool = False
    """False while no fresh frames or rows come, so that steps may be passing unseen."""
    belief: BeliefReply | None = None
    """Only a run that follows has `follow`, `live` and `belief`."""


@dataclass(frozen=True)
class Ended(Record):
    ended: bool
    """False if there was no run, as after a retry."""


@dataclass(frozen=True)
class Refusal(Record):
    error: str
    """What was wrong, what was expected, and the fix."""


@dataclass(frozen=True)
class CameraState(Record):
    ready: bool
    age: float | None
    """Seconds since the last frame with a new timestamp; null before the first."""
    problem: str | None
    """Why the camera is not ready."""
    dropped: int
    """Damaged frames so far."""


@dataclass(frozen=True)
class Health(Record):
    ready: bool
    backend: str
    precision: str
    camera: CameraState | None
    """Null for a bundle that takes no live camera."""


@dataclass(frozen=True)
class Model(Record):
    model: str
    tasks: tuple[str, ...]
    steps: tuple[str, ...]
    horizon: int
    observation_dim: int
    window: str
    checksum: str
    """SHA-256 of the checkpoint that the bundle was exported from."""
    encoder: str | None
    routes: bool
    """Whether the bundle has a guide."""


@dataclass(frozen=True)
class PlanAlternative(Alternative, Record):
    pass


@dataclass(frozen=True)
class PlanReply(Record):
    steps: list[str]
    step_ids: list[int]
    task: str | None
    familiar: bool | None
    alternatives: list[PlanAlternative]
    backend: str
    precision: str


@dataclass(frozen=True, kw_only=True)
class RouteReply(Route, Record):
    backend: str
    precision: str


@dataclass(frozen=True)
class SessionRouteReply(RouteReply):
    belief: BeliefReply | None = None
    """Only a run that follows has it."""

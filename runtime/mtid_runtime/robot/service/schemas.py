"""The service's requests and replies. Their docstrings become its OpenAPI description.

A request gives only the JSON form of its arguments. What they may hold is for the planner to check.
"""

import codecs
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar, cast

from pydantic import Field, StrictFloat, StrictInt, WrapValidator
from pydantic_core import from_json
from starlette.exceptions import HTTPException

from mtid_runtime.core.plan import Alternative
from mtid_runtime.core.records import FieldError, KeysError, Record, field_schemas, from_plain
from mtid_runtime.errors import InputError
from mtid_runtime.routing.query import MAX_NAMES, RouteQuery
from mtid_runtime.routing.route import Route

MAX_SAMPLES = 1_000
MAX_PICTURE_PIXELS = 64_000_000

_MAX_KEYS = 32

T = TypeVar("T")


def _expected(forms: str) -> WrapValidator:
    """One message for a value that has several forms, in place of one for each form."""

    def validate(value: object, handler: Any) -> object:
        try:
            return handler(_few_keys(value))
        except ValueError:
            raise FieldError(f"must be {forms}") from None

    return WrapValidator(validate)


def _few_keys(value: object) -> object:
    """Each unknown key would cost an error record of its own."""
    if isinstance(value, dict) and len(value) > _MAX_KEYS:
        raise ValueError(f"the content must have a few keys, not {len(value):,}")
    return value


def read_request(record: type[T], body: bytes) -> T:
    """Its parser is several times faster on numbers than Python's, and limits their nesting."""
    try:
        value = from_json(body.removeprefix(codecs.BOM_UTF8) or b"{}")
    except ValueError as error:
        raise HTTPException(400, f"The body is not JSON in UTF-8: {error}") from None
    try:
        return from_plain(record, _few_keys(value))
    except KeysError as error:
        keys = ", ".join(field_schemas(cast(type, record)))
        raise InputError(f"{error}. This request takes {keys}.") from None
    except ValueError as error:
        raise InputError(f"{error}.") from None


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
class SessionSettings(Record):
    goal: Annotated[Goal, Field(description=_GOAL)] = None
    task: Name | None = None
    done: Names | None = field(default_factory=list)
    avoid: Names = field(default_factory=list)


@dataclass(frozen=True)
class SessionRouteRequest(Record):
    start: Start = "camera"
    length: StrictInt | None = None
    top: StrictInt = RouteQuery.top


@dataclass(frozen=True)
class RouteRequest(SessionSettings, SessionRouteRequest):
    start: Start = field()  # has no default here
    """An observation; a picture; or "camera", for the last three seconds sent to /frames."""
    done: Names | None = None
    """The steps so far, in order. Null means that the history is unknown."""


@dataclass(frozen=True)
class Step(Record):
    step: Name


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


@dataclass(frozen=True)
class Health(Record):
    ready: bool
    backend: str
    precision: str
    camera: CameraState | None
    """Null for a bundle without an encoder."""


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


@dataclass(frozen=True)
class RouteReply(Route, Record):
    backend: str
    precision: str

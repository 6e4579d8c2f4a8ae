"""Settings and stored records: plain dataclasses, which pydantic validates as they are read."""

import reprlib
from functools import cache
from typing import Any, TypeVar, cast

from pydantic import ConfigDict, TypeAdapter, ValidationError, field_validator

T = TypeVar("T")

# What follows a key's name, by pydantic's type of error. Other types keep pydantic's own words.
_KEY_PROBLEMS = {"missing": "is missing", "unexpected_keyword_argument": "is not known"}
_PROBLEMS = {
    **_KEY_PROBLEMS,
    **dict.fromkeys(
        ("int_type", "int_parsing", "int_from_float"), "must be a whole number, not {value}"
    ),
    "literal_error": "must be one of {expected}, not {value}",
    "greater_than_equal": "must be at least {ge}, not {value}",
    "less_than_equal": "must be at most {le}, not {value}",
    "tuple_type": "must be a list, not {value}",
    "dataclass_type": "must be an object, not {value}",
}


class FieldError(ValueError):
    """What a field's validator raises. Its text follows the field's name."""


class KeysError(ValueError):
    """A record lacks a key, or has one that is not known."""


class Record:
    """A base for dataclasses. Unknown keys are refused, and a field's docstring is its meaning.

    `__post_init__` may check fields against each other. Its ValueError starts with a field's name.
    """

    __pydantic_config__ = ConfigDict(
        extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _flags_are_not_numbers(cls, value: object, validate: Any) -> object:
        result = validate(value)
        if isinstance(value, bool) and not isinstance(result, bool):
            raise FieldError(f"must be a number, not {str(value).lower()}")
        return result


@cache
def _adapter(record: type) -> TypeAdapter[Any]:
    return TypeAdapter(record)


@cache
def field_schemas(record: type) -> dict[str, Any]:
    return dict(_adapter(record).json_schema()["properties"])


def from_plain(record: type[T], value: object, where: str = "") -> T:
    """Convert JSON-like values to `record`, or raise ValueError with the bad key and value."""
    try:
        return cast(T, _adapter(cast(type, record)).validate_python(value))
    except ValidationError as error:
        # A misspelt key explains why the right one is missing, so it goes first.
        first = min(error.errors(), key=lambda problem: problem["type"] == "missing")
    key = ".".join(str(part) for part in (where, *first["loc"]) if part != "")
    context = first.get("ctx", {})
    if "error" in context:
        joint = " " if isinstance(context["error"], FieldError) else "."
        raise ValueError(f"{key}{joint}{context['error']}".lstrip("."))
    wording = _PROBLEMS.get(first["type"], "{message}, not {value}")
    message = first["msg"].replace("Input should", "must")
    problem = wording.format(**context, message=message, value=reprlib.repr(first["input"]))
    kind = KeysError if first["type"] in _KEY_PROBLEMS else ValueError
    raise kind(f"{key or 'the content'} {problem}")

"""Build typed dataclasses from JSON-like values, naming the field that is wrong."""

import dataclasses
import math
import reprlib
import types
from functools import cache
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")

_WORDS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}


@cache
def field_types(record: type) -> dict[str, Any]:
    return get_type_hints(record)


def from_plain(record: type[T], value: object, where: str = "") -> T:
    """Convert `value` to `record`, or raise ValueError with the path of the bad field."""
    return cast(T, _convert(record, value, where))


def _convert(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in _WORDS:
        if kind is float and type(value) is int and abs(value) < 2**1023:
            return float(value)
        if kind is int and type(value) is float and value.is_integer():
            return int(value)
        if type(value) is kind and (kind is not float or math.isfinite(value)):
            return value
        raise _mismatch(where, _WORDS[kind], value)
    if origin is Literal:
        if isinstance(value, str) and value in arguments:
            return value
        raise _mismatch(where, "one of " + ", ".join(arguments), value)
    if origin in (Union, types.UnionType):
        return _convert_union(arguments, value, where)
    if origin is tuple:
        if not isinstance(value, list | tuple):
            raise _mismatch(where, "a list", value)
        return tuple(_convert(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value))
    if not isinstance(value, dict):
        raise _mismatch(where, "an object", value)
    if origin is dict:
        return {
            _convert(arguments[0], key, where): _convert(arguments[1], item, f"{where}.{key}")
            for key, item in value.items()
        }
    return _convert_record(kind, value, f"{where}." if where else "")


def _convert_union(options: tuple[Any, ...], value: Any, where: str) -> Any:
    if value is None and type(None) in options:
        return None
    *others, last = (option for option in options if option is not type(None))
    return _convert(type(value) if type(value) in others else last, value, where)


def _convert_record(record: Any, value: dict[Any, Any], prefix: str) -> Any:
    kinds = field_types(record)
    for key in value:
        if key not in kinds:
            raise ValueError(f"{prefix}{key} is not known; expected one of {', '.join(kinds)}")
    for field in dataclasses.fields(record):
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and field.name not in value:
            raise ValueError(f"{prefix}{field.name} is missing")
    fields = {key: _convert(kinds[key], item, prefix + key) for key, item in value.items()}
    try:
        return record(**fields)
    except ValueError as error:
        raise ValueError(f"{prefix}{error}") from None


def _mismatch(where: str, expected: str, value: object) -> ValueError:
    return ValueError(f"{where or 'the content'} must be {expected}, not {reprlib.repr(value)}")

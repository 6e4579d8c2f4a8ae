"""From a body to a record, within a bound on memory.

Python's objects can take forty times the space of their JSON, so a large body is counted first.
"""

import base64
import codecs
import io
import string
from contextlib import suppress
from typing import TypeVar, cast

from PIL import Image
from pydantic_core import from_json
from starlette.exceptions import HTTPException

from mtid_runtime.core.arrays import Pixels
from mtid_runtime.core.records import KeysError, field_schemas, from_plain
from mtid_runtime.errors import InputError
from mtid_runtime.vision.pictures import decode_picture

MAX_VALUES = 500_000
MAX_PARTS = 100_000  # lists, objects, keys and names
MAX_WIDE_BYTES = 2 * 2**20  # of text beyond ASCII, which takes up to four bytes a character
MAX_PICTURE_PIXELS = 64_000_000  # in an ordinary JPEG, which can be decoded at a smaller size
MAX_WHOLE_PIXELS = 25_000_000  # in a PNG or a progressive JPEG, which cannot

_MAX_KEYS = 32
_NO_SPACES = str.maketrans("", "", string.whitespace)

T = TypeVar("T")


def read_request(record: type[T], body: bytes) -> T:
    """Its parser is several times faster on numbers than Python's, and limits their nesting."""
    if len(body) > MAX_PARTS:
        _check_counts(body)
    try:
        value = from_json(body.removeprefix(codecs.BOM_UTF8) or b"{}")
    except ValueError as error:
        raise HTTPException(400, f"The body is not JSON in UTF-8: {error}") from None
    try:
        return from_plain(record, few_keys(value))
    except KeysError as error:
        keys = ", ".join(field_schemas(cast(type, record)))
        raise InputError(f"{error}. This request takes {keys}.") from None
    except ValueError as error:
        raise InputError(f"{error}.") from None


def read_base64_picture(text: str, name: str, size: int) -> Pixels:
    """`size` is what the encoder will scale it to."""
    try:
        content = base64.b64decode(text.translate(_NO_SPACES), validate=True)
    except ValueError:
        raise InputError(
            f"{name} must be a JPEG or PNG file's bytes in base64. The service reads no path or "
            "URL."
        ) from None
    limit = MAX_WHOLE_PIXELS
    with (
        suppress(OSError, ValueError, Image.DecompressionBombError),  # decoding will say why
        Image.open(io.BytesIO(content), formats=["JPEG"]) as jpeg,
    ):
        if not jpeg.info.get("progressive"):
            limit = MAX_PICTURE_PIXELS
    return decode_picture(content, name, size, limit)


def few_keys(value: object) -> object:
    """Each unknown key would cost an error record of its own, with a copy of the key."""
    if isinstance(value, dict) and len(value) > _MAX_KEYS:
        raise ValueError(f"the content must have a few keys, not {len(value):,}")
    if isinstance(value, dict) and (longest := max(map(len, value), default=0)) > 1000:
        raise ValueError(f"the content must have short keys, not one of {longest:,} characters")
    return value


def _check_counts(body: bytes) -> None:
    plain = body.replace(b"\\\\", b"__").replace(b'\\"', b"__")  # every quote left is a real one
    parts = "lists, objects, keys and names"
    _check(texts := plain.count(b'"') // 2, MAX_PARTS, parts)
    pieces = plain.split(b'"')

    def count(mark: bytes) -> int:
        return sum(piece.count(mark) for piece in pieces[::2])

    _check(texts + count(b"[") + count(b"{"), MAX_PARTS, parts)
    _check(count(b",") + 1, MAX_VALUES, "values")
    wide = sum(len(text) for text in pieces[1::2] if _is_wide(text))
    _check(wide, MAX_WIDE_BYTES, "bytes of text that is not ASCII")


def _is_wide(text: bytes) -> bool:
    """Some JSON writers escape base64's plus sign."""
    return not text.isascii() or text.count(b"\\u") > text.count(b"\\u00")


def _check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(f"The body has {count:,} {what}, and the limit is {limit:,}.")

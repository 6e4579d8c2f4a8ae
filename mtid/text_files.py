"""Read text and JSON files in the encodings that editors and spreadsheets save."""

import json
from pathlib import Path
from typing import Any

from mtid_runtime.core.progress import log
from mtid_runtime.errors import DataError

MAX_TEXT_BYTES = 64 * 2**20

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# chardet expects prose, and digits or punctuation mislead it. So it is shown letters for those.
_AS_LETTERS = bytes.maketrans(b"\t\r\n" + bytes(range(26, 128)), b"a" * 105)


def check_size(path: Path, size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise DataError(
            f"{path} holds more than {MAX_TEXT_BYTES // 2**20} MiB, the limit for a file of labels "
            "or settings. Check that it is the right file, and leave out what is not needed."
        )


def read_text(path: Path) -> str:
    """Decode UTF-8, UTF-16, UTF-32 or Windows-1252."""
    import chardet  # here, since the offline GPU check reads no text and goes without it

    try:
        with path.open("rb") as file:
            content = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    check_size(path, len(content))
    encoding = chardet.detect(
        content.translate(_AS_LETTERS), include_encodings=_ENCODINGS, max_bytes=len(content) + 1
    )["encoding"]
    try:
        text = content.decode(str(encoding))
    except (UnicodeError, LookupError):
        text = "\0"
    if "\0" in text or text.startswith("ï»¿"):  # marked as UTF-8, but damaged
        raise DataError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8; in a "
            "spreadsheet, choose CSV UTF-8."
        )
    if encoding == "Windows-1252" and not content.isascii():
        log.info("%s is not UTF-8, so it was read as Windows-1252.", path)
    return text.lstrip("\ufeff").rstrip("\x1a")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON ({error}).") from None

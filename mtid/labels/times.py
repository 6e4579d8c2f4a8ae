"""Read times as people and spreadsheets write them."""

import math
import re
from collections.abc import Collection, Iterable
from typing import Literal

Unit = Literal["seconds", "milliseconds", "frames"]

_FULL_WIDTH = {0xFEE0 + code: code for code in range(ord("!"), ord("~") + 1)}
_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,6}):([0-5]?\d(?:[.,]\d+)?)")
_UNIT = re.compile(r"\s*(?:s|secs?|seconds?)$", re.IGNORECASE)
_GROUPED_BY_SPACE = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+")
_GROUPED_WHOLE = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")
_PLAIN = re.compile(r"\+?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?")
_DECIMAL_OR_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_UNITS_IN_TITLES: dict[Unit, str] = {
    "seconds": r"s|secs?|seconds?|ss\.msec",
    "milliseconds": "ms|msecs?|millis|milliseconds?",
    "frames": "frames?",
}


def unit_of_title(title: str) -> Unit | None:
    """The unit that a column's title ends with, as in `start_ms` or `End (frames)`."""
    for unit, names in _UNITS_IN_TITLES.items():
        if re.search(rf"[\s_(\[-](?:{names})[)\]]?$", title, re.IGNORECASE):
            return unit
    return None


def is_self_evident(cell: str) -> bool:
    """Whether a time shows its own unit, as `1:15` and `75 s` do."""
    return ":" in _bare(cell) or bool(_UNIT.search(cell))


def parse_time(cell: str, marks: set[str], unit: Unit, fps: float | None) -> float:
    """Read a time in `unit` as seconds. Frames come at `fps` a second."""
    if unit == "seconds":
        return parse_seconds(cell, marks)
    if is_self_evident(cell):
        raise ValueError(f"{cell!r} is not a number of {unit}")
    # No video is labelled in thousandths of a millisecond, but 1.500 frames needs more evidence.
    whole = _GROUPED_WHOLE.fullmatch(_bare(cell))
    if whole and whole[1] not in marks and (marks or unit == "milliseconds"):
        cell = whole[0].replace(whole[1], "")
    count = parse_seconds(cell, marks or {""})
    return round(count / (fps if unit == "frames" and fps else 1000), 9)


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that a file certainly uses for decimals. `1,234` alone proves nothing."""
    found = set[str]()
    for text in map(_bare, cells):
        if not (whole := _GROUPED_WHOLE.fullmatch(text)):
            found.update(re.findall("[.,]", text)[-1:])
        elif text.count(whole[1]) > 1:  # 1,234,567 leaves the other mark for decimals
            found.update({".", ","} - {whole[1]})
    return found


def doubtful_thousands(cells: Collection[str]) -> str | None:
    """A time such as `1.020` among whole hundreds, in a file that has no `decimal_marks`."""
    if not any(len(text := _bare(cell)) == 3 and text.isdecimal() for cell in cells):
        return None
    return next((cell for cell in cells if _DECIMAL_OR_THOUSANDS.fullmatch(_bare(cell))), None)


def parse_seconds(cell: str, marks: set[str]) -> float:
    """Read `75.5`, `75,5`, `1:15.5` or `0:01:15.5`, given the file's `decimal_marks`."""
    text = _bare(cell)
    if clock := _CLOCK.fullmatch(text):
        whole = int(clock[1] or 0) * 3600 + int(clock[2]) * 60
        return round(whole + float(clock[3].replace(",", ".")), 9)
    if (unsure := _DECIMAL_OR_THOUSANDS.fullmatch(text)) and unsure[1] not in (marks or {"."}):
        raise ValueError(
            f"{cell!r} is ambiguous: {unsure[1]!r} could mark decimals or thousands. Write "
            "every time with the same decimal mark and no thousands separator"
        )
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    if not _PLAIN.fullmatch(text) or not math.isfinite(value := float(text.replace(",", "."))):
        raise ValueError(f"{cell!r} is not a time. Write seconds from zero, as 75.5 or 1:15.5")
    return value


def _bare(cell: str) -> str:
    text = cell.translate(_FULL_WIDTH).removeprefix("'")
    return _GROUPED_BY_SPACE.sub("", _UNIT.sub("", text))

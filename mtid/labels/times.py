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
_WHOLE_MINUTES = re.compile(r"(\d{1,4}:\d\d):00(?:[.,]0+)?")
_HOURS_IN_A_DAY = 24
_LONGEST_LIKELY_VIDEO = 10 * 3600
_UNITS_IN_TITLES: dict[Unit, str] = {
    "seconds": r"s|secs?|seconds?|ss\.msec",
    "milliseconds": "ms|msecs?|millis|milliseconds?",
    "frames": "frames?",
}


def unit_of_title(title: str) -> Unit | None:
    """The unit that a column's title ends with, as in `start_ms` or `End (frames)`."""
    for unit, names in _UNITS_IN_TITLES.items():
        if re.search(rf"[\s_(\[-](?:{names})[)\]]?$", title.translate(_FULL_WIDTH), re.IGNORECASE):
            return unit
    return None


def is_self_evident(cell: str) -> bool:
    """Whether a time shows its own unit, as `1:15` and `75 s` do."""
    return ":" in _bare(cell) or bool(_UNIT.search(cell))


class Times:
    """Reads a table's times, each in the light of all the others.

    `spans` has every row's start and end. `marks` are known to mark decimals.
    """

    def __init__(self, spans: Collection[tuple[str, str]], marks: Iterable[str] = ()) -> None:
        cells = {_bare(cell) for span in spans for cell in span}
        self._marks = decimal_marks(cells) | set(marks)
        self._may_group = not self._marks and _may_group_thousands(spans, cells)
        self._as_typed, self._unclear_clocks = _clocks_as_typed(cells)

    def seconds(self, cell: str, unit: Unit = "seconds", fps: float | None = None) -> float:
        """Read a time in `unit`. Frames come at `fps` a second."""
        if unit != "seconds":
            return _count_as_seconds(cell, self._marks, unit, fps)
        if (text := _bare(cell)) in self._unclear_clocks:
            raise ValueError(
                f"{cell!r} is ambiguous: it could have hours, or be minutes and seconds to which a "
                "spreadsheet added :00. Write the times as seconds, or format them as text"
            )
        if self._may_group and _DECIMAL_OR_THOUSANDS.fullmatch(text):
            raise ValueError(
                f"{cell!r} is ambiguous: other times are whole numbers, so it could have decimals "
                f"or thousands. Write {re.sub('[.,]', '', text)} or {text.replace(',', '.')}0"
            )
        return parse_seconds(self._as_typed.get(text, cell), self._marks)


def _may_group_thousands(spans: Collection[tuple[str, str]], cells: set[str]) -> bool:
    """Whether `1.020` could be 1020 here: other times are whole, and the table would make sense."""
    if not any(re.fullmatch(r"[\d:]+", cell) and cell.strip("0:") for cell in cells):
        return False
    grouped = {c: int(re.sub("[.,]", "", c)) for c in cells if _DECIMAL_OR_THOUSANDS.fullmatch(c)}
    if max(grouped.values(), default=math.inf) > _LONGEST_LIKELY_VIDEO:
        return False
    return not any(
        _bare(end).isdecimal() and grouped.get(_bare(start), 0) > float(_bare(end))
        for start, end in spans
    )


def _clocks_as_typed(cells: set[str]) -> tuple[dict[str, str], set[str]]:
    """What was typed for the clocks that a spreadsheet changed, and those where it is unclear.

    A spreadsheet takes 25:35 for hours and minutes. Excel saves it as 25:35:00 and leaves times
    below 24:00 alone; others add :00 to all. No video lasts a day, which gives them away.
    """
    clocks = [clock for cell in cells if (clock := _CLOCK.fullmatch(cell))]
    short = [clock for clock in clocks if clock[1] is None]
    long = {clock[0]: int(clock[1]) for clock in clocks if clock[1] is not None}
    typed = {cell: found[1] for cell in long if (found := _WHOLE_MINUTES.fullmatch(cell))}
    true_hours = [hours for cell, hours in long.items() if cell not in typed]
    if max(true_hours, default=0) >= _HOURS_IN_A_DAY - 1:
        return {}, set()
    late = {cell: text for cell, text in typed.items() if long[cell] >= _HOURS_IN_A_DAY}
    if true_hours:  # beside 0:05:35.5 or 1:02:03, 12:10:00 is suspect and 1:30:00 is not
        beyond = {cell for cell in typed if cell not in late and long[cell] > max(true_hours) + 1}
        return late, beyond if late or len(beyond) > 2 else set()
    if not short:
        return (typed if late else {}), set()
    early = {cell for cell in typed if cell not in late and parse_seconds(cell, set())}
    # 1:00:00 is likely after 59:10, but not where no other time passes 24:00.
    stops_early = all(int(clock[2]) < _HOURS_IN_A_DAY for clock in short)
    has_seconds = any(clock[3].strip("0") for clock in short)
    return late, early if late or (stops_early and has_seconds) else set()


def _count_as_seconds(cell: str, marks: set[str], unit: Unit, fps: float | None) -> float:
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

"""Read a table of steps into rows, and write rows or a template as `steps.csv`."""

import difflib
from collections.abc import Iterable
from pathlib import Path

from mtid.labels.names import KnownVideos
from mtid.labels.reader import COLUMNS, OPTIONAL_COLUMNS, Format, Labels, Options, Row, Split, warn
from mtid.labels.tables import TABLE_SUFFIXES, Table, csv_bytes, read_table
from mtid.labels.times import (
    Unit,
    decimal_marks,
    doubtful_thousands,
    is_self_evident,
    parse_time,
    unit_of_title,
)
from mtid_runtime.core.progress import log
from mtid_runtime.errors import DataError

_SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "development"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_TITLES_LIKE = {
    "task": ("task", "task_name", "activity", "recipe", "procedure", "category"),
    "split": ("split", "subset", "fold", "partition", "is_train", "is_test", "train/test"),
}
_ALWAYS_WRITTEN = COLUMNS[:5]
_ADVICE = (
    "The header must name video, step, start and end, and may name task, split and labelled_by. "
    "`mtid convert` reads other names with --column, as in --column step=narration."
)


def read_steps(path: Path, options: Options) -> Labels:
    """With `options.column`, for other titles than ours, bare numbers are not taken for seconds."""
    titles, fps = {name: options.column.get(name, name) for name in COLUMNS}, options.fps
    optional = set(OPTIONAL_COLUMNS) - set(options.column)
    table = read_table(path, titles, optional, _ADVICE, options.sheet)
    warn_of_unused_columns(path, table)
    start_unit, end_unit = (_unit(path, table, column, options) for column in ("start", "end"))
    marks = decimal_marks(time for _, cells in table.records for time in cells[3:5])
    rows, unfilled = [], []
    for line, (video, task, step, start, end, split, by) in table.records:
        if video and not (step or start or end):
            unfilled.append(video)
            continue
        try:
            for column, cell in {"video": video, "step": step, "start": start, "end": end}.items():
                if not cell:
                    raise ValueError(f"{column} is empty. Fill it in on every row")
            times = parse_time(start, marks, start_unit, fps), parse_time(end, marks, end_unit, fps)
            if times[1] < times[0]:
                raise ValueError(f"the step ends at {end}, before it starts at {start}")
            rows.append(
                Row(path, f"line {line}", video, task, step, *times, parse_split(split), by)
            )
        except ValueError as error:
            raise DataError(f"{path}, line {line}: {error}.") from None
    if not marks and start_unit == end_unit == "seconds":
        _warn_of_thousands(path, table)
    return Labels(rows, unfilled)


def _read(files: list[Path], options: Options, _: KnownVideos) -> Labels:
    if options.unit is None and not options.column:
        log.info("Times without a unit are seconds, as in steps.csv. --unit says otherwise.")
    return Labels([row for file in files for row in read_steps(file, options).rows])


FORMAT = Format("tables", "a .csv or an .xlsx", _read, ("column", "unit", "sheet"), TABLE_SUFFIXES)


def parse_split(cell: str) -> Split | None:
    if cell and cell.lower() not in _SPLITS:
        raise ValueError(f"split is {cell!r}; expected train, val or test")
    return _SPLITS.get(cell.lower())


def warn_of_unused_columns(path: Path, table: Table) -> None:
    """Name a column that seems to hold the tasks or the split under another title."""
    for column, alike in _TITLES_LIKE.items():
        for title, values in table.unused.items() if column not in table.titles else ():
            holds_splits = column == "split" and all(v.lower() in _SPLITS for v in values)
            if values and (holds_splits or difflib.get_close_matches(title.lower(), alike, 1, 0.8)):
                warn(
                    f"{path} has no column named {column}, and its column {title!r} is not used. "
                    f"If that holds each video's {column}, name it {column}."
                )


def steps_file(rows: list[Row]) -> bytes:
    """A `steps.csv`. It has `split` and `labelled_by` only if some row does."""
    columns = [c for c in COLUMNS if c in _ALWAYS_WRITTEN or any(getattr(row, c) for row in rows)]
    return csv_bytes([columns, *([getattr(row, column) for column in columns] for row in rows)])


def template(videos: Iterable[str]) -> bytes:
    """A `steps.csv` with an empty row for each video."""
    return csv_bytes([_ALWAYS_WRITTEN, *([video, "", "", "", ""] for video in videos)])


def is_template(path: Path) -> bool:
    """Whether a `steps.csv` names videos and nothing more."""
    try:
        table = read_table(path, {name: name for name in COLUMNS}, OPTIONAL_COLUMNS, "")
    except DataError:
        return False
    filled = any(table.unused.values()) or any(any(cells[1:]) for _, cells in table.records)
    return path.name == "steps.csv" and not filled


def _warn_of_thousands(path: Path, table: Table) -> None:
    lines = {time: line for line, cells in table.records for time in cells[3:5]}
    if cell := doubtful_thousands(lines):
        warn(
            f"{path}, line {lines[cell]}: {cell!r} is read as a decimal, though other times are "
            "whole numbers. If its point marks thousands, save the times without one."
        )


def _unit(path: Path, table: Table, column: str, options: Options) -> Unit:
    title, given = table.titles[column], options.unit
    stated = unit_of_title(title)
    if given and stated and given != stated:
        raise DataError(f"{path}: the column {title!r} is in {stated}, but --unit says {given}.")
    unit = given or stated
    if unit == "frames" and options.fps is None:
        raise DataError(
            f"{path}: the column {title!r} is in frames, and their rate is not known. "
            "Give it to `mtid convert` with --fps."
        )
    if unit is None and options.column:
        for line, cells in table.records:
            if (cell := cells[COLUMNS.index(column)]) and not is_self_evident(cell):
                raise DataError(
                    f"{path}, line {line}: {column} is {cell!r}, and nothing says in which unit. "
                    "Add --unit seconds, milliseconds or frames."
                )
    return unit or "seconds"

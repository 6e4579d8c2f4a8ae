"""Read a table of steps into rows, and write rows or a template as `steps.csv`."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from statistics import median

from mtid.labels.columns import adopt_columns, parse_split
from mtid.labels.names import KnownVideos
from mtid.labels.reader import COLUMNS, OPTIONAL_COLUMNS, Format, Labels, Options, Row, Split
from mtid.labels.spellings import one_spelling
from mtid.labels.tables import TABLE_SUFFIXES, Table, csv_bytes, read_sheets, read_table
from mtid.labels.times import Times, Unit, is_self_evident, unit_of_title
from mtid.labels.video_table import columns_given
from mtid_runtime.errors import DataError

# A usual step that lasts longer is more likely counted in frames, or in milliseconds.
_LONG_STEP, _VERY_LONG_STEP = 120, 1000
_ALWAYS_WRITTEN = COLUMNS[:5]
_OUR_TITLES = {name: name for name in COLUMNS}
_ADVICE = (
    "The header must name video, step, start and end, and may name task, split, labelled_by and "
    "view_of. `mtid convert` reads other names with --column, as in --column step=narration."
)


def read_steps(path: Path, options: Options) -> Labels:
    """With `options.column`, for other titles than ours, bare numbers are not taken for seconds."""
    labels = _labels(_table(path, options), options)
    return Labels(one_spelling(labels.rows), labels.unfilled)


def _table(path: Path, options: Options, given: Collection[str] = ()) -> Table:
    titles = {name: options.column.get(name, name) for name in COLUMNS}
    optional = set(OPTIONAL_COLUMNS) - set(options.column)
    table = read_table(path, titles, optional, _ADVICE, options.sheet)
    adopt_columns(table, table.column("video"), given)
    return table


def _labels(table: Table, options: Options) -> Labels:
    path, fps = table.path, options.fps
    start_unit, end_unit = (_unit(table, column, options) for column in ("start", "end"))
    spans = [(cells[3], cells[4]) for _, cells in table.records]
    clock = Times(spans, ["."] if table.has_fractions else [])
    rows, unfilled = [], []
    for line, (video, task, step, start, end, split, *rest) in table.records:
        if video and not (step or start or end):
            unfilled.append(video)
            continue
        try:
            for column, cell in {"video": video, "step": step, "start": start, "end": end}.items():
                if not cell:
                    raise ValueError(f"{column} is empty. Fill it in on every row")
            times = clock.seconds(start, start_unit, fps), clock.seconds(end, end_unit, fps)
            if times[1] < times[0]:
                raise ValueError(f"the step ends at {end}, before it starts at {start}")
            rows.append(
                Row(path, f"line {line}", video, task, step, *times, parse_split(split), *rest)
            )
        except ValueError as error:
            raise DataError(f"{path}, line {line}: {error}.") from None
    return Labels(rows, unfilled)


def _read(files: list[Path], options: Options, known: KnownVideos) -> Labels:
    rows, given = [], columns_given(options.videos)
    for file in files:
        table = _table(file, options, given)
        own = _labels(table, options).rows
        if own and options.unit is None and not known.names:  # else the features show the unit
            _check_seconds(table, own, options)
        rows += own
    return Labels(rows)


def _check_seconds(table: Table, rows: list[Row], options: Options) -> None:
    """Bare numbers under our own titles are seconds, unless there is a sign that they are not."""
    if unit_of_title(table.titles["end"]) or any(map(is_self_evident, table.column("end"))):
        return
    usual = median(row.end - row.start for row in rows)
    are_whole = all(row.start % 1 == row.end % 1 == 0 for row in rows)
    if are_whole and options.fps is not None:
        sign = "--fps suggests that they count frames"
    elif usual > (_LONG_STEP if are_whole else _VERY_LONG_STEP):
        sign = f"as seconds a usual step would last {usual / 60:.0f} minutes"
    else:
        return
    raise DataError(
        f"{table.path}: nothing gives the unit of the times, and {sign}. "
        "Add --unit seconds, milliseconds or frames."
    )


FORMAT = Format("tables", "a .csv or an .xlsx", _read, ("column", "unit", "sheet"), TABLE_SUFFIXES)


def steps_file(rows: list[Row]) -> bytes:
    """A `steps.csv`. The columns after `end` are there only if some row fills them."""
    columns = [c for c in COLUMNS if c in _ALWAYS_WRITTEN or any(getattr(row, c) for row in rows)]

    def cell(row: Row, column: str) -> object:
        # 12.0 shows a reader that the point in 1.125 is decimal.
        return float(getattr(row, column)) if column in ("start", "end") else getattr(row, column)

    return csv_bytes([columns, *([cell(row, column) for column in columns] for row in rows)])


def template(
    videos: Iterable[str], outline: Mapping[str, tuple[str, Split | None]] | None = None
) -> bytes:
    """A `steps.csv` with a row for each video, empty but for any task and split in `outline`."""
    known = {video: (outline or {}).get(video, ("", None)) for video in videos}
    width = len(_ALWAYS_WRITTEN) + any(split for _, split in known.values())
    rows = [[video, task, "", "", "", split] for video, (task, split) in known.items()]
    return csv_bytes([COLUMNS[:width], *(row[:width] for row in rows)])


def has_header(path: Path) -> bool:
    """Whether a file is a table with our columns, whatever its rows hold."""
    try:
        return bool(read_sheets(path, _OUR_TITLES, OPTIONAL_COLUMNS, "", header_only=True))
    except DataError:
        return False


def is_template(path: Path) -> bool:
    """Whether a `steps.csv` names videos and nothing more."""
    try:
        table = read_table(path, _OUR_TITLES, OPTIONAL_COLUMNS, "")
    except DataError:
        return False
    filled = any(map(any, table.other_cells)) or any(any(cells[1:]) for _, cells in table.records)
    return path.name == "steps.csv" and not filled


def _unit(table: Table, column: str, options: Options) -> Unit:
    path, title, given = table.path, table.titles[column], options.unit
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

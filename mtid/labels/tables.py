"""Read tables in the forms that people and spreadsheets save, and write ones that stay text."""

import csv
import datetime
import io
import re
import sys
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from mtid.labels.names import FORMULA_STARTS, clean_name, visible
from mtid.text_files import check_size, read_text
from mtid_runtime.core.extras import require
from mtid_runtime.errors import DataError, MtidError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)

_TITLE_LINES = 50
_SAMPLE_VALUES = 10
_SECONDS = re.compile(r"\s*[(\[](?:s|sec|seconds|mm:ss)[)\]]$")
_OTHER_UNIT = re.compile(r"\s*[(\[](?:secs|ms|msec|milliseconds|frames?|h+:mm:ss|m:ss)[)\]]$")
_LABELLED_BY = re.compile(r"^labell?ed[ _-]?by$")
_TIME_LIKE = re.compile(r"\W*\d[\W\d]*(?:s|secs?|seconds?)?", re.IGNORECASE)

Lines = Iterator[tuple[int, list[str]]]


@dataclass
class Table:
    """`records` holds each row's line number and its cells, in the order of the columns asked for.

    `titles` has the header cell of each column found, and `unused` a few values of the others.
    """

    titles: dict[str, str]
    records: list[tuple[int, tuple[str, ...]]] = field(default_factory=list)
    unused: dict[str, set[str]] = field(default_factory=dict)


def read_table(
    path: Path,
    columns: Mapping[str, str],
    optional: Collection[str],
    advice: str,
    sheet: str | None = None,
) -> Table:
    """Read a CSV file or a workbook. `columns` gives each column's title, by the caller's name.

    An `optional` column that is not there has empty cells. `advice` follows a missing one.
    """
    header = _Header(path, columns, optional, advice)
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _read_workbook(path, header, sheet)
    if sheet is not None:
        raise DataError(f"--sheet is for workbooks, and {path} is not one.")
    return _read_csv(path, header)


def csv_bytes(rows: Iterable[Sequence[object]]) -> bytes:
    """A CSV file whose strings a spreadsheet shows as text, whichever separator it expects."""
    content = "".join(",".join(map(_csv_cell, row)) + "\n" for row in rows)
    # Excel needs the byte order mark to recognise UTF-8.
    return content.encode("utf-8" if content.isascii() else "utf-8-sig")


def _csv_cell(value: object) -> str:
    if not isinstance(value, str):
        return "" if value is None else str(value)
    text = visible(value)
    if text.startswith(FORMULA_STARTS):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if re.search('[",;|]', text) else text


class _Header:
    """Finds the header among a file's first lines, and remembers the one that came closest."""

    def __init__(
        self, path: Path, columns: Mapping[str, str], optional: Collection[str], advice: str
    ) -> None:
        self._path, self._advice = path, advice
        self._wanted = {name: _column_name(title) for name, title in columns.items()}
        self._required = [name for name in columns if name not in optional]
        self._missing, self._line, self._cells = self._required, 1, list[str]()

    def matches(self, line: int, cells: list[str]) -> bool:
        found = self._positions(cells)
        missing = [name for name in self._required if name not in found]
        if (len(missing), -len(cells)) < (len(self._missing), -len(self._cells)):
            self._missing, self._line, self._cells = missing, line, cells
        return not missing

    def not_found(self) -> DataError:
        names = ", ".join(self._wanted[name] for name in self._missing)
        seen = ", ".join(clean_name(cell)[:40] for cell in self._cells[:30] if cell) or "nothing"
        return DataError(
            f"{self._path}, line {self._line}: no column named {names}. The line has {seen}. "
            + self._advice
        )

    def places(self, titles: list[str]) -> set[int]:
        """Where the columns that are read lie."""
        return {places[0] for places in self._positions(titles).values()}

    def table(self, line: int, titles: list[str], rows: Lines) -> Table:
        """Read the rows under a line that matches."""
        found = self._positions(titles)
        for name, places in found.items():
            if len(places) > 1:
                raise DataError(
                    f"{self._path}, line {line}: two columns are named {self._wanted[name]}. "
                    "Keep one."
                )
        table = Table({name: clean_name(titles[places[0]]) for name, places in found.items()})
        used = [found[name][0] if name in found else None for name in self._wanted]
        others = {
            place: table.unused.setdefault(clean_name(title), set())
            for place, title in enumerate(titles)
            if place not in used
        }
        header = [_column_name(title) for title in titles]
        for number, raw in rows:
            if not any(raw):
                continue
            cells = [clean_name(cell) for cell in raw] + [""] * (len(header) - len(raw))
            if not any(cells) or all(map(_is_title, cells, header)):  # files joined end to end
                continue
            record = tuple("" if place is None else sys.intern(cells[place]) for place in used)
            table.records.append((number, record))
            for place, values in others.items():
                if cells[place] and len(values) < _SAMPLE_VALUES:
                    values.add(cells[place])
        return table

    def _positions(self, cells: list[str]) -> dict[str, list[int]]:
        exact, with_unit = defaultdict(list), defaultdict(list)
        for place, cell in enumerate(cells):
            if cell:
                exact[name := _column_name(cell)].append(place)
                with_unit[_OTHER_UNIT.sub("", name)].append(place)
        found = {name: exact[title] or with_unit[title] for name, title in self._wanted.items()}
        taken = [found[name] for name in self._required]  # as `task` is by --column step=task
        return {
            name: places
            for name, places in found.items()
            if places and (name in self._required or places not in taken)
        }


def _column_name(cell: str) -> str:
    return _LABELLED_BY.sub("labelled_by", _SECONDS.sub("", clean_name(cell).lower()))


def _is_title(cell: str, name: str) -> bool:
    return _column_name(cell) == name


def _read_csv(path: Path, header: _Header) -> Table:
    text = io.StringIO(read_text(path), newline="")
    for number, line in enumerate(islice(text, _TITLE_LINES), 1):
        for delimiter in ",;\t|":
            reader = csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
            if header.matches(number, titles := next(reader, [])):
                rows = _csv_rows(path, text, delimiter, number, len(titles), header.places(titles))
                return header.table(number, titles, rows)
    raise header.not_found()


def _csv_rows(
    path: Path, text: Iterable[str], delimiter: str, above: int, width: int, used: set[int]
) -> Lines:
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    line = above + 1
    try:
        for cells in reader:
            if any(map(clean_name, cells[width:])):
                raise csv.Error(f"{len(cells)} cells under {width} columns")
            if _swallows_rows(cells, delimiter, used):
                raise csv.Error("a quotation mark is not closed")
            yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: {error}. Put names and times that contain {delimiter!r} "
            "between double quotes."
        ) from None


def _swallows_rows(cells: list[str], delimiter: str, used: set[int]) -> bool:
    """Whether a quoted cell runs on over whole rows. A note may span lines, but holds no times."""
    swallowed = 0
    for place, cell in enumerate(cells):
        if "\n" in cell or "\r" in cell:
            parts = re.split(f"[\r\n{delimiter}]", cell)
            if place in used or any(_TIME_LIKE.fullmatch(part.strip()) for part in parts):
                swallowed += cell.count(delimiter)
    return swallowed >= min(4, max(1, len(used) - 1))


def _read_workbook(path: Path, header: _Header, chosen: str | None) -> Table:
    openpyxl = require("openpyxl")
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and extensions that openpyxl leaves out
            parts = zipfile.ZipFile(file).infolist()
            check_size(path, sum(p.file_size for p in parts if "/media/" not in p.filename))
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            tables = {
                sheet.title: table
                for sheet in book.worksheets
                if (sheet.title == chosen if chosen else sheet.sheet_state == "visible")
                and (table := _read_sheet(sheet, header)) is not None
            }
    except (MtidError, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on whatever a damaged part causes
        raise DataError(
            f"{path} cannot be read as a workbook ({error}). Save it as .xlsx without a password, "
            "or as CSV UTF-8."
        ) from None
    if chosen and chosen not in book.sheetnames:
        raise DataError(f"{path} has no sheet {chosen!r}, only {', '.join(book.sheetnames)}.")
    if not tables:
        raise header.not_found()
    filled = [title for title, table in tables.items() if table.records] or [*tables][:1]
    if len(filled) > 1:
        raise DataError(
            f"{path} has such a table on several sheets: {', '.join(filled)}. Keep one, or choose "
            "one with `mtid convert --sheet`."
        )
    return tables[filled[0]]


def _read_sheet(sheet: Any, header: _Header) -> Table | None:
    sheet.reset_dimensions()  # some programs state too few rows, and openpyxl would stop there
    rows = enumerate(([_shown(cell) for cell in row] for row in sheet.iter_rows()), 1)
    for number, titles in islice(rows, _TITLE_LINES):
        if header.matches(number, titles):
            return header.table(number, titles, rows)
    return None


def _shown(cell: Any) -> str:
    """A cell as text. A time reads as it is shown, so 1:15 means what it does in a CSV file."""
    value = cell.value
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        clock = f"{minutes // 60:.0f}:{minutes % 60:02.0f}"
        return f"{clock}:{seconds:06.3f}" if seconds or "s" in cell.number_format.lower() else clock
    if isinstance(value, float):
        return f"{value:.15g}"
    return "" if value is None else str(value)

"""Read tables in the forms that people and spreadsheets save, and write ones that stay text."""

import csv
import datetime
import io
import re
import sys
import unicodedata
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from mtid.labels.names import clean_name, defused, is_spreadsheet_error, visible
from mtid.text_files import check_size, read_text
from mtid_runtime.core.extras import require
from mtid_runtime.errors import DataError, MtidError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)

_TITLE_LINES = 50
_SECONDS = re.compile(r"\s*[(\[](?:s|sec|seconds|mm:ss)[)\]]$")
_OTHER_UNIT = re.compile(r"\s*[(\[](?:secs|ms|msec|milliseconds|frames?|h+:mm:ss|m:ss)[)\]]$")
_LABELLED_BY = re.compile(r"^labell?ed[ _-]?by$")
_VIEW_OF = re.compile(r"^view[ -]?of$")
_TIME_LIKE = re.compile(r"\W*\d[\W\d]*(?:s|secs?|seconds?)?", re.IGNORECASE)

Lines = Iterator[tuple[int, list[str]]]


class _Fraction(str):
    """The text of a workbook's number, whose point is certain to mark decimals."""


@dataclass
class Table:
    """`records` holds each row's line number and its cells, in the order of `names`.

    `titles` has the header cell of each column found, and `above` the lines over the header.
    """

    path: Path
    names: list[str]
    titles: dict[str, str]
    above: list[list[str]]
    sheet: str | None = None
    records: list[tuple[int, tuple[str, ...]]] = field(default_factory=list)
    has_fractions: bool = False  # that a workbook holds as numbers
    other_titles: list[str] = field(default_factory=list)
    other_cells: list[tuple[str, ...]] = field(default_factory=list)  # by record

    def column(self, name: str) -> list[str]:
        place = self.names.index(name)
        return [cells[place] for _, cells in self.records]

    def unused(self) -> Iterator[tuple[str, list[str]]]:
        """The title and the cells of each column that was not asked for."""
        for place, title in enumerate(self.other_titles):
            yield title, [cells[place] if place < len(cells) else "" for cells in self.other_cells]

    def fill(self, name: str, title: str, column: list[str]) -> None:
        """Take `column`, which has this title in the file, for the one called `name`."""
        place, self.titles[name] = self.names.index(name), title
        self.records = [
            (line, (*cells[:place], cell, *cells[place + 1 :]))
            for (line, cells), cell in zip(self.records, column, strict=True)
        ]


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
    tables = read_sheets(path, columns, optional, advice, sheet)
    filled = [table for table in tables if table.records] or tables[:1]
    if len(filled) > 1:
        sheets = ", ".join(str(table.sheet) for table in filled)
        raise DataError(
            f"{path} has such a table on several sheets: {sheets}. Keep one, or choose "
            "one with `mtid convert --sheet`."
        )
    return filled[0]


def read_sheets(
    path: Path,
    columns: Mapping[str, str],
    optional: Collection[str],
    advice: str,
    sheet: str | None = None,
    header_only: bool = False,
) -> list[Table]:
    """As `read_table`, but with a table for each sheet that has the columns."""
    header = _Header(path, columns, optional, advice, header_only)
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _read_workbook(path, header, sheet)
    if sheet is not None:
        raise DataError(f"--sheet is for workbooks, and {path} is not one.")
    return [_read_csv(path, header)]


def csv_bytes(rows: Iterable[Sequence[object]]) -> bytes:
    """A CSV file whose strings a spreadsheet shows as text, whichever separator it expects."""
    content = "".join(csv_line(row) + "\n" for row in rows)
    # Excel needs the byte order mark to recognise UTF-8.
    return content.encode("utf-8" if content.isascii() else "utf-8-sig")


def csv_line(cells: Iterable[object], delimiter: str = ",") -> str:
    return delimiter.join(map(_csv_cell, cells))


def _csv_cell(value: object) -> str:
    if not isinstance(value, str):
        return "" if value is None else str(value)
    text = defused(visible(value))
    return '"' + text.replace('"', '""') + '"' if re.search('[",;|]', text) else text


class _Header:
    """Finds the header among a file's first lines, and remembers the one that came closest."""

    def __init__(
        self,
        path: Path,
        columns: Mapping[str, str],
        optional: Collection[str],
        advice: str,
        header_only: bool,
    ) -> None:
        self._path, self._advice, self._header_only = path, advice, header_only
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

    def table(self, above: list[list[str]], titles: list[str], rows: Lines) -> Table:
        """Read the rows under a line that matches."""
        found, line = self._positions(titles), len(above) + 1
        for name, places in found.items():
            if len(places) > 1:
                raise DataError(
                    f"{self._path}, line {line}: two columns are named {self._wanted[name]}. "
                    "Keep one."
                )
        used = [found[name][0] if name in found else None for name in self._wanted]
        others = [place for place in range(len(titles)) if place not in used]
        table = Table(
            self._path,
            list(self._wanted),
            {name: clean_name(titles[places[0]]) for name, places in found.items()},
            [[clean_name(cell) for cell in cells] for cells in above],
            other_titles=[clean_name(titles[place]) for place in others],
        )
        header = [_column_name(title) for title in titles]
        for number, raw in () if self._header_only else rows:
            if not any(raw):
                continue
            cells = [sys.intern(clean_name(cell)) for cell in raw] + [""] * (len(header) - len(raw))
            if not any(cells) or all(map(_is_title, cells, header)):  # files joined end to end
                continue
            record = tuple("" if place is None else cells[place] for place in used)
            self._check_errors(number, record, table)
            table.records.append((number, record))
            table.other_cells.append(tuple(cells[place] for place in others if place < len(raw)))
            table.has_fractions |= any(
                isinstance(cell, _Fraction) and place in used for place, cell in enumerate(raw)
            )
        return table

    def _check_errors(self, line: int, record: tuple[str, ...], table: Table) -> None:
        for name, cell in zip(table.names, record, strict=True):
            if is_spreadsheet_error(cell):
                raise DataError(
                    f"{self._path}, line {line}: {cell!r} is a spreadsheet's error, in the column "
                    f"{table.titles[name]!r}. Mend its formula or type the value, and save again."
                )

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
    title = unicodedata.normalize("NFKC", clean_name(cell)).lower()
    return _VIEW_OF.sub("view_of", _LABELLED_BY.sub("labelled_by", _SECONDS.sub("", title)))


def _is_title(cell: str, name: str) -> bool:
    return _column_name(cell) == name


def _read_csv(path: Path, header: _Header) -> Table:
    text = io.StringIO(read_text(path), newline="")
    lines = []
    for number, line in enumerate(islice(text, _TITLE_LINES), 1):
        lines.append(line[:100_000])
        for delimiter in ",;\t|":
            if header.matches(number, titles := _cells(lines[-1], delimiter)):
                rows = _csv_rows(path, text, delimiter, number, len(titles), header.places(titles))
                return header.table([_cells(over, delimiter) for over in lines[:-1]], titles, rows)
    raise header.not_found()


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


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


def _read_workbook(path: Path, header: _Header, chosen: str | None) -> list[Table]:
    openpyxl = require("openpyxl")
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and extensions that openpyxl leaves out
            parts = zipfile.ZipFile(file).infolist()
            check_size(path, sum(p.file_size for p in parts if "/media/" not in p.filename))
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            tables = [
                table
                for sheet in book.worksheets
                if (sheet.title == chosen if chosen else sheet.sheet_state == "visible")
                and (table := _read_sheet(sheet, header)) is not None
            ]
            for table in tables:
                if empty := [name for name in table.titles if not any(table.column(name))]:
                    formulas = openpyxl.load_workbook(file, read_only=True)[table.sheet]
                    _check_no_formulas(_read_sheet(formulas, header) or table, empty)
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
    return tables


def _check_no_formulas(table: Table, empty: list[str]) -> None:
    """A workbook that a script wrote has its formulas, but not their values."""
    for name in empty:
        if any(table.column(name)):
            raise DataError(
                f"{table.path}: the column {table.titles[name]!r} has formulas whose values were "
                "not saved. Open the workbook in a spreadsheet, and save it again."
            )


def _read_sheet(sheet: Any, header: _Header) -> Table | None:
    sheet.reset_dimensions()  # some programs state too few rows, and openpyxl would stop there
    rows = enumerate(([_shown(cell) for cell in row] for row in sheet.iter_rows()), 1)
    above: list[list[str]] = []
    for number, titles in islice(rows, _TITLE_LINES):
        if header.matches(number, titles):
            return replace(header.table(above, titles, rows), sheet=sheet.title)
        above.append(titles)
    return None


def _shown(cell: Any) -> str:
    """A cell as text. A time reads as it is shown, so 1:15 means what it does in a CSV file."""
    value = cell.value
    if cell.data_type == "e" and not is_spreadsheet_error(str(value)):
        return "#ERROR!"
    if isinstance(value, datetime.datetime) and value.year == 1900:  # 25:35, in a format of h:mm
        value -= datetime.datetime(1899, 12, 31)
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        clock = f"{minutes // 60:.0f}:{minutes % 60:02.0f}"
        return f"{clock}:{seconds:06.3f}" if seconds or "s" in cell.number_format.lower() else clock
    if isinstance(value, float):
        return (str if value.is_integer() else _Fraction)(f"{value:.15g}")
    return "" if value is None else str(value)

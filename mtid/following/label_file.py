"""Add model-labelled rows to a `steps.csv`, in its own layout, and change no row that it has.

A row that says `model` may have been corrected since, so it is as safe as any other.
"""

import csv
import dataclasses
import io
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

from mtid.data.recordings import steps_files
from mtid.labels.columns import adopt_columns, parse_split
from mtid.labels.names import clean_name, loose_name
from mtid.labels.reader import COLUMNS, MODEL, OPTIONAL_COLUMNS, Options, Row
from mtid.labels.steps_csv import is_template, read_steps, steps_file
from mtid.labels.tables import csv_line, read_table
from mtid.labels.times import unit_of_title
from mtid.text_files import read_text
from mtid_runtime.core.atomic import check_output, write_bytes
from mtid_runtime.errors import DataError, InputError, OutputError


class LabelFile:
    """What the file holds now, if it exists. Raises an error if rows cannot be added to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.suffix.lower() not in (".csv", ".tsv"):
            raise InputError(f"--out {path}: the name must end in .csv.")
        check_output(path, Path.is_file, "a table of steps")
        _check_hides_nothing(path)
        self._rows, self._table, self._text = list[Row](), None, ""
        if path.exists() and path.stat().st_size:
            try:
                self._text, self._rows = read_text(path), read_steps(path, Options()).rows
                self._table = read_table(path, {n: n for n in COLUMNS}, OPTIONAL_COLUMNS, "")
                adopt_columns(self._table, self._table.column("video"))
            except DataError as error:
                raise self._left_alone(str(error)) from None
        self._labelled = {loose_name(row.video) for row in self._rows}
        self._records = self._table.records if self._table else []
        self._outline = {loose_name(cells[0]): cells for _, cells in self._records}

    def has_steps(self, video: str) -> bool:
        return loose_name(video) in self._labelled

    def task_of(self, video: str) -> str | None:
        """What someone has typed beside the video, in a row that may have no step yet."""
        cells = self._outline.get(loose_name(video))
        return cells[COLUMNS.index("task")] or None if cells else None

    def check_extensible(self) -> None:
        self._extended([Row(self.path, "", "\N{CHECK MARK}", "task", "step", 1, 2, None, MODEL)])

    def add(self, rows: Sequence[Row]) -> None:
        write_bytes(self.path, self._extended(rows))

    def _extended(self, rows: Sequence[Row]) -> bytes:
        if (table := self._table) is None:
            return steps_file(list(rows))
        rows = [self._fitted(row) for row in rows]
        lines = io.StringIO(self._text, newline="").readlines()
        header = lines[len(table.above)]
        ending = header[len(header.rstrip("\r\n")) :] or "\n"
        delimiter, titles = _split_header(header, table.titles["video"])
        lacking = [c for c in COLUMNS if c not in table.titles and any(getattr(r, c) for r in rows)]
        lines[len(table.above)] = delimiter.join([header.rstrip("\r\n"), *lacking]) + ending
        column_of = {title: column for column, title in table.titles.items()}
        columns = [*(column_of.get(title) for title in titles), *lacking]

        added = {loose_name(row.video) for row in rows}
        for (line, cells), others in zip(table.records, table.other_cells, strict=True):
            if loose_name(cells[0]) in added and not any(others):  # the template's empty row
                lines[line - 1] = ""
        kept = "".join(lines)
        text = kept + ("" if kept.endswith(("\n", "\r")) else ending)
        for row in rows:
            text += csv_line([self._cell(row, column) for column in columns], delimiter) + ending
        content = text.encode("utf-8" if text.isascii() else "utf-8-sig")
        self._check_reads_back(content, rows)
        return content

    def _fitted(self, row: Row) -> Row:
        """A dataset has tasks, and splits, for all of its videos or for none."""
        place, cells = COLUMNS.index("split"), self._outline.get(loose_name(row.video))
        has_split = any(own[place] for _, own in self._records)
        split = (cells and parse_split(cells[place])) or ("train" if has_split else None)
        has_task = not self._rows or any(old.task for old in self._rows)
        return dataclasses.replace(row, task=row.task if has_task else "", split=split)

    def _cell(self, row: Row, column: str | None) -> object:
        if column in ("start", "end") and self._table:  # whole numbers suit any decimal mark
            in_milliseconds = unit_of_title(self._table.titles[column]) == "milliseconds"
            return round(getattr(row, column) * (1000 if in_milliseconds else 1))
        return None if column is None else getattr(row, column)

    def _check_reads_back(self, content: bytes, rows: Sequence[Row]) -> None:
        """A time is read in the light of the others, so new rows could change old ones."""
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            (draft := Path(folder) / self.path.name).write_bytes(content)
            try:
                found = read_steps(draft, Options()).rows
            except DataError as error:
                raise self._left_alone(str(error).replace(str(draft), "With new rows")) from None
        meant = [*self._rows, *rows]
        if [*map(_essence, found)] != [*map(_essence, meant)]:
            raise self._left_alone("New rows would change how it is read.")

    def _left_alone(self, reason: str) -> OutputError:
        return OutputError(
            f"Rows cannot be added to {self.path}, so it was left alone. {reason} "
            "Mend it, or choose another --out."
        )


def _essence(row: Row) -> tuple[object, ...]:
    return loose_name(row.video), round(row.start), round(row.end), row.split, row.labelled_by


def _split_header(header: str, video_title: str) -> tuple[str, list[str]]:
    splits = (
        (
            mark,
            [*map(clean_name, next(csv.reader([header], delimiter=mark, skipinitialspace=True)))],
        )
        for mark in ",;\t|"
    )
    return next((mark, titles) for mark, titles in splits if video_title in titles)


def _check_hides_nothing(path: Path) -> None:
    """A dataset takes its steps from one table."""
    if path.name.lower() in ("steps.csv", "steps.tsv"):
        for other in steps_files(path.parent):
            if other.name != path.name and not is_template(other):
                raise OutputError(
                    f"{other} holds this dataset's steps, and only one of it and {path.name} would "
                    "be read. Choose another --out, and copy the rows from there."
                )

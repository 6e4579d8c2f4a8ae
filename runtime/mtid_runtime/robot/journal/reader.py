"""Read a journal, even while a robot writes it. Nothing in it is changed."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from mtid_runtime.errors import JournalError
from mtid_runtime.robot.events import Event
from mtid_runtime.robot.journal.format import (
    FILE,
    RunRecord,
    explained,
    has_tables,
    read_events,
    read_runs,
)


def journal_file(path: Path) -> Path | None:
    """The journal that a folder holds, or that `path` itself is."""
    file = path if path.name == FILE else path / FILE
    return file if file.is_file() else None


def runs(path: Path) -> list[RunRecord]:
    with _opened(path) as (database, file):
        return read_runs(database) if has_tables(database, file) else []


def events(path: Path, run: int, since: int = 0) -> Iterator[Event]:
    """`since` is a position."""
    with _opened(path) as (database, _):
        yield from read_events(database, run, since)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[sqlite3.Connection, Path]]:
    if (file := journal_file(path)) is None:
        raise JournalError(
            f"{path} is not a journal: it has no {FILE}. Give the folder that --journal named."
        )
    # SQLite makes two files beside a journal that has none, unless it is told that nobody writes.
    at_rest = not os.access(file.parent, os.W_OK) and not Path(f"{file}-wal").exists()
    address = f"{file.resolve().as_uri()}?mode=ro&immutable={at_rest:d}"
    with explained(file), closing(sqlite3.connect(address, uri=True)) as database:
        yield database, file

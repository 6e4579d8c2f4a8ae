"""Write a journal: a change is on the disk before it returns, and the rest follows on a thread."""

import math
import os
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, TypeVar, get_args

from mtid_runtime.core.atomic import locked
from mtid_runtime.core.progress import log
from mtid_runtime.errors import InputError, JournalError
from mtid_runtime.robot.events import Event, Sighting
from mtid_runtime.robot.journal import reader, snapshots
from mtid_runtime.robot.journal.format import (
    FILE,
    INSERT_EVENT,
    SCHEMA,
    SNAPSHOTS,
    BundleRecord,
    EventRow,
    RunRecord,
    event_row,
    explained,
    has_tables,
    read_runs,
)

MAX_MB = 1000.0
MIN_MB = 1

_PAGE_BYTES = 4096
_EVENT_BYTES = 64  # beside its data and features
_LOG_PAGES = 1000  # SQLite's own default for its write-ahead log
_PAUSE = 0.1  # seconds between two writes of rows and answers, which then go together
_COMPLAINT_SECONDS = 60  # between two lines about failed writes
_TRIM = 16  # events that go at a time

T = TypeVar("T")


class Journal:
    """One process writes a folder. Its sessions share one `Journal`, each under its own name.

    Beyond `max_mb`, finished runs go, oldest first, and then the oldest rows and answers of the
    open ones, and last their snapshots. The changes of an open run never do.
    """

    def __init__(self, folder: str | Path, max_mb: float = MAX_MB) -> None:
        if not isinstance(folder, str | os.PathLike) or folder == "":
            raise InputError(f"journal must name a folder, as text or a Path, not {folder!r}.")
        if not (isinstance(max_mb, int | float) and MIN_MB <= max_mb < math.inf):
            raise InputError(f"A journal's size must be {MIN_MB} MB or more, not {max_mb!r}.")
        self.folder, self.max_mb = Path(folder), max_mb
        self.problem: str | None = None  # why the last write failed
        self.lost = 0  # rows and answers that could not be written
        pages = int(max_mb * 1e6 / _PAGE_BYTES)
        self._log_pages = min(_LOG_PAGES, pages // 12)
        self._max_pages = pages - 3 * self._log_pages  # the log overshoots by one transaction
        self._lock = threading.RLock()  # of the connection
        self._waiting: deque[EventRow] = deque()
        self._snapshots: deque[tuple[int, bytes]] = deque()  # that wait
        self._waiting_bytes, self._logged = 0, -math.inf
        self._wake, self._closed = threading.Event(), threading.Event()
        self._claims: dict[str, RunLog] = {}
        with ExitStack() as stack, explained(self.folder / FILE):
            self._database = self._open(stack)
            self._open_runs = {run.session: run for run in read_runs(self._database, True)}
            self._resources = stack.pop_all()
        self._thread = threading.Thread(target=self._run, name="mtid-journal", daemon=True)
        self._thread.start()

    @property
    def open_names(self) -> list[str]:
        """The sessions whose last run has not ended."""
        return list(self._open_runs)

    @property
    def size(self) -> int:
        """In bytes."""
        total = 0
        for suffix in ("", "-wal", "-shm"):
            with suppress(FileNotFoundError):
                total += (self.folder / f"{FILE}{suffix}").stat().st_size
        return total

    def claim(self, name: str, bundle: BundleRecord) -> "RunLog":
        ours = RunLog(self, name, bundle)
        if self._claims.setdefault(name, ours) is not ours:
            raise JournalError(
                f"A session named {name!r} already writes to {self.folder}. Give each a name."
            )
        return ours

    def flush(self) -> None:
        """Write the rows and answers that wait. If that fails, `problem` says why."""
        with self._lock, suppress(JournalError):
            if self._waiting or self._snapshots:
                self._write(lambda _: None, durable=False)

    def close(self) -> None:
        """Open runs stay open, for the next process."""
        self._closed.set()
        self._wake.set()
        self._thread.join()
        self.flush()
        with self._lock:
            self._resources.close()

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, stack: ExitStack) -> sqlite3.Connection:
        if self.folder.exists() and not self.folder.is_dir():
            raise JournalError(f"{self.folder} is a file, and a journal is a folder.")
        self.folder.mkdir(parents=True, exist_ok=True)
        if not stack.enter_context(locked(self.folder, wait=False)):
            raise JournalError(
                f"The journal {self.folder} is in use, or is not on a local disk. Give each "
                "process a folder of its own."
            )
        path = self.folder / FILE
        database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        stack.enter_context(closing(database))
        if not has_tables(database, path):
            database.executescript(
                f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL; "
                f"PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; {SCHEMA}"
            )
        database.executescript(
            f"PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = {self._log_pages}; "
            f"PRAGMA journal_size_limit = {self._log_pages * _PAGE_BYTES}; "
            f"PRAGMA secure_delete = OFF; PRAGMA fullfsync = ON; {SNAPSHOTS}"
        )
        return database

    def _later(self, row: EventRow) -> None:
        self._waiting.append(row)
        self._waiting_bytes += _EVENT_BYTES + len(row[5]) + len(row[6] or b"")
        if self._waiting_bytes > self._log_pages * _PAGE_BYTES // 2:
            self.flush()  # a caller that outruns the disk writes for itself
        elif not self._wake.is_set():
            self._wake.set()

    def _run(self) -> None:
        while not self._closed.is_set():
            self._wake.wait()
            self._wake.clear()
            self.flush()
            self._closed.wait(_PAUSE)

    def _write(self, change: Callable[[sqlite3.Connection], T], durable: bool = True) -> T:
        """What waits, then `change`. Any commit outlasts a kill, and a durable one a power cut."""
        with self._lock:
            database, self._waiting_bytes = self._database, 0
            # Snapshots first, so that none is written before the events that led to it.
            states = [self._snapshots.popleft() for _ in range(len(self._snapshots))]
            rows = [self._waiting.popleft() for _ in range(len(self._waiting))]
            try:
                database.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                with database:
                    database.execute("BEGIN IMMEDIATE")
                    database.executemany(INSERT_EVENT, rows)
                    database.executemany("REPLACE INTO snapshots VALUES (?, ?)", states)
                    result = change(database)
                    self._make_room()
            except sqlite3.Error as error:
                self.lost += len(rows)
                problem = f"Cannot write to the journal {self.folder}: {error}."
                if time.monotonic() - self._logged > _COMPLAINT_SECONDS:
                    self._logged = time.monotonic()
                    log.error("%s", problem)
                self.problem = problem
                with suppress(sqlite3.Error):  # so that the log's own space can be used again
                    database.execute("PRAGMA wal_checkpoint(PASSIVE)")
                raise JournalError(
                    f"{problem} Nothing was changed. Make room, and try again."
                ) from None
            self.problem = None
            return result

    def _make_room(self) -> None:
        """A dropped run is hidden at once, and erased as room is needed, so no write takes long."""
        database = self._database
        while self._pragma("page_count") - self._pragma("freelist_count") > self._max_pages:
            (oldest,) = database.execute(
                "SELECT coalesce(min(id) FILTER (WHERE dropped), min(id)) FROM runs "
                "WHERE ended NOT NULL"
            ).fetchone()
            if oldest is not None:
                database.execute("UPDATE runs SET dropped = 1 WHERE id = ?", [oldest])
                if not self._erase(f"run = {oldest} ORDER BY position"):
                    database.execute("DELETE FROM runs WHERE id = ?", [oldest])
            elif not (
                self._erase(f"kind IN {get_args(Sighting)} ORDER BY rowid")
                or database.execute("DELETE FROM snapshots").rowcount
            ):
                raise sqlite3.DataError(f"its open runs fill the limit of {self.max_mb:g} MB")
        for _ in range(self._pragma("page_count") - self._max_pages):
            database.execute("PRAGMA incremental_vacuum(1)").fetchall()

    def _erase(self, which: str) -> int:
        chosen = f"SELECT rowid FROM events WHERE {which} LIMIT {_TRIM}"
        return self._database.execute(f"DELETE FROM events WHERE rowid IN ({chosen})").rowcount

    def _pragma(self, name: str) -> int:
        return int(self._database.execute(f"PRAGMA {name}").fetchone()[0])


class RunLog:
    """One session's part of a journal. The session's lock keeps its changes in order."""

    def __init__(self, journal: Journal, name: str, bundle: BundleRecord) -> None:
        self._journal, self._name, self._bundle = journal, name, bundle

    @property
    def run(self) -> int | None:
        """The number of the open run."""
        run = self._journal._open_runs.get(self._name)
        return None if run is None else run.id

    @property
    def foreign(self) -> str | None:
        """Why the open run cannot be resumed, if it cannot."""
        run = self._journal._open_runs.get(self._name)
        if run is None or run.bundle.checksum == self._bundle.checksum:
            return None
        return (
            f"The journal's run was not resumed, since it is of another bundle ({run.bundle}) than "
            f"this one ({self._bundle})."
        )

    def events(self, since: int = 0) -> Iterator[Event]:
        self._journal.flush()
        return reader.events(self._journal.folder, self._open_run(), since)

    def snapshot(self) -> Any:
        """What `note_snapshot` was last given for the open run, or None. Damage is a ValueError."""
        journal, query = self._journal, "SELECT state FROM snapshots WHERE run = ?"
        journal.flush()
        with journal._lock, explained(journal.folder / FILE):
            found = journal._database.execute(query, [self._open_run()]).fetchone()
        return found and snapshots.unpack(found[0])

    def start(self, event: Event) -> None:
        """End the open run and begin another, both or neither."""

        def write(database: sqlite3.Connection) -> int:
            self._end(database)
            bundle = self._bundle.as_row()
            database.execute("INSERT OR IGNORE INTO bundles VALUES (?, ?, ?, ?, ?)", bundle)
            run = database.execute(
                "INSERT INTO runs (session, bundle, began) VALUES (?, ?, ?)",
                [self._name, self._bundle.checksum, event.time],
            ).lastrowid
            assert run is not None
            database.execute(INSERT_EVENT, event_row(run, event))
            return run

        run = RunRecord(self._journal._write(write), self._name, event.time, None, self._bundle)
        self._journal._open_runs[self._name] = run

    def keep(self, event: Event) -> None:
        row = event_row(self._open_run(), event)
        self._journal._write(lambda database: database.execute(INSERT_EVENT, row))

    def note(self, event: Event, run: int | None = None) -> None:
        """Never fails, and does not wait for the disk. `run` is the open one unless it is given."""
        self._journal._later(event_row(run or self._open_run(), event))

    def note_snapshot(self, memory: dict[str, Any]) -> None:
        self._journal._snapshots.append((self._open_run(), snapshots.pack(memory)))
        self._journal._wake.set()

    def end(self) -> None:
        if self.run is not None:
            self._journal._write(self._end)
            del self._journal._open_runs[self._name]

    def release(self) -> None:
        self._journal.flush()
        del self._journal._claims[self._name]

    def _open_run(self) -> int:
        return self._journal._open_runs[self._name].id

    def _end(self, database: sqlite3.Connection) -> None:
        database.execute("UPDATE runs SET ended = ? WHERE id = ?", [time.time(), self.run])
        database.execute("DELETE FROM snapshots WHERE run = ?", [self.run])

"""A journal's tables, and events as their rows. docs/formats.md describes them."""

import dataclasses
import hashlib
import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mtid_runtime.bundle.encoder import EncoderSpec
from mtid_runtime.bundle.manifest import Manifest
from mtid_runtime.core.records import from_plain
from mtid_runtime.errors import JournalError
from mtid_runtime.robot.events import Event

FILE = "journal.sqlite"
APPLICATION_ID = int.from_bytes(b"MTID", "big")
FORMAT_VERSION = 1

SCHEMA = f"""
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE bundles (
    checksum TEXT PRIMARY KEY,
    checkpoint TEXT NOT NULL,
    checkpoint_sha256 TEXT NOT NULL,
    observation_dim INTEGER NOT NULL,
    encoder TEXT
);
CREATE TABLE runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    session TEXT NOT NULL,
    bundle TEXT NOT NULL REFERENCES bundles,
    began REAL NOT NULL,
    ended REAL,
    dropped INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE events (
    run INTEGER NOT NULL REFERENCES runs,
    position INTEGER NOT NULL,
    second INTEGER NOT NULL,
    time REAL NOT NULL,
    kind TEXT NOT NULL,
    data TEXT NOT NULL,
    features BLOB,
    PRIMARY KEY (run, position)
);
COMMIT;
"""
# A cache, which readers ignore and a journal may lack.
SNAPSHOTS = """
CREATE TABLE IF NOT EXISTS snapshots (run INTEGER PRIMARY KEY REFERENCES runs, state BLOB NOT NULL);
"""
INSERT_EVENT = "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?)"

EventRow = tuple[int, int, int, float, str, str, bytes | None]


@dataclass(frozen=True)
class BundleRecord:
    """What a journal knows of the bundle that answered a run."""

    checksum: str
    checkpoint: str
    checkpoint_sha256: str
    observation_dim: int
    encoder: EncoderSpec | None

    @classmethod
    def of(cls, manifest: Manifest) -> "BundleRecord":
        """The checksum covers only what no migration rewrites, so it outlasts an upgrade."""
        source, files = manifest.source, {name: f.sha256 for name, f in manifest.files.items()}
        identity = json.dumps([source.sha256, files], sort_keys=True)
        checksum = hashlib.sha256(identity.encode()).hexdigest()
        name = source.checkpoint.encode(errors="replace").decode()
        return cls(checksum, name, source.sha256, manifest.observation_dim, manifest.encoder)

    def __str__(self) -> str:
        return f"{self.checksum[:12]}, from {self.checkpoint}"

    def same_features(self, other: "BundleRecord") -> bool:
        """Without an encoder on both sides, the width is all that there is to go by."""
        if self.encoder is None or other.encoder is None:
            return self.observation_dim == other.observation_dim
        return self.encoder.same_features(other.encoder)

    def as_row(self) -> tuple[str, str, str, int, str | None]:
        encoder = None if self.encoder is None else json.dumps(dataclasses.asdict(self.encoder))
        return self.checksum, self.checkpoint, self.checkpoint_sha256, self.observation_dim, encoder


@dataclass(frozen=True)
class RunRecord:
    id: int
    session: str
    began: float  # Unix time
    ended: float | None  # None while it is open
    bundle: BundleRecord


def has_tables(database: sqlite3.Connection, path: Path) -> bool:
    """False for a new, empty file. Refuses another program's, and a newer release's."""
    if not database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
        return False
    if database.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise JournalError(f"{path} is not an MTID journal, so it was left alone.")
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if not 1 <= version <= FORMAT_VERSION:
        raise JournalError(
            f"{path} has format version {version}, and this release reads versions up to "
            f"{FORMAT_VERSION}. Upgrade MTID to open a newer one."
        )
    return True


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.OperationalError, OSError) as error:
        raise JournalError(
            f"Cannot open {path}: {error}. Check the folder's permissions and the free space."
        ) from None
    except (sqlite3.DatabaseError, ValueError, TypeError) as error:
        raise JournalError(
            f"{path} is damaged, or is not a journal: {error}. Move its folder away to begin anew."
        ) from None


def event_row(run: int, event: Event) -> EventRow:
    features = None if event.features is None else event.features.astype("<f4").tobytes()
    data = json.dumps(event.data, separators=(",", ":"), default=_plain)
    return run, event.position, event.second, event.time, event.kind, data, features


def read_runs(database: sqlite3.Connection, only_open: bool = False) -> list[RunRecord]:
    """Oldest first."""
    rows = database.execute(
        "SELECT id, session, began, ended, bundles.* FROM runs JOIN bundles ON bundle = checksum "
        "WHERE NOT dropped AND (ended IS NULL OR NOT ?) ORDER BY id",
        [only_open],
    )
    runs, bundles = [], dict[str, BundleRecord]()
    for id, session, began, ended, checksum, name, source, width, encoder in rows:
        if checksum not in bundles:
            spec = encoder and from_plain(EncoderSpec, json.loads(encoder))
            bundles[checksum] = BundleRecord(checksum, name, source, width, spec)
        runs.append(RunRecord(id, session, began, ended, bundles[checksum]))
    return runs


def read_events(database: sqlite3.Connection, run: int, since: int = 0) -> Iterator[Event]:
    """One at a time, and all from one moment of a journal that is being written."""
    rows = database.execute(
        "SELECT * FROM events WHERE run = ? AND position >= ? ORDER BY position", [run, since]
    )
    for _, position, second, time, kind, data, blob in rows:
        features = None if blob is None else np.frombuffer(blob, "<f4")
        yield Event(position, second, time, kind, json.loads(data), features)


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else vars(value)

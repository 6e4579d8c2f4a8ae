"""One file of a bag, in any of the three containers: what it holds, and a topic's messages.

Times are those at which the messages were recorded, in nanoseconds.
"""

import heapq
import io
import shutil
import sqlite3
import tempfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from mtid.footage.files import reading
from mtid_runtime.core.extras import require
from mtid_runtime.errors import InputError

COMPRESSED = ".zstd"

Messages = Iterator[tuple[int, bytes]]


@dataclass(frozen=True)
class Topic:
    kind: str  # as ROS 2 spells it: sensor_msgs/msg/Image
    encoding: str  # ros1 or cdr, if it is ROS at all


@dataclass(frozen=True)
class Contents:
    topics: dict[str, Topic]  # those that have messages
    start: int
    end: int
    whole: bool = True


class BagFile(ABC):
    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def contents(self) -> Contents:
        with reading(self.path, "a ROS bag"), self._unpacked() as plain:
            return self._contents(plain)

    def messages(self, topic: str) -> Messages:
        """In the order of their times."""
        if topic in self.contents.topics:
            with reading(self.path, "a ROS bag"), self._unpacked() as plain:
                yield from self._messages(plain, topic)

    @abstractmethod
    def _contents(self, path: Path) -> Contents: ...

    @abstractmethod
    def _messages(self, path: Path, topic: str) -> Messages: ...

    @contextmanager
    def _unpacked(self) -> Iterator[Path]:
        """A file that was compressed as a whole cannot be searched, so it is unpacked to disk."""
        if self.path.suffix.lower() != COMPRESSED:
            yield self.path
            return
        with _scratch(self.path) as copy:
            with self.path.open("rb") as packed, copy.open("wb") as plain, _making(copy, self.path):
                require("zstandard").ZstdDecompressor().copy_stream(packed, plain)
            yield copy


class Ros1File(BagFile):
    def _contents(self, path: Path) -> Contents:
        with self._open(path, None) as reader:
            counts = Counter[int]()
            for chunk in reader.chunk_infos:
                counts.update(chunk.connection_counts)
            topics = {c.topic: Topic(c.msgtype, "ros1") for c in reader.connections if counts[c.id]}
            return Contents(topics, reader.start_time, reader.end_time - 1)

    def _messages(self, path: Path, topic: str) -> Messages:
        with self._open(path, topic) as reader:
            wanted = [each for each in reader.connections if each.topic == topic]
            for _, time, data in reader.messages(wanted):
                yield time, data

    @contextmanager
    def _open(self, path: Path, topic: str | None) -> Iterator[Any]:
        """A reader with the index of one topic. That of all would grow with every message."""
        rosbag1 = require("rosbags.rosbag1")
        reader = rosbag1.Reader(path)
        read_index = reader.read_index_data
        wanted = cache(lambda: {each.id for each in reader.connections if each.topic == topic})

        def read_own_index(position: int, indexes: dict[int, list[Any]]) -> None:
            read_index(position, indexes)
            for key in indexes.keys() - wanted():
                del indexes[key]

        reader.read_index_data = read_own_index
        try:
            reader.open()
        except rosbag1.ReaderError as error:
            if "index" not in str(error):
                raise
            raise InputError(
                f"{self.path} was cut off, and has no whole index. Mend it with `rosbag reindex`."
            ) from None
        with closing(reader):
            yield reader


class SqliteFile(BagFile):
    """Read by `sqlite3`: rosbags ignores the write-ahead log, where a killed recorder's end is."""

    def _contents(self, path: Path) -> Contents:
        with self._open(path) as database:
            rows = database.execute(
                "SELECT name, type, serialization_format, first, last FROM topics JOIN ("
                " SELECT topic_id, MIN(timestamp) AS first, MAX(timestamp) AS last"
                " FROM messages GROUP BY topic_id) ON topic_id = topics.id"
            ).fetchall()
        topics = {name: Topic(kind, encoding) for name, kind, encoding, _, _ in rows}
        times = [time for row in rows for time in row[3:]] or [0]
        return Contents(topics, min(times), max(times))

    def _messages(self, path: Path, topic: str) -> Messages:
        with self._open(path) as database:
            # Without an index of times, SQLite would otherwise sort the pictures themselves.
            for time, key in database.execute(
                "SELECT timestamp, id FROM messages"
                " WHERE topic_id IN (SELECT id FROM topics WHERE name = ?) ORDER BY timestamp, id",
                [topic],
            ):
                found = database.execute("SELECT data FROM messages WHERE id = ?", [key])
                yield time, found.fetchone()[0]

    @contextmanager
    def _open(self, path: Path) -> Iterator[sqlite3.Connection]:
        log = Path(f"{path}-wal")
        if log.is_file() and log.stat().st_size:  # reading it writes, so that is done on a copy
            with _scratch(path) as copy:
                with _making(copy, path):
                    shutil.copyfile(path, copy)
                    shutil.copyfile(log, f"{copy}-wal")
                with closing(sqlite3.connect(copy)) as database:
                    yield database
        else:
            address = f"{path.resolve().as_uri()}?immutable=1"
            with closing(sqlite3.connect(address, uri=True)) as database:
                yield database


class McapFile(BagFile):
    """A file without an index, as one that was cut off is, is read from front to back."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._lateness: dict[str, int] | None = None  # by topic, if there is no index

    def _contents(self, path: Path) -> Contents:
        readers, summary = require("mcap.reader"), None
        # Where a footer should be, a file that was cut off has any bytes.
        with path.open("rb") as file, suppress(Exception):
            summary = readers.SeekingReader(file).get_summary()
        if summary is None or (counted := summary.statistics) is None:
            return self._scan(path)
        index = summary.chunk_indexes, summary.channels, summary.schemas
        if not (all(index) and counted.channel_message_counts):  # a writer may leave out any
            return self._scan(path)
        topics = {
            channel.topic: _mcap_topic(summary.schemas.get(channel.schema_id), channel)
            for channel in summary.channels.values()
            if counted.channel_message_counts.get(channel.id)
        }
        # A writer that takes zero for "not yet set" misses a first message at that time.
        chunks = [c for c in summary.chunk_indexes if c.message_index_offsets]
        start = min([counted.message_start_time, *(chunk.message_start_time for chunk in chunks)])
        return Contents(topics, start, counted.message_end_time)

    def _scan(self, path: Path) -> Contents:
        topics, newest, lateness = dict[str, Topic](), dict[str, int](), Counter[str]()
        start, whole = 2**64, True
        try:
            for schema, channel, message in self._in_file_order(path):
                name, time = channel.topic, message.log_time
                topics[name] = _mcap_topic(schema, channel)
                newest[name] = max(newest.get(name, 0), time)
                lateness[name] = max(lateness[name], newest[name] - time)
                start = min(start, time)
        except EOFError:
            whole = False
        self._lateness = lateness
        return Contents(topics, start, max(newest.values(), default=0), whole)

    def _messages(self, path: Path, topic: str) -> Messages:
        if self._lateness is None:
            with path.open("rb") as file:
                reader = require("mcap.reader").SeekingReader(file, validate_crcs=True)
                for _, _, message in reader.iter_messages([topic]):
                    yield message.log_time, message.data
            return
        waiting: list[tuple[int, int, bytes]] = []  # only what an earlier message may yet follow
        with suppress(EOFError):
            for count, (_, _, message) in enumerate(self._in_file_order(path, [topic])):
                heapq.heappush(waiting, (message.log_time, count, message.data))
                while waiting and waiting[0][0] <= message.log_time - self._lateness[topic]:
                    time, _, data = heapq.heappop(waiting)
                    yield time, data
        yield from ((time, data) for time, _, data in sorted(waiting))

    def _in_file_order(self, path: Path, topics: list[str] | None = None) -> Iterator[Any]:
        with _ExactReader(io.FileIO(path)) as file:
            reader = require("mcap.reader").NonSeekingReader(file, validate_crcs=True)
            yield from reader.iter_messages(topics, log_time_order=False)


CONTAINERS: dict[str, type[BagFile]] = {
    ".bag": Ros1File,
    ".bag.active": Ros1File,
    ".db3": SqliteFile,
    ".db3" + COMPRESSED: SqliteFile,
    ".mcap": McapFile,
    ".mcap" + COMPRESSED: McapFile,
}


class _ExactReader(io.BufferedReader):
    """mcap would take the half of a record that a cut leaves for a whole one."""

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if len(data) < (size or 0):
            raise EOFError
        return data


def _mcap_topic(schema: Any, channel: Any) -> Topic:
    kind = schema.name if schema else "no schema"
    if kind.count("/") == 1:
        kind = kind.replace("/", "/msg/")
    return Topic(kind, channel.message_encoding)


@contextmanager
def _scratch(original: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="mtid-") as folder:
        yield Path(folder, original.name)


@contextmanager
def _making(copy: Path, original: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{original} is read from a copy in {copy.parents[1]}, which could not be made "
            f"({error.strerror}). Set TMPDIR to a folder with room."
        ) from None

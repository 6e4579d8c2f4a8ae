"""A LeRobot dataset, v2.0 to v3.0: its episodes, the files of each, and the time of every frame.

Second 0 of an episode is its first frame.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtid.footage.files import check_present, reading
from mtid.text_files import read_text
from mtid_runtime.core.extras import require
from mtid_runtime.errors import InputError
from mtid_runtime.vision.media import PICTURE_SUFFIXES, VIDEO_SUFFIXES
from mtid_runtime.vision.timeline import check_length

_INFO = "meta/info.json"
_NUMBER_COLUMNS = ("episode_index", "frame_index", "timestamp", "task_index", "subtask_index")
_OVERLAP = 0.5  # seconds of a video that two episodes may share, by rounding
_USUAL_PATHS = {
    ("data", 2): "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    ("data", 3): "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    ("video", 2): "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ("video", 3): "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}

Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class Episode:
    index: int
    record: Mapping[str, Any]  # its row in the table of episodes

    @property
    def name(self) -> str:
        return f"episode_{self.index:06d}"


@dataclass(frozen=True)
class Frames:
    """An episode's rows in a table of frames, in order."""

    file: Path
    columns: list[str]
    rows: NDArray[np.intp]
    numbers: Mapping[str, Numbers]  # those of `_NUMBER_COLUMNS` that the table has; NaN if empty
    times: Numbers
    duration: float
    first_stamp: float  # what the dataset's own clock reads at second 0


def is_dataset(folder: Path) -> bool:
    meta = folder / "meta"
    return (folder / _INFO).is_file() and (
        b"codebase_version" in (folder / _INFO).read_bytes() or any(meta.glob("episodes*"))
    )


class Dataset:
    def __init__(self, root: Path) -> None:
        self.root = root
        with reading(root / _INFO, "LeRobot's info.json"):
            self.info: dict[str, Any] = json.loads(read_text(root / _INFO))
            version = str(self.info["codebase_version"])
            if not (known := re.match(r"v?([23])\b", version)):
                raise InputError(
                    f"{root} is a LeRobot dataset of version {version}, and v2.0 to v3.0 are read. "
                    "Convert it with LeRobot's own script."
                )
            self.version, self.fps = int(known[1]), float(self.info["fps"])
            if not 0 < self.fps < np.inf:
                raise ValueError(f"its fps is {self.fps:g}")
            self._chunk_size = int(self.info.get("chunks_size") or 1000)
            self.cameras: dict[str, dict[str, Any]] = {
                name: feature
                for name, feature in self.info["features"].items()
                if feature.get("dtype") in ("video", "image")
            }
        self.episodes = self._read_episodes()
        # Episodes are read in order, so only what the last file gave is kept.
        self._columns = lru_cache(1)(_read_columns)
        self._numbers = lru_cache(1)(_read_numbers)
        self._lists = lru_cache(1)(self._read_lists)
        self._overlaps = cache(self._find_overlaps)

    def holds_depths(self, camera: str) -> bool:
        feature = self.cameras[camera]
        notes = (feature.get("info") or {}) | (feature.get("video_info") or {})
        return bool(notes.get("is_depth_map") or notes.get("video.is_depth_map"))

    def stored_as(self, camera: str) -> str | None:
        """`video` or `image`. Some datasets list videos as pictures, or a camera without files."""
        if self.cameras[camera]["dtype"] == "image" and self._has_pictures(camera):
            return "image"
        return "video" if self._has_videos(camera) else None

    def names(self, kind: str) -> dict[int, str]:
        """The name of each `task` or `subtask`, by its index."""
        files = [self.root / f"meta/{kind}s{suffix}" for suffix in (".jsonl", ".parquet")]
        usual = files[self.version == 3 or kind == "subtask"]
        file = next((file for file in (usual, *files) if file.is_file()), usual)
        with reading(file, f"a table of {kind}s"):
            names = {}
            for position, row in enumerate(_records(file)):
                # pandas stores an index without a name as __index_level_0__.
                texts = [value for value in row.values() if isinstance(value, str)]
                name = row[kind] if kind in row or len(texts) != 1 else texts[0]
                names[int(row.get(f"{kind}_index", position))] = str(name or "")
            return names

    def frames(self, episode: Episode) -> Frames:
        file = self._data_file(episode)
        rows = self._rows(file, episode)
        if not len(rows) and episode.index in self._data_files:  # merging has misnumbered files
            file = self._data_files[episode.index]
            rows = self._rows(file, episode)
        if not len(rows):
            raise InputError(f"{file} has no frames of episode {episode.index}.")
        table = self._numbers(file)
        if order := next((key for key in ("frame_index", "timestamp") if key in table), None):
            rows = rows[np.argsort(table[order][rows], kind="stable")]
        numbers = {name: column[rows] for name, column in table.items()}
        where = f"{file}, episode {episode.index},"
        times, first_stamp = self._times(where, numbers.get("timestamp"), len(rows))
        check_length(where, duration := float(times[-1]) + 1 / self.fps)
        return Frames(file, self._columns(file), rows, numbers, times, duration, first_stamp)

    def cells(self, frames: Frames, column: str) -> Iterator[Any]:
        """An episode's values in a column that is too large to hold, such as its pictures."""
        if (np.diff(frames.rows) < 0).any():
            raise InputError(f"{frames.file} has an episode's frames out of order. Sort its rows.")
        with _parquet(frames.file) as table:
            start = 0
            for group in range(table.num_row_groups):
                end = start + table.metadata.row_group(group).num_rows
                wanted = frames.rows[(start <= frames.rows) & (frames.rows < end)]
                if len(wanted):
                    for batch in table.iter_batches(16, [group], [column], use_threads=False):
                        first, last = np.searchsorted(wanted, [start, start + len(batch)])
                        for row in wanted[first:last]:
                            yield batch.column(0)[int(row - start)].as_py()
                        start += len(batch)
                        if last == len(wanted):
                            break
                start = end

    def repeated_list(self, frames: Frames, column: str) -> list[Any]:
        """The list that a column repeats on an episode's frames."""
        return self._lists(frames.file, column).get(frames.numbers["episode_index"][0], [])

    def video_file(self, episode: Episode, camera: str) -> Path:
        """Where the video is or, if it is missing, where it should be."""
        return self._locate("video", episode, camera)

    def video_span(self, episode: Episode, camera: str) -> tuple[float, float]:
        """The seconds of its video file between which an episode lies."""
        if self.version == 2:
            return -np.inf, np.inf
        if other := self._overlaps(camera).get(episode.index):
            raise InputError(
                f"{self.root}/meta/episodes gives {episode.name} and {other} the same seconds of "
                f"one video of {camera}. Correct their from_timestamp and to_timestamp."
            )
        return self._span(episode, camera)

    def picture_files(self, episode: Episode, camera: str) -> list[Path]:
        """The pictures of a camera that the table of frames leaves out."""
        folders = [self.root / "images" / camera / episode.name.replace("_", s) for s in "_-"]
        files = [
            f for d in folders for f in d.glob("[!.]*") if f.suffix.lower() in PICTURE_SUFFIXES
        ]
        if not files:
            raise InputError(f"{folders[self.version == 3]} is missing, or holds no pictures.")
        return sorted(files, key=lambda file: _numbers_in(file.stem))

    def _has_videos(self, camera: str) -> bool:
        for episode in self.episodes:
            with suppress(InputError):
                if self.video_file(episode, camera).is_file():
                    return True
        return False

    def _has_pictures(self, camera: str) -> bool:
        for episode in self.episodes:
            with suppress(InputError):
                in_table = camera in self._columns(self._data_file(episode))
                return in_table or (self.root / "images" / camera).is_dir()
        return False

    def _span(self, episode: Episode, camera: str) -> tuple[float, float]:
        start, end = (
            self._field(episode, f"videos/{camera}/{e}_timestamp") for e in ("from", "to")
        )
        return start, end

    def _find_overlaps(self, camera: str) -> dict[int, str]:
        """Episodes that claim another's frames, as a faulty merge leaves them, each with one."""
        by_file, found = defaultdict(list), dict[int, str]()
        for episode in self.episodes:
            with suppress(InputError):
                span = self._span(episode, camera)
                by_file[self.video_file(episode, camera)].append((*span, episode))
        for spans in by_file.values():
            reached, holder = -np.inf, spans[0][2]
            for start, end, episode in sorted(spans, key=lambda span: span[:2]):
                if start < reached - max(_OVERLAP, 1.5 / self.fps):
                    found |= {episode.index: holder.name, holder.index: episode.name}
                if end > reached:
                    reached, holder = end, episode
        return found

    def _read_episodes(self) -> list[Episode]:
        if self.version == 2:
            files = [self.root / "meta/episodes.jsonl"]
        else:
            files = sorted(self.root.glob("meta/episodes/**/[!.]*.parquet"))
        episodes = {}
        for file in files or [self.root / "meta/episodes/chunk-000/file-000.parquet"]:
            with reading(file, "a table of episodes"):
                for record in _records(file):
                    index = int(record["episode_index"])
                    episodes[index] = Episode(index, record)
        if not episodes:
            raise InputError(f"{files[0]} lists no episodes.")
        return [episodes[index] for index in sorted(episodes)]

    def _times(self, where: str, stamps: Numbers | None, count: int) -> tuple[Numbers, float]:
        """Each frame's second, and the first one's timestamp. Useless timestamps go by `fps`."""
        counted = np.arange(count, dtype=np.float64) / self.fps
        if stamps is None or not np.isfinite(stamps).all():
            return counted, 0.0
        if count == 1 or (np.diff(stamps) <= 0).any():
            return counted, float(stamps[0])
        interval = float(np.median(np.diff(stamps)))
        if not 0.45 < interval * self.fps < 2.2:
            raise InputError(
                f"{where} has timestamps {interval:.4g} s apart, but {_INFO} gives {self.fps:g} "
                "frames a second. Correct the one that is wrong."
            )
        times = stamps - stamps[0]
        exact = np.rint(times * self.fps) / self.fps  # what float32 has rounded
        return (exact if np.abs(exact - times).max() < 0.1 / self.fps else times), float(stamps[0])

    def _rows(self, file: Path, episode: Episode) -> NDArray[np.intp]:
        indexes = self._numbers(file)["episode_index"]
        # In v2 a file is an episode, and whoever renumbers the files often forgets the column.
        if self.version == 2 and len(np.unique(indexes)) == 1:
            return np.arange(len(indexes))
        return np.flatnonzero(indexes == episode.index)

    def _read_lists(self, file: Path, column: str) -> dict[float, list[Any]]:
        """Each episode's first list that is not empty, in one pass."""
        owners, lists, start = self._numbers(file)["episode_index"], dict[float, list[Any]](), 0
        with _parquet(file) as table:
            for batch in table.iter_batches(1024, columns=[column], use_threads=False):
                cells = batch.column(0)
                for row, owner in enumerate(owners[start : start + len(cells)].tolist()):
                    if owner not in lists and (entries := cells[row].as_py()):
                        lists[owner] = entries
                start += len(cells)
        return lists

    def _data_file(self, episode: Episode) -> Path:
        return check_present(self._locate("data", episode))

    @cached_property
    def _data_files(self) -> dict[float, Path]:
        """The file that really holds each episode."""
        files: dict[float, Path] = {}
        for file in sorted(self.root.glob("data/**/[!.]*.parquet")):
            with suppress(InputError):
                files |= dict.fromkeys(np.unique(self._numbers(file)["episode_index"]), file)
        return files

    def _locate(self, kind: str, episode: Episode, camera: str = "") -> Path:
        """By the dataset's pattern, else LeRobot's, else the numbers in the files' own paths."""
        fields: dict[str, object] = {"video_key": camera, "episode_index": episode.index}
        fields["episode_chunk"] = fields["chunk_index"] = episode.index // self._chunk_size
        key: tuple[int, ...] = (episode.index,)
        if self.version == 3:
            prefix = f"videos/{camera}" if camera else "data"
            key = tuple(int(self._field(episode, f"{prefix}/{n}_index")) for n in ("chunk", "file"))
            fields["chunk_index"], fields["file_index"] = key
        paths = []
        for pattern in (self.info.get(f"{kind}_path"), _USUAL_PATHS[kind, self.version]):
            with suppress(AttributeError, LookupError, TypeError, ValueError):
                paths.append(self.root / pattern.format(**fields))  # type: ignore[union-attr]
        if found := next((path for path in paths if path.is_file()), None):
            return found
        alike = [
            file
            for file in self._numbered_files.get((kind, key), ())
            if not camera or self._is_of_camera(file, camera)
        ]
        return alike[0] if len(alike) == 1 else paths[0]

    def _is_of_camera(self, file: Path, camera: str) -> bool:
        short = camera.rpartition(".")[2]
        is_unique = sum(name.rpartition(".")[2] == short for name in self.cameras) == 1
        parts = file.relative_to(self.root).parts
        return camera in parts or (is_unique and short in parts)

    @cached_property
    def _numbered_files(self) -> dict[tuple[str, tuple[int, ...]], list[Path]]:
        """Tables and videos, by their episode in v2, and by their chunk and file in v3."""
        files = defaultdict(list)
        for file in self.root.glob("[!.]*/**/[!.]*"):
            suffix, relative = file.suffix.lower(), file.relative_to(self.root)
            if relative.parts[0] != "meta" and (suffix == ".parquet" or suffix in VIDEO_SUFFIXES):
                key = _numbers_in(file.stem)[-1:]
                if self.version == 3:
                    chunk = re.search(r"chunk\D?(\d+)", relative.as_posix())
                    key = (int(chunk[1]) if chunk else 0, *key)
                files["data" if suffix == ".parquet" else "video", key].append(file)
        return files

    def _field(self, episode: Episode, name: str) -> float:
        value = episode.record.get(name)
        if not isinstance(value, int | float) or not np.isfinite(value):
            raise InputError(f"{self.root}/meta/episodes has no {name} for {episode.name}.")
        return value


@contextmanager
def _parquet(file: Path) -> Iterator[Any]:
    parquet = require("pyarrow.parquet")
    with reading(file, "a Parquet file"), file.open("rb") as stream:
        # With a buffer, a column is read page by page, not a row group at a time.
        yield parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)


def _read_columns(file: Path) -> list[str]:
    with _parquet(file) as table:
        return list(table.schema_arrow.names)


def _read_numbers(file: Path) -> dict[str, Numbers]:
    with _parquet(file) as table:
        count = table.metadata.num_rows
        numbers = {"episode_index": np.full(count, -1.0)}
        for name in set(_NUMBER_COLUMNS).intersection(table.schema_arrow.names):
            values = table.read([name], use_threads=False)[name].to_pylist()
            numbers[name] = np.array(values, np.float64).reshape(count)  # some are lists of one
        return numbers


def _records(file: Path) -> list[dict[str, Any]]:
    if file.suffix == ".jsonl":
        return [json.loads(line) for line in read_text(file).split("\n") if line.strip()]
    with _parquet(file) as table:
        wanted = [name for name in table.schema_arrow.names if not name.startswith("stats/")]
        return list(table.read(wanted, use_threads=False).to_pylist())


def _numbers_in(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))

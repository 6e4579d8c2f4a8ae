"""Find a video's feature file, and read it as float32 rows, one for each second."""

import math
import re
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

import numpy as np

from mtid.data.catalog import UnusableVideo
from mtid.labels.folders import files_below
from mtid.labels.names import ARRAY_SUFFIXES, KnownVideos, clean_name, loose_name, without_suffix
from mtid_runtime.core.arrays import NPY_ERRORS, Array, Floats, map_npy

MAX_NPZ_BYTES = 2 * 2**30


class FeatureFolder:
    """The files below a folder. Only those are ever opened, whatever path a video's name spells.

    `named` has the `.npy` files by video. Those in `transposed` are known to be width × time.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.named: dict[str, Path] = {}
        self.videos = KnownVideos()
        self.transposed: set[Path] = set()
        self._alike: dict[str, list[Path]] = defaultdict(list)
        self._near: dict[str, str] = {}
        for file in files_below(path):
            relative = file.relative_to(path).as_posix()
            stem = relative.removesuffix(file.suffix)
            if file.suffix == ".npy":
                self.named[clean_name(stem)] = file
            if file.suffix.lower() in ARRAY_SUFFIXES:
                self.videos.add(clean_name(stem))
                self._alike[loose_name(stem)].append(file)
            if file.is_file():
                self._near |= dict.fromkeys(_near_names(stem), relative)

    @property
    def is_empty(self) -> bool:
        return not self._alike

    def video_name(self, written: str) -> str:
        """The video that a table means by `clip`, `clip.mp4` or `day1\\clip`."""
        name = written.replace("\\", "/")
        return name if name in self.named else without_suffix(name)

    def match(self, videos: Collection[str]) -> dict[str, Path]:
        """Each video's file: `clip.npy`, else the only one like it, if no other video is too."""
        rivals = Counter(map(loose_name, videos))
        files = {}
        for video in videos:
            alike = self._alike.get(key := loose_name(video), [])
            if video in self.named:
                files[video] = self.named[video]
            elif len(alike) == 1 and rivals[key] == 1:
                files[video] = alike[0]
        return files

    def why_missing(self, video: str) -> str:
        reason = f"no feature file {self.path.name}/{video[:200]}.npy"
        near = next((self._near[key] for key in _near_names(video) if key in self._near), None)
        return f"{reason}; there is {self.path.name}/{near}, which is not used" if near else reason

    def orient(self, file: Path, frames: int, transposed: bool) -> int:
        """Take the side that has about `frames` entries for time, and return its length.

        `transposed` decides where both sides do, or neither.
        """
        down, across = (abs(length - frames) <= 0.02 * frames for length in read_rows(file).shape)
        if transposed if down == across else across:
            self.transposed.add(file)
        return len(self.read(file))

    def read(self, file: Path) -> Array:
        rows = read_rows(file)
        return rows.T if file in self.transposed else rows


def _near_names(name: str) -> list[str]:
    """A name, and its last part, less punctuation and the zeros that spreadsheets drop."""
    whole = loose_name(name)
    return [re.sub(r"[\W_]|(?<!\d)0+", "", part) for part in (whole, whole.rpartition("/")[2])]


def read_rows(path: Path) -> Array:
    """The matrix in a `.npy` or `.npz` file, as it is stored."""
    check_exists(path)
    try:
        rows = _read_npz(path) if path.suffix.lower() == ".npz" else map_npy(path)
    except ValueError as error:
        raise UnusableVideo(f"{path.name} {error}") from None
    return _matrix(rows, path)


def as_seconds(rows: Array, path: Path, fps: float = 1.0) -> Floats:
    """Turn `fps` rows a second, read from `path`, into one."""
    with np.errstate(over="ignore", invalid="ignore"):
        seconds: Floats = np.asarray(_matrix(rows, path), np.float32, order="C")
        if fps != 1:
            seconds = average_into_seconds(seconds, fps)
    if not np.isfinite(seconds).all():
        raise UnusableVideo(f"{path.name} holds NaN or infinity")
    return seconds


def average_into_seconds(rows: Floats, fps: float) -> Floats:
    """Row i belongs to second floor(i / fps). Below one row a second, rows repeat."""
    slack = 1e-9  # 29.97 × 100 must not land just beside 2997
    if fps < 1:
        seconds = np.arange(math.ceil(len(rows) / fps - slack))
        return np.asarray(rows[np.minimum((seconds * fps + slack).astype(int), len(rows) - 1)])
    second_of_row = (np.arange(len(rows)) / fps + slack).astype(int)
    _, first, counts = np.unique(second_of_row, return_index=True, return_counts=True)
    means: Floats = np.add.reduceat(rows, first) / counts[:, None].astype(np.float32)
    return means


def check_exists(path: Path) -> None:
    if not path.is_file():
        raise UnusableVideo(f"no feature file {path.parent.name}/{path.name}")


def _matrix(rows: Array, path: Path) -> Array:
    if rows.ndim != 2 or rows.size == 0:
        raise UnusableVideo(f"{path.name} has shape {rows.shape}; expected rows × width")
    return rows


def _read_npz(path: Path) -> Array:
    """The archive's only matrix of numbers. Timestamps and the like may lie beside it."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(part.file_size for part in archive.infolist())
        if size > MAX_NPZ_BYTES:
            raise UnusableVideo(f"{path.name} unpacks to more than 2 GiB; save it as .npy")
        with np.load(path) as stored:
            arrays = {key: np.asarray(value) for key, value in stored.items()}
    except (*NPY_ERRORS, OSError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"is truncated, damaged or holds Python objects ({error})") from None
    matrices = [array for array in arrays.values() if array.ndim == 2 and array.dtype.kind in "fiu"]
    if len(matrices) != 1:
        found = ", ".join(f"{key} {array.shape}" for key, array in arrays.items()) or "nothing"
        raise ValueError(f"holds {found}; expected one array of rows × width")
    return matrices[0]

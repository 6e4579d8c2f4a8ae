"""Find the recordings that `mtid follow` is given, and read each as one row a second."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mtid.data.catalog import Skipped, UnusableVideo
from mtid.data.feature_files import as_seconds, read_rows
from mtid.data.recordings import description_files, features_path, read_description, steps_files
from mtid.features.sources import find_sources
from mtid.following.trained import Trained
from mtid.footage.folder import find_footage
from mtid.labels.folders import ending_in, files_below, visible_files
from mtid.labels.names import ARRAY_SUFFIXES, clean_name, loose_name
from mtid.labels.reader import MAX_FPS, MIN_FPS
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.progress import log
from mtid_runtime.errors import DataError, InputError

_TOO_LONG = 2.5  # times the usual length of a job, for features whose rate is only assumed


@dataclass(frozen=True)
class Recording:
    """`name` is the video's in a dataset. `read` gives (seconds, width), or raises InputError."""

    name: str
    path: Path
    read: Callable[[], Floats]
    is_footage: bool = False


@dataclass(frozen=True)
class Finder:
    """Finds what `trained` can read. The other fields are the command's flags."""

    trained: Trained
    camera: str | None = None
    topic: str | None = None
    fps: float | None = None
    feature_fps: float | None = None

    def __post_init__(self) -> None:
        if self.feature_fps is not None and not MIN_FPS <= self.feature_fps <= MAX_FPS:
            raise InputError(
                f"--feature-fps must be from {MIN_FPS} to {MAX_FPS:,}, not {self.feature_fps:g}."
            )

    def find(self, paths: Sequence[Path]) -> tuple[list[Recording], list[Skipped]]:
        """Each path is footage, a file of features, a folder of either, or a dataset's folder."""
        found, skipped = dict[str, Recording](), list[Skipped]()
        for path in dict.fromkeys(paths):
            for one in self._below(path, skipped):
                first = found.setdefault(loose_name(one.name), one)
                if first.path.resolve() != one.path.resolve():
                    raise InputError(
                        f"{first.path} and {one.path} would both be the video {one.name!r}. "
                        "Rename one, or give the folder that holds both."
                    )
        return list(found.values()), skipped

    def _below(self, path: Path, skipped: list[Skipped]) -> Iterator[Recording]:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        if arrays := self._arrays(path):
            if self.fps is not None:
                raise InputError("--fps is for videos. The rate of features is --feature-fps.")
            folder = path if path.is_dir() else path.parent
            yield from (self._features(file, folder) for file in arrays)
            return
        sources = find_sources(path, camera=self.camera, topic=self.topic, fps=self.fps)
        if (encoder := self.trained.encoder) is None:
            raise InputError(
                f"This model has no encoder, so it cannot read {path}. Give features like those "
                "that it was trained on (.npy), or train on a dataset made by `mtid features`."
            )
        skipped += sources.skipped
        encode = self.trained.load_encoder()
        for name, source in sources.named.items():
            read = partial(source.features, encoder.preprocessing, encode)
            yield Recording(clean_name(name), source.path, read, is_footage=True)

    def _arrays(self, path: Path) -> list[Path]:
        """A dataset's features come before any footage in its folder, and loose ones after it."""
        if not path.is_dir():
            return ending_in([path], *ARRAY_SUFFIXES)
        folder = features_path(path) if _is_dataset(path) else path
        arrays = ending_in(visible_files(folder, files_below(folder)), *ARRAY_SUFFIXES)
        if arrays and folder == path and self.trained.encoder is not None:
            footage = find_footage(path)
            return [] if footage.videos or footage.bags or footage.datasets else arrays
        return arrays

    def _features(self, file: Path, folder: Path) -> Recording:
        """A file in a dataset has that dataset's rate, and its name there."""
        file, folder = file.absolute(), folder.absolute()
        rate, described = self.feature_fps, description_files(file.parent)[:1]
        root = file.parent if described else None
        for parent in file.parents:
            if parent.name.lower() == "features" and _is_dataset(parent.parent):
                root, folder = parent.parent, parent
                break
        if root is not None:
            description, encoder = read_description(root), self.trained.encoder
            if description.encoder and encoder and not description.encoder.same_features(encoder):
                raise DataError(
                    f"The features in {root} come from another encoder or preprocessing than the "
                    f"model's ({encoder.source}). Give the videos themselves."
                )
            rate = rate or description.fps
        name = clean_name(file.relative_to(folder).with_suffix("").as_posix())
        return Recording(name, file, partial(self._read, file, rate))

    def _read(self, file: Path, rate: float | None) -> Floats:
        width = self.trained.width
        try:
            rows = read_rows(file)
            if rows.shape[1] != width:
                turned = " It looks transposed." if len(rows) == width else ""
                raise InputError(
                    f"{file} is {rows.shape}, and the model takes time × {width}.{turned}"
                )
            if rate is None and self.trained.encoder is None:  # `mtid features` has one rate
                self._check_length(file, len(rows))
            return as_seconds(rows, file, rate or 1)
        except UnusableVideo as reason:
            raise InputError(f"{reason}.") from None

    def _check_length(self, file: Path, rows: int) -> None:
        if rows > _TOO_LONG * (usual := self.trained.following.usual_seconds):
            raise InputError(
                f"Nothing gives the rate of {file}. Its {rows:,} rows would last far longer than "
                f"a usual job's {usual:.0f} seconds. Give the rows a second as "
                "--feature-fps, even if that is 1."
            )
        log.info("%s is read as one row a second. --feature-fps says otherwise.", file.name)


def _is_dataset(root: Path) -> bool:
    return features_path(root).is_dir() and bool(steps_files(root) or description_files(root))

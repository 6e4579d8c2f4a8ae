"""The interface of a format's reader: it is given files and `Options`, and gives `Labels`."""

import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from unicodedata import normalize

from mtid.labels.names import KnownVideos
from mtid.labels.times import Unit
from mtid_runtime.errors import InputError, MtidWarning

Split = Literal["train", "val", "test"]
COLUMNS = ("video", "task", "step", "start", "end", "split", "labelled_by", "view_of")
OPTIONAL_COLUMNS = ("task", "split", "labelled_by", "view_of")
MODEL = "model"  # under labelled_by, it marks a model-labelled step
ONLY_TASK = "task"
MIN_FPS, MAX_FPS = 0.01, 10_000


@dataclass(frozen=True, slots=True)
class Row:
    """One step, in seconds. `place` says where in `file` it is, such as "line 4"."""

    file: Path
    place: str
    video: str
    task: str  # empty if none is given
    step: str
    start: float
    end: float
    split: Split | None = None
    labelled_by: str = ""  # MODEL, or any other text, such as a person's name
    view_of: str = ""  # a name that the cameras of one recording share

    @property
    def is_model_labelled(self) -> bool:
        """Whether the first word under labelled_by is MODEL, as in `Model v2`."""
        return re.findall(r"[a-z]+", normalize("NFKC", self.labelled_by).lower())[:1] == [MODEL]

    @property
    def where(self) -> str:
        return f"{self.file}, {self.place}"

    def seen_from(self, other: "Row") -> str:
        """Where this row is, in a message that has named the other's file."""
        return self.place if self.file == other.file else self.where


@dataclass(frozen=True)
class Labels:
    rows: list[Row]
    unfilled: Sequence[str] = ()  # videos that are named, and have no steps yet
    frames: Mapping[str, int] = field(default_factory=dict)  # by video, if every frame is labelled
    # Each video's task and split, from a source that has no steps.
    outline: Mapping[str, tuple[str, Split | None]] = field(default_factory=dict)


@dataclass(frozen=True)
class Options:
    """Each field is the flag of `mtid convert` with that name."""

    features: Path | None = None
    videos: Path | None = None
    fps: float | None = None
    feature_fps: float | None = None
    ignore: tuple[str, ...] = ()
    split: int | None = None
    tier: str | None = None
    annotator: str | None = None
    column: Mapping[str, str] = field(default_factory=dict)
    unit: Unit | None = None
    sheet: str | None = None
    label_config: Path | None = None
    topic: str | None = None

    def __post_init__(self) -> None:
        for flag, rate in (("--fps", self.fps), ("--feature-fps", self.feature_fps)):
            if rate is not None and not MIN_FPS <= rate <= MAX_FPS:
                raise InputError(f"{flag} must be from {MIN_FPS} to {MAX_FPS:,}, not {rate:g}.")
        for name, title in self.column.items():
            if name not in COLUMNS or not title:
                raise InputError(
                    f"--column takes one of {', '.join(COLUMNS)}, then = and the source's name for "
                    f"it, as in --column step=narration. It was given {name!r}."
                )


@dataclass(frozen=True)
class Format:
    """A format is known by its files' `suffixes`, or by the layout of its folder.

    For the latter, `find` gives the files to read, and none if the folder has another layout.
    `fits` tells its files from others with the same suffix.
    """

    name: str
    sign: str  # what it is known by, for a user whose source is of no format
    read: Callable[[list[Path], Options, KnownVideos], Labels]
    flags: tuple[str, ...]  # those of its options that not every format takes
    suffixes: tuple[str, ...] = ()
    find: Callable[[Path], list[Path]] | None = None
    has_features: bool = False  # as width × time, in the source's own `features/`
    own_rate: bool = False  # whether the tool counts frames at a rate that is not the video's
    fits: Callable[[Path, Options], bool] | None = None
    not_steps: tuple[str, ...] = ()  # labels that its reader always drops


def warn(message: str) -> None:
    warnings.warn(message, MtidWarning, stacklevel=3)


def warn_of(problem: str, videos: Collection[object]) -> None:
    """One warning for all the videos that have a problem, if any do."""
    if videos:
        count = f"{len(videos)} videos, such as " if len(videos) > 1 else ""
        warn(f"{problem}: {count}{next(iter(videos))}.")


def warn_of_unread(kind: Format, files: Collection[Path]) -> None:
    if files:
        more = f" and {len(files) - 5} more" if len(files) > 5 else ""
        warn(
            f"The source is taken as {kind.name}, and these files are not read: "
            f"{', '.join(map(str, sorted(files)[:5]))}{more}."
        )

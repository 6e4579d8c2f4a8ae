"""What a dataset folder says it holds, before any feature file is opened."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from mtid.labels.reader import Split
from mtid_runtime.bundle.encoder import EncoderSpec
from mtid_runtime.core.arrays import Floats
from mtid_runtime.errors import DataError, MtidWarning

DatasetKind = Literal["recordings", "crosstask", "coin", "niv"]
MAX_TRAINED_NAMES = 5_000


class UnusableVideo(Exception):
    """A video that is skipped. The message is the reason."""


class Step(NamedTuple):
    id: int
    start: float
    end: float


@dataclass(frozen=True)
class Skipped:
    video: str
    reason: str


@dataclass(frozen=True)
class Video:
    """`read` returns the features, (seconds, width), and the steps, or raises UnusableVideo.

    `model_labelled` is how many of its steps a model labelled. `view_of` names a video, or any
    recording, that this one shows from another camera.
    """

    name: str
    task: int
    split: Split | None
    read: Callable[[], tuple[Floats, list[Step]]]
    model_labelled: int = 0
    aspects: tuple[float, ...] = ()
    view_of: str = ""


@dataclass(frozen=True)
class Catalog:
    """`task_steps` is the dataset's own table of each task's steps, if it has one.

    A `published` benchmark pads a video with fewer steps than the horizon; other datasets skip it.
    `other_numberings` maps a number of steps to the settings that give it. `doubts` says what
    looks wrong in the labels.
    """

    kind: DatasetKind
    root: Path
    tasks: tuple[str, ...]
    steps: tuple[str, ...]
    task_steps: tuple[tuple[int, ...], ...] | None
    videos: list[Video]
    skipped: list[Skipped] = field(default_factory=list)
    encoder: EncoderSpec | None = None
    published: bool = True
    split_source: str = "split from its lists"
    other_numberings: Mapping[int, Mapping[str, object]] = field(default_factory=dict)
    doubts: Callable[[], list[MtidWarning]] = list
    mismatch: Callable[[], str | None] = lambda: None

    def check_fit(self) -> None:
        """Refuse features, of the videos that have been read, that do not fit their labels."""
        if mismatch := self.mismatch():
            raise DataError(f"{self.root}: {mismatch}")

    def check_trainable(self) -> None:
        """Refuse more names than a model can be trained for. Such a dataset can still be read."""
        for kind, names in (("step", self.steps), ("task", self.tasks)):
            if len(names) > MAX_TRAINED_NAMES:
                raise DataError(
                    f"{self.root} has {len(names):,} {kind} names, and the limit for training is "
                    f"{MAX_TRAINED_NAMES:,}. Give one name to {kind}s that are the same; "
                    "`mtid data` counts each step."
                )


def check_starts(steps: list[Step], seconds: int) -> list[Step]:
    """Return `steps` if they all start inside the features."""
    if (latest := max((step.start for step in steps), default=0)) >= seconds:
        raise UnusableVideo(f"features end at {seconds} s, but a step starts at {latest:g} s")
    return steps


def set_aside(videos: Iterable[Video], share: float, seed: int) -> set[str]:
    """Names of a seeded share of each task's videos, always leaving the task one to train on.

    Model-labelled videos are drawn only if there are no others: a score on them says little.
    """
    by_task = defaultdict(list)
    for video in videos:
        by_task[video.task].append(video)
    only_model = all(video.model_labelled for own in by_task.values() for video in own)
    chosen = set()
    for own in by_task.values():
        names = [video.name for video in own if only_model or not video.model_labelled]
        # A hash orders videos the same way in every release of every library.
        names.sort(key=lambda name: hashlib.sha256(f"{seed}/{name!a}".encode()).digest())
        chosen.update(names[: min(len(own) - 1, max(1, round(share * len(names))))])
    return chosen

"""List the sources of frames in a file or folder, by the names that their features get."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from mtid.data.catalog import Skipped
from mtid.features.bag_camera import BagCamera
from mtid.features.episode_camera import episode_sources
from mtid.features.source import ChoiceNeeded, Source, VideoFile
from mtid.footage.folder import find_footage
from mtid.footage.lerobot import Dataset
from mtid_runtime.errors import DataError, InputError
from mtid_runtime.vision.media import VIDEO_SUFFIXES

_LISTED = 20


@dataclass(frozen=True)
class Sources:
    named: dict[str, Source]  # in the order of their names
    skipped: list[Skipped]


def find_sources(
    path: Path,
    *,
    camera: str | None = None,
    topic: str | None = None,
    fps: float | None = None,
    without: Collection[Path] = (),
) -> Sources:
    """The videos, LeRobot episodes and bags at or below `path`, less the paths `without`.

    `camera` chooses among a dataset's cameras, and `topic` among a bag's. `fps` is the rate of
    bare streams that state none. Raises InputError if there is no source, or a choice is needed.
    """
    found = find_footage(path, without)
    if found.clashes:
        raise InputError(min(found.clashes.values()))
    if camera and not found.datasets:
        raise InputError(f"--camera is for LeRobot datasets, and {path} holds none.")
    if topic and not found.bags:
        raise InputError(f"--topic is for ROS bags, and {path} holds none.")
    named: dict[str, Source] = {name: VideoFile(file, fps) for name, file in found.videos.items()}
    unreadable = []
    try:
        for name, bag in found.bags.items():
            try:
                named[name] = BagCamera(bag, topic)
            except InputError as error:
                unreadable.append(Skipped(name, str(error)))
        for prefix, root in found.datasets.items():
            try:
                episodes = episode_sources(Dataset(root), camera)
                named |= {prefix + name: source for name, source in episodes.items()}
            except (InputError, DataError) as error:
                unreadable.append(Skipped(prefix.rstrip("/") or root.resolve().name, str(error)))
    except ChoiceNeeded as error:
        raise InputError(str(error)) from None
    if not named and unreadable:
        raise none_readable(path, unreadable)
    if not named:
        raise InputError(
            f"{path} holds no videos ({', '.join(sorted(VIDEO_SUFFIXES))}), no ROS bag (.bag, "
            ".db3, .mcap) and no LeRobot dataset (meta/info.json)."
        )
    left_out = [Skipped(name, reason) for name, reason in found.left_out.items()]
    return Sources(dict(sorted(named.items())), unreadable + left_out)


def none_readable(path: Path, skipped: list[Skipped]) -> InputError:
    reasons = "".join(f"\n  {entry.video}: {entry.reason}" for entry in skipped[:_LISTED])
    more = f"\n  and {len(skipped) - _LISTED} more" if skipped[_LISTED:] else ""
    return InputError(f"No video in {path} could be read.{reasons}{more}")

"""Find and name the footage in a folder, and account for everything else that is in it."""

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mtid.footage.bags import Bag, bag_in_folder, bag_stem
from mtid.footage.lerobot import is_dataset
from mtid_runtime.errors import InputError
from mtid_runtime.vision.media import USUAL_VIDEO_SUFFIXES, VIDEO_SUFFIXES


@dataclass(frozen=True)
class Footage:
    """Each by its name, which is its path below the folder, less a file's suffix."""

    videos: dict[str, Path] = field(default_factory=dict)
    bags: dict[str, Bag] = field(default_factory=dict)
    datasets: dict[str, Path] = field(
        default_factory=dict
    )  # by what its episodes' names begin with
    left_out: dict[str, str] = field(default_factory=dict)  # with the reason
    clashes: dict[str, str] = field(default_factory=dict)  # names that two would have, likewise


def find_footage(path: Path, without: Collection[Path] = ()) -> Footage:
    """What a file is, or a folder holds at any depth. The paths `without` are passed over."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    root, found, files = path if path.is_dir() else path.parent, Footage(), []
    for entry in _walk(root, without, found.left_out) if path.is_dir() else [path]:
        if isinstance(entry, Bag):
            own = entry.path.resolve().name if entry.path == root else None
            _add(found, own or entry.path.relative_to(root).as_posix(), entry)
        elif entry.is_dir():
            found.datasets["".join(f"{part}/" for part in entry.relative_to(root).parts)] = entry
        else:
            files.append(entry)
    for file in sorted(files, key=lambda file: (_is_rare(file), file)):
        relative = file.relative_to(root)
        name = relative.with_suffix("").as_posix()
        if stem := bag_stem(file):
            _add(found, relative.with_name(stem).as_posix(), Bag(file))
        elif file.suffix.lower() not in VIDEO_SUFFIXES:
            found.left_out[relative.as_posix()] = "not named like a video or a bag"
        elif _is_rare(file) and name in found.videos and not _is_rare(found.videos[name]):
            # A camera's raw take.h264 often stays beside the take.mp4 that was made from it.
            found.left_out[relative.as_posix()] = f"{found.videos[name].name} is read in its place"
        else:
            _add(found, name, file)
    return found


def _add(found: Footage, name: str, new: Path | Bag) -> None:
    if other := found.videos.get(name) or found.bags.get(name):
        found.clashes[name] = f"{other} and {new} would share one feature file. Rename one."
    if isinstance(new, Bag):
        found.bags[name] = new
    else:
        found.videos[name] = new


def _is_rare(path: Path) -> bool:
    return path.suffix.lower() not in USUAL_VIDEO_SUFFIXES


def _walk(
    folder: Path, without: Collection[Path], left_out: dict[str, str]
) -> Iterator[Path | Bag]:
    """Each dataset's folder, each bag that is a folder, and every other file that is not hidden.

    A folder is read once, under its own name if it has one.
    """

    def skip(path: Path, reason: str) -> None:
        left_out[path.relative_to(folder).as_posix()] = reason

    unwanted = {path.resolve() for path in without}
    seen: dict[Path, Path] = {}
    waiting = deque([folder])
    while waiting:
        current = waiting.popleft()
        real = current.resolve()
        if real in seen:
            skip(current, f"the same folder as {seen[real]}")
            continue
        if real in folder.resolve().parents:
            skip(current, "a link to a folder that holds the whole folder of videos")
            continue
        seen[real] = current
        try:
            if is_dataset(current):
                yield current
                continue
            entries = sorted(path for path in current.iterdir() if not path.name.startswith("."))
            if bag := bag_in_folder(current, entries):
                yield bag
            for path in entries:
                if not path.exists():
                    skip(path, "a link that leads nowhere")
                elif unwanted & {path.resolve(), *path.resolve().parents}:
                    continue
                elif not path.is_dir():
                    if not (bag and bag.includes(path)):
                        yield path
                elif path.is_symlink():
                    waiting.append(path)
                else:
                    waiting.appendleft(path)
        except OSError as error:
            skip(current, f"a folder that cannot be read ({error.strerror})")

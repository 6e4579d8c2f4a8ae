"""A ROS bag, which may be several files, on the clock that its players use.

Second 0 is when its first message of any topic was recorded. Header stamps are never read.
"""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from mtid.footage.bag_files import COMPRESSED, CONTAINERS, BagFile, Contents, Topic
from mtid.footage.files import reading
from mtid_runtime.core.extras import require
from mtid_runtime.errors import InputError, MtidWarning
from mtid_runtime.vision.timeline import MAX_VIDEO_SECONDS

_METADATA = "metadata.yaml"
_METADATA_KEY = "rosbag2_bagfile_information"
_PART = re.compile(r"(.+)_(\d+)")
_SEAM_SECONDS = (-1, 5)  # from the end of one part of a recording to the start of the next
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_SECOND = 10**9


class Bag:
    """A file, or a ROS 2 bag's folder. Nothing is opened until it is needed.

    `parts` are the files of a folder whose `metadata.yaml` cannot list them.
    """

    def __init__(self, path: Path, parts: Sequence[BagFile] = ()) -> None:
        self.path, self._unlisted = path, list(parts)

    def __str__(self) -> str:
        return str(self.path)

    def includes(self, file: Path) -> bool:
        """Whether a file in the bag's folder is its own, as a part or as what is kept of one."""
        plain = re.sub(r"(\.zstd|-wal|-shm|-journal)$", "", file.name)
        with suppress(InputError):
            return plain in (_METADATA, *(p.name.removesuffix(COMPRESSED) for p in self.files))
        return plain == _METADATA or bool(bag_stem(file))

    @property
    def files(self) -> list[Path]:
        return [part.path for part in self._parts]

    @property
    def duration(self) -> float:
        return (max(each.end for each in self._contents) - self._start) / _SECOND

    def topics(self, *kinds: str) -> list[str]:
        """The topics that have messages of these kinds."""
        return sorted(
            name
            for name, topic in self._topics.items()
            if topic.kind in kinds and topic.encoding in ("ros1", "cdr")
        )

    def topic_named(self, wanted: str, what: str, *kinds: str) -> str:
        """`what` is a word for messages of these kinds. A leading slash makes no difference."""
        names = self.topics(*kinds)
        for name in sorted(names, key=lambda name: name != wanted):
            if name.lstrip("/") == wanted.strip().lstrip("/"):
                return name
        others = f"Those that do: {', '.join(names)}." if names else self.describe_topics()
        raise InputError(f"{self} has no topic {wanted} that holds {what}. {others}")

    def describe_topics(self) -> str:
        listed = [f"{name} ({topic.kind})" for name, topic in sorted(self._topics.items())]
        more = f" and {len(listed) - 10} more" if listed[10:] else ""
        return f"It has {', '.join(listed[:10])}{more}."

    def messages(self, topic: str) -> Iterator[tuple[float, bytes]]:
        """Each undecoded message with its second. As in a player, a late one comes at once."""
        now = self._start
        for part in self._parts:
            for time, data in part.messages(topic):
                now = max(now, time)
                yield (now - self._start) / _SECOND, data

    def decode(self, topic: str, data: bytes) -> Any:
        """The message as an object. Raises InputError if it is damaged."""
        described, zstandard = self._topics[topic], require("zstandard")
        store = _types(described.encoding)
        try:
            if described.encoding == "ros1":
                return store.deserialize_ros1(data, described.kind)
            if data.startswith(_ZSTD_MAGIC):  # which CDR never does
                data = zstandard.ZstdDecompressor().decompressobj().decompress(data)
            return store.deserialize_cdr(data, described.kind)
        except Exception as error:  # the generated decoders check little themselves
            raise InputError(f"The message is damaged ({error}).") from None

    def warn_if_cut_off(self) -> None:
        if cut := [part.path for part in self._parts if not part.contents.whole]:
            problem = f"{cut[0]} was cut off"
        elif self._unlisted:
            problem = f"{self} has no usable {_METADATA}, so it may have been cut off"
        else:
            return
        warnings.warn(
            f"{problem}. The bag is read as far as it goes, to {self.duration:.1f} s.",
            MtidWarning,
            stacklevel=2,
        )

    @cached_property
    def _parts(self) -> list[BagFile]:
        if not self.path.is_dir():
            return [_bag_file(self.path)]
        return self._unlisted or [_bag_file(file) for file in _listed_files(self.path)]

    @cached_property
    def _contents(self) -> list[Contents]:
        contents = [part.contents for part in self._parts if part.contents.topics]
        if not contents:
            whole = all(part.contents.whole for part in self._parts)
            state = "holds no messages" if whole else "was cut off before its first whole message"
            raise InputError(f"{self} {state}.")
        hours = (max(c.end for c in contents) - min(c.start for c in contents)) / _SECOND / 3600
        if hours > MAX_VIDEO_SECONDS / 3600:
            raise InputError(
                f"{self} lasts {hours:,.1f} hours by the times at which its messages were "
                f"recorded, and the limit is {MAX_VIDEO_SECONDS // 3600}. If the clock was set "
                "during the recording, cut off what came before."
            )
        return contents

    @cached_property
    def _start(self) -> int:
        return min(each.start for each in self._contents)

    @cached_property
    def _topics(self) -> dict[str, Topic]:
        return {name: topic for each in self._contents for name, topic in each.topics.items()}


def bag_stem(file: Path) -> str:
    """A file's name less a bag's suffix. It is empty if the file is not named like a bag."""
    suffix = _suffix(file)
    return file.name[: -len(suffix)] if suffix else ""


def bag_in_folder(folder: Path, entries: Sequence[Path]) -> Bag | None:
    """The ROS 2 bag that a folder is, if it is one. `entries` are what it holds."""
    metadata = folder / _METADATA
    if metadata.is_file() and _METADATA_KEY.encode() in metadata.read_bytes():
        return Bag(folder)
    # A recorder that is killed writes no metadata. Its files are then known by their names.
    files = {bag_stem(e): e for e in entries if _suffix(e).startswith((".db3", ".mcap"))}
    if not files or not all(file.is_file() for file in files.values()):
        return None
    own = folder.resolve().name
    if list(files) == [own]:
        return Bag(folder, [_bag_file(files[own])])
    prefix = numbered[1] if (numbered := _PART.fullmatch(min(files))) else None
    stems = [f"{prefix}_{number}" for number in range(len(files))]
    if set(stems) != set(files):
        return None
    parts = [_bag_file(files[stem]) for stem in stems]
    if len(parts) == 1:  # only rosbag2 writes .db3, and always into a folder of its own
        is_bag = prefix == own or _suffix(parts[0].path).startswith(".db3")
    else:
        is_bag = _follow_each_other(parts, otherwise=prefix == own)
    return Bag(folder, parts) if is_bag else None


def _follow_each_other(parts: Sequence[BagFile], otherwise: bool) -> bool:
    """Whether these are one recording, not several takes. `otherwise` is for unreadable ones."""
    try:
        filled = [part.contents for part in parts if part.contents.topics]
    except InputError:
        return otherwise
    seams = [(later.start - earlier.end) / _SECOND for earlier, later in pairwise(filled)]
    return all(_SEAM_SECONDS[0] <= seam <= _SEAM_SECONDS[1] for seam in seams)


def _listed_files(folder: Path) -> list[Path]:
    yaml = require("ruamel.yaml").YAML(typ="safe")
    with reading(folder / _METADATA, "a bag's metadata"):
        listed = yaml.load(folder / _METADATA)[_METADATA_KEY]["relative_file_paths"]
        # Early releases list the folder too. A player leaves an unpacked copy beside a packed file.
        plain = [folder / Path(name).name.removesuffix(COMPRESSED) for name in listed]
    packed = [Path(f"{file}{COMPRESSED}") for file in plain]
    return [one if one.is_file() else other for one, other in zip(packed, plain, strict=True)]


def _suffix(file: Path) -> str:
    return next((suffix for suffix in CONTAINERS if file.name.lower().endswith(suffix)), "")


def _bag_file(path: Path) -> BagFile:
    if not (suffix := _suffix(path)):
        raise InputError(f"{path} is neither MCAP nor SQLite. Use `ros2 bag convert` on its bag.")
    return CONTAINERS[suffix](path)


@cache
def _types(encoding: str) -> Any:
    """Pictures and strings are the same in every release, so a bag needs no definitions."""
    typesys = require("rosbags.typesys")
    stores = typesys.Stores
    return typesys.get_typestore(stores.ROS1_NOETIC if encoding == "ros1" else stores.ROS2_HUMBLE)

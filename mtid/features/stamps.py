"""What a feature file was made from, in bytes after its array, which NumPy ignores.

The rows and their stamp are thus written in one atomic step.
"""

import dataclasses
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mtid.features.source import Source
from mtid.footage.files import check_present
from mtid_runtime.core.arrays import Floats, map_npy
from mtid_runtime.core.atomic import write_bytes
from mtid_runtime.core.records import Record, from_plain
from mtid_runtime.vision.videos import READER_VERSION

_STAMP = re.compile(rb"\nvideo (\d+) (-?\d+)(?: reader (\d+))?(?: (\{.*\}))?\Z")
_LONGEST = 16_384


@dataclass(frozen=True)
class Stamp(Record):
    size: int
    modified: int
    reader: int
    camera: str = ""
    stretch: str = ""
    collection: str = ""
    assumed_fps: float | None = None
    aspects: tuple[float, ...] = ()

    @classmethod
    def of(cls, source: Source) -> "Stamp":
        files, stretch = source.origin()
        states = [check_present(file).stat() for file in files]
        size, modified = sum(s.st_size for s in states), max(s.st_mtime_ns for s in states)
        return cls(size, modified, READER_VERSION, source.camera, stretch, source.collection)

    def same_frames(self, other: "Stamp") -> bool:
        keys = ("size", "modified", "reader", "camera", "stretch")
        return all(getattr(self, key) == getattr(other, key) for key in keys)


def read_stamp(path: Path) -> Stamp | None:
    """None if the file is missing, damaged, or not from `mtid features`."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LONGEST))
        found = _STAMP.search(file.read())
    if not found:
        return None
    try:
        map_npy(path)
        first = {"size": int(found[1]), "modified": int(found[2]), "reader": int(found[3] or 1)}
        return from_plain(Stamp, first | json.loads(found[4] or "{}"))
    except ValueError:
        return None


def write_stamped(path: Path, features: Floats, stamp: Stamp) -> None:
    rest = dataclasses.asdict(stamp)
    size, modified, reader = (rest.pop(key) for key in ("size", "modified", "reader"))
    np.save(content := io.BytesIO(), features)
    content.write(f"\nvideo {size} {modified} reader {reader} {json.dumps(rest)}".encode())
    write_bytes(path, content.getvalue())

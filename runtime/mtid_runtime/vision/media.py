"""Tell videos, pictures and features apart by their file names."""

from pathlib import Path
from typing import Literal

from mtid_runtime.core.arrays import NPY_MAGIC
from mtid_runtime.core.atomic import starts_with
from mtid_runtime.errors import InputError

USUAL_VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
    | {".mxf", ".ogv", ".ts", ".webm", ".wmv"}
)
VIDEO_SUFFIXES = (
    USUAL_VIDEO_SUFFIXES
    | {".3g2", ".asf", ".divx", ".dv", ".f4v", ".ivf", ".m2t", ".nut", ".qt", ".vob", ".y4m"}
    | {".264", ".265", ".h264", ".h265", ".hevc", ".m2v", ".mjpeg", ".mjpg"}  # bare streams
)
PICTURE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo"}
    | {".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"}
)


def media_kind(path: Path) -> Literal["picture", "video", "features"]:
    """What a file given as an observation holds. A NumPy file may have any other name."""
    suffix = path.suffix.lower()
    if suffix in PICTURE_SUFFIXES:
        return "picture"
    if suffix in VIDEO_SUFFIXES:
        return "video"
    if suffix in (".npy", ".npz") or starts_with(NPY_MAGIC)(path):
        return "features"
    raise InputError(
        f"{path} is not a NumPy file (.npy), and is not named like a picture (.jpg, .png, ...) or "
        "a clip (.mp4, .mov, ...). If it is one of those, give it the suffix of its format."
    )

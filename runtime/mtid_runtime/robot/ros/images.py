"""RGB frames from `Image` and `CompressedImage` messages, or any object with their fields.

It needs no ROS, so bags are read with it too, and no cv_bridge, which is tied to one NumPy.
"""

import re
from typing import Any

import numpy as np

from mtid_runtime.core.arrays import Pixels
from mtid_runtime.core.extras import require
from mtid_runtime.errors import InputError
from mtid_runtime.vision.pictures import MAX_FRAME_PIXELS, decode_picture

_ALIASES = {"8UC1": "mono8", "yuv422": "uyvy", "yuv422_yuy2": "yuyv"}
_PLAIN = re.compile(r"(rgba?|bgra?|mono|bayer_(?:rggb|bggr|gbrg|grbg))(8|16)")
_DEPTH = re.compile(r"depth|^(16[us]|32[sf]|64f)c1\b", re.IGNORECASE)
_NOT_RGB = re.compile(r"bayer|yuv|yuy|uyvy|nv\d\d|\d+[usf]c\d")


def image_pixels(image: Any) -> Pixels:
    """The message as (height, width, 3), or (height, width) if it is grey."""
    if holds_depths(image):
        form = image.encoding if hasattr(image, "encoding") else image.format
        raise InputError(f"The image holds depths ({form!r}). Use the colour camera's topic.")
    return _raw(image) if hasattr(image, "encoding") else _compressed(image)


def holds_depths(image: Any) -> bool:
    return bool(_DEPTH.search(image.encoding if hasattr(image, "encoding") else image.format))


def _compressed(image: Any) -> Pixels:
    """image_transport's `format` is "SOURCE; CODEC compressed TARGET". Others name only a codec.

    It turns an RGB or BGR source into the target bgr8 or bgr16, which gives an ordinary file. By
    release and codec, any other source becomes mono8, or is packed as it is.
    """
    source, _, packing = (part.strip() for part in image.format.lower().partition(";"))
    target = packing.partition("compressed")[2].strip()
    pixels = decode_picture(bytes(image.data), "The image", max_pixels=MAX_FRAME_PIXELS)
    if target.startswith(("rgb", "bgr")) or source.startswith(("rgb", "bgr", "mono", "8uc1")):
        return pixels
    if (bayer := _PLAIN.fullmatch(source)) and target in ("", source):
        return _converted(pixels[..., 0], f"{bayer[1]}8", source, *pixels.shape[:2])
    if not _NOT_RGB.match(source) or (not packing and np.ptp(pixels, axis=2).any()):
        return pixels
    raise InputError(
        f"The image's format is {image.format!r}, so its colours were lost or mixed up when it "
        "was compressed. Use the raw topic, or compress one of rgb8 or bgr8, such as image_proc's "
        "image_color."
    )


def _raw(image: Any) -> Pixels:
    encoding = _ALIASES.get(image.encoding, image.encoding)
    height, width = image.height, image.width
    about = image.encoding, height, width
    if encoding in ("uyvy", "yuyv"):
        pairs = _rows(image, height, 2 * width).reshape(height, width, 2)
        return _converted(pairs[..., ::-1] if encoding == "uyvy" else pairs, "yuyv422", *about)
    if encoding in ("nv12", "nv21"):
        planes = _rows(image, height + height // 2, width)
        if encoding == "nv21" and width % 2 == 0:
            planes = np.vstack([planes[:height], planes[height:, np.arange(width) ^ 1]])
        return _converted(planes, "nv12", *about)
    if not (plain := _PLAIN.fullmatch(encoding)):
        raise InputError(
            f"The image's encoding is {image.encoding!r}, which does not name its colours. Publish "
            "rgb8, bgr8, mono8, YUV or Bayer images."
        )
    layout, size = plain[1], int(plain[2]) // 8
    channels = len(layout) if layout[:3] in ("rgb", "bgr") else 1
    values = _rows(image, height, width * channels * size).reshape(height, width, channels, size)
    pixels = values[..., 0 if image.is_bigendian else -1]  # the high byte
    if channels > 1:
        return pixels[..., :3] if layout.startswith("rgb") else pixels[..., 2::-1]
    return pixels[..., 0] if layout == "mono" else _converted(pixels[..., 0], f"{layout}8", *about)


def _rows(image: Any, count: int, length: int) -> Pixels:
    """`count` rows of `length` bytes, without their padding."""
    data = np.frombuffer(image.data, np.uint8)
    if not 0 < length <= image.step or not 0 < count * image.step <= len(data):
        raise InputError(
            f"A {image.width} × {image.height} {image.encoding} image needs {count} rows of "
            f"{length} bytes. This one has {len(data):,} bytes, and a step of {image.step}."
        )
    return data[: count * image.step].reshape(count, image.step)[:, :length]


def _converted(values: Pixels, pixel_format: str, encoding: str, height: int, width: int) -> Pixels:
    if width % 2 or (height % 2 and pixel_format != "yuyv422"):
        raise InputError(f"A {encoding} image must have even sides, not {width} × {height}.")
    frame = require("av").VideoFrame.from_ndarray(np.ascontiguousarray(values), pixel_format)
    return np.asarray(frame.to_ndarray(format="rgb24"))

"""RGB frames from `sensor_msgs/Image`, without cv_bridge, which is tied to one NumPy."""

import re
from typing import Any

import numpy as np

from mtid_runtime.core.arrays import Pixels
from mtid_runtime.core.extras import require
from mtid_runtime.errors import InputError

_ALIASES = {"8UC1": "mono8", "yuv422": "uyvy", "yuv422_yuy2": "yuyv"}
_PLAIN = re.compile(r"(rgba?|bgra?|mono|bayer_(?:rggb|bggr|gbrg|grbg))(8|16)")


def image_pixels(image: Any) -> Pixels:
    """The message as (height, width, 3), or (height, width) if it is grey."""
    encoding = _ALIASES.get(image.encoding, image.encoding)
    height, width = image.height, image.width
    if encoding in ("uyvy", "yuyv"):
        pairs = _rows(image, height, 2 * width).reshape(height, width, 2)
        return _converted(pairs[..., ::-1] if encoding == "uyvy" else pairs, "yuyv422", image)
    if encoding in ("nv12", "nv21"):
        planes = _rows(image, height + height // 2, width)
        if encoding == "nv21" and width % 2 == 0:
            planes = np.vstack([planes[:height], planes[height:, np.arange(width) ^ 1]])
        return _converted(planes, "nv12", image)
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
    return pixels[..., 0] if layout == "mono" else _converted(pixels[..., 0], f"{layout}8", image)


def _rows(image: Any, count: int, length: int) -> Pixels:
    """`count` rows of `length` bytes, without their padding."""
    data = np.frombuffer(image.data, np.uint8)
    if not 0 < length <= image.step or not 0 < count * image.step <= len(data):
        raise InputError(
            f"A {image.width} × {image.height} {image.encoding} image needs {count} rows of "
            f"{length} bytes. This one has {len(data):,} bytes, and a step of {image.step}."
        )
    return data[: count * image.step].reshape(count, image.step)[:, :length]


def _converted(values: Pixels, pixel_format: str, image: Any) -> Pixels:
    if image.width % 2 or (image.height % 2 and pixel_format != "yuyv422"):
        raise InputError(
            f"A {image.encoding} image must have even sides, not {image.width} × {image.height}."
        )
    frame = require("av").VideoFrame.from_ndarray(np.ascontiguousarray(values), pixel_format)
    return np.asarray(frame.to_ndarray(format="rgb24"))

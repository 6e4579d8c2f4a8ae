"""Decode a picture as a person sees it: upright and in RGB, within a bound on memory."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mtid_runtime.core.arrays import Pixels
from mtid_runtime.core.extras import require
from mtid_runtime.errors import InputError, MtidError, MtidWarning
from mtid_runtime.vision.pixels import as_rgb

MAX_PICTURE_PIXELS = 160_000_000

_LARGE = 10_000_000  # pixels; above a 4K frame, so that a video's still is prepared as the video is
_SHORT_SIDE = 1024
_STRIP_ROWS = 32


def read_picture(picture: str | Path | ArrayLike, size: int = 0) -> Pixels:
    """A picture file, a PIL image or an RGB frame, as (height, width, 3).

    A large file or image comes back smaller. Its shorter side stays at least 1,024 pixels, and at
    least twice `size`, which is what the encoder will scale it to.
    """
    pil = require("PIL.Image")
    if isinstance(picture, pil.Image):
        with _explained("The PIL image"):
            return _decode(picture, "The PIL image", size, MAX_PICTURE_PIXELS, ours=False)
    if not isinstance(picture, str | Path):
        return as_rgb(picture)
    with _explained(str(picture)):
        with warnings.catch_warnings():  # our own limit decides
            warnings.simplefilter("ignore", pil.DecompressionBombWarning)
            image = pil.open(picture)
        with image:
            return _decode(image, str(picture), size, MAX_PICTURE_PIXELS, ours=True)


def decode_picture(
    content: bytes, name: str = "The picture", size: int = 0, max_pixels: int = MAX_PICTURE_PIXELS
) -> Pixels:
    """The bytes of a JPEG or PNG, as `read_picture` reads its file. `name` starts any message.

    `max_pixels` is checked against the header, before anything is decoded.
    """
    pil = require("PIL.Image")
    with _explained(name), pil.open(io.BytesIO(content), formats=("JPEG", "PNG")) as image:
        return _decode(image, name, size, max_pixels, ours=True)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    pil = require("PIL.Image")
    try:
        yield
    except MtidError:
        raise
    except pil.DecompressionBombError:
        raise InputError(f"{name} has too many pixels to decode. Scale it down.") from None
    except (OSError, ValueError, SyntaxError) as error:
        cause = str(error)
        if isinstance(error, pil.UnidentifiedImageError):
            heic = name.lower().endswith((".heic", ".heif"))
            cause = "Pillow does not read HEIC" if heic else "its format is not recognised"
        raise InputError(f"{name} is not a readable picture ({cause}). Use JPEG or PNG.") from None


def _decode(image: Any, name: str, size: int, max_pixels: int, ours: bool) -> Pixels:
    """`ours` is false for the caller's own image, which must stay as it is."""
    width, height = image.size
    if width * height > max_pixels:
        raise InputError(
            f"{name} has {width:,} × {height:,} pixels, and the limit is {max_pixels / 1e6:g} "
            "million. Scale it down."
        )
    if image.mode == "F":
        raise InputError(f"{name} holds floats, whose range is unknown. Use 8 or 16 bits a value.")
    factor = 1
    if width * height > _LARGE:
        least = max(_SHORT_SIDE, 2 * size)
        if ours:  # a JPEG is then decoded at a half, a quarter or an eighth of its size
            image.draft(None, (least, least))
        factor = max(1, min(image.size) // least)
    small, transparent = _reduced(image, factor)
    if transparent:
        warnings.warn(f"{name} has transparency, which is ignored.", MtidWarning, stacklevel=4)
    orientation = require("PIL.ExifTags").Base.Orientation
    small.getexif()[orientation] = image.getexif().get(orientation, 1)
    return as_rgb(require("PIL.ImageOps").exif_transpose(small))


def _reduced(image: Any, factor: int) -> tuple[Any, bool]:
    """The image in RGB at 1/factor of its size, and whether any of it is transparent.

    It goes strip by strip, so that there is never a second copy at full size.
    """
    pil = require("PIL.Image")
    image.load()
    width, height = image.size
    small, transparent = pil.new("RGB", (-(-width // factor), -(-height // factor))), False
    for top in range(0, height, _STRIP_ROWS * factor):
        strip = image.crop((0, top, width, min(height, top + _STRIP_ROWS * factor)))
        if strip.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to white
            strip = pil.fromarray((np.clip(np.asarray(strip), 0, 65_535) >> 8).astype(np.uint8))
        strip = strip.convert("RGBA")
        transparent |= strip.getchannel("A").getextrema()[0] < 255
        small.paste(strip.convert("RGB").reduce(factor), (0, top // factor))
    return small, transparent

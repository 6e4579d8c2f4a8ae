"""Decode a picture as a person sees it: upright and in RGB, within a bound on memory."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mtid_runtime.core.arrays import Pixels
from mtid_runtime.core.extras import require
from mtid_runtime.errors import DamagedPictureError, InputError, MtidError, MtidWarning
from mtid_runtime.vision.pixels import Channels, as_rgb

MAX_PICTURE_PIXELS = 160_000_000
MAX_FRAME_PIXELS = 10_000_000  # for live frames that arrive compressed; 4K has 8.3 million

_LARGE = 10_000_000  # pixels; above a 4K frame, so that a video's still is prepared as the video is
_SHORT_SIDE = 1024
_STRIP_ROWS = 32
_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_CUT_OFF = re.compile("truncated|broken", re.IGNORECASE)  # in Pillow's words
_PADDING = 64  # zero bytes


def read_picture(
    picture: str | Path | ArrayLike, size: int = 0, channels: Channels = "rgb"
) -> Pixels:
    """A picture file, a PIL image or a frame with these `channels`, as RGB (height, width, 3).

    A large file or image comes back smaller. Its shorter side stays at least 1,024 pixels, and at
    least twice `size`, which is what the encoder will scale it to.
    """
    pil = require("PIL.Image")
    if isinstance(picture, pil.Image):
        with _explained("The PIL image"):
            return _decode(picture, "The PIL image", size, MAX_PICTURE_PIXELS, ours=False)
    if not isinstance(picture, str | Path):
        return as_rgb(picture, channels)
    with _explained(str(picture)):
        with warnings.catch_warnings():  # our own limit decides
            warnings.simplefilter("ignore", pil.DecompressionBombWarning)
            image = pil.open(picture)
        with image:
            pixels = _decode(image, str(picture), size, MAX_PICTURE_PIXELS, ours=True)
            if image.format == "JPEG":
                _check_whole(Path(picture).read_bytes(), str(picture))
        return pixels


def decode_picture(
    content: bytes, name: str = "The picture", size: int = 0, max_pixels: int = MAX_PICTURE_PIXELS
) -> Pixels:
    """The bytes of a JPEG or PNG, as `read_picture` reads its file. `name` starts any message.

    `max_pixels` is checked against the header, before anything is decoded.
    """
    pil = require("PIL.Image")
    with _explained(name), pil.open(io.BytesIO(content), formats=("JPEG", "PNG")) as image:
        pixels = _decode(image, name, size, max_pixels, ours=True)
    if content.startswith(_JPEG_START):
        _check_whole(content, name)
    return pixels


def _check_whole(jpeg: bytes, name: str) -> None:
    """Pillow fills in what a JPEG lacks, and says nothing. FFmpeg can be made to object."""
    scans = jpeg[: max(0, jpeg.rfind(_JPEG_END))]
    damaged = _runs_out(jpeg)
    if not damaged and scans.endswith(bytes(_PADDING)):
        # Zeros decode as something. A whole picture needs either none of them, or all.
        needs_some = _runs_out(scans.rstrip(b"\0") + bytes(8) + _JPEG_END)
        damaged = needs_some and not _runs_out(scans[: -_PADDING // 2] + _JPEG_END)
    if damaged:
        raise DamagedPictureError(f"{name} is damaged: its data stops before the picture's end.")


def _runs_out(jpeg: bytes) -> bool:
    """Whether only a lenient decoder gets a picture. Of a kind that FFmpeg lacks, neither does."""
    av = require("av")

    def decodes(strictness: str) -> bool:
        decoder = av.CodecContext.create("mjpeg", "r")
        decoder.options, decoder.thread_count = {"err_detect": strictness, "lowres": "3"}, 1
        try:
            return bool(decoder.decode(av.Packet(jpeg)))
        except av.FFmpegError:
            return False

    return not decodes("explode") and decodes("0")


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
        elif _CUT_OFF.search(cause):
            raise DamagedPictureError(f"{name} is not a readable picture ({cause}).") from None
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
    _to_srgb(small, image.info.get("icc_profile"))
    orientation = require("PIL.ExifTags").Base.Orientation
    small.getexif()[orientation] = image.getexif().get(orientation, 1)
    return as_rgb(require("PIL.ImageOps").exif_transpose(small))


def _to_srgb(image: Any, profile: bytes | None) -> None:
    """Phones save Display P3. As in a viewer, a profile that does not apply is passed over."""
    if profile:
        cms = require("PIL.ImageCms")
        with suppress(cms.PyCMSError):
            cms.profileToProfile(
                image, io.BytesIO(profile), cms.createProfile("sRGB"), inPlace=True
            )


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

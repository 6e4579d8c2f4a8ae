"""Fit frames to an encoder's size. Feature extraction and the robot both go through here."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from mtid_runtime.bundle.encoder import Preprocessing, aspect_of
from mtid_runtime.core.arrays import Pixels
from mtid_runtime.core.extras import require
from mtid_runtime.errors import InputError

Channels = Literal["rgb", "bgr"]

_MAX_ASPECT = 50
_SAME_ASPECT = 0.02  # 848 × 480 and 1920 × 1088 pass for 16:9


def as_rgb(frame: ArrayLike, channels: Channels = "rgb") -> Pixels:
    """A frame as (height, width, 3). Grey is repeated and alpha dropped."""
    if channels not in ("rgb", "bgr"):
        raise InputError(f'channels must be "rgb" or "bgr", not {channels!r}.')
    array = np.asarray(frame)
    pixels = array[:, :, None] if array.ndim == 2 else array
    shaped = pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4) and pixels.size > 0
    if array.dtype != np.uint8 or not shaped:
        raise InputError(
            f"A frame is {array.dtype} of shape {array.shape}; expected uint8 RGB of shape "
            '(height, width, 3). For frames from OpenCV, pass channels="bgr".'
        )
    if max(pixels.shape[:2]) > _MAX_ASPECT * min(pixels.shape[:2]):
        raise InputError(f"A frame of shape {array.shape} is too thin to be (height, width, 3).")
    colours = np.broadcast_to(pixels[:, :, :3], (*pixels.shape[:2], 3))
    return colours[..., ::-1] if channels == "bgr" else colours


def aspect_problem(frame: Pixels, trained: Sequence[float]) -> str | None:
    """What to say of a frame that would be cropped as no training video was."""
    if is_trained_aspect(aspect := aspect_of(frame), trained):
        return None
    return (
        f"The frame is {frame.shape[1]} × {frame.shape[0]}, an aspect ratio of "
        f"{aspect_names([aspect])}, and the model was trained on {aspect_names(trained)}, so it "
        "would see another part of the scene. Set the camera to the mode that it was recorded in, "
        "or train on videos of this shape."
    )


def is_trained_aspect(aspect: float, trained: Sequence[float]) -> bool:
    """Any is, where the training videos' are not known."""
    return not trained or any(math.isclose(aspect, one, rel_tol=_SAME_ASPECT) for one in trained)


def aspect_names(aspects: Sequence[float]) -> str:
    ratios = (Fraction(aspect).limit_denominator(9 if aspect >= 1 else 64) for aspect in aspects)
    return " and ".join(dict.fromkeys(f"{r.numerator}:{r.denominator}" for r in ratios))


def fit_frame(frame: Pixels, spec: Preprocessing) -> Pixels:
    """Resize and crop an RGB frame to (side, side, 3), rounding as Hugging Face's processors do."""
    pil = require("PIL.Image")
    if spec.resize == "centre_square":
        frame = _centre(frame, min(frame.shape[:2]))
    height, width = frame.shape[:2]
    short = min(height, width)
    size = (int(spec.size * width / short), int(spec.size * height / short))
    resized = pil.fromarray(np.ascontiguousarray(frame)).resize(
        (spec.size, spec.size) if spec.resize == "stretch" else size,
        pil.Resampling[spec.resample.upper()],
    )
    return _centre(np.asarray(resized), spec.side)


def _centre(frame: Pixels, side: int) -> Pixels:
    top, left = ((length - side) // 2 for length in frame.shape[:2])
    return frame[top : top + side, left : left + side]

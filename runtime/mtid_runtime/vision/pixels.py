"""Fit frames to an encoder's size. Feature extraction and the robot both go through here."""

import numpy as np
from numpy.typing import ArrayLike

from mtid_runtime.bundle.encoder import Preprocessing
from mtid_runtime.core.arrays import Pixels
from mtid_runtime.core.extras import require
from mtid_runtime.errors import InputError

_MAX_ASPECT = 50


def as_rgb(frame: ArrayLike) -> Pixels:
    """A frame as (height, width, 3). Grey is repeated and alpha dropped."""
    array = np.asarray(frame)
    pixels = array[:, :, None] if array.ndim == 2 else array
    shaped = pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4) and pixels.size > 0
    if array.dtype != np.uint8 or not shaped:
        raise InputError(
            f"A frame is {array.dtype} of shape {array.shape}; expected uint8 RGB of shape "
            "(height, width, 3). Convert OpenCV's BGR with frame[..., ::-1]."
        )
    if max(pixels.shape[:2]) > _MAX_ASPECT * min(pixels.shape[:2]):
        raise InputError(f"A frame of shape {array.shape} is too thin to be (height, width, 3).")
    return np.broadcast_to(pixels[:, :, :3], (*pixels.shape[:2], 3))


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

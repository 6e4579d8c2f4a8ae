"""A decoded video frame as an ordinary screen shows it: square pixels, upright, in SDR colours."""

import math
from typing import Any

import numpy as np

from mtid_runtime.core.arrays import Floats, Pixels
from mtid_runtime.core.extras import require
from mtid_runtime.errors import InputError

# Transfer characteristics and colour primaries go by their numbers in ITU-T H.273.
_UNSPECIFIED, _PQ, _HLG = 2, 16, 18
_HDR = {_PQ: "PQ", _HLG: "HLG"}
_TO_BT709 = {  # linear light, from BT.2020 and from Display P3
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}
_BT2020 = 9
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_SDR_GAMMA = 2.4  # BT.1886
_WHITE_NITS = 203  # where SDR's white sits in an HDR picture (BT.2408)
_KNEE = 0.7  # of white; brighter light is compressed into what is left


def displayed(frame: Any, aspect: float, size: int, notes: set[str]) -> Pixels:
    """RGB pixels of a PyAV frame that will be scaled to `size`.

    `aspect` is a stored pixel's width over its height. What cannot be followed goes into `notes`.
    """
    # Unlike frame.side_data, this makes no cycle that would keep the frame until a collection.
    side_data = require("av.sidedata.sidedata").SideDataContainer(frame)
    width = max(1, round(frame.width * aspect))
    if frame.color_trc in _HDR or frame.color_primaries in _TO_BT709:
        if curve := _HDR.get(frame.color_trc):
            notes.add(
                f"is HDR ({curve}) and was mapped to SDR. Its colours may still differ from an SDR "
                "camera's, so record as the robot will see"
            )
        pixels = _in_sdr(frame, width, size)
    else:
        pixels = frame.to_ndarray(format="rgb24", width=width)
        if side_data.get("DOVI_RPU_BUFFER") is not None and frame.color_trc == _UNSPECIFIED:
            raise InputError(
                "It is Dolby Vision without an HLG or PQ picture, so its colours cannot be "
                "recovered. Export it as SDR."
            )
    if (matrix := side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    # The pixel at (x, y) is shown at (ax + cy, bx + dy).
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    if 1 < math.degrees(math.atan2(b, a)) % 90 < 89:
        notes.add("is to be shown at a slant, and was turned to the nearest right angle")
    if abs(b) > abs(a):
        pixels, a, d = pixels.transpose(1, 0, 2), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _in_sdr(frame: Any, width: int, size: int) -> Pixels:
    """HDR or wide-gamut colours in BT.709. The frame is shrunk first, since this is costly."""
    transfer, primaries = frame.color_trc, frame.color_primaries
    frame.color_trc = frame.color_primaries = _UNSPECIFIED  # FFmpeg is to undo the matrix alone
    scale = min(1, 2 * size / min(width, frame.height))
    signal = frame.to_ndarray(
        format="rgb48le", width=round(width * scale), height=round(frame.height * scale)
    ) / np.float32(65_535)
    hdr = transfer in _HDR
    light = _nits(signal, transfer) / _WHITE_NITS if hdr else signal**_SDR_GAMMA
    if matrix := _TO_BT709.get(_BT2020 if primaries == _UNSPECIFIED else primaries):
        light = np.maximum(light @ np.array(matrix, np.float32).T, 0)
    if hdr:  # one factor for a pixel's three channels keeps its hue
        peak = np.maximum(light.max(axis=2, keepdims=True), _KNEE)
        excess, room = peak - _KNEE, 1 - _KNEE
        light *= (_KNEE + room * excess / (room + excess)) / peak
    pixels: Pixels = np.rint(255 * np.minimum(light, 1) ** (1 / _SDR_GAMMA)).astype(np.uint8)
    return pixels


def _nits(signal: Floats, transfer: int) -> Floats:
    """The light that BT.2100's reference display gives, which for HLG peaks at 1,000 nits."""
    nits: Floats
    if transfer == _PQ:
        root = signal ** (32 / 2523)
        ratio = np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)
        nits = 10_000 * ratio ** (8192 / 1305)
    else:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)
        nits = 1000 * scene * (scene @ _BT2020_LUMINANCE)[..., None] ** 0.2
    return nits

"""Notice from its pictures that a live camera has frozen, or is two cameras."""

import itertools
import math
import zlib
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtid_runtime.core.arrays import Floats, Pixels
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.vision.stream import Second

FROZEN_AFTER = 4.0  # seconds; a video codec may repeat a still scene until its next key frame

_DRIVER_BUFFERS = 4  # a driver that has stopped may go round the pictures that it still holds
_GRID = (48, 64)  # of the pixels by which two pictures are compared
_CHANGED = 20  # levels by which such a pixel differs; well above a sensor's noise
_TEXTURED = 12  # spread of the levels, above which a change of light can be told from one of scene
_CUT = 0.1  # share of the pixels that change at a cut
_WHOLE_CUT = 0.4  # and more than a blinking lamp or screen changes
_SHAKE = 2  # steps of the grid, or 3% of the width
_NOT_SHAKEN = 0.6  # share of the pixels
_GLIMPSE = 2  # frames; a lamp stays on for longer
_NEARER = 3  # times closer to an earlier view than to the last frame, for a cut back to it
_VIEWS = 2  # earlier ones that are remembered
_WINDOW = 4.0  # seconds over which cuts are counted
_RETURNS, _RETURN_SHARE = 4, 0.45  # of the cuts; fast movement makes many, and few come back
_CLOCK_RETURNS = 3
_DOUBT = 1.5  # seconds after a return, for which rows wait to see whether more follow


@dataclass(frozen=True)
class Glance:
    """All that is needed of a frame. `camera` is its shape and the name that came with it."""

    checksum: int
    grid: Floats
    camera: tuple[int, int, str]

    @classmethod
    def at(cls, pixels: Pixels, source: str) -> "Glance":
        """`pixels` is contiguous RGB."""
        height, width = pixels.shape[:2]
        grid = pixels[:: max(1, height // _GRID[0]), :: max(1, width // _GRID[1])]
        return cls(zlib.crc32(pixels.data), grid.astype(np.float32), (height, width, source))

    def change_from(self, other: "Glance") -> float:
        """The share of the picture that differs, other than by flicker or exposure."""
        if self.camera != other.camera:
            return 1.0
        ours, theirs = self.grid, other.grid
        if (change := _changed(ours, theirs)) < _CUT:
            return change
        if min(ours.mean(axis=2).std(), theirs.mean(axis=2).std()) > _TEXTURED:
            relit = (theirs - theirs.mean()) * (ours.std() / theirs.std()) + ours.mean()
        else:
            relit = theirs + np.clip(ours.mean() - theirs.mean(), -_CHANGED, _CHANGED)
        return min(change, _changed(ours, relit))

    def is_shaken(self, other: "Glance") -> bool:
        """Whether this is the other picture, moved a little, as on a mount that vibrates."""
        if self.camera != other.camera:
            return False
        edges = (_SHAKE, _SHAKE), (_SHAKE, _SHAKE), (0, 0)
        padded, (height, width) = np.pad(other.grid, edges, mode="edge"), self.grid.shape[:2]
        shifts = itertools.product(range(2 * _SHAKE + 1), repeat=2)
        near = np.stack([padded[y : y + height, x : x + width] for y, x in shifts])
        if _changed(self.grid, near.mean(axis=0)) > _NOT_SHAKEN:  # in a fine texture, all are near
            return False
        return (
            _changed(self.grid, np.clip(self.grid, near.min(axis=0), near.max(axis=0))) < _CUT / 4
        )


class _Cut(NamedTuple):
    time: float
    returned: bool


class Watch:
    """A fault spoils every frame up to the last that showed it. Times are a stream's `elapsed`."""

    def __init__(self, noiseless: bool) -> None:
        self._noiseless = noiseless
        self._spoilt, self._cause = -1, ""
        self._now = 0.0
        self._checksums: deque[int] = deque(maxlen=_DRIVER_BUFFERS)
        self._changed_at, self._changed_in = 0.0, -1  # the last new picture's time and frame
        self._last: Glance | None = None
        self._dwelt = 0  # frames since the last cut
        self._views: deque[Glance] = deque(maxlen=_VIEWS)  # as each was last seen
        self._cuts: deque[_Cut] = deque(maxlen=1000)
        self._clock_returns: deque[float] = deque(maxlen=_CLOCK_RETURNS)
        self._returned_at = self._mixed_at = -math.inf

    def look(self, glance: Glance, number: int, now: float, second_clock: bool) -> None:
        self._now = now
        if glance.checksum not in self._checksums or self._noiseless:
            self._checksums.append(glance.checksum)
            self._changed_at, self._changed_in = now, number
        elif now - self._changed_at > FROZEN_AFTER:
            self.spoil(
                number,
                f"The picture is frozen: for {now - self._changed_at:.1f} s the same pixels have "
                "come with new timestamps, without a sensor's noise. Check the camera's cable, "
                "driver and lens, or declare a simulator's camera `noiseless`.",
            )
        if sign := self._mixing(glance, second_clock):
            self._mixed_at = now
            self.spoil(
                number,
                f"Two cameras seem to share this input: the frames alternate between {sign}. Give "
                "each camera its own topic, session or buffer.",
            )

    def spoil(self, number: int, cause: str) -> None:
        self._spoilt, self._cause = number, cause

    def fault_since(self, number: int) -> str | None:
        """What has gone wrong in the frames from this one on, if anything."""
        if number > self._spoilt:
            return None
        return f"{self._cause} The camera is ready {OBSERVATION_SECONDS} s after that ends."

    def has_judged(self, second: Second) -> bool:
        """False while the second may yet turn out to be the beginning of a fault."""
        if self.fault_since(second.samples[0].number):
            return True
        last = second.samples[-1]
        doubted = self._now - self._returned_at < _DOUBT and self._now - last.elapsed < _WINDOW
        return self._changed_in > last.number and not doubted

    def _mixing(self, glance: Glance, second_clock: bool) -> str | None:
        """Between what the frames keep going back and forth, if they do."""
        now, last, returned = self._now, self._last, self._cuts_back(glance)
        if not (returned or second_clock):
            return None
        while self._cuts and self._cuts[0].time < now - _WINDOW:
            self._cuts.popleft()
        still_mixed = now - self._mixed_at < OBSERVATION_SECONDS
        returns = sum(cut.returned for cut in self._cuts)
        if returned and returns >= _RETURN_SHARE * len(self._cuts):
            self._returned_at = now
            if last is not None and (still_mixed or returns >= _RETURNS):
                return _contrast(glance, last)
        if second_clock:
            self._returned_at = now
            self._clock_returns.append(now)
            recent = sum(now - time <= _WINDOW for time in self._clock_returns)
            if still_mixed or recent >= _CLOCK_RETURNS:
                return "timestamps of two clocks"
        return None

    def _cuts_back(self, glance: Glance) -> bool:
        """Whether the picture cuts to a view that it has lately left."""
        last, self._last = self._last, glance
        self._dwelt += 1
        if last is None or (change := glance.change_from(last)) < _CUT:
            return False
        if glance.is_shaken(last):
            return False
        other_camera = glance.camera != last.camera
        kept = [
            view
            for view in self._views
            if view.camera != glance.camera
            or not (other_camera or glance.change_from(view) < change / _NEARER)
        ]
        returned = len(kept) < len(self._views)
        self._views = deque([*kept, last], maxlen=_VIEWS)
        counts, self._dwelt = change > _WHOLE_CUT or self._dwelt <= _GLIMPSE, 0
        if counts:
            self._cuts.append(_Cut(self._now, returned))
        return counts and returned


def _changed(one: Floats, other: Floats) -> float:
    return float((np.abs(one - other).sum(axis=2) > 3 * _CHANGED).mean())


def _contrast(one: Glance, other: Glance) -> str:
    (height, width, name), (other_height, other_width, other_name) = sorted(
        (one.camera, other.camera)
    )
    if name != other_name:
        return f"the sources {name!r} and {other_name!r}"
    if (height, width) != (other_height, other_width):
        return f"{width} × {height} and {other_width} × {other_height} pixels"
    return "different views"

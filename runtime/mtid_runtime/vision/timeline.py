"""When a player shows each frame of a video, whatever its timestamps have suffered."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Generic, TypeVar

from mtid_runtime.errors import InputError

Frame = TypeVar("Frame")

MAX_VIDEO_SECONDS = 24 * 3600
MAX_GAP_SECONDS = 3600

JITTER = 0.5  # seconds by which a timestamp may be early or late without a second look
_NAMED_GAP = 3.0
_LOOK_AHEAD = 8  # frames; a longer run of strays is taken for a gap and a restart
_LONGEST_STALL = 100  # frames


class Timeline(Generic[Frame]):
    """Turns timestamps into seconds from the start of playback, which never go back.

    `origin` is the timestamp at which playback starts, if the file says, and `interval` the usual
    time between frames. `strays`, `restarts` and `gaps` collect the seconds at which it stepped in.
    """

    def __init__(self, name: str, origin: float | None, interval: float) -> None:
        self._name, self._origin, self._interval = name, origin, interval
        self._long = max(_NAMED_GAP, 3 * interval)
        self.strays: list[float] = []
        self.restarts: list[float] = []
        self.gaps: list[tuple[float, float]] = []

    def place(self, stamped: Iterable[tuple[float | None, Frame]]) -> Iterator[tuple[float, Frame]]:
        """Each frame with its time. One whose timestamp is a stray is left out."""
        source, waiting = self._filled(stamped), deque[tuple[float, Frame]]()
        now, stalled, started = 0.0, 0, False
        origin = 0.0
        while entry := (waiting.popleft() if waiting else next(source, None)):
            stamp, frame = entry
            if not started:
                origin = stamp - self._lead(stamp)
            jump = stamp - origin - now
            if not -JITTER <= jump <= JITTER + self._interval:
                waiting.extend(islice(source, _LOOK_AHEAD - len(waiting)))
                ahead = [later - origin - now for later, _ in waiting]
                if (started or ahead) and self._is_stray(jump, ahead):
                    self.strays.append(now)
                    continue
                if jump < 0:  # parts were joined, and each keeps its own clock
                    self.restarts.append(now + self._interval)
                    origin, jump = stamp - now - self._interval, self._interval
            stalled = 0 if jump > 0 else stalled + 1
            if stalled > _LONGEST_STALL:
                raise InputError(f"{self._name} is damaged: its timestamps stop at {now:.1f} s.")
            now, started = self.hold(now, max(jump, 0)), True
            yield now, frame

    def hold(self, start: float, seconds: float) -> float:
        """Keep one picture on show, and return the time at which that ends."""
        if seconds > MAX_GAP_SECONDS:
            raise InputError(
                f"{self._name} is damaged: its timestamps jump by over an hour at {start:.1f} s."
            )
        check_length(self._name, start + seconds)
        if seconds > self._long:
            self.gaps.append((start, start + seconds))
        return start + seconds

    def _lead(self, first: float) -> float:
        """How late the picture starts, in whole tenths: less is only an audio codec's delay."""
        lead = 0.0 if self._origin is None else max(0.0, first - self._origin)
        return math.floor(10 * lead + 0.01) / 10

    def _filled(
        self, stamped: Iterable[tuple[float | None, Frame]]
    ) -> Iterator[tuple[float, Frame]]:
        """A frame without a timestamp follows the one before it."""
        expected = self._origin or 0.0
        for stamp, frame in stamped:
            stamp = expected if stamp is None else stamp
            expected = stamp + self._interval
            yield stamp, frame

    def _is_stray(self, jump: float, ahead: Sequence[float]) -> bool:
        """Whether the frames after a jump come back. Times count from the last good frame."""
        if not ahead:
            return not 0 < jump <= self._long
        if jump > 0:
            return any(-JITTER <= later < jump - JITTER for later in ahead)
        leap, near = max(JITTER, 1.5 * self._interval), self._long + _LOOK_AHEAD * self._interval
        return any(
            later - earlier > leap and 0 < later <= near
            for earlier, later in pairwise([jump, *ahead])
        )


def check_length(name: str, seconds: float) -> None:
    if seconds > MAX_VIDEO_SECONDS:
        raise InputError(
            f"{name} lasts {seconds / 3600:.1f} hours by its timestamps, and the limit is "
            f"{MAX_VIDEO_SECONDS // 3600}. Cut it into parts."
        )

"""How late a live camera's frames arrive, without comparing its clock with ours."""

import time
from dataclasses import dataclass, replace

from mtid_runtime.core.observations import OBSERVATION_SECONDS

_DRIFT = 0.005  # by which two clocks may part; 29.97 frames a second stamped as 30 is 0.001
_SMALL_LAG = 1.0  # seconds; more is never put down to drift, however long it lasts
_SILENCE = 0.25  # seconds of lag that come between two frames
_STEADY = 0.15  # seconds by which delays vary while frames keep pace with the clock
_SAME_CLOCK = 1.0


@dataclass(frozen=True)
class Lag:
    """A frame's delay is its arrival less its timestamp. The lag is what it has above the least.

    Lag that comes in one silence may be a recording that was paused, and is then forgiven. A
    queue would not keep it: it empties or goes on filling.
    """

    stamp: float
    delay: float
    least: float
    first: float
    racing: bool = False  # the last frame came at over twice the clock's pace, with no lag
    paused: float = 0.0  # the part of the lag that came in silences
    steady_from: tuple[float, float] = (0.0, 0.0)  # a timestamp and its delay

    @classmethod
    def begin(cls, stamp: float, now: float) -> "Lag":
        return cls(stamp, now - stamp, now - stamp, now - stamp)

    @property
    def seconds(self) -> float:
        return self.delay - self.least

    def after(self, stamp: float, now: float) -> "Lag":
        """The lag once a frame with a later timestamp has arrived, `now`."""
        delay, interval = now - stamp, stamp - self.stamp
        growth, least = delay - self.delay, self.least
        paused, steady_from = self.paused, self.steady_from
        if self.seconds < _SMALL_LAG:
            least += _DRIFT * interval
        if growth > _SILENCE and not self._on_our_clock(now):
            if self.racing and delay <= self.first:  # a file, still ahead of real time
                least += growth
            else:
                paused, steady_from = paused + growth, (stamp, delay)
        elif abs(delay - steady_from[1]) > _STEADY:
            steady_from = (stamp, delay)
        elif stamp - steady_from[0] >= OBSERVATION_SECONDS:
            least, paused = least + paused, 0.0
        least = min(least, delay)
        return replace(
            self,
            stamp=stamp,
            delay=delay,
            least=least,
            racing=delay == least and growth < -interval / 2,
            paused=min(paused, delay - least),
            steady_from=steady_from,
        )

    def _on_our_clock(self, now: float) -> bool:
        """Whether timestamps are read from a clock that we have too, which never pauses."""
        return min(abs(self.least), abs(self.least + time.time() - now)) < _SAME_CLOCK

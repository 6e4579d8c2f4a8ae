"""Place a live camera's frames in time, whatever their timestamps do, and sample them."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from mtid_runtime.bundle.encoder import Preprocessing
from mtid_runtime.core.arrays import Floats, Pixels
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.vision.lag import Lag
from mtid_runtime.vision.sampling import samples_before
from mtid_runtime.vision.timeline import JITTER, MAX_GAP_SECONDS

MAX_GAP = 2.0  # seconds between frames; timestamps in milliseconds exceed it below 500 Hz

_MOST_FILLED = 60  # seconds of one gap that get a row


@dataclass(eq=False)
class Frame:
    """One object, however many samples show it. Once prepared, its pixels are the fitted ones."""

    pixels: Pixels
    number: int  # in order of arrival
    elapsed: float  # the stream's, when it came
    prepared: bool = False
    features: Floats | None = None  # from an image encoder


@dataclass(frozen=True, eq=False)
class Second:
    """The samples behind one row. `start` is on the stream's own time, which never jumps."""

    start: float
    samples: tuple[Frame, ...]
    completed: float  # by our own clock


@dataclass(frozen=True)
class Reel:
    """An unbroken run of frames on one clock. It is immutable, so a frame can be taken back."""

    shown: Frame  # the newest frame
    origin: float  # the timestamp from which samples are counted
    start: float  # that moment on the stream's own time
    lag: Lag
    began: float  # when the first frame came, by our own clock
    arrived: float  # and the newest
    jump: float = 0.0  # from the timestamp before it to its first
    interval: float = 0.0  # between its last two frames
    taken: int = 0
    samples: tuple[Frame, ...] = ()  # the last of those taken
    seconds: tuple[Second, ...] = ()  # complete, and not yet released

    @property
    def latest(self) -> float:
        return self.lag.stamp

    @property
    def covered(self) -> float:
        return self.latest - self.origin

    def after(self, frame: Frame, stamp: float, paced: float, spec: Preprocessing) -> "Reel":
        """Take the samples that fell due while the last frame was on show."""
        if stamp == self.latest:  # no sign of life: some drivers repeat it when they have stopped
            return replace(self, shown=frame)
        rate, now = spec.frames_per_second, time.monotonic()
        due = samples_before(stamp - self.origin, rate)

        def last(count: int, end: int) -> tuple[Frame, ...]:
            return (self.samples + (self.shown,) * min(end - self.taken, count))[-count:]

        completed = range(self.taken // rate, due // rate)[-_MOST_FILLED:]
        seconds = [
            Second(self.start + second, last(spec.frames_per_row, rate * (second + 1)), now)
            for second in completed
        ]
        return replace(
            self,
            shown=frame,
            lag=self.lag.after(stamp, paced),
            arrived=now,
            interval=stamp - self.latest,
            taken=due,
            samples=last(spec.frames_per_observation, due),
            seconds=(*self.seconds, *seconds),
        )


class Stream:
    """Follows one reel. A frame that does not continue it goes on a rival reel.

    Two frames in a row that leave it make the rival the one followed, so one stray timestamp
    changes nothing, and a gap or a jump of the clock starts afresh. `elapsed` is the time that
    the frames followed have covered. Lag is measured against `clock`.
    """

    def __init__(
        self, spec: Preprocessing, max_gap: float | None, clock: Callable[[], float] | None
    ) -> None:
        self._spec, self._clock = spec, clock
        self._max_gap = MAX_GAP_SECONDS if max_gap is None else max_gap
        self.reel: Reel | None = None
        self.elapsed = 0.0
        self._ahead = 0.0  # of the stream's own time over our clock, when it was last cleared
        self._released = -math.inf  # the start of the last second
        self.clear()

    def clear(self) -> None:
        if (reel := self.reel) is not None:
            self._ahead = reel.start + reel.covered - reel.arrived
        self.reel = None
        self._rival: Reel | None = None
        self._rival_seen = 0.0  # by `elapsed`
        self._strayed = self._leapt = False  # the last frame left the reel; came oddly late on it
        self._stamp = 0.0  # the last frame's
        self._repeats = 0  # of that timestamp
        self._jumps: list[float] = []  # the last two, of a run of frames that each began a reel

    def add(self, frame: Frame, stamp: float) -> bool:
        """Returns whether the frame goes back to a second clock, as another camera's would."""
        now = time.monotonic()
        paced = now if self._clock is None else self._clock()
        reel, rival, jump = self.reel, self._rival, stamp - self._stamp
        self._stamp, self._repeats = stamp, self._repeats + 1 if reel and not jump else 0
        if reel is None:
            self.reel = Reel(frame, stamp, now + self._ahead, Lag.begin(stamp, paced), now, now)
            return False
        if self.elapsed - self._rival_seen > MAX_GAP:
            rival = self._rival = None
        step, rival_step = stamp - reel.latest, stamp - rival.latest if rival else -math.inf
        fits_rival = 0 <= rival_step <= self._max_gap
        nearer_rival = fits_rival and step > max(JITTER, rival_step)
        if -JITTER <= step <= self._max_gap and not nearer_rival:
            self._strayed, self._jumps = False, []
            if step >= 0:  # else it was overtaken on its way
                self._continue(reel, frame, stamp, paced)
            return False
        if rival is not None and fits_rival:
            rival, self._jumps = rival.after(frame, stamp, paced, self._spec), []
        else:
            rival, self._jumps = self._restart(reel, frame, stamp, paced), [*self._jumps[-1:], jump]
        returned = fits_rival and rival_step > 0 and not self._strayed
        self._rival_seen = self.elapsed
        if self._strayed or now - reel.arrived > self._max_gap:
            self.reel, self._rival, self._strayed, self._leapt = rival, reel, False, False
        else:
            self._rival, self._strayed = rival, True
        return returned

    def release(self, settled: Callable[[Second], bool]) -> list[Second]:
        """Take off the reel, in order, the complete seconds that are `settled`."""
        if self.reel is None or self._leapt:
            return []
        waiting, released = list(self.reel.seconds), []
        while waiting and settled(waiting[0]):
            second = waiting.pop(0)
            if not 0 <= self._released - round(second.start, 3) < OBSERVATION_SECONDS:
                released.append(second)  # else a reel that was taken back has given it
                self._released = round(second.start, 3)
        self.reel = replace(self.reel, seconds=tuple(waiting))
        return released

    @property
    def age(self) -> float:
        reel = self.reel
        return math.inf if reel is None else time.monotonic() - reel.arrived + reel.lag.seconds

    def staleness(self, max_age: float) -> str | None:
        """Why the newest frame is too old, if it is."""
        if self.reel is None or self.age <= max_age:
            return None
        silence, lag = time.monotonic() - self.reel.arrived, self.reel.lag.seconds
        if self._repeats > 1:
            return f"The camera is stale. {self._stuck()}"
        if silence > min(lag, max_age):
            return (
                f"The camera is stale: the last frame with a new timestamp came {silence:.1f} s "
                f"ago, and max_age is {max_age:g} s. Check the camera and its timestamps."
            )
        return (
            f"The camera is stale: its frames lag, and arrive {lag:.1f} s later than they did, "
            f"while max_age is {max_age:g} s. A queue is filling: send fewer or smaller frames, or "
            "only the newest. A source slower than real time needs its own clock, or no max_age."
        )

    def shortfall(self) -> str | None:
        """Why there are not yet three seconds of samples, if there are not."""
        reel, jumps = self.reel, self._jumps
        if reel and reel.taken >= OBSERVATION_SECONDS * self._spec.frames_per_second:
            return None
        if reel and self._repeats and not reel.covered:
            return self._stuck()
        if reel and jumps and not reel.covered and (len(jumps) > 1 or not reel.jump):
            if min(jumps) > 0:
                return f"{unit_hint(jumps[-1])} Frames may be at most {self._max_gap:g} s apart."
            return f"The timestamps jump, last by {jumps[-1]:.6g} s. Use one monotonic clock."
        since = ""
        if reel and reel.jump > 0:
            since = f" since a gap of {reel.jump:.1f} s, or such a jump of the timestamps"
        elif reel and reel.jump < 0:
            since = f" since the timestamps jumped back by {-reel.jump:.1f} s"
        return (
            f"The frames cover {reel.covered if reel else 0:.1f} s{since}, and an observation "
            f"needs {OBSERVATION_SECONDS} s. Add more, until `ready` is true."
        )

    def _continue(self, reel: Reel, frame: Frame, stamp: float, paced: float) -> None:
        step = stamp - reel.latest
        self.reel = reel.after(frame, stamp, paced, self._spec)
        self.elapsed += step
        self._leapt = step > max(JITTER, 2 * reel.interval)
        if self._leapt:  # if it is a stray, the next frames continue the reel as it was
            self._rival, self._rival_seen = reel, self.elapsed

    def _restart(self, reel: Reel, frame: Frame, stamp: float, paced: float) -> Reel:
        """Our clock says how much was missed, unless a recording is being fed at speed."""
        now, jump = time.monotonic(), stamp - reel.latest
        at_speed = reel.covered > max(1, 2 * (reel.arrived - reel.began))
        missed = jump if at_speed and 0 < jump <= MAX_GAP_SECONDS else now - reel.arrived
        lag = reel.lag.after(stamp, paced) if jump > 0 else Lag.begin(stamp, paced)
        return Reel(frame, stamp, reel.start + reel.covered + missed, lag, now, now, jump)

    def _stuck(self) -> str:
        value = f"{self._stamp:.3f}" if self._stamp else "zero"
        return (
            f"The timestamps do not advance: those of the last {self._repeats + 1} frames are all "
            f"{value}. Give each frame the time at which it was taken, in seconds."
        )


def unit_hint(interval: float) -> str:
    """Name the unit in which `interval` would lie between two frames of a usual camera."""
    unit, scale = "milliseconds", "1e3"
    if interval > 1e3 * MAX_GAP:
        unit, scale = (
            ("nanoseconds", "1e9") if interval > 1e6 * MAX_GAP else ("microseconds", "1e6")
        )
    return (
        f"The timestamps are {interval:.6g} apart, and must be in seconds. If they are {unit}, "
        f"divide them by {scale}."
    )

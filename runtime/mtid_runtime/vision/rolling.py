"""The last three seconds of a camera."""

import math
import threading
import time
import warnings
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from mtid_runtime.bundle.encoder import Preprocessing, encoder_inputs
from mtid_runtime.core.arrays import Floats, Pixels
from mtid_runtime.core.forks import watch_forks
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.errors import CameraError, InputError, MtidWarning, PlanningError
from mtid_runtime.vision.pixels import as_rgb, fit_frame
from mtid_runtime.vision.sampling import Encode, checked, encode_rows, samples_before

MAX_GAP = 2.0  # seconds between frames; timestamps in milliseconds exceed it below 500 Hz


@dataclass(eq=False)
class _Frame:
    """One object, however many samples show it. Once prepared, its pixels are the fitted ones."""

    pixels: Pixels
    prepared: bool = False
    features: Floats | None = None  # from an image encoder


class RollingBuffer:
    """Add frames from one thread and take observations from another.

    It keeps only the frames that feature extraction would sample from the same stream, and
    prepares each once: fits it and, for an image encoder, encodes it. `add` copies its frame and
    does nothing slower, so it suits a camera callback.
    """

    _shown: _Frame | None  # the newest frame
    _origin: float  # the timestamp from which samples are counted
    _latest: float  # the newest timestamp
    _arrived: float  # when that came, by our own clock

    def __init__(
        self,
        spec: Preprocessing,
        encode: Encode,
        *,
        background: bool = False,
        max_age: float | None = None,
        max_gap: float | None = MAX_GAP,
        window: str = "before",
    ) -> None:
        self._spec, self._encode = spec, encode
        self.max_age, self.max_gap = _limit("max_age", max_age), _limit("max_gap", max_gap)
        self._unsuited_window = None if window == "before" else window
        self._samples: deque[_Frame] = deque(maxlen=spec.frames_per_observation)
        self._closed = False
        self._failure: Exception | None = None
        self._start_threading(background)
        self.clear()
        watch_forks(self)

    @property
    def age(self) -> float:
        """Seconds since a frame with a newer timestamp was added; infinite before the first."""
        return time.monotonic() - self._arrived

    @property
    def ready(self) -> bool:
        """Whether three unbroken seconds have been seen, no longer ago than `max_age`."""
        return self.problem is None

    @property
    def problem(self) -> str | None:
        """Why the buffer is not ready, or None if it is."""
        with self._lock:
            return self._problem()

    def add(self, frame: ArrayLike, timestamp: float) -> None:
        """Add an RGB frame taken at `timestamp`, in seconds. One that comes late is dropped."""
        if not isinstance(timestamp, Real) or not math.isfinite(timestamp):
            raise InputError(f"timestamp must be a finite number of seconds, not {timestamp!r}.")
        new, seconds = _Frame(as_rgb(frame).copy()), float(timestamp)  # drivers reuse their buffers
        with self._lock:
            self._check_open()
            interval = seconds - self._latest
            if self._shown is None:
                self._origin, self._arrived = seconds, time.monotonic()
            elif interval < -OBSERVATION_SECONDS:
                raise CameraError(
                    f"timestamp went back from {self._latest} to {timestamp}. Use a monotonic "
                    "clock, or call clear() when the camera restarts."
                )
            elif interval < 0:
                return
            elif interval > 0:  # a driver that repeats its last timestamp has stopped
                self._advance(self._shown, seconds, interval)
            self._shown, self._latest = new, seconds

    def observation(self) -> Floats:
        """The three seconds up to the newest frame, as (3, O/3). `add` does not wait for it."""
        with self._lock:
            self._check_open()
            failure, self._failure = self._failure, None
            if failure is not None:
                raise failure
            if problem := self._problem():
                raise CameraError(problem)
            frames, window = list(self._samples), self._unsuited_window
            self._unsuited_window = None
            self._callers += 1
        try:
            if window is not None:
                warnings.warn(
                    f"This model was trained with the {window} window, so it expects to see its "
                    "first step under way, and a live camera shows only what came before. Train "
                    "it with --window before.",
                    MtidWarning,
                    stacklevel=2,
                )
            return self._rows(frames)
        finally:
            with self._lock:
                self._callers -= 1
                self._work_ahead()

    def clear(self) -> None:
        with self._lock:
            self._samples.clear()
            self._shown = None
            self._taken, self._origin, self._latest, self._arrived = 0, 0.0, 0.0, -math.inf
            self._gap, self._only_gaps, self._gapless = 0.0, False, False

    def close(self) -> None:
        """Drop the frames, and end the background thread once its frame is done."""
        self._closed = True
        self.clear()
        if self._pool is not None:
            self._pool.shutdown()

    def __enter__(self) -> "RollingBuffer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def after_fork(self) -> None:
        self._start_threading(background=self._pool is not None)

    def _start_threading(self, background: bool) -> None:
        self._lock = threading.Lock()  # never held while a frame is prepared
        self._preparing = threading.Lock()
        self._pool = ThreadPoolExecutor(1, "mtid-encoder") if background else None
        self._working = False
        self._callers = 0  # in `observation`; the background thread gives way to them

    def _advance(self, shown: _Frame, seconds: float, interval: float) -> None:
        """Take the samples that fell due while `shown` was on show, or start afresh after a gap."""
        self._arrived = time.monotonic()
        gap = self.max_gap is not None and interval > self.max_gap
        self._only_gaps, self._gapless = gap and not self._gapless, not gap
        if gap:
            self._samples.clear()
            self._taken, self._origin, self._gap = 0, seconds, interval
            return
        due = samples_before(seconds - self._origin, self._spec.frames_per_second)
        self._samples.extend([shown] * min(due - self._taken, self._spec.frames_per_observation))
        self._taken = due
        self._work_ahead()

    def _problem(self) -> str | None:
        if self._shown is not None and self.max_age is not None and self.age > self.max_age:
            return (
                f"The camera is stale: the last frame with a new timestamp came {self.age:.1f} s "
                f"ago, and max_age is {self.max_age:g} s. Check the camera and its timestamps."
            )
        if self._taken >= OBSERVATION_SECONDS * self._spec.frames_per_second:
            return None
        if self._only_gaps:
            return f"{unit_hint(self._gap)} Frames may be at most {self.max_gap:g} s apart."
        since = f" since a gap of {self._gap:.1f} s" if self._gap else ""
        return (
            f"The frames cover {self._latest - self._origin:.1f} s{since}, and an observation "
            f"needs {OBSERVATION_SECONDS} s. Add more, until `ready` is true."
        )

    def _rows(self, frames: Sequence[_Frame]) -> Floats:
        self._prepare(frames)
        if self._spec.clip_frames:  # every new sample shifts all clips, so none comes twice
            fitted = [frame.pixels for frame in frames]
            return encode_rows(fitted, OBSERVATION_SECONDS, self._spec, self._encode)
        features = np.array([frame.features for frame in frames])
        return checked(features.reshape(OBSERVATION_SECONDS, -1, features.shape[1]).mean(axis=1))

    def _prepare(self, frames: Sequence[_Frame]) -> None:
        if all(frame.prepared for frame in frames):
            return
        with self._preparing:
            new = [frame for frame in dict.fromkeys(frames) if not frame.prepared]
            fitted = [fit_frame(frame.pixels, self._spec) for frame in new]
            if new and not self._spec.clip_frames:
                encoded = checked(self._encode(encoder_inputs(fitted, self._spec)))
                for frame, features in zip(new, encoded, strict=True):
                    frame.features = features
            for frame, pixels in zip(new, fitted, strict=True):
                frame.pixels, frame.prepared = pixels, True

    def _work_ahead(self) -> None:
        """With the lock held, give the idle thread one frame.

        It gets the newest, so a slow encoder skips the frames that are about to leave the buffer.
        """
        if self._pool is None or self._working or self._callers or self._failure:
            return
        frame = next((frame for frame in reversed(self._samples) if not frame.prepared), None)
        if frame is not None:
            with suppress(RuntimeError):  # Python is exiting; `observation` can do the work
                self._pool.submit(self._work, frame)
                self._working = True

    def _work(self, frame: _Frame) -> None:
        try:
            self._prepare([frame])
        except Exception as error:  # raised by the next `observation`
            self._failure = error
        with self._lock:
            self._working = False
            self._work_ahead()

    def _check_open(self) -> None:
        if self._closed:
            raise PlanningError("The rolling buffer is closed. Make another with rolling_buffer().")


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


def _limit(name: str, seconds: float | None) -> float | None:
    if seconds is not None and not (isinstance(seconds, Real) and float(seconds) > 0):
        raise InputError(f"{name} must be a positive number of seconds, not {seconds!r}.")
    return seconds

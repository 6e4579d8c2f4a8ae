"""The last three seconds of a camera."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from mtid_runtime.bundle.encoder import Preprocessing, encoder_inputs
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.forks import watch_forks
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.errors import CameraError, DamagedPictureError, InputError, PlanningError
from mtid_runtime.vision.pictures import MAX_FRAME_PIXELS, decode_picture
from mtid_runtime.vision.pixels import Channels, as_rgb, aspect_problem, fit_frame
from mtid_runtime.vision.sampling import Encode, check_timestamp, checked, encode_rows
from mtid_runtime.vision.stream import MAX_GAP as MAX_GAP
from mtid_runtime.vision.stream import Frame, Second, Stream
from mtid_runtime.vision.watch import Glance, Watch

MAX_AGE = 2.0

OnSecond = Callable[[Floats, int], object]

_BACKLOG_BYTES = 256 * 2**20  # of frames that wait for `on_second`


class RollingBuffer:
    """Add frames from one thread and take observations from another.

    It keeps only the frames that feature extraction would sample from the same stream, and
    prepares each once: fits it and, for an image encoder, encodes it. `add` copies its frame and
    glances at it, and does nothing slower, so it suits a camera callback. `dropped` counts the
    frames that came damaged.
    """

    def __init__(
        self,
        spec: Preprocessing,
        encode: Encode,
        *,
        aspects: Sequence[float] = (),
        background: bool = False,
        max_age: float | None = MAX_AGE,
        max_gap: float | None = MAX_GAP,
        noiseless: bool = False,
        clock: Callable[[], float] | None = None,
        on_second: OnSecond | None = None,
    ) -> None:
        if not isinstance(noiseless, bool):
            raise InputError(f"noiseless must be true or false, not {noiseless!r}.")
        self._spec, self._encode, self._aspects = spec, encode, aspects
        self.max_age, self.max_gap = _limit("max_age", max_age), _limit("max_gap", max_gap)
        self.noiseless, self.dropped = noiseless, 0
        self._stream = Stream(spec, max_gap, clock)
        self._numbers = itertools.count()
        self._due: deque[Second] = deque()  # for `on_second`
        self._damage: str | None = None  # of the last frame, if it was dropped
        self._closed = False
        self._failure: Exception | None = None
        self._start_threading(background)
        self.clear()
        self.on_second = on_second
        watch_forks(self)

    @property
    def age(self) -> float:
        """Seconds since the newest frame came, plus its lag; infinite before the first."""
        return self._stream.age

    @property
    def ready(self) -> bool:
        """Whether three sound, unbroken seconds have been seen, no longer ago than `max_age`."""
        return self.problem is None

    @property
    def problem(self) -> str | None:
        """Why the buffer is not ready, or None if it is."""
        with self._lock:
            return self._problem()

    @property
    def on_second(self) -> OnSecond | None:
        """What the background thread calls with each sound second's row, once and in order.

        Its second argument is the number of seconds since the last row that have none.
        """
        return self._on_second

    @on_second.setter
    def on_second(self, receiver: OnSecond | None) -> None:
        if receiver is not None and self._pool is None:
            raise InputError("on_second is called on the buffer's thread. Pass background=True.")
        with self._lock:
            self._on_second = receiver
            self._given: list[float] = []  # the start of the last second that this receiver got
            self._due.clear()
            self._lock.notify_all()

    def add(
        self, frame: ArrayLike, timestamp: float, *, channels: Channels = "rgb", source: str = ""
    ) -> None:
        """Add a frame taken at `timestamp`, in seconds. OpenCV's have `channels="bgr"`.

        `source` is the camera's name, if frames carry one. It helps to tell two cameras apart.
        """
        stamp = check_timestamp(timestamp)
        pixels = as_rgb(frame, channels).copy()  # drivers reuse their buffers
        glance, misfit = Glance.at(pixels, source), aspect_problem(pixels, self._aspects)
        with self._lock:
            self._check_open()
            stream, watch = self._stream, self._watch
            new = Frame(pixels, next(self._numbers), stream.elapsed)
            if misfit:
                watch.spoil(new.number, misfit)
                raise InputError(misfit)
            second_clock = stream.add(new, stamp)
            watch.look(glance, new.number, stream.elapsed, second_clock)
            self._damage = None
            for second in stream.release(watch.has_judged):
                if self._on_second and not watch.fault_since(second.samples[0].number):
                    self._due.append(second)
            room = _BACKLOG_BYTES // (pixels.nbytes * self._spec.frames_per_second)
            while len(self._due) > max(room, OBSERVATION_SECONDS):
                self._due.popleft()
            self._work_ahead()

    def add_picture(self, content: bytes, timestamp: float, *, source: str = "") -> bool:
        """Add the bytes of a JPEG or PNG. Returns False if it is damaged, and so is dropped."""
        check_timestamp(timestamp)
        try:
            frame = decode_picture(content, "The frame", max_pixels=MAX_FRAME_PIXELS)
        except DamagedPictureError as error:
            self.drop(str(error))
            return False
        self.add(frame, timestamp, source=source)
        return True

    def drop(self, reason: str) -> None:
        """Count a frame that came damaged. If no sound ones follow, `problem` gives the reason."""
        with self._lock:
            self._check_open()
            self.dropped += 1
            self._damage = reason

    def observation(self) -> Floats:
        """The three seconds up to the newest frame, as (3, O/3). `add` does not wait for it."""
        with self._lock:
            self._raise_failure()
            if problem := self._problem():
                raise CameraError(problem)
            frames = self._samples()
            self._callers += 1
        try:
            return self._rows(frames, OBSERVATION_SECONDS)
        finally:
            with self._lock:
                self._callers -= 1
                self._work_ahead()

    def flush(self) -> None:
        """Wait until `on_second` has had the seconds that are due now."""
        with self._lock:
            self._work_ahead()
            owed = {*self._due, self._giving} - {None}
            self._lock.wait_for(lambda: owed.isdisjoint([*self._due, self._giving]))
            self._raise_failure()

    def clear(self) -> None:
        with self._lock:
            self._stream.clear()
            self._watch, self._damage = Watch(self.noiseless), None

    def close(self) -> None:
        """Drop the frames, and end the background thread once its frame is done."""
        self._closed = True
        self.on_second = None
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
        self._lock = threading.Condition(threading.Lock())  # never held while a frame is prepared
        self._preparing = threading.Lock()
        self._pool = ThreadPoolExecutor(1, "mtid-encoder") if background else None
        self._working = False
        self._giving: Second | None = None
        self._callers = 0  # in `observation`; the background thread gives way to them

    def _samples(self) -> tuple[Frame, ...]:
        return () if self._stream.reel is None else self._stream.reel.samples

    def _problem(self) -> str | None:
        stream, samples = self._stream, self._samples()
        oldest = samples[0] if samples else stream.reel and stream.reel.shown
        fault = self._watch.fault_since(oldest.number if oldest else 0)
        stale = None if self.max_age is None else stream.staleness(self.max_age)
        problem = " ".join(filter(None, (stale, fault))) or stream.shortfall()
        if problem and self._damage:
            return f"{problem} Frames dropped: {self.dropped}. {self._damage}"
        return problem

    def _rows(self, frames: Sequence[Frame], count: int) -> Floats:
        self._prepare(frames)
        if self._spec.clip_frames:  # every new sample shifts all clips, so none comes twice
            return encode_rows([frame.pixels for frame in frames], count, self._spec, self._encode)
        features = np.array([frame.features for frame in frames])
        return checked(features.reshape(count, -1, features.shape[1]).mean(axis=1))

    def _prepare(self, frames: Sequence[Frame]) -> None:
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
        """With the lock held, give the idle thread the oldest second that is due, or one frame.

        That frame is the newest, so a slow encoder skips those that are about to leave the buffer.
        """
        if self._pool is None or self._working:
            return
        patience = OBSERVATION_SECONDS + (self.max_age or math.inf)
        while len(self._due) > 1 and time.monotonic() - self._due[0].completed > patience:
            self._due.popleft()
        frame = next((frame for frame in reversed(self._samples()) if not frame.prepared), None)
        if self._due:
            self._giving = self._due.popleft()
            job = partial(self._give, self._giving, self._on_second, self._given)
        elif frame is not None and not self._callers and not self._failure:
            job = partial(self._prepare, [frame])
        else:
            return
        with suppress(RuntimeError):  # Python is exiting; `observation` can do the work
            self._pool.submit(self._work, job)
            self._working = True
        if not self._working:
            self._giving = None
            self._due.clear()

    def _work(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:  # raised by the next `observation` or `flush`
            self._failure = error
        with self._lock:
            self._working, self._giving = False, None
            self._work_ahead()
            self._lock.notify_all()

    def _give(self, second: Second, receiver: OnSecond | None, given: list[float]) -> None:
        (row,) = self._rows(second.samples, 1)
        missed = max(0, round(second.start - given[0]) - 1) if given else 0
        given[:] = [second.start]
        if receiver is not None and given is self._given:
            receiver(row, missed)

    def _raise_failure(self) -> None:
        self._check_open()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _check_open(self) -> None:
        if self._closed:
            raise PlanningError("The rolling buffer is closed. Make another with rolling_buffer().")


def _limit(name: str, seconds: float | None) -> float | None:
    if seconds is not None and not (isinstance(seconds, Real) and float(seconds) > 0):
        raise InputError(f"{name} must be a positive number of seconds, not {seconds!r}.")
    return seconds

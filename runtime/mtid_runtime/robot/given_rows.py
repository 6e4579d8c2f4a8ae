"""The last three seconds of features that a program makes itself, in place of a camera."""

import math
import time
from collections import deque

import numpy as np

from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.errors import CameraError, InputError
from mtid_runtime.vision.sampling import check_timestamp


class GivenRows:
    """One thread may add rows while others observe."""

    def __init__(self, max_age: float | None, latest: float | None = None) -> None:
        # The newest row is up to a second old even when none is late.
        self.max_age = None if max_age is None else max_age + 1
        self._latest, self._arrived = latest, -math.inf
        self._rows: deque[Floats] = deque(maxlen=OBSERVATION_SECONDS)

    @property
    def age(self) -> float:
        return time.monotonic() - self._arrived

    def add(self, row: Floats, timestamp: float) -> int | None:
        """The seconds missed before this row, or None if it is a repeat, which is dropped."""
        timestamp = check_timestamp(timestamp)
        interval = 1.0 if self._latest is None else timestamp - self._latest
        if -OBSERVATION_SECONDS <= interval <= 0:
            return None
        if 0 < interval <= 0.5:
            raise InputError(
                f"This row comes {interval:.3g} s after the last, and a row stands for a whole "
                "second. Give the mean of each second's features."
            )
        # A clock that has jumped back, or years ahead, says nothing of how long the gap was.
        missed = round(interval) - 1 if 0 < interval < 1e8 else 1
        if missed:
            self._rows.clear()
        self._rows.append(row)
        self._latest, self._arrived = timestamp, time.monotonic()
        return missed

    @property
    def problem(self) -> str | None:
        return self._problem(len(self._rows))

    def observation(self) -> Floats:
        rows = list(self._rows)
        if problem := self._problem(len(rows)):
            raise CameraError(problem)
        return np.array(rows)

    def _problem(self, count: int) -> str | None:
        if self.max_age is not None and self.max_age < self.age < math.inf:
            return (
                f"The rows are stale: the last with a new timestamp came {self.age:.1f} s ago. "
                "Give one each second."
            )
        if count < OBSERVATION_SECONDS:
            return (
                f"The rows cover {count} s without a gap, and an observation needs "
                f"{OBSERVATION_SECONDS} s. Give one each second, with its time in seconds."
            )
        return None

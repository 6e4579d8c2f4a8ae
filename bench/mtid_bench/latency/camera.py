"""A made-up camera that delivers frames in real time, and the wait for an answer from it."""

import threading
import time
from collections.abc import Callable

import numpy as np

from mtid_bench.timing import seconds_of
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.vision.rolling import RollingBuffer

FRAME = np.random.RandomState(0).randint(256, size=(480, 640, 3), dtype=np.uint8)

_RATE = 30
_FRAMES_PER_QUESTION = 15
_GOLDEN = (5**0.5 - 1) / 2


def filled(buffer: RollingBuffer, samples_per_second: int) -> RollingBuffer:
    """Add three seconds in which every sample is a frame of its own."""
    for index in range(OBSERVATION_SECONDS * samples_per_second + 1):
        buffer.add(FRAME, index / samples_per_second)
    return buffer


class LiveCamera:
    """It runs only during its own turns, or it would take the cores from other contenders."""

    def __init__(self, buffer: RollingBuffer, ask: Callable[[Floats], object]) -> None:
        self._buffer, self._ask = buffer, ask
        self._questions = 0
        buffer.observation()

    def waits(self, count: int) -> list[float]:
        """Ask once in each of `count` half seconds, and return the seconds that each answer took.

        The moments spread evenly over the half second. A fixed one would always meet a background
        thread at work, or never.
        """
        began, seconds = time.perf_counter(), []
        camera = threading.Thread(target=self._deliver, args=(began, self._questions, count))
        camera.start()
        for index in range(count):
            self._questions += 1
            moment = index + self._questions * _GOLDEN % 1
            _sleep_until(began + moment * _FRAMES_PER_QUESTION / _RATE)
            seconds.append(seconds_of(lambda: self._ask(self._buffer.observation())))
        camera.join()
        self._buffer.observation()  # leaves no work for the next contender's turn
        return seconds

    def _deliver(self, began: float, earlier: int, count: int) -> None:
        # Each half second opens with the frame that makes a sample due, at the default sampling.
        first = OBSERVATION_SECONDS + 0.26 + earlier * _FRAMES_PER_QUESTION / _RATE
        for index in range(count * _FRAMES_PER_QUESTION):
            _sleep_until(began + index / _RATE)
            self._buffer.add(FRAME, first + index / _RATE)


def _sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.perf_counter()))

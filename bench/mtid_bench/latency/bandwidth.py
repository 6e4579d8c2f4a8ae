"""How fast this machine's cores read memory: the floor for a plan at batch 1."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_BYTES = 2**29  # far beyond any cache
_PASSES = 3


class BandwidthMeter:
    def __init__(self, threads: int) -> None:
        self._shares = np.array_split(np.ones(_BYTES, np.uint8), threads)
        self._readings: list[float] = []

    def read(self) -> None:
        """A maximum over bytes is pure streaming, and releases the GIL."""
        passes = []
        with ThreadPoolExecutor(len(self._shares)) as pool:
            for _ in range(_PASSES):
                began = time.perf_counter()
                list(pool.map(np.max, self._shares))
                passes.append(time.perf_counter() - began)
        # The best, since a low reading would flatter every contender.
        self._readings.append(_BYTES / min(passes))

    def bytes_per_second(self) -> float:
        return float(np.median(self._readings))

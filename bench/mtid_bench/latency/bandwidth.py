"""How fast this machine's cores read memory: the floor for a plan at batch 1."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mtid_bench.timing import Job, timed

_BYTES = 2**29  # far beyond any cache
_PASSES = 3


def reading_memory(threads: int) -> Job:
    """A turn gives only its best pass, since a low reading would flatter every contender."""
    shares = np.array_split(np.ones(_BYTES, np.uint8), threads)

    def turn(_: int) -> list[float]:
        with ThreadPoolExecutor(threads) as pool:
            # A maximum over bytes is pure streaming, and releases the GIL.
            return [min(timed(lambda: list(pool.map(np.max, shares)))(_PASSES))]

    return turn


def bytes_per_second(turns: list[float]) -> float:
    return _BYTES / float(np.median(turns))

"""The Random and Retrieval baselines (Appendix B)."""

import numpy as np

from mtid.data.windows import Windows
from mtid_runtime.core.arrays import Floats, Ints

_BLOCK = 512


def random_plans(windows: int, horizon: int, steps: int, seed: int) -> Ints:
    """Steps drawn uniformly from the whole vocabulary."""
    return np.random.default_rng(seed).integers(steps, size=(windows, horizon))


def retrieved_plans(train: Windows, test: Windows) -> Ints:
    """The plan of the nearest training window, by Euclidean distance over start and goal."""
    # Without centring, a large common offset would round the distances away in float32.
    centre = np.concatenate([train.start.mean(axis=0), train.goal.mean(axis=0)])

    def block(windows: Windows, first: int) -> Floats:
        rows = slice(first, first + _BLOCK)
        joined: Floats = np.concatenate([windows.start[rows], windows.goal[rows]], axis=1)
        joined -= centre
        return joined

    nearest, least = np.zeros(len(test), int), np.full(len(test), np.inf)
    for offset in range(0, len(train), _BLOCK):
        known = block(train, offset)
        half_norms = np.einsum("ij,ij->i", known, known) / 2
        for first in range(0, len(test), _BLOCK):
            distances = half_norms - block(test, first) @ known.T
            rows, shortest = slice(first, first + _BLOCK), distances.min(axis=1)
            closer = shortest < least[rows]
            nearest[rows][closer] = offset + distances.argmin(axis=1)[closer]
            least[rows][closer] = shortest[closer]
    return train.steps[nearest]

"""When two sets of scores count as the same plan, and how close each precision must come."""

import numpy as np
from numpy.typing import NDArray

from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.plan import best_steps

FP32_TOLERANCE = 1e-3
TIE_MARGIN = 0.02
MIN_ENCODER_COSINE = 0.999


def margins(scores: Floats) -> Floats:
    """How far the best entry along the last axis leads the second."""
    if scores.shape[-1] == 1:
        return np.full(scores.shape[:-1], np.inf)
    best_two = np.partition(scores, -2, axis=-1)
    lead: Floats = best_two[..., -1] - best_two[..., -2]
    return lead


def plans_agree(reference: Floats, scores: Floats) -> NDArray[np.bool_]:
    """For scores (..., T, A), whether each plan is the reference's. Either step of a tie agrees."""
    chosen = np.take_along_axis(reference, best_steps(scores)[..., None], axis=-1)[..., 0]
    behind = reference.max(axis=-1) - chosen
    tied = (behind <= margins(reference)) & (behind <= TIE_MARGIN)
    return np.asarray((tied & np.isfinite(scores).all(axis=-1)).all(axis=-1))


def lowest_cosine(reference: Floats, features: Floats) -> float:
    """The lowest cosine between matching rows; -1 if a value is not finite."""
    first, second = reference.astype(np.float64), features.astype(np.float64)
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
        return float(np.nan_to_num((first * second).sum(axis=1) / lengths, nan=-1).min())

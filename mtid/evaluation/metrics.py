"""Success rate, mean accuracy and set mIoU, in percent. Plans are (windows, T) step ids."""

from dataclasses import dataclass

import numpy as np

from mtid_runtime.arrays import Floats, Ints

BOOTSTRAP_RESAMPLES = 2000


@dataclass(frozen=True)
class Scores:
    sr: float
    macc: float
    miou: float


def window_scores(predicted: Ints, true: Ints) -> Floats:
    """Each window's success, accuracy and IoU, (windows, 3)."""
    right = predicted == true
    distinct = _first_occurrences(predicted)
    in_both = (distinct & (predicted[:, :, None] == true[:, None, :]).any(axis=2)).sum(axis=1)
    in_either = distinct.sum(axis=1) + _first_occurrences(true).sum(axis=1) - in_both
    scores: Floats = 100 * np.stack([right.all(axis=1), right.mean(axis=1), in_both / in_either], 1)
    return scores


def score(predicted: Ints, true: Ints) -> Scores:
    return Scores(*window_scores(predicted, true).mean(axis=0).tolist())


def bootstrap_intervals(predicted: Ints, true: Ints, video: Ints) -> dict[str, list[float]]:
    """95% intervals from resampling whole videos, because a video's windows overlap."""
    _, index, counts = np.unique(video, return_inverse=True, return_counts=True)
    totals = np.zeros((len(counts), 3))
    np.add.at(totals, index, window_scores(predicted, true))
    stream = np.random.RandomState(0)
    draws = (stream.randint(len(counts), size=len(counts)) for _ in range(BOOTSTRAP_RESAMPLES))
    means = [totals[draw].sum(axis=0) / counts[draw].sum() for draw in draws]
    bounds = np.percentile(means, [2.5, 97.5], axis=0).T.tolist()
    return dict(zip(Scores.__dataclass_fields__, bounds, strict=True))


def error_by_position(predicted: Ints, true: Ints) -> list[float]:
    """The share of wrong steps at each position (Skip-Plan's Figure S1)."""
    return [100 * float(wrong.mean()) for wrong in (predicted != true).T]


def _first_occurrences(plans: Ints) -> Ints:
    first: Ints = ~np.tril(plans[:, :, None] == plans[:, None, :], -1).any(axis=2)
    return first

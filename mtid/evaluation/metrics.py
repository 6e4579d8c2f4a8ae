"""Success rate, mean accuracy and set mIoU, in percent. Plans are (windows, T) step ids."""

from dataclasses import astuple, dataclass

import numpy as np

from mtid_runtime.core.arrays import Array, Floats, Ints

BOOTSTRAP_RESAMPLES = 2000
_RESAMPLES_AT_ONCE = 100
_CONFIDENCE_BINS = 10


@dataclass(frozen=True)
class Scores:
    sr: float
    macc: float
    miou: float


@dataclass(frozen=True)
class ConfidenceBin:
    low: float
    high: float
    windows: int
    confidence: float  # the mean
    sr: float


@dataclass(frozen=True)
class Calibration:
    """Stated confidence against the true rate, in percent. Empty bins are left out."""

    confidence: float
    surest_quarter_sr: float
    bins: list[ConfidenceBin]


@dataclass(frozen=True)
class ReliabilityBin:
    low: float
    high: float
    seconds: int
    confidence: float  # the mean
    right: float


@dataclass(frozen=True)
class Reliability:
    """A belief's stated confidence against its true rate, in percent."""

    confidence: float
    right: float
    error: float  # the gap between the two within a bin, averaged over the seconds
    bins: list[ReliabilityBin]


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
    bounds = resampled_bounds(totals, counts[:, None]).tolist()
    return dict(zip(Scores.__dataclass_fields__, bounds, strict=True))


def resampled_bounds(totals: Floats, counts: Array) -> Floats:
    """The 95% intervals (F, 2) of F means, from each video's totals and counts, (videos, F).

    A resample in which a figure has nothing to count is left out of its interval.
    """
    stream, videos, means = np.random.RandomState(0), len(totals), []
    for _ in range(BOOTSTRAP_RESAMPLES // _RESAMPLES_AT_ONCE):
        draws = stream.randint(videos, size=(_RESAMPLES_AT_ONCE, videos))
        times = np.zeros(draws.shape)
        np.add.at(times, (np.arange(len(draws))[:, None], draws), 1)
        with np.errstate(invalid="ignore"):
            means.append(times @ totals / (times @ counts))
    bounds: Floats = np.nanpercentile(np.concatenate(means), [2.5, 97.5], axis=0).T
    return bounds


def error_by_position(predicted: Ints, true: Ints) -> list[float]:
    """The share of wrong steps at each position (Skip-Plan's Figure S1)."""
    return [100 * float(wrong.mean()) for wrong in (predicted != true).T]


def calibration(confidence: Floats, right: Array) -> Calibration:
    """From each window's confidence, 0 to 1, and whether its plan was right."""

    def percent(values: Array) -> float:
        return 100 * float(values.mean())

    width = 100 / _CONFIDENCE_BINS
    index = np.minimum(confidence * _CONFIDENCE_BINS, _CONFIDENCE_BINS - 1).astype(int)
    bins = []
    for number in np.unique(index).tolist():
        inside = index == number
        rates = percent(confidence[inside]), percent(right[inside])
        bins.append(ConfidenceBin(number * width, (number + 1) * width, int(inside.sum()), *rates))
    surest = np.argsort(-confidence, kind="stable")[: max(1, len(right) // 4)]
    return Calibration(percent(confidence), percent(right[surest]), bins)


def reliability(confidence: Floats, right: Array) -> Reliability:
    """From each second's confidence, 0 to 1, and whether the belief was right."""
    found = calibration(confidence, right)
    bins = [ReliabilityBin(*astuple(one)) for one in found.bins]
    error = sum(one.seconds * abs(one.confidence - one.right) for one in bins) / len(right)
    return Reliability(found.confidence, 100 * float(right.mean()), error, bins)


def _first_occurrences(plans: Ints) -> Ints:
    first: Ints = ~np.tril(plans[:, :, None] == plans[:, None, :], -1).any(axis=2)
    return first

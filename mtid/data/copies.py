"""Tell which videos are copies of each other, though re-encoded, trimmed or stored less exactly.

Two takes of a robot in one scene may look as alike as two encodings of one take. What only copies
share is their flicker: the small changes from second to second while little is going on.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mtid_runtime.core.arrays import Floats, Ints

SKETCH_WIDTH = 16

_LEAST_SECONDS = 8  # that copies have in common, which must also be half of the shorter one
_MOST_APART = 0.1  # their lasting difference, as a share of their variance over time
_MOST_APART_IF_STILL = 0.002  # for pictures without any flicker, such as a simulator's
_QUIET = 3.0  # times the flicker that an eighth of the seconds stay below
_LEAST_SHARED = 0.9  # of one's flicker that the other has too
_LEAST_SIGNIFICANCE = 8.5  # in standard errors; neighbouring seconds make those 1.4 times too small
_PROBES = 4  # moments of each video that are looked up
_CELLS = 2**22  # distances at a time


def fingerprint(features: Floats) -> str:
    """Sixteen hex digits that depend on the shape and values alone. Checkpoints store them."""
    digest = hashlib.sha256(f"{len(features)}x{features.shape[1]}".encode())
    digest.update(np.ascontiguousarray(features + 0.0, "<f4").data)  # adding zero turns -0 into 0
    return digest.hexdigest()[:16]


def sketch(features: Floats) -> Floats:
    """(seconds, width) in at most SKETCH_WIDTH columns. Checkpoints store these as well."""
    width = features.shape[1]
    return features.copy() if width <= SKETCH_WIDTH else features @ _projection(width)


@cache
def _projection(width: int) -> Floats:
    signs = 2 * np.random.RandomState(0).randint(2, size=(width, SKETCH_WIDTH)) - 1
    return np.asarray(signs / width**0.5, np.float32)


def group_copies(sketches: Mapping[str, Floats]) -> dict[str, str]:
    """For each key, the least key among its video's copies and itself.

    Copies change most at the same moments. So each video's greatest changes are looked up among
    those of all the others, and only the nearest are compared in full.
    """
    keys = sorted(sketches)
    videos, group = [sketches[key] for key in keys], np.arange(len(keys))
    for width in {video.shape[1] for video in videos}:
        own = [i for i, v in enumerate(videos) if v.shape[1] == width and len(v) >= _LEAST_SECONDS]
        if own[1:]:
            group[own] = np.array(own)[_group([videos[i] for i in own])]
    return {key: keys[first] for key, first in zip(keys, group, strict=True)}


def _group(videos: Sequence[Floats]) -> Ints:
    moments, group = _Moments(videos), np.arange(len(videos))
    asking = group.copy()
    while len(asking):  # one that has found a copy asks again, for others beyond its group
        joined = []
        for a, b, lag in moments.nearest(asking, group.copy()):
            if group[a] != group[b] and _are_copies(videos[a], videos[b], lag):
                group[group == max(group[a], group[b])] = min(group[a], group[b])
                joined.append(a)
        asking = np.flatnonzero(np.isin(group, group[joined]))
    return group


class _Moments:
    """The seconds at which videos change most, each with what is seen just before and after."""

    def __init__(self, videos: Sequence[Floats]) -> None:
        seconds, views = zip(*map(_greatest_changes, videos), strict=True)
        self.video = np.repeat(np.arange(len(videos)), [len(part) for part in seconds])
        self.second = np.concatenate(seconds)
        self.is_probe = np.concatenate([np.arange(len(part)) < _PROBES for part in seconds])
        centred = np.concatenate(views, dtype=np.float64)
        centred -= centred.mean(axis=0)
        centred /= np.abs(centred).max() or 1
        # One product then gives a·b − |b|² / 2, which is greatest for the b that is nearest to a.
        self.asked = np.c_[centred, np.ones(len(centred))].astype(np.float32)
        self.known = np.c_[centred, -np.square(centred).sum(axis=1) / 2].astype(np.float32).T

    def nearest(self, asking: Ints, group: Ints) -> Iterator[tuple[int, int, int]]:
        """A video of `asking`, one outside its group, and how much later that shows the same."""
        order = np.argsort(group[self.video], kind="stable")
        known, groups, found = self.known[:, order], group[self.video][order], set()
        probes = np.flatnonzero(self.is_probe & np.isin(self.video, asking))
        for part in np.array_split(probes, len(probes) * len(order) // _CELLS + 1):
            for probe, closeness in zip(part, self.asked[part] @ known, strict=True):
                own = group[self.video[probe]]
                closeness[slice(*np.searchsorted(groups, [own, own + 1]))] = -np.inf
                other = order[closeness.argmax()]
                lag = self.second[other] - self.second[probe]
                found.add((int(self.video[probe]), int(self.video[other]), int(lag)))
        yield from sorted(found)


def _greatest_changes(video: Floats) -> tuple[Ints, Floats]:
    """The seconds at which change peaks, greatest first, and the views (peaks, 2 × width)."""
    pairs = video[:-1] / 2 + video[1:] / 2
    before, after = pairs[:-2], pairs[2:]
    change = np.square(after - before, dtype=np.float64).sum(axis=1)
    reach = min(8, max(2, len(video) // 16))
    peaks = np.flatnonzero(
        sliding_window_view(np.pad(change, reach, constant_values=-1), 2 * reach + 1).argmax(axis=1)
        == reach
    )
    peaks = peaks[np.argsort(-change[peaks], kind="stable")]
    return peaks, np.hstack([before[peaks], after[peaks]])


def _are_copies(a: Floats, b: Floats, lag: int) -> bool:
    """Whether a's second t is b's second t + lag, give or take a second."""

    def distance(lag: int) -> float:
        first, last = max(0, -lag), min(len(a), len(b) - lag)
        return float(np.square(a[first:last] - b[first + lag : last + lag], dtype=float).mean())

    lag = min((lag, lag - 1, lag + 1), key=distance)
    return _follows(a, b, lag) or _follows(b, a, -lag)


def _follows(copy: Floats, source: Floats, lag: int) -> bool:
    """Whether `copy` holds all that `source` does. It may have noise of its own besides."""
    first, last = max(0, 1 - lag), min(len(copy), len(source) - 1 - lag)
    if last - first + 2 < max(_LEAST_SECONDS, min(len(copy), len(source)) / 2):
        return False
    seen = copy[first:last].astype(np.float64)
    expected = _aligned(seen, source[first + lag - 1 : last + lag + 1].astype(np.float64))
    variance, difference = np.square(expected - expected.mean(axis=0)).mean(), seen - expected
    lasting = (difference[2:] * difference[:-2]).mean()  # noise averages out of this
    if lasting >= _MOST_APART * variance:
        return False
    ours, theirs = (np.diff(part, n=2, axis=0) for part in (seen, expected))
    flicker = np.square(theirs).sum(axis=1)
    quiet = flicker <= _QUIET * np.sort(flicker)[max(1, len(flicker) // 8)]
    if np.square(theirs[quiet]).mean() < 1e-6 * variance:
        is_near = np.square(difference).mean() < _MOST_APART * variance
        return bool(is_near and lasting < _MOST_APART_IF_STILL * variance)
    # Takes of one motion agree over all seconds, and any two videos may in a few quiet ones.
    return all(_has_flicker(ours[s].ravel(), theirs[s].ravel()) for s in (slice(None), quiet))


def _has_flicker(ours: Floats, theirs: Floats) -> bool:
    """Regress ours on theirs. A copy has a slope of 1, whatever noise it adds, and a take of 0."""
    slope = ours @ theirs / (theirs @ theirs)
    error = np.sqrt(np.square(ours - slope * theirs).mean() / (theirs @ theirs))
    return bool(slope > max(_LEAST_SHARED - 3 * error, _LEAST_SIGNIFICANCE * error))


def _aligned(seen: Floats, source: Floats) -> Floats:
    """`source`, which has one more row at each end, moved by part of a second to be like `seen`."""
    earlier, middle, later = source[:-2], source[1:-1], source[2:]
    speed = (later - earlier) / 2  # from both sides, or averaging out noise would pass for a shift
    shift = np.clip(np.vdot(seen - middle, speed) / (np.vdot(speed, speed) or 1), -0.5, 0.5)
    return np.asarray(middle + abs(shift) * ((later if shift > 0 else earlier) - middle))

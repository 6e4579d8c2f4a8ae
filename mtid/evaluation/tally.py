"""Figures that are counted video by video, and their means and intervals over any videos."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from mtid.evaluation.metrics import resampled_bounds
from mtid_runtime.routing.route import Route

GATE = 0.5  # the least `next_confidence` at which the README's loop acts

Intervals = dict[str, list[float]]


class Tally:
    """One video's total and count of each figure. Figures of one name differ in their `group`."""

    def __init__(self) -> None:
        self.totals = defaultdict[tuple[Hashable, str], float](float)
        self.counts = defaultdict[tuple[Hashable, str], int](int)

    def add(self, group: Hashable = None, /, **values: float) -> None:
        for figure, value in values.items():
            self.totals[group, figure] += value
            self.counts[group, figure] += 1

    def add_percent(self, group: Hashable = None, /, **shares: float) -> None:
        self.add(group, **{figure: 100 * share for figure, share in shares.items()})

    def mean(self, figure: str) -> float | None:
        count = self.counts.get((None, figure))
        return self.totals[None, figure] / count if count else None


@dataclass(frozen=True)
class Estimate:
    """A figure that no video has is in neither part. One that only one has lacks an interval."""

    means: dict[str, float] = field(default_factory=dict)
    intervals: Intervals = field(default_factory=dict)


def estimate(videos: Sequence[Tally]) -> dict[Hashable, Estimate]:
    """The figures of each group."""
    keys = list(dict.fromkeys(key for video in videos for key in video.counts))
    totals = np.array([[video.totals.get(key, 0.0) for key in keys] for video in videos])
    counts = np.array([[video.counts.get(key, 0) for key in keys] for video in videos])
    bounds, groups = resampled_bounds(totals, counts), defaultdict[Hashable, Estimate](Estimate)
    for column, (group, figure) in enumerate(keys):
        groups[group].means[figure] = float(totals[:, column].sum() / counts[:, column].sum())
        if np.count_nonzero(counts[:, column]) > 1:
            groups[group].intervals[figure] = bounds[column].tolist()
    return groups


def passes_gate(route: Route, threshold: float = GATE) -> bool:
    """Whether a robot that follows the manual would trust this answer."""
    return route.familiar and route.next_confidence >= threshold

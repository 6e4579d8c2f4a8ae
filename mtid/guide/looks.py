"""How each part of each step looks, and how long it takes, for the follower."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtid.data.catalog import Step
from mtid_runtime.bundle.follower import Looks, Pace
from mtid_runtime.core.arrays import Floats, Ints
from mtid_runtime.following.chains import LEAD_IN, PHASES, REST
from mtid_runtime.following.eye import ROOM_PRIOR, unit

_MAX_PHASES = 4
_LONGEST_LEAD_IN = 2.0  # in steps of usual length; what comes earlier is rest
# A mean is drawn towards a broader one, which counts as this many whole steps.
_STEP_PRIOR, _CELL_PRIOR, _REST_PRIOR = 4.0, 2.5, 2.5
_LEAD_IN_LIKENESS = 0.5  # the share of a step's look that its lead-in has
_SHRINKAGE, _TASK_SHRINKAGE = 0.8, 1.0  # of a covariance, towards a sphere
_BEGINNINGS = (0.05, 0.1, 0.2, 0.4, 0.7, 1.0)  # shares of a video, whose means show its task


class Space(NamedTuple):
    """What a follower takes over from its guide. `Looks` begins with the same fields."""

    mean: Floats
    axes: Floats
    references: Floats


class Pieces(NamedTuple):
    """A video of n steps, cut into its cells, in the D components of the guide."""

    task: int
    step: Ints  # (pieces,); A for rest
    cell: Ints
    means: Floats  # (pieces, D), apart from the room
    weights: Floats  # a step that is four times as long counts twice
    beginnings: Floats  # (6, D)


def fit_pace(videos: Sequence[Sequence[Step]], steps: int) -> Pace:
    """All but `least_motion`."""
    ids = np.array([step.id for video in videos for step in video])
    lengths = np.array([max(step.end - step.start, 1) for video in videos for step in video])
    means = (np.bincount(ids, lengths, steps) + lengths.mean()) / (
        np.bincount(ids, None, steps) + 1
    )
    usual = float(np.median(lengths))
    apart = [b.start - a.end for video in videos for a, b in itertools.pairwise(video)]
    pauses = np.clip(apart, 0, 2 * _LONGEST_LEAD_IN * usual)
    share = (np.minimum(pauses, 1).sum() + 0.5) / (len(pauses) + 1)
    pause = max(1.0, pauses.sum() / (share * (len(pauses) + 1)))
    return Pace(tuple(means.round(3).tolist()), usual, float(share), float(pause), (0.0, 0.0))


def cell_count(pace: Pace) -> int:
    return 2 + int(np.clip(pace.usual_seconds // 2, 1, _MAX_PHASES))


def cut(task: int, rows: Floats, steps: Sequence[Step], pace: Pace) -> Pieces:
    """`rows` (seconds, D) are centred on the training mean."""
    cells, totals = cell_count(pace), rows.cumsum(axis=0, dtype=float)
    counts = np.arange(1, len(rows) + 1)
    apart, middles = rows - totals / (counts + ROOM_PRIOR)[:, None], counts - 0.5
    owner, cell = np.full(len(rows), len(steps)), np.full(len(rows), cells - 1)
    for index, step in reversed(list(enumerate(steps))):
        before = (middles < step.start) & (
            middles > step.start - _LONGEST_LEAD_IN * pace.usual_seconds
        )
        owner[before], cell[before] = index, LEAD_IN
    for index, step in enumerate(steps):
        inside = (step.start <= middles) & (middles < step.end)
        inside[np.abs(middles - (step.start + step.end) / 2).argmin()] = True
        through = (middles[inside] - step.start) / (step.end - step.start + 1e-6)
        owner[inside], cell[inside] = index, 1 + np.clip(through * (cells - 2), 0, cells - 3)
    keys, piece, sizes = np.unique(owner * cells + cell, return_inverse=True, return_counts=True)
    owner, cell = np.divmod(keys, cells)
    whole = np.where(cell == LEAD_IN, sizes, np.bincount(owner, sizes * (cell != LEAD_IN))[owner])
    ids = np.array([*(step.id for step in steps), len(pace.step_seconds)])
    ends = np.maximum(np.multiply(_BEGINNINGS, len(rows)).astype(int), 1)
    return Pieces(
        task,
        ids[owner],
        cell,
        (_sums(apart, piece, len(keys)) / sizes[:, None]).astype(np.float32),
        sizes / np.sqrt(whole * pace.usual_seconds),
        totals[ends - 1] / ends[:, None],
    )


def fit_looks(
    videos: Sequence[Pieces], pace: Pace, tasks: int, names: Floats, space: Space
) -> Looks:
    """`names` is `name_likeness`, and `space` is that of the pieces."""
    step, cell, means, weights = (
        np.concatenate([getattr(video, part) for video in videos])
        for part in ("step", "cell", "means", "weights")
    )
    shape = len(names), cell_count(pace)
    index = np.ravel_multi_index((step, cell), shape)
    sums = _sums(means * weights[:, None], index, shape[0] * shape[1]).reshape(*shape, -1)
    counts = _sums(weights[:, None], index, shape[0] * shape[1]).reshape(shape)
    looks = _typical(sums, counts, names)
    looks[:, REST] = _at_rest(videos, *shape)
    looks[-1] = looks[-1, REST]
    whitening = _whitening(means - looks[step, cell], weights, _SHRINKAGE)

    task = np.repeat([video.task for video in videos], len(_BEGINNINGS))
    beginnings = np.concatenate([video.beginnings for video in videos]) @ whitening
    of_task = (
        _sums(beginnings, task, tasks) / np.maximum(np.bincount(task, None, tasks), 1)[:, None]
    )
    task_whitening = _whitening(beginnings - of_task[task], np.ones(len(task)), _TASK_SHRINKAGE)
    arrays = (
        space.axes @ whitening,
        unit(looks @ whitening),
        task_whitening,
        unit(of_task @ task_whitening),
    )
    return Looks(*(np.ascontiguousarray(array, np.float32) for array in (*space, *arrays)))


def _typical(sums: Floats, counts: Floats, names: Floats) -> Floats:
    """(A + 1, Q, D): a step's look, what the cell adds in any step, and what it adds in this."""
    of_step, seen = sums[:, PHASES].sum(axis=1), counts[:, PHASES].sum(axis=1) + 1e-3
    overall = of_step.sum(axis=0) / seen.sum()
    # Kriging, as in prototypes.py: like-named steps lend each other their examples.
    noise = np.diag(_STEP_PRIOR / seen)
    offsets = names @ np.linalg.solve(names + noise, of_step / seen[:, None] - overall)
    shares = np.ones(counts.shape[1])
    shares[LEAD_IN] = _LEAD_IN_LIKENESS
    looks = overall + shares[:, None] * offsets[:, None]
    looks += (sums - counts[..., None] * looks).sum(axis=0) / (counts.sum(axis=0) + 1)[:, None]
    looks += (sums - counts[..., None] * looks) / (counts + _CELL_PRIOR)[..., None]
    return np.asarray(looks)


def _at_rest(videos: Sequence[Pieces], ids: int, cells: int) -> Floats:
    """(A + 1, D): the time between steps, in the videos that have each step, and last in all."""
    idle = [np.isin(v.cell, (LEAD_IN, cells - 1)) * v.weights for v in videos]
    sums = np.array([weights @ video.means for weights, video in zip(idle, videos, strict=True)])
    counts = np.array([weights.sum() for weights in idle])
    has = np.array([np.isin(np.arange(ids), video.step) for video in videos]).T
    has[-1] = True
    overall = sums.sum(axis=0) / (counts.sum() + 1e-3)
    return np.asarray((has @ sums + _REST_PRIOR * overall) / (has @ counts + _REST_PRIOR)[:, None])


def _whitening(residuals: Floats, weights: Floats, shrinkage: float) -> Floats:
    covariance = (residuals * weights[:, None]).T @ residuals / weights.sum()
    sphere = (shrinkage * covariance.diagonal().mean() + 1e-12) * np.eye(len(covariance))
    return np.asarray(np.linalg.cholesky(np.linalg.inv(covariance + sphere)))


def _sums(rows: Floats, groups: Ints, count: int) -> Floats:
    sums = np.zeros((count, rows.shape[1]))
    np.add.at(sums, groups, rows)
    return sums

"""Learn what is familiar: how like its nearest training observation a good scene has to be.

Each video's seconds are compared with those of the other videos, which shows what a new one will
be like. The fewer videos there are, the less they show, so the more room is left below them.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mtid.data.dataset import Dataset
from mtid.data.windows import observe
from mtid.guide.examples import boundary_rows
from mtid.guide.model import Embedding
from mtid_runtime.core.arrays import Floats, Ints
from mtid_runtime.core.observations import OBSERVATION_SECONDS

_MAX_VIDEOS = 1000
_MAX_OBSERVATIONS = 12_000
_NOISE_DRAWS = 512
_BOUNDARY_ODDS = 4
# Room below the rarest held-out cosines, as a share of their distance from the usual ones. The
# centred cosine does most of the work. The other is for what lies nearer to zero than to the data,
# and so seems from the training mean to be in the direction of all the faint observations.
_MARGINS = np.array([0.1, 0.6])
_MARGINS_OF_FEW = np.array([0.1, 0.04])  # more room, once divided by the number of videos
# Takes of one fixed scene agree more closely than a recording does with a live JPEG of it.
_STRICTEST = (0.45, 0.9)
_PERCENTILES = (1, 3, 50)  # rare, unusual and usual. No more than the unusual yield to noise
_LEAST_PLAIN = 0.01  # all-zero rows have a cosine of 0 to everything
_SIZE_MARGIN, _SIZE_MARGIN_OF_FEW = 0.4, 0.5  # in log distance; the second is divided likewise


class Familiar(NamedTuple):
    """What `Guide` and its `Knowledge` keep, under the same names."""

    directions: Tensor  # (2, D, references)
    min_likeness: tuple[float, float]
    log_sizes: tuple[float, float]


def fit_familiarity(
    dataset: Dataset,
    embedding: Embedding,
    footage: Ints,
    references: int,
    stream: np.random.RandomState,
) -> Familiar:
    """`footage` is the same for training videos that are copies or views of one recording.

    They do not vouch for each other.
    """
    seen = _observe(dataset, embedding, footage, stream)
    # Boundaries are the more varied, so they are the likelier to be kept.
    odds = np.where(seen.at_boundary, _BOUNDARY_ODDS, 1)
    picked = np.sort(np.argsort(stream.exponential(1 / odds))[:references])
    directions = torch.nn.functional.normalize(seen.directions[picked], dim=2)
    directions = directions.permute(1, 2, 0).contiguous()

    # A task's only video is less like the others than a second take will be like it.
    tasks = {index: dataset.usable["train"][index].task for index in np.unique(seen.video)}
    takes = Counter(tasks.values())
    judges = [video for video, task in tasks.items() if takes[task] > 1] or list(tasks)
    likeness = np.concatenate(
        [
            _likeness(seen.directions[seen.video == video], directions, seen.video[picked] != video)
            for video in judges
        ]
    )
    kinds = [likeness, likeness[seen.at_boundary[np.isin(seen.video, judges)]]]
    scale = float(np.sqrt(np.square(dataset.require("train").spread(256).start).mean()))
    noise = torch.tensor(scale * stream.standard_normal((_NOISE_DRAWS, dataset.observation_dim)))
    of_noise = _likeness(embedding(noise.float())[1], directions, np.ones(len(picked), bool))

    low, high = np.percentile(seen.log_sizes.numpy(), (1, 99)).tolist()
    margin = _SIZE_MARGIN + _SIZE_MARGIN_OF_FEW / len(judges)
    return Familiar(
        directions,
        _min_likeness(kinds, of_noise, len(judges)),
        (round(low - margin, 5), round(high + margin, 5)),
    )


class _Seen(NamedTuple):
    """Training observations: those at the steps' boundaries, and those of any other second."""

    directions: Tensor  # (N, 2, D)
    log_sizes: Tensor  # (N, 1)
    video: Ints
    at_boundary: NDArray[np.bool_]


def _observe(
    dataset: Dataset, embedding: Embedding, footage: Ints, stream: np.random.RandomState
) -> _Seen:
    chosen = set(stream.permutation(np.unique(footage))[:_MAX_VIDEOS].tolist())
    each, parts = max(1, _MAX_OBSERVATIONS // sum(first in chosen for first in footage) // 2), []
    for index, video in zip(footage, dataset.read_videos("train"), strict=True):
        if index in chosen:
            last = len(video.features) - OBSERVATION_SECONDS
            boundaries = np.concatenate(boundary_rows(video, dataset.window)).clip(0, last)
            rows = np.union1d(*(stream.permutation(of)[:each] for of in (boundaries, last + 1)))
            embedded = embedding(torch.tensor(observe(video.features, rows)).float())
            parts.append((*embedded[1:], np.full(len(rows), index), np.isin(rows, boundaries)))
    directions, sizes, videos, flags = zip(*parts, strict=True)
    return _Seen(torch.cat(directions), torch.cat(sizes), *map(np.concatenate, (videos, flags)))


def _likeness(seen: Tensor, directions: Tensor, usable: NDArray[np.bool_]) -> Floats:
    """Cosines (N, 2) to the nearest usable direction. With none, the median of all."""
    cosines = (seen.transpose(0, 1) @ directions).numpy()
    likeness = cosines[..., usable].max(axis=2) if usable.any() else np.median(cosines, axis=2)
    return np.asarray(likeness.T)


def _min_likeness(kinds: list[Floats], of_noise: Floats, videos: int) -> tuple[float, float]:
    """Below nearly all held-out cosines of each kind, and above noise if that costs little."""
    rare, unusual, usual = np.min([np.percentile(k, _PERCENTILES, axis=0) for k in kinds], axis=0)
    # The constant keeps rounding from deciding, where all observations point the same way.
    limits = rare - _MARGINS * (usual - rare) - _MARGINS_OF_FEW / videos - 1e-4
    centred, plain = np.minimum(limits, _STRICTEST)
    plain = max(plain, min(np.percentile(of_noise[:, 1], 99), unusual[1] - 1e-4), _LEAST_PLAIN)
    chance = np.percentile(np.where(of_noise[:, 1] >= plain, of_noise[:, 0], -1), 99)
    return round(float(max(centred, min(chance, unusual[0] - 1e-4))), 5), round(float(plain), 5)

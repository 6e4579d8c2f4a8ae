"""The queries on which export judges agreement. They must be as hard as those of new videos.

A model is sure of its training queries, and keeps their plans through changes that upset others.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from mtid.checkpoint import STORED_QUERIES, Checkpoint
from mtid.data.windows import Windows
from mtid.evaluation.matching import load_for_model
from mtid.models.base import PlannerModel
from mtid_runtime.bundle.manifest import QueryCounts
from mtid_runtime.core.arrays import Floats
from mtid_runtime.errors import InputError
from mtid_runtime.sampling.noise import seeded_noise

MIN_PLANS = 256
_QUERIES, _QUERIES_IF_LARGE, _LARGE_WEIGHTS = 512, 256, 50_000_000
_ENOUGH_VALIDATION = 128  # for a standard error under three points at 90%
_FAST_QUERIES = 1024  # for a standard error under half a point at 98%
_OTHER_VIDEO = 1 / 8  # of the list of training queries


@dataclass(frozen=True)
class Queries:
    start: Floats  # (queries, O)
    goal: Floats
    noise: Floats  # (queries, draws, T, A)

    @classmethod
    def with_noise(
        cls, start: Floats, goal: Floats, model: PlannerModel, first_seed: int = 0
    ) -> "Queries":
        """Give every query its own noise, in enough draws for `MIN_PLANS` plans."""
        shape = (math.ceil(MIN_PLANS / len(start)), model.problem.horizon, len(model.problem.steps))
        seeds = range(first_seed, first_seed + len(start))
        return cls(start, goal, np.stack([seeded_noise(seed, *shape) for seed in seeds]))

    def first(self, count: int) -> "Queries":
        return Queries(self.start[:count], self.goal[:count], self.noise[:count])


@dataclass(frozen=True)
class SearchQueries:
    """The three sets of `--fast`, which share no query."""

    fit: Queries  # give the means and directions that stand in for what is cut
    search: Queries  # choose among the candidates
    judge: Queries  # pass or fail the one that was chosen
    searched_on: QueryCounts
    judged_on: QueryCounts


def queries_like_unseen(
    checkpoint: Checkpoint, data: str | Path | None = None
) -> tuple[Queries, QueryCounts]:
    """Validation windows if there are any, and perturbed training windows if those are too few.

    Each kind comes from `data` if it has some, else from the checkpoint. A checkpoint with neither
    gets noise at the features' scale. No test video is read.
    """
    model = checkpoint.model
    large = sum(weight.numel() for weight in model.parameters()) > _LARGE_WEIGHTS
    count = _QUERIES_IF_LARGE if large else _QUERIES
    training, ends = _sources(checkpoint, data, count)
    if len(ends) >= _ENOUGH_VALIDATION:
        counts = QueryCounts(validation=len(ends))
    elif len(training):
        extra = (MIN_PLANS if len(ends) else count) - len(ends)
        counts = QueryCounts(validation=len(ends), perturbed_training=extra)
        ends = np.concatenate([ends, perturbed(training, extra)])
    else:
        counts = QueryCounts(random=MIN_PLANS)
        normal = np.random.RandomState(0).standard_normal((MIN_PLANS, *training.shape[1:]))
        ends = ((model.problem.feature_rms or 1.0) * normal).astype(np.float32)
    return Queries.with_noise(ends[:, 0], ends[:, 1], model), counts


def queries_for_search(checkpoint: Checkpoint, data: str | Path | None = None) -> SearchQueries:
    """Like `queries_like_unseen`, but enough to resolve a budget of a few percent.

    Perturbed queries lie in the span of their sources. So the fit and the search have different
    sources, or a cut could keep that span alone, and lose the plans of every real video unnoticed.
    """
    model, count = checkpoint.model, _FAST_QUERIES
    training, validation = _sources(checkpoint, data, 2 * count)
    if len(training) < 2:
        raise InputError("--fast needs real queries, and this checkpoint stores none. Add --data.")

    def like_unseen(real: Floats, sources: Floats, seed: int) -> tuple[Queries, QueryCounts]:
        extra = count - len(real)
        ends = np.concatenate([real, perturbed(_spread(sources, max(extra, 2)), extra, seed)])
        counts = QueryCounts(validation=len(real), perturbed_training=extra)
        return Queries.with_noise(ends[:, 0], ends[:, 1], model, seed * count), counts

    search, searched_on = like_unseen(validation[0::2], training[1::2], seed=1)
    judge, judged_on = like_unseen(validation[1::2], training, seed=2)
    ends = _in_every_direction(training[0::2], training[1::2], count)
    fit = Queries.with_noise(ends[:, 0], ends[:, 1], model, 3 * count)
    return SearchQueries(fit, search, judge, searched_on, judged_on)


def _in_every_direction(training: Floats, others: Floats, count: int) -> Floats:
    """Plain and perturbed queries, which leave the span of `training` as far as `others` do."""
    mean, stream = training.mean(axis=0), np.random.RandomState(4)
    span, new = (
        (part - mean).reshape(len(part), -1).astype(np.float64) for part in (training, others)
    )
    within = np.linalg.lstsq(span.T, new.T, rcond=1e-6)[0].T @ span
    outside = float(np.square(new - within).sum() / max(np.square(new).sum(), 1e-30))
    plain = _spread(training, count // 4)
    moved = perturbed(training, count - len(plain), seed=3) - mean
    noise = training.std(axis=0) * stream.standard_normal(moved.shape)
    mixed = mean + math.sqrt(max(1 - outside, 0)) * moved + math.sqrt(outside) * noise
    return stream.permutation(np.concatenate([plain, mixed], dtype=np.float32))


def perturbed(training: Floats, count: int, seed: int = 0) -> Floats:
    """`count` queries from (queries, 2, O), each as like its source as another video would be.

    The rest is noise with the queries' own covariance, which moves them where other videos lie and
    keeps their mean and spread. A trained model all but ignores independent noise on each value.
    """
    mean = training.mean(axis=0)
    centred, kept = training - mean, _likeness(training)
    blend = np.random.RandomState(seed).standard_normal((count, len(training))).astype(np.float32)
    noise = np.tensordot(blend, centred, 1) / math.sqrt(len(training))
    own = centred[np.arange(count) % len(training)]
    result: Floats = mean + kept * own + math.sqrt(1 - kept**2) * noise
    return result


def _likeness(training: Floats) -> float:
    """The mean cosine between an observation and the nearest one of another video.

    Checkpoints store queries in their videos' order but name no video, so those far apart in the
    list stand for different videos.
    """
    sample = _spread(training, STORED_QUERIES)
    rows = (sample - sample.mean(axis=(0, 1))).reshape(2 * len(sample), -1)
    unit = functional.normalize(torch.from_numpy(rows)).numpy()
    place = np.arange(len(rows)) // 2
    apart = np.abs(place[:, None] - place) >= _OTHER_VIDEO * len(sample)
    return float(np.clip(apart * (unit @ unit.T), 0, 1).max(axis=1).mean())


def _spread(queries: Floats, count: int) -> Floats:
    """At most `count`, evenly spaced."""
    rows = np.linspace(0, len(queries) - 1, min(count, len(queries))).astype(int)
    return queries.take(rows, axis=0)


def _sources(checkpoint: Checkpoint, data: str | Path | None, count: int) -> tuple[Floats, Floats]:
    """At most `count` training and validation queries, each (queries, 2, O)."""
    training = checkpoint.queries.numpy()
    validation = training[:0] if checkpoint.validation is None else checkpoint.validation.numpy()
    if data is not None:
        training, unseen = _read(data, checkpoint.model, count)
        validation = unseen if len(unseen) else validation
    return training, _spread(validation, count)


def _read(data: str | Path, model: PlannerModel, count: int) -> tuple[Floats, Floats]:
    def ends(windows: Windows) -> Floats:
        sample = windows.spread(count)
        return np.stack([sample.start, sample.goal], axis=1)

    dataset = load_for_model(data, model.problem, model.config.data, ["train", "val"])
    validation, dataset = dataset.windows["val"], dataset.knowing(model.sketches)
    # The split may have changed since training.
    seen = {*dataset.videos_among("val", model.trained_on or ()), *dataset.copies_across("val")}
    unseen = [name not in seen for name in dataset.videos]
    rows = np.flatnonzero(np.array(unseen)[validation.video])
    return ends(dataset.require("train")), ends(validation.take(rows))


def describe_queries(counts: QueryCounts) -> str:
    kinds = {
        "windows of validation videos": counts.validation,
        "training windows, perturbed to be as hard as those of new videos": (
            counts.perturbed_training
        ),
        "random queries, since the checkpoint stores none; --data gives real ones": counts.random,
    }
    return " and ".join(f"{count} {kind}" for kind, count in kinds.items() if count)

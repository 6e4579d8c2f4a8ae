"""Read a dataset as a trained model sees it."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from mtid.config import DataConfig
from mtid.data.catalog import Split
from mtid.data.dataset import Dataset, load_dataset
from mtid.problem import Problem
from mtid_runtime.arrays import Ints
from mtid_runtime.errors import DataError


def load_for_model(
    data: str | Path, problem: Problem, config: DataConfig, splits: Collection[Split]
) -> Dataset:
    """The dataset's windows at the model's horizon, with the model's task and step ids."""
    dataset = load_dataset(data, problem.horizon, config, splits)
    catalog = dataset.catalog
    if dataset.observation_dim != problem.observation_dim:
        raise DataError(
            f"{data} gives observations of {dataset.observation_dim} values, and the model takes "
            f"{problem.observation_dim}. Use the features that it was trained on."
        )
    if catalog.encoder and problem.encoder and not catalog.encoder.same_features(problem.encoder):
        raise DataError(
            f"The features in {data} come from another encoder or preprocessing than the model's "
            f"({problem.encoder.source}). Extract them again with that one."
        )
    tasks = _ids(data, "task", catalog.tasks, problem.tasks)
    steps = _ids(data, "step", catalog.steps, problem.steps)
    windows = {
        split: dataclasses.replace(part, task=tasks[part.task], steps=steps[part.steps])
        for split, part in dataset.windows.items()
    }
    return dataclasses.replace(dataset, windows=windows)


def _ids(data: str | Path, kind: str, found: Sequence[str], known: Sequence[str]) -> Ints:
    if found == known:  # the benchmarks' names need not be unique
        return np.arange(len(known))
    if unknown := [name for name in found if name not in known]:
        raise DataError(
            f"{data} has {kind}s that the model does not know: {', '.join(map(repr, unknown[:5]))}"
            f"{' and more' if unknown[5:] else ''}. Use its own dataset, or train on this one."
        )
    return np.array([known.index(name) for name in found])

"""Read a dataset as a trained model sees it, and check that its test videos are new to it."""

import dataclasses
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from mtid.config import DataConfig, WindowSetting
from mtid.data.dataset import Dataset, load_dataset
from mtid.data.layouts import DataSource, read_catalog
from mtid.labels.reader import ONLY_TASK, Split
from mtid.labels.spellings import name_key
from mtid.models.base import UNRECORDED, PlannerModel
from mtid.problem import Problem
from mtid_runtime.core.arrays import Ints
from mtid_runtime.errors import DataError, InputError, MtidWarning


def load_for_model(
    data: DataSource, problem: Problem, config: DataConfig, splits: Collection[Split]
) -> Dataset:
    """The dataset at the model's horizon. Its windows and videos have the model's ids."""
    catalog = read_catalog(data, config)
    if problem.tasks == (ONLY_TASK,):  # it was trained with no tasks, and so was its split drawn
        videos = [dataclasses.replace(video, task=0) for video in catalog.videos]
        catalog = dataclasses.replace(catalog, tasks=problem.tasks, task_steps=None, videos=videos)
    dataset, root = load_dataset(catalog, problem.horizon, config, splits), catalog.root
    if dataset.observation_dim != problem.observation_dim:
        raise DataError(
            f"{root} gives observations of {dataset.observation_dim} values, and the model takes "
            f"{problem.observation_dim}. Use the features that it was trained on."
        )
    if catalog.encoder and problem.encoder and not catalog.encoder.same_features(problem.encoder):
        raise DataError(
            f"The features in {root} come from another encoder or preprocessing than the model's "
            f"({problem.encoder.source}). Extract them again with that one."
        )
    tasks = _ids(root, "task", catalog.tasks, problem.tasks)
    steps = _ids(root, "step", catalog.steps, problem.steps)
    return dataset.renumbered(tasks, steps)


def check_unseen(
    model: PlannerModel, dataset: Dataset, checkpoint: str | Path, allow: bool = False
) -> int | None:
    """Refuse test videos that the model was trained on or, with `allow`, warn of them.

    Near copies count, and so do copies of the dataset's other splits, where those were read.
    Returns how many there are, or None if none is known and the model's record is incomplete.
    """
    test, trained_on = dataset.usable["test"], set(model.trained_on or [UNRECORDED])
    dataset = dataset.knowing(model.sketches)
    if seen := dataset.videos_among("test", trained_on):
        leak: str | None = (
            f"{checkpoint} was trained on {len(seen)} of the {len(test)} test videos, or on near "
            f"copies of them ({_some(seen)}; {dataset.split_source}), so its scores would be too "
            "high. Test on videos that it has not seen, which a split column in steps.csv keeps "
            "apart as videos are added."
        )
    else:
        leak = dataset.describe_copies_across("test")
    if leak and not allow:
        raise DataError(f"{leak} To score them all the same, pass --allow-trained-videos.")
    if leak:
        warnings.warn(leak, MtidWarning, stacklevel=2)
    elif UNRECORDED in trained_on:
        whose = (
            "the videos of the checkpoint that it began from"
            if trained_on - {UNRECORDED}
            else "its training videos"
        )
        warnings.warn(
            f"{checkpoint} has no record of {whose}, so it cannot be checked that the test videos "
            "are new to it. Keep the split that it was trained with.",
            MtidWarning,
            stacklevel=2,
        )
        return None
    return len({*seen, *dataset.copies_across("test")})


def check_comparable(
    other: PlannerModel, name: str, problem: Problem, window: WindowSetting, checkpoint: str | Path
) -> None:
    """Refuse a model that cannot plan the windows that were cut for `checkpoint`'s problem."""
    theirs = other.problem
    settings = {
        "window": (other.config.data.window, window),
        "horizon": (theirs.horizon, problem.horizon),
        "observation size": (theirs.observation_dim, problem.observation_dim),
    }
    differences = [f"its {key} is {a}, not {b}" for key, (a, b) in settings.items() if a != b]
    if theirs.encoder and problem.encoder and not theirs.encoder.same_features(problem.encoder):
        differences.append(f"it has another encoder or preprocessing ({theirs.encoder.source})")
    names = {"tasks": (theirs.tasks, problem.tasks), "steps": (theirs.steps, problem.steps)}
    for kind, (a, b) in names.items():
        if apart := sorted(set(a) ^ set(b)):
            differences.append(f"only one of the two has the {kind} {_some(apart)}")
        elif a != b:
            differences.append(f"its {kind} are numbered in another order")
    if differences:
        raise InputError(
            f"{name} cannot be scored on the same windows as {checkpoint}: "
            f"{'; '.join(differences)}. Evaluate each on its own."
        )


def _ids(data: str | Path, kind: str, found: Sequence[str], known: Sequence[str]) -> Ints:
    if found == known:  # the benchmarks' names need not be unique
        return np.arange(len(known))
    ids = {name: index for index, name in reversed(list(enumerate(known)))}
    spellings = Counter(map(name_key, known))
    respelt = {name_key(name): ids[name] for name in known if spellings[name_key(name)] == 1}
    ids = {name: respelt[name_key(name)] for name in found if name_key(name) in respelt} | ids
    if unknown := [name for name in found if name not in ids]:
        raise DataError(
            f"{data} has {kind}s that the model does not know: {_some(unknown)}. Use its own "
            "dataset, or train on this one."
        )
    return np.array([ids[name] for name in found])


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (" and more" if names[5:] else "")

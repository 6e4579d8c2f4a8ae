"""What was planned for each test window, and its CSV file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mtid.data.dataset import Dataset
from mtid.data.windows import Windows
from mtid.labels.tables import csv_bytes
from mtid.problem import Problem
from mtid_runtime.bundle.knowledge import Knowledge
from mtid_runtime.bundle.task_graph import TaskGraph
from mtid_runtime.core.arrays import Array, Floats, Ints
from mtid_runtime.core.atomic import check_output, starts_with, write_bytes
from mtid_runtime.errors import InputError

_FIRST_COLUMNS = ["video", "start", "end", "true_task", "predicted_task"]


class Plans(NamedTuple):
    steps: Ints  # (windows, T)
    tasks: Ints | None  # (windows,); None for a model without tasks


class Routes(NamedTuple):
    """The guide's routes of T steps."""

    plans: Plans
    confidence: Floats  # (windows,), from 0 to 1
    familiar: Array  # (windows,) of bool


@dataclass(frozen=True)
class Predictions:
    """Ids are the model's. `plans` is `routes.plans` for a guide that was trained alone."""

    dataset: Dataset
    problem: Problem
    plans: Plans
    routes: Routes | None
    knowledge: Knowledge | None  # the guide's
    judges: Mapping[int, TaskGraph] = field(default_factory=dict)  # the graphs of `--tasks`

    @property
    def test(self) -> Windows:
        return self.dataset.windows["test"]

    def right(self, plans: Plans) -> Array:
        """Whether each window's whole plan is right."""
        return np.asarray((plans.steps == self.test.steps).all(axis=1))


def check_predictions_output(path: Path) -> None:
    if path.suffix.lower() != ".csv":
        raise InputError(f"--predictions {path}: the name must end in .csv.")
    header = ",".join(_FIRST_COLUMNS).encode()
    check_output(path, starts_with(header, within=3), "a file of predictions")


def write_predictions(predictions: Predictions, path: Path) -> None:
    """One row for each window. The guide's columns are there if the checkpoint has a guide."""
    check_predictions_output(path)
    test, problem, routes = predictions.test, predictions.problem, predictions.routes

    def tasks(ids: Ints | None) -> list[str]:
        return [""] * len(test) if ids is None else [problem.tasks[i] for i in ids]

    def steps(prefix: str, ids: Ints) -> dict[str, list[str]]:
        return {
            f"{prefix}_step_{position}": [problem.steps[i] for i in column]
            for position, column in enumerate(ids.T, 1)
        }

    videos = [predictions.dataset.videos[i] for i in test.video]
    first = [videos, *test.seconds.T.tolist(), tasks(test.task), tasks(predictions.plans.tasks)]
    columns = dict(zip(_FIRST_COLUMNS, first, strict=True))
    columns |= steps("true", test.steps) | steps("predicted", predictions.plans.steps)
    columns["right"] = predictions.right(predictions.plans).astype(int).tolist()
    if routes is not None:
        columns["guide_task"] = tasks(routes.plans.tasks)
        columns |= steps("guide", routes.plans.steps)
        columns["guide_right"] = predictions.right(routes.plans).astype(int).tolist()
        columns["guide_confidence"] = [round(value, 4) for value in routes.confidence.tolist()]
        columns["guide_familiar"] = routes.familiar.astype(int).tolist()
    write_bytes(path, csv_bytes([list(columns), *zip(*columns.values(), strict=True)]))

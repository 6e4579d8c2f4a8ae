"""What a model plans over: everything that it takes from its dataset."""

from dataclasses import dataclass, replace

import numpy as np

from mtid.data.dataset import Dataset
from mtid_runtime.bundle.encoder import EncoderSpec
from mtid_runtime.core.records import Record
from mtid_runtime.core.vocabulary import check_sizes


@dataclass(frozen=True)
class Problem(Record):
    """`task_mask` lists each task's step ids; `feature_rms` is None if the scale is unknown."""

    horizon: int
    observation_dim: int
    tasks: tuple[str, ...]
    steps: tuple[str, ...]
    task_mask: tuple[tuple[int, ...], ...]
    feature_rms: float | None = None
    encoder: EncoderSpec | None = None

    def __post_init__(self) -> None:
        check_sizes(self.horizon, self.observation_dim, self.tasks, self.steps, self.task_mask)

    @classmethod
    def of(cls, dataset: Dataset) -> "Problem":
        train, catalog = dataset.require("train"), dataset.catalog
        squares = sum(np.einsum("ij,ij", x, x, dtype=np.float64) for x in (train.start, train.goal))
        encoder, shapes = catalog.encoder, [video.aspects for video in dataset.usable["train"]]
        if encoder is not None and all(shapes):  # a video of unknown shape could have any
            encoder = replace(encoder, aspects=tuple(sorted(set().union(*shapes))))
        return cls(
            horizon=train.steps.shape[1],
            observation_dim=dataset.observation_dim,
            tasks=catalog.tasks,
            steps=catalog.steps,
            task_mask=dataset.task_steps(),
            feature_rms=float(np.sqrt(squares / (2 * train.start.size))),
            encoder=encoder,
        )

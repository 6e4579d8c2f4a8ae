"""Embed the observations at each step boundary of the training videos."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mtid.config import GuideConfig, WindowSetting
from mtid.data.catalog import Step
from mtid.data.dataset import Dataset, LabelledVideo
from mtid.data.windows import OFFSETS, observe
from mtid.guide.model import Embedding
from mtid_runtime.core.arrays import Floats, Ints
from mtid_runtime.core.observations import OBSERVATION_SECONDS

_WHITENING = 0.25  # 0 keeps the components' variances, and 1 makes them equal
_COPIES = 4  # of each boundary, the unshifted one included
_MAX_EXAMPLES = 40_000  # with more, there are fewer copies
_MAX_SAMPLE = 4096  # windows for the principal components


@dataclass(frozen=True)
class Examples:
    """One video of n steps. Along the first axis, the unshifted copy comes first."""

    task: int
    labels: list[Step]
    starts: Tensor  # (copies, n + 1, 2D), before each step and after the last
    goals: Tensor  # (copies, n, 2D), at the end of each step

    @cached_property
    def steps(self) -> tuple[int, ...]:
        return tuple(step.id for step in self.labels)

    @property
    def unshifted(self) -> Tensor:
        return torch.cat([self.starts[0], self.goals[0]])


def fit_embedding(dataset: Dataset, components: int) -> Embedding:
    windows = dataset.require("train").spread(_MAX_SAMPLE)
    ends = torch.from_numpy(np.concatenate([windows.start, windows.goal]))
    rows = ends.reshape(len(ends), OBSERVATION_SECONDS, -1).mean(dim=1).double()
    centred = rows - rows.mean(dim=0)
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(rows))
    variances, axes = variances.flip(0)[:components].clamp(min=0), axes.flip(1)[:, :components]
    if 1 < components < len(axes):  # the last axis gives way, so that they also express the mean
        axes = torch.linalg.qr(torch.cat([axes[:, :-1], rows.mean(dim=0)[:, None]], dim=1))[0]
    typical = variances.mean() + 1e-30
    scales = (variances / typical + 0.05) ** (-_WHITENING / 2) / typical.sqrt().clamp(min=1e-6)
    return Embedding(rows.mean(dim=0).float(), axes.float().contiguous(), scales.float())


def read_examples(dataset: Dataset, embedding: Embedding, config: GuideConfig) -> list[Examples]:
    windows = dataset.require("train")
    boundaries = len(windows) + windows.steps.shape[1] * len(dataset.usable["train"])
    copies = min(_COPIES, max(1, _MAX_EXAMPLES // boundaries)) if config.shift else 1
    shares = config.shift * np.linspace(0, 1, copies)[:, None] ** 1.5
    examples = []
    for video in dataset.read_videos("train"):
        first, last = boundary_rows(video, dataset.window)
        spare = [max(0, step.end - step.start - OBSERVATION_SECONDS) for step in video.steps]
        shifts = np.round(shares * spare).astype(int)
        # A start that precedes its step moves away from it, and any other moves into it.
        forward = np.pad(shifts, ((0, 0), (0, 1)))
        if OFFSETS[dataset.window][0] <= -OBSERVATION_SECONDS:
            forward = -np.pad(shifts, ((0, 0), (1, 0)))
        rows = np.concatenate([first + forward, last - shifts], axis=1)
        embedded = embedding(_observations(video.features, rows.ravel()))[0].reshape(
            *rows.shape, -1
        )
        parts = embedded[:, : len(first)], embedded[:, len(first) :]
        examples.append(Examples(video.task, video.steps, *parts))
    return examples


def boundary_rows(video: LabelledVideo, window: WindowSetting) -> tuple[Ints, Ints]:
    """First rows of the start before each step and after the last, and of each step's goal."""
    ends = [math.ceil(step.end) for step in video.steps]
    starts = [*(math.floor(step.start) for step in video.steps), ends[-1]]
    start_offset, goal_offset = OFFSETS[window]
    return np.array(starts) + start_offset, np.minimum(ends, len(video.features) - 1) + goal_offset


def _observations(features: Floats, first_rows: Ints) -> Tensor:
    return torch.tensor(observe(features, first_rows), dtype=torch.float32)

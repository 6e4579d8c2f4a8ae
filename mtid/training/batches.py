"""The batch of each update, as a function of the update's number, so that resuming is exact."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mtid.config import StageConfig
from mtid.data.catalog import Step
from mtid.data.dataset import Dataset
from mtid.data.windows import Windows, cut_windows
from mtid.models.base import Batch, PlannerModel
from mtid.training.processes import Process
from mtid_runtime.core.observations import OBSERVATION_SECONDS


def derived_seed(*parts: int) -> int:
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1, np.uint64)[0] >> 1)


def shifted_windows(dataset: Dataset, horizon: int, share: float) -> list[Windows]:
    """The training windows again, with their ends moved by up to `share` of a step's spare time.

    An observation moves further into the step that it shows.
    """
    parts = []
    for video in dataset.read_videos("train") if share else ():
        spare = [max(0, step.end - step.start - OBSERVATION_SECONDS) for step in video.steps]
        later = [0, *(-s for s in spare[:-1])] if dataset.window == "before" else spare
        for part in np.linspace(0, share, 4)[1:] if len(spare) >= horizon else ():
            moves = zip(video.steps, later, spare, strict=True)
            steps = [Step(s.id, s.start + part * a, s.end - part * b) for s, a, b in moves]
            parts.append(cut_windows(video.features, steps, horizon, dataset.window, video.task, 0))
    return parts


class Batches:
    def __init__(
        self, windows: list[Windows], model: PlannerModel, process: Process, seed: int
    ) -> None:
        parts = ([getattr(part, name) for part in windows] for name in Batch._fields)
        columns = (np.concatenate(part) if part[1:] else part[0] for part in parts)
        self._all = Batch(*(torch.from_numpy(column).to(process.device) for column in columns))
        self._scaler, self._process, self._seed = model.scaler, process, seed
        self._epoch, self._order = -1, torch.empty(0)

    def get(self, update: int, config: StageConfig) -> Batch:
        """This process's share of an update's batch. Also seeds the rest of that update."""
        process = self._process
        share = max(1, min(config.batch_size, len(self._all.task)) // process.world_size)
        first = (update * process.world_size + process.rank) * share
        rows = self._rows(first, first + share)
        torch.manual_seed(derived_seed(self._seed, update, process.rank))

        def observe(column: Tensor) -> Tensor:
            x = self._scaler(column[rows])
            if config.observation_noise:
                x = x + config.observation_noise * torch.randn_like(x)
            return functional.dropout(x, config.observation_dropout)

        start, goal, steps, task = self._all
        return Batch(observe(start), observe(goal), steps[rows], task[rows])

    def _rows(self, first: int, end: int) -> Tensor:
        """A stretch of the endless sequence of shuffled epochs."""
        count, parts = len(self._all.task), []
        for epoch in range(first // count, (end - 1) // count + 1):
            if epoch != self._epoch:
                generator = torch.Generator().manual_seed(derived_seed(self._seed, epoch))
                self._order = torch.randperm(count, generator=generator).to(self._process.device)
                self._epoch = epoch
            parts.append(self._order[max(0, first - epoch * count) : end - epoch * count])
        return torch.cat(parts)

"""What every planner has, and what it declares for training and export."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from mtid.config import Config
from mtid.data.windows import Windows
from mtid.guide.model import Guide
from mtid.problem import Problem
from mtid_runtime.bundle.manifest import GraphName, Schedule
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.observations import as_noise, as_queries, warn_if_off_scale
from mtid_runtime.core.vocabulary import task_id
from mtid_runtime.errors import InputError, PlanningError
from mtid_runtime.sampling.noise import seeded_noise

DDIM_STEPS = 10
ROWS_PER_PASS = 256
UNRECORDED = "?"  # in `trained_on`, for the videos of a checkpoint that had no record
Graphs = dict[GraphName, Callable[..., Any]]


class PlanOutput(NamedTuple):
    task_logits: Tensor | None  # (B, C); None for a model without tasks
    scores: Tensor  # (B, T, A) from `plan`, (B, samples, T, A) from `sample`
    steps: Tensor  # ids, in the shape of `scores` less its last axis


def best_steps(scores: Tensor, allowed: Sequence[int] = ()) -> Tensor:
    """PyTorch's one way from scores to step ids, among any `allowed`. The runtime has its own."""
    if not allowed:
        return scores.argmax(dim=-1)
    ids = torch.tensor(sorted(allowed), device=scores.device)
    return ids[scores[..., ids].argmax(dim=-1)]


class Batch(NamedTuple):
    start: Tensor  # (B, O), scaled
    goal: Tensor  # (B, O), scaled
    steps: Tensor  # (B, T)
    task: Tensor  # (B,)


class Objective(NamedTuple):
    """A training stage. `network` is the child of the model that it trains."""

    name: str
    network: nn.Module
    loss: Callable[[Batch], Tensor]
    section: str = "train"  # of its settings


class FeatureScaler(nn.Module):
    """The identity until it is fitted."""

    mean: Tensor
    std: Tensor

    def __init__(self, observation_dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(observation_dim))
        self.register_buffer("std", torch.ones(()))

    def fit(self, windows: Windows) -> None:
        """One deviation for all columns, so that a nearly constant one is not blown up."""
        parts = (windows.start, windows.goal)
        mean = np.mean([part.mean(0, dtype=np.float64) for part in parts], axis=0)
        blocks = (block for part in parts for block in np.array_split(part, len(part) // 256 + 1))
        variance = sum(np.square(block - mean).sum() for block in blocks) / (2 * parts[0].size)
        self.mean.copy_(torch.from_numpy(mean))
        self.std.fill_(float(variance) ** 0.5 or 1.0)

    def forward(self, observation: Tensor) -> Tensor:
        return (observation - self.mean) / self.std


class PlannerModel(nn.Module, ABC):
    """A subclass gives `objectives` and `_sample`. One that plans in one pass needs no more."""

    trained_on: tuple[str, ...] | None = None  # fingerprints of videos, where they were recorded
    sketches: Mapping[str, Floats] = MappingProxyType({})  # of those, to tell their near copies
    guide: Guide | None = None

    def __init__(self, config: Config, problem: Problem) -> None:
        super().__init__()
        self.config, self.problem = config, problem
        self.scaler = FeatureScaler(problem.observation_dim)

    def attach(
        self,
        guide: Guide | None,
        trained_on: tuple[str, ...] | None,
        sketches: Mapping[str, Floats] | None = None,
    ) -> None:
        """The guide travels with the model, but is none of its weights and stays on the CPU."""
        vars(self).update(guide=guide, trained_on=trained_on, sketches=dict(sketches or {}))
        if guide is not None:
            guide.feature_rms = self.problem.feature_rms

    @property
    def device(self) -> torch.device:
        return self.scaler.mean.device

    @property
    def tasks(self) -> tuple[str, ...]:
        """The tasks that the model tells apart. Such a model has a `classifier` graph."""
        return ()

    @abstractmethod
    def objectives(self) -> list[Objective]:
        """The training stages, in order."""

    @abstractmethod
    def _sample(
        self, start: Tensor, goal: Tensor, noise: Tensor, task: int | None, ddim_steps: int
    ) -> PlanOutput:
        """Plan from scaled observations (B, O) and noise (B, samples, T, A).

        With a `task`, the steps must be among those of `problem.task_mask[task]`.
        """

    def graphs(self) -> Graphs:
        """The functions to export, in run order, with the inputs and outputs of docs/formats.md.

        `denoise` also takes what the function before it returns. Export moves into that one
        whatever else does not change from step to step.
        """

        def planner(start: Tensor, goal: Tensor) -> Tensor:
            shape = (start.shape[0], 1, self.problem.horizon, len(self.problem.steps))
            ends = (self.scaler(start), self.scaler(goal))
            return self._sample(*ends, start.new_zeros(shape), None, 1).scores[:, 0]

        return {"planner": planner}

    def schedule(self, ddim_steps: int) -> Schedule | None:
        """What the runtime needs to call a `denoise` graph."""
        return None

    def scopes(self) -> dict[str, list[nn.Module]]:
        """Modules that low precision spares: those of `keep_fp32` always, then others in turn."""
        return {"keep_fp32": [self.scaler]}

    def named_axes(self) -> dict[str, tuple[int, tuple[str, ...]]]:
        """For fine-tuning: the weights with an axis of `tasks`, `steps` and `observation` parts."""
        return {}

    def sub_chain_steps(self, start: ArrayLike, goal: ArrayLike) -> Tensor | None:
        """Step ids (B, T − 2, 3) of the sub-chains (a_1, a_t, a_T), if the model decodes those."""
        return None

    def plan(
        self,
        starts: Tensor | ArrayLike,
        goals: Tensor | ArrayLike,
        noise: Tensor | ArrayLike | None = None,
        *,
        seed: int = 0,
        task: str | None = None,
        ddim_steps: int = DDIM_STEPS,
    ) -> PlanOutput:
        """One plan per query, from unscaled observations (B, O) and unmasked noise (B, T, A)."""
        out = self.sample(starts, goals, noise, seed=seed, task=task, ddim_steps=ddim_steps)
        return PlanOutput(out.task_logits, out.scores[:, 0], out.steps[:, 0])

    @torch.no_grad()
    def sample(
        self,
        starts: Tensor | ArrayLike,
        goals: Tensor | ArrayLike,
        noise: Tensor | ArrayLike | None = None,
        *,
        samples: int = 1,
        seed: int = 0,
        task: str | None = None,
        ddim_steps: int = DDIM_STEPS,
    ) -> PlanOutput:
        """Several plans per query. `noise` is (B, samples, T, A), or (samples, T, A) for all."""
        problem = self.problem
        shape = (samples, problem.horizon, len(problem.steps))
        start, goal = as_queries(_on_host(starts), _on_host(goals), problem.observation_dim)
        if not len(start):
            raise InputError("starts is empty; give at least one query.")
        warn_if_off_scale(start, problem.feature_rms, "the start")
        warn_if_off_scale(goal, problem.feature_rms, "the goal")
        draws = seeded_noise(seed, *shape) if noise is None else _on_host(noise)
        every_noise = torch.tensor(as_noise(draws, len(start), *shape), device=self.device)
        every_noise = every_noise.expand(len(start), *shape)
        given = None if task is None else task_id(self.tasks, task)

        parts, size = [], max(1, ROWS_PER_PASS // samples)
        for first in range(0, len(start), size):
            rows = slice(first, first + size)
            ends = (self.scaler(torch.tensor(x[rows], device=self.device)) for x in (start, goal))
            parts.append(self._sample(next(ends), next(ends), every_noise[rows], given, ddim_steps))
        scores = torch.cat([part.scores for part in parts])
        if not scores.isfinite().all():
            raise PlanningError(
                "The model's scores are not finite, so there is no plan. Check the features' "
                "scale, and that training did not diverge."
            )
        logits = [part.task_logits for part in parts if part.task_logits is not None]
        steps = torch.cat([part.steps for part in parts])
        return PlanOutput(torch.cat(logits) if logits else None, scores, steps)


def _on_host(values: Tensor | ArrayLike) -> ArrayLike:
    return values.detach().float().cpu().numpy() if isinstance(values, Tensor) else values

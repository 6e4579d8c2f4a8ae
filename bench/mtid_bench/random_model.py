"""Checkpoints with seeded random weights, for timing and parity where no trained one is at hand."""

from collections.abc import Mapping

import torch

from mtid.checkpoint import STORED_QUERIES, Checkpoint
from mtid.config import Config
from mtid.models.build import build_model
from mtid.models.registry import preset_config
from mtid.problem import Problem
from mtid_runtime.core.limits import check_horizon

_CROSSTASK = {"tasks": 18, "steps": 105, "observation_dim": 1536}


def numbered_problem(
    horizon: int, tasks: int, steps: int, observation_dim: int, feature_rms: float = 1.0
) -> Problem:
    """Numbered names, with the steps dealt out to the tasks in turn."""
    return Problem(
        check_horizon(horizon),
        observation_dim,
        tuple(f"task {index}" for index in range(tasks)),
        tuple(f"step {index}" for index in range(steps)),
        tuple(tuple(range(task, steps, tasks)) for task in range(tasks)),
        feature_rms,
    )


@torch.no_grad()
def random_checkpoint(config: Config, problem: Problem, seed: int = 0) -> Checkpoint:
    """No weight is left at zero or one, where it could hide a mistake."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = build_model(config, problem).eval()
        for name, weight in model.named_parameters():
            if weight.ndim > 1:
                bound = (3 / weight[0].numel()) ** 0.5
                weight.uniform_(-bound, bound)
            else:
                weight.uniform_(-0.1, 0.1).add_(name.endswith("weight"))
        scale = problem.feature_rms or 1.0
        if config.data.standardise:
            model.scaler.mean.normal_(std=scale / 4)
            model.scaler.std.fill_(scale)
        return Checkpoint(model, scale * torch.randn(STORED_QUERIES, 2, problem.observation_dim))


def paper_size_checkpoint(
    model: str, horizon: int, settings: Mapping[str, object] | None = None
) -> Checkpoint:
    """The `paper` preset at CrossTask's sizes."""
    config = preset_config(model, "paper", "crosstask", _CROSSTASK["steps"], settings)
    return random_checkpoint(config, numbered_problem(horizon, **_CROSSTASK))

"""Each stage's loss, as a module that holds exactly the weights which the stage trains."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mtid.config import LossConfig
from mtid.data.windows import sub_chain_positions
from mtid.models.diffusion import add_noise
from mtid.models.diffusion_planner import DiffusionPlanner
from mtid.models.skip_plan import SkipPlanner


class Batch(NamedTuple):
    start: Tensor  # (B, O), scaled
    goal: Tensor  # (B, O), scaled
    steps: Tensor  # (B, T)
    task: Tensor  # (B,)


def position_weights(config: LossConfig, horizon: int) -> Tensor:
    """w_t of Eq. 11, dividing by ceil(T/2) − 1, or its ablations in Table 4."""
    from_end = torch.minimum(torch.arange(horizon), torch.arange(horizon).flip(0))
    if config.weights == "gradient":
        return config.w0 + (1 - config.w0) * from_end / (math.ceil(horizon / 2) - 1)
    return torch.where(from_end == 0, config.w0 if config.weights == "ends" else 1.0, 1.0)


def step_weights(config: LossConfig, task_mask: Tensor) -> Tensor:
    """m of Eq. 12 for each task, (C, A)."""
    return torch.where(task_mask.bool() == (config.rho_on == "task"), config.rho, 1.0)


def proximity_loss(predicted: Tensor, clean: Tensor, position: Tensor, step: Tensor) -> Tensor:
    """Eq. 10, averaged over the batch. `position` is (T,) and `step` is (B, A)."""
    return (position[:, None] * step[:, None] * (predicted - clean) ** 2).sum(dim=(1, 2)).mean()


def focal_loss(logits: Tensor, target: Tensor, gamma: float) -> Tensor:
    surprise = functional.cross_entropy(logits.flatten(0, -2), target.flatten(), reduction="none")
    # The floor keeps the gradient finite for gamma below 1.
    miss: Tensor = (1 - torch.exp(-surprise)).clamp(min=1e-12)
    return (miss.pow(gamma) * surprise).mean()


class ClassifierLoss(nn.Module):
    def __init__(self, model: DiffusionPlanner) -> None:
        super().__init__()
        self.network = model.classifier

    def forward(self, batch: Batch) -> Tensor:
        return functional.cross_entropy(self.network(batch.start, batch.goal), batch.task)


class DiffusionLoss(nn.Module):
    def __init__(self, model: DiffusionPlanner) -> None:
        super().__init__()
        self.network = model.denoiser
        self.config = config = model.config.diffusion
        self.position = position_weights(model.config.loss, model.problem.horizon).to(model.device)
        self.step = step_weights(model.config.loss, model.task_mask)
        self.alphas_cumprod, self.task_mask = model.alphas_cumprod, model.task_mask
        # A one-pass baseline must train on the very input that it plans from.
        masked = config.mask_training_noise or config.process != "ddim"
        self.noise_mask = model.noise_mask() if masked else torch.ones_like(model.task_mask)

    def forward(self, batch: Batch) -> Tensor:
        start, goal, steps, task = batch
        clean = functional.one_hot(steps, self.step.shape[1]).float()
        x = torch.randn_like(clean) * self.noise_mask[task, None]
        time = torch.randint_like(task, self.config.steps)
        if self.config.process == "ddim":
            x = add_noise(clean, x, self.alphas_cumprod[time, None, None])
        features = self.network.interpolate(start, goal)
        predicted = self.network(x, time, task, start, goal, features).float()
        if self.config.mask == "iteration":
            predicted = predicted * self.task_mask[task, None]
        return proximity_loss(predicted, clean, self.position, self.step[task])


class SkipPlanLoss(nn.Module):
    def __init__(self, model: SkipPlanner) -> None:
        super().__init__()
        self.network = model.network
        self.gamma = model.config.loss.focal_gamma
        self.positions = torch.tensor(sub_chain_positions(model.problem.horizon)).to(model.device)

    def forward(self, batch: Batch) -> Tensor:
        whole, sub_chains = self.network(batch.start, batch.goal)
        loss = focal_loss(whole, batch.steps, self.gamma)
        if len(self.positions) == 1:  # at T=3 the one sub-chain is the whole chain
            return loss
        targets = batch.steps[:, self.positions]
        return loss + len(self.positions) * focal_loss(sub_chains, targets, self.gamma)

"""The noise schedule, the forward process and DDIM."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from mtid_runtime.core.limits import check_range


def cosine_alphas_cumprod(steps: int, s: float = 0.008) -> Tensor:
    """The cosine schedule of Nichol and Dhariwal, with betas capped at 0.999."""
    fraction = torch.arange(steps + 1, dtype=torch.float64) / steps
    curve = torch.cos((fraction + s) / (1 + s) * math.pi / 2) ** 2
    betas = (1 - curve[1:] / curve[:-1]).clamp(max=0.999)
    return torch.cumprod(1 - betas, dim=0).float()


def add_noise(x0: Tensor, noise: Tensor, alpha_bar: Tensor) -> Tensor:
    """Eq. 3."""
    return alpha_bar.sqrt() * x0 + (1 - alpha_bar).sqrt() * noise


def ddim_times(diffusion_steps: int, count: int) -> list[int]:
    """`count` times evenly spaced from 9k down to 0, where k = N // 10; 9k alone for one."""
    top = 9 * (diffusion_steps // 10)
    check_range("ddim_steps", count, 1, top + 1)
    return [round(top - top * index / max(count - 1, 1)) for index in range(count)]


def ddim_sample(
    predict: Callable[..., Tensor], x: Tensor, times: Sequence[int], alphas: Tensor, *given: Tensor
) -> Tensor:
    """Eq. 4 with eta 0, for `predict(x, time, *given)` of x0. The last step returns that x0."""
    x0 = predict(x, torch.tensor(times[:1], device=x.device), *given)
    for time, following in pairwise(times):
        noise = (x - alphas[time].sqrt() * x0) / (1 - alphas[time]).sqrt()
        x = add_noise(x0, noise, alphas[following])
        x0 = predict(x, torch.tensor([following], device=x.device), *given)
    return x0

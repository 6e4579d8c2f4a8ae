"""MTID, and PDPP as MTID without interpolation or mask."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from mtid.config import Config
from mtid.models.base import ROWS_PER_PASS, PlannerModel, PlanOutput
from mtid.models.classifier import MlpClassifier, TransformerClassifier
from mtid.models.diffusion import cosine_alphas_cumprod, ddim_sample, ddim_times
from mtid.models.interpolation import Interpolation
from mtid.models.unet import BLOCKS, UNet
from mtid.problem import Problem


class Denoiser(nn.Module):
    """Predicts the clean step columns from noisy ones."""

    def __init__(self, config: Config, problem: Problem) -> None:
        super().__init__()
        width, self.tasks = problem.observation_dim, len(problem.tasks)
        enabled = config.interpolation.enabled
        self.interpolation = Interpolation(config.interpolation, width, BLOCKS) if enabled else None
        columns = self.tasks + len(problem.steps) + width
        timed = config.diffusion.process == "ddim"
        self.unet = UNet(config.unet, columns, width if enabled else None, timed)

    def interpolate(self, start: Tensor, goal: Tensor) -> Tensor | None:
        return None if self.interpolation is None else self.interpolation(start, goal)

    def project(self, x: Tensor, task: Tensor, start: Tensor, goal: Tensor) -> Tensor:
        """Eq. 2: put the step columns (B, T, A) between the true task and observation columns."""
        horizon = x.shape[1]
        tasks = functional.one_hot(task, self.tasks)[:, None].expand(-1, horizon, -1)
        between = [torch.zeros_like(start)] * (horizon - 2)
        observations = torch.stack([start, *between, goal], dim=1)
        return torch.cat([tasks.to(start.dtype), x.to(start.dtype), observations], dim=2)

    def forward(
        self,
        x: Tensor,
        time: Tensor,
        task: Tensor,
        start: Tensor,
        goal: Tensor,
        features: Tensor | None,
    ) -> Tensor:
        out: Tensor = self.unet(self.project(x, task, start, goal), time, features)
        return out[:, :, self.tasks : self.tasks + x.shape[2]]


class DiffusionPlanner(PlannerModel):
    task_mask: Tensor  # (C, A)
    alphas_cumprod: Tensor  # (N,)

    def __init__(self, config: Config, problem: Problem) -> None:
        super().__init__(config, problem)
        sizes = (problem.observation_dim, len(problem.tasks))
        self.classifier = (
            MlpClassifier(*sizes)
            if config.classifier.kind == "mlp"
            else TransformerClassifier(config.classifier, *sizes)
        )
        self.denoiser = Denoiser(config, problem)
        mask = torch.zeros(len(problem.tasks), len(problem.steps), device="cpu")
        for task, steps in enumerate(problem.task_mask):
            mask[task, list(steps)] = 1
        self.register_buffer("task_mask", mask, persistent=False)
        self.register_buffer("alphas_cumprod", cosine_alphas_cumprod(config.diffusion.steps))

    def noise_mask(self) -> Tensor:
        """What each task's initial noise is multiplied by, (C, A): Eq. 9 and its ablations."""
        if self.config.diffusion.process == "deterministic":
            return torch.zeros_like(self.task_mask)
        if self.config.diffusion.mask == "none":
            return torch.ones_like(self.task_mask)
        return self.task_mask

    def times(self, ddim_steps: int) -> list[int]:
        """The diffusion time of each pass. The Noise and Deterministic baselines make one pass."""
        if self.config.diffusion.process != "ddim":
            return [0]
        return ddim_times(self.config.diffusion.steps, ddim_steps)

    def _sample(
        self, start: Tensor, goal: Tensor, noise: Tensor, task: int | None, ddim_steps: int
    ) -> PlanOutput:
        logits = self.classifier(start, goal)
        tasks = logits.argmax(dim=1)
        if task is not None:
            tasks = torch.full_like(tasks, task)
        features = self.denoiser.interpolate(start, goal)
        queries = torch.arange(len(start), device=self.device).repeat_interleave(noise.shape[1])
        chunks = zip(
            queries.split(ROWS_PER_PASS), noise.flatten(0, 1).split(ROWS_PER_PASS), strict=True
        )
        scores = [
            self._denoise_all(
                x,
                tasks[q],
                start[q],
                goal[q],
                None if features is None else features[q],
                ddim_steps,
            )
            for q, x in chunks
        ]
        return PlanOutput(logits, torch.cat(scores).reshape(noise.shape))

    def _denoise_all(
        self,
        noise: Tensor,
        task: Tensor,
        start: Tensor,
        goal: Tensor,
        features: Tensor | None,
        ddim_steps: int,
    ) -> Tensor:
        def denoise(x: Tensor, time: int) -> Tensor:
            x0: Tensor = self.denoiser(x, torch.full_like(task, time), task, start, goal, features)
            masked = self.config.diffusion.mask == "iteration"
            return x0 * self.task_mask[task, None] if masked else x0

        initial = noise * self.noise_mask()[task, None]
        return ddim_sample(denoise, initial, self.times(ddim_steps), self.alphas_cumprod)

"""MTID, and PDPP as MTID without interpolation or mask."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from mtid.models.base import (
    ROWS_PER_PASS,
    Batch,
    Graphs,
    Objective,
    PlannerModel,
    PlanOutput,
    best_steps,
)
from mtid.models.diffusion import DiffusionConfig
from mtid.models.diffusion.classifier import MlpClassifier, TransformerClassifier
from mtid.models.diffusion.interpolation import Interpolation
from mtid.models.diffusion.losses import position_weights, proximity_loss, step_weights
from mtid.models.diffusion.process import add_noise, cosine_alphas_cumprod, ddim_sample, ddim_times
from mtid.models.diffusion.unet import BLOCKS, UNet
from mtid.problem import Problem
from mtid_runtime.bundle.manifest import GraphName, Schedule


class Denoiser(nn.Module):
    """Predicts the clean step columns from noisy ones."""

    def __init__(self, config: DiffusionConfig, problem: Problem) -> None:
        super().__init__()
        width, self.tasks = problem.observation_dim, len(problem.tasks)
        enabled = config.interpolation.enabled
        self.interpolation = Interpolation(config.interpolation, width, BLOCKS) if enabled else None
        columns = self.tasks + len(problem.steps) + width
        timed = config.diffusion.process == "ddim"
        self.unet = UNet(config.unet, columns, width if enabled else None, timed)

    def project(self, x: Tensor, task: Tensor, start: Tensor, goal: Tensor) -> Tensor:
        """Eq. 2: put the step columns (B, T, A) between the one-hot task and the observations."""
        horizon = x.shape[1]
        tasks = task[:, None].expand(-1, horizon, -1)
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
        features: Tensor | None = None,
    ) -> Tensor:
        out: Tensor = self.unet(self.project(x, task, start, goal), time, features)
        return out[:, :, self.tasks : self.tasks + x.shape[2]]


class DiffusionPlanner(PlannerModel):
    config: DiffusionConfig
    task_mask: Tensor  # (C, A)
    alphas_cumprod: Tensor  # (N,)

    def __init__(self, config: DiffusionConfig, problem: Problem) -> None:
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

    @property
    def tasks(self) -> tuple[str, ...]:
        return self.problem.tasks

    def noise_mask(self) -> Tensor:
        """What each task's initial noise is multiplied by, (C, A): Eq. 9 and its ablations."""
        if self.config.diffusion.process == "deterministic":
            return torch.zeros_like(self.task_mask)
        if self.config.diffusion.mask == "none":
            return torch.ones_like(self.task_mask)
        return self.task_mask

    def times(self, ddim_steps: int) -> list[int]:
        """The diffusion time of each pass. The Noise and Deterministic baselines make one pass."""
        config = self.config.diffusion
        return ddim_times(config.steps, ddim_steps) if config.process == "ddim" else [0]

    def schedule(self, ddim_steps: int) -> Schedule:
        return Schedule(tuple(self.alphas_cumprod.tolist()), tuple(self.times(ddim_steps)))

    def condition(self, start: Tensor, goal: Tensor, task: Tensor) -> tuple[Tensor, ...]:
        """What all passes for a query share, from scaled observations and a one-hot task."""
        interpolation = self.denoiser.interpolation
        return task, start, goal, *(() if interpolation is None else (interpolation(start, goal),))

    def predict(self, x: Tensor, time: Tensor, task: Tensor, *condition: Tensor) -> Tensor:
        x0: Tensor = self.denoiser(x, time, task, *condition)
        masked = self.config.diffusion.mask == "iteration"
        return x0 * (task @ self.task_mask)[:, None] if masked else x0

    def _sample(
        self, start: Tensor, goal: Tensor, noise: Tensor, task: int | None, ddim_steps: int
    ) -> PlanOutput:
        logits = self.classifier(start, goal)
        tasks = logits.argmax(dim=1) if task is None else torch.full_like(logits[:, 0], task).long()
        condition = self.condition(start, goal, self._one_hot(tasks))
        times, parts = self.times(ddim_steps), []
        initial = (noise * self.noise_mask()[tasks, None, None]).flatten(0, 1)
        for rows in torch.arange(len(initial), device=self.device).split(ROWS_PER_PASS):
            shared = [part[rows // noise.shape[1]] for part in condition]
            parts.append(
                ddim_sample(self.predict, initial[rows], times, self.alphas_cumprod, *shared)
            )
        scores = torch.cat(parts).reshape(noise.shape)
        allowed = () if task is None else self.problem.task_mask[task]
        return PlanOutput(logits, scores, best_steps(scores, allowed))

    def objectives(self) -> list[Objective]:
        classifier = Objective("classifier", self.classifier, self._task_loss, "train_classifier")
        planner = Objective("planner", self.denoiser, self._plan_loss)
        # With one task, the cross-entropy is zero whatever the weights.
        return [classifier, planner] if len(self.tasks) > 1 else [planner]

    def _task_loss(self, batch: Batch) -> Tensor:
        return functional.cross_entropy(self.classifier(batch.start, batch.goal), batch.task)

    def _plan_loss(self, batch: Batch) -> Tensor:
        (start, goal, steps, task), config = batch, self.config.diffusion
        clean = functional.one_hot(steps, len(self.problem.steps)).float()
        x, time = torch.randn_like(clean), torch.randint_like(task, config.steps)
        # A one-pass baseline must train on the very input that it plans from.
        if config.mask_training_noise or config.process != "ddim":
            x = x * self.noise_mask()[task, None]
        if config.process == "ddim":
            x = add_noise(clean, x, self.alphas_cumprod[time, None, None])
        predicted = self.predict(x, time, *self.condition(start, goal, self._one_hot(task))).float()
        position = position_weights(self.config.loss, self.problem.horizon).to(self.device)
        step = step_weights(self.config.loss, self.task_mask[task])
        return proximity_loss(predicted, clean, position, step)

    def graphs(self) -> Graphs:
        def classifier(start: Tensor, goal: Tensor, given_task: Tensor) -> tuple[Tensor, Tensor]:
            logits = self.classifier(self.scaler(start), self.scaler(goal))
            predicted = self._one_hot(logits.argmax(dim=1))
            return logits, given_task + predicted * (1 - given_task.amax(dim=1, keepdim=True))

        def condition(start: Tensor, goal: Tensor, task: Tensor) -> tuple[Tensor, ...]:
            shared = self.condition(self.scaler(start), self.scaler(goal), task)
            return (task @ self.noise_mask())[:, None], *shared

        def denoise(x: Tensor, time: Tensor, update: Tensor, *condition: Tensor) -> Tensor:
            (keep, gain, unmasked), (mask, *shared) = update.split(1), condition
            x = x * torch.maximum(mask, unmasked)
            x_next: Tensor = keep * x + gain * self.predict(x, time, *shared)
            return x_next

        once: GraphName = "conditioning" if self.denoiser.interpolation is None else "interpolation"
        return {"classifier": classifier, once: condition, "denoise": denoise}

    def scopes(self) -> dict[str, list[nn.Module]]:
        """A wrong task spoils a whole plan; the outer levels are small, and feed the scores."""
        unet, blocks = self.denoiser.unet, list(self.denoiser.unet.blocks)
        entry = [layer for layer in blocks[0].modules() if isinstance(layer, nn.Conv1d)]
        entry = [layer for layer in entry if layer.in_channels == unet.output.out_channels]
        return {
            "keep_fp32": [self.scaler, self.classifier.output, *entry, unet.output],
            "level0": [*blocks[:2], unet.shorten[0], unet.lengthen[1], unet.head],
            "classifier": [self.classifier],
            "interpolation": [self.denoiser.interpolation] if self.denoiser.interpolation else [],
            "level1": [*blocks[2:4], *blocks[-2:], unet.shorten[1], unet.lengthen[0]],
        }

    def named_axes(self) -> dict[str, tuple[int, tuple[str, ...]]]:
        columns = ("tasks", "steps", "observation")  # Eq. 2
        entry = (f"denoiser.unet.blocks.0.{conv}.weight" for conv in ("first.conv", "residual"))
        axes: dict[str, tuple[int, tuple[str, ...]]] = dict.fromkeys(entry, (1, columns))
        for name in ("weight", "bias"):
            axes[f"denoiser.unet.output.{name}"] = (0, columns)
            axes[f"classifier.output.{name}"] = (0, ("tasks",))
        return axes

    def _one_hot(self, task: Tensor) -> Tensor:
        return torch.eye(len(self.tasks), dtype=self.task_mask.dtype, device=self.device)[task]

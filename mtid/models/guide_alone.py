"""The guide as a planner of its own: a plan is its route of T steps, whatever the noise."""

import numpy as np
import torch
from torch import Tensor

from mtid.models.base import Graphs, Objective, PlannerModel, PlanOutput


class GuidePlanner(PlannerModel):
    """Every training fits a guide, so this kind has no stage and no graph besides."""

    @property
    def tasks(self) -> tuple[str, ...]:
        return self.problem.tasks

    def objectives(self) -> list[Objective]:
        return []

    def graphs(self) -> Graphs:
        return {}

    def _sample(
        self, start: Tensor, goal: Tensor, noise: Tensor, task: int | None, ddim_steps: int
    ) -> PlanOutput:
        assert self.guide is not None
        name = None if task is None else self.tasks[task]
        plans = self.guide.plan(start.cpu().numpy(), goal.cpu().numpy(), noise.shape[2], name)
        logits, scores, steps = (
            torch.tensor(np.array([getattr(plan, field) for plan in plans]), device=self.device)
            for field in ("task_logits", "scores", "step_ids")
        )
        return PlanOutput(
            logits, scores[:, None].expand(noise.shape), steps[:, None].expand(noise.shape[:3])
        )

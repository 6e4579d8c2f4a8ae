"""Run a bundle's planning graphs from noise, and let the samples vote on a plan."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from mtid_runtime.backends.base import Backend
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.plan import Alternative, Plan, best_steps, rank_plans
from mtid_runtime.errors import PlanningError
from mtid_runtime.sampling.noise import seeded_noise

_ROWS_PER_CALL = 256


class Sampler:
    """Takes arguments that are already checked. Threads may share a sampler."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._manifest = backend, backend.manifest
        self._seeded_noise = lru_cache(maxsize=1)(seeded_noise)

    def noise(self, seed: int, samples: int) -> Floats:
        """(1, samples, T, A), which all queries share."""
        shape = (samples, self._manifest.horizon, len(self._manifest.steps))
        return self._seeded_noise(seed, *shape)[None]

    def plan(
        self, start: Floats, goal: Floats, tasks: Sequence[int | None], noise: Floats
    ) -> list[Plan]:
        """A plan for each query of (queries, O), from noise (queries or 1, samples, T, A)."""
        if len(noise) < len(start):
            noise = np.broadcast_to(noise, (len(start), *noise.shape[1:]))
        given = np.array([-1 if task is None else task for task in tasks])
        plans, size = [], max(1, _ROWS_PER_CALL // noise.shape[1])
        for first in range(0, len(start), size):
            rows = slice(first, first + size)
            logits, scores = self._backend.run(start[rows], goal[rows], noise[rows], given[rows])
            self._check_finite(scores, logits)
            plans += [
                self._vote(scores[i], None if logits is None else logits[i].copy(), task)
                for i, task in enumerate(tasks[rows])
            ]
        return plans

    def _check_finite(self, scores: Floats, logits: Floats | None) -> None:
        if not (np.isfinite(scores).all() and (logits is None or np.isfinite(logits).all())):
            advice = ", or plan with precision fp32" if self._backend.precision != "fp32" else ""
            raise PlanningError(
                "The scores are not finite, so there is no plan. "
                f"Check the features' scale{advice}."
            )

    def _vote(self, scores: Floats, logits: Floats | None, given: int | None) -> Plan:
        """One query's plan from its samples' scores, (samples, T, A)."""
        manifest = self._manifest
        ranked = rank_plans(best_steps(scores, () if given is None else manifest.task_mask[given]))
        alternatives = [
            Alternative([manifest.steps[i] for i in one.step_ids], list(one.step_ids), one.share)
            for one in ranked
        ]
        task = None
        if logits is not None:
            task = manifest.tasks[int(logits.argmax()) if given is None else given]
        best, best_scores = alternatives[0], scores[ranked[0].first_sample].copy()
        return Plan(task, list(best.steps), list(best.step_ids), best_scores, logits, alternatives)

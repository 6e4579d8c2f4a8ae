"""The planner that a robot calls."""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from mtid_runtime.backends.base import Backend
from mtid_runtime.backends.choice import open_backend
from mtid_runtime.bundle import Bundle
from mtid_runtime.core.arrays import Floats, Ints
from mtid_runtime.core.limits import check_samples, check_seed
from mtid_runtime.core.observations import (
    as_noise,
    as_observation,
    as_queries,
    warn_if_off_scale,
)
from mtid_runtime.core.plan import Alternative, Plan, best_steps, rank_plans
from mtid_runtime.core.vocabulary import task_id
from mtid_runtime.errors import BundleError, InputError, PlanningError
from mtid_runtime.routing.route import Route
from mtid_runtime.routing.router import Router
from mtid_runtime.sampling.noise import seeded_noise
from mtid_runtime.vision.observer import Observer

_ROWS_PER_CALL = 256


class Planner:
    """Gives plans between two observations, and routes. Any number of threads may share one."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.manifest = backend.manifest
        self.backend: str = backend.name
        self.precision: str = backend.precision
        self.backend_reason = backend.reason
        self._noise = lru_cache(maxsize=1)(seeded_noise)
        self._router = Router(self.manifest.guide) if self.manifest.guide else None

    @classmethod
    def load(
        cls,
        path: str | Path,
        backend: str = "auto",
        precision: str | None = None,
        *,
        threads: int | None = None,
    ) -> "Planner":
        """Check a bundle, load it and warm it up. `threads` limits the CPU back end."""
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"path must name a bundle's folder, as text or a Path, not {path!r}.")
        return cls(open_backend(Bundle.open(path), backend, precision, threads))

    @property
    def vision(self) -> Observer:
        """Turns frames, clips and pictures into observations, if the bundle has an encoder."""
        return Observer(self.manifest, self._backend.encode)

    @property
    def router(self) -> Router:
        """The guide's search and names. Raises BundleError if the bundle has no guide."""
        if self._router is None:
            raise BundleError(
                "This bundle has no guide, so it gives plans between two observations but no "
                "routes. Add one with `mtid guide --ckpt X.pt --data DIR --out Y.pt`, then export "
                "Y.pt with mtid-export."
            )
        return self._router

    def route(
        self,
        start: ArrayLike,
        goal: ArrayLike | str | None = None,
        *,
        length: int | None = None,
        done: Sequence[str] | None = None,
        avoid: Sequence[str] = (),
        task: str | None = None,
        top: int = 3,
    ) -> Route:
        """What is left to do from `start`, with up to `top` distinct alternatives.

        `goal` is an observation, the name of the last step, or None for the end of the task.
        `length` asks for exactly that many steps; with no goal, they are the next ones. `done`
        names the steps so far, in order, and is None if they are unknown. No route holds a step
        of `avoid`.
        """
        router, width = self.router, self.manifest.observation_dim
        seen = {"start": as_observation(start, width, "start")}
        if not (goal is None or isinstance(goal, str)):
            seen["goal"] = as_observation(goal, width, "goal")
        here, *there = self._evidence(seen)
        target = goal if goal is None or isinstance(goal, str) else there[0]
        return router.route(here, target, length=length, done=done, avoid=avoid, task=task, top=top)

    def plan(
        self,
        start: ArrayLike,
        goal: ArrayLike,
        *,
        seed: int = 0,
        task: str | None = None,
        samples: int = 1,
        noise: ArrayLike | None = None,
    ) -> Plan:
        """Plan from two observations, each O values or three rows of O/3.

        `task` replaces the predicted task. `noise`, (T, A) or (samples, T, A) before masking,
        replaces the seed's. Of several samples, the most frequent plan wins. A bundle that has
        only a guide gives a route of T steps, whatever the noise.
        """
        width = self.manifest.observation_dim
        starts = as_observation(start, width, "start")[None]
        goals = as_observation(goal, width, "goal")[None]
        return self._plan(starts, goals, seed, [task], samples, noise)[0]

    def plan_batch(
        self,
        starts: ArrayLike,
        goals: ArrayLike,
        *,
        seed: int = 0,
        task: str | Sequence[str | None] | None = None,
        samples: int = 1,
        noise: ArrayLike | None = None,
    ) -> list[Plan]:
        """What `plan` gives for each query. `task` and `noise` may have one entry per query."""
        start, goal = as_queries(starts, goals, self.manifest.observation_dim)
        each = isinstance(task, list | tuple | np.ndarray)
        tasks: Sequence[object] = task if each and task is not None else [task] * len(start)
        if len(tasks) != len(start):
            raise InputError(f"Got {len(tasks)} tasks for {len(start)} queries; give one for each.")
        return self._plan(start, goal, seed, tasks, samples, noise)

    def close(self) -> None:
        """Free the back end, once any plan under way has finished."""
        self._backend.close()

    def __enter__(self) -> "Planner":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _evidence(self, observations: dict[str, Floats]) -> Floats:
        for name, observation in observations.items():
            warn_if_off_scale(observation[None], self.manifest.feature_rms, f"the {name}")
        return self._backend.apply("guide", np.stack(list(observations.values())))

    def _plan(
        self,
        start: Floats,
        goal: Floats,
        seed: int,
        tasks: Sequence[object],
        samples: int,
        noise: ArrayLike | None,
    ) -> list[Plan]:
        manifest = self.manifest
        shape = (check_samples(samples), manifest.horizon, len(manifest.steps))
        seed = check_seed(seed)
        draws = self._noise(seed, *shape) if noise is None else as_noise(noise, len(start), *shape)
        draws = np.broadcast_to(draws, (len(start), *shape)) if len(start) else draws
        given = np.array([-1 if task is None else self._task_id(task) for task in tasks])
        warn_if_off_scale(start, manifest.feature_rms, "the start")
        warn_if_off_scale(goal, manifest.feature_rms, "the goal")

        plans, size = [], max(1, _ROWS_PER_CALL // samples)
        for first in range(0, len(start), size):
            rows = slice(first, first + size)
            plans += self._plan_rows(start[rows], goal[rows], draws[rows], given[rows])
        return plans

    def _task_id(self, name: object) -> int:
        task = task_id(self.manifest.tasks, name)
        if not self.manifest.task_mask[task]:
            raise InputError(
                f"The model knows no step of the task {name!r}, since no training video shows it. "
                "Leave the task out, or train with videos of it."
            )
        return task

    def _plan_rows(self, start: Floats, goal: Floats, noise: Floats, given: Ints) -> list[Plan]:
        manifest, router = self.manifest, self._router
        familiar: Sequence[bool | None] = [None] * len(start)
        if router is not None:
            evidence = self._backend.apply("guide", np.concatenate([start, goal]))
            pairs = list(zip(*np.split(evidence, 2), strict=True))
            if not manifest.pipeline:
                names = (None if task < 0 else manifest.tasks[task] for task in given)
                return [router.plan(a, b, manifest.horizon, next(names)) for a, b in pairs]
            familiar = [router.familiar(*pair) for pair in pairs]
        logits, scores = self._backend.run(start, goal, noise, given)
        return [
            self._decode(scores[i], None if logits is None else logits[i].copy(), task, familiar[i])
            for i, task in enumerate(given.tolist())
        ]

    def _decode(
        self, scores: Floats, logits: Floats | None, given: int, familiar: bool | None
    ) -> Plan:
        """One query's plan from its samples' scores, (samples, T, A)."""
        if not (np.isfinite(scores).all() and (logits is None or np.isfinite(logits).all())):
            advice = ", or plan with precision fp32" if self.precision != "fp32" else ""
            raise PlanningError(
                "The scores are not finite, so there is no plan. "
                f"Check the features' scale{advice}."
            )
        allowed = self.manifest.task_mask[given] if given >= 0 else ()
        names, ranked = self.manifest.steps, rank_plans(best_steps(scores, allowed))
        alternatives = [
            Alternative([names[i] for i in plan.step_ids], list(plan.step_ids), plan.share)
            for plan in ranked
        ]
        task = None
        if logits is not None:
            task = self.manifest.tasks[given if given >= 0 else int(logits.argmax())]
        best, best_scores = alternatives[0], scores[ranked[0].first_sample].copy()
        steps, ids = list(best.steps), list(best.step_ids)
        return Plan(task, steps, ids, best_scores, logits, alternatives, familiar)

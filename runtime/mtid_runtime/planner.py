"""The planner that a robot calls: one facade over sampling, routing, following and vision."""

import dataclasses
import os
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from mtid_runtime.backends.base import Backend
from mtid_runtime.backends.choice import open_backend
from mtid_runtime.bundle import Bundle
from mtid_runtime.bundle.follower import StoredFollower
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.limits import check_samples, check_seed
from mtid_runtime.core.observations import (
    as_noise,
    as_observation,
    as_queries,
    off_scale,
    warn_if_off_scale,
)
from mtid_runtime.core.plan import Plan
from mtid_runtime.core.vocabulary import task_id
from mtid_runtime.errors import BundleError, InputError
from mtid_runtime.following.follower import Follower
from mtid_runtime.following.model import FollowerModel
from mtid_runtime.routing.route import Route
from mtid_runtime.routing.router import Router
from mtid_runtime.sampling.sampler import Sampler
from mtid_runtime.vision.observer import Observer


class Planner:
    """Gives plans between two observations, and routes. Any number of threads may share one."""

    def __init__(self, backend: Backend, follower: StoredFollower | None = None) -> None:
        self._backend = backend
        self.manifest = manifest = backend.manifest
        self.backend: str = backend.name
        self.precision: str = backend.precision
        self.backend_reason = backend.reason
        self._sampler = Sampler(backend) if manifest.pipeline else None
        self._router, self._follower = None, follower
        if manifest.guide is not None:
            network = partial(backend.apply, "guide")
            self._router = Router(
                manifest.guide, network, manifest.observation_dim, manifest.feature_rms
            )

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
        bundle = Bundle.open(path)
        follower = bundle.read_follower()
        return cls(open_backend(bundle, backend, precision, threads), follower)

    @property
    def vision(self) -> Observer:
        """Turns frames, clips and pictures into observations, if the bundle has an encoder."""
        return Observer(self.manifest, self._backend.encode)

    @property
    def router(self) -> Router:
        """Checks and answers queries for routes. Raises BundleError if the bundle has no guide."""
        if self._router is None:
            raise BundleError(
                "This bundle has no guide, so it gives plans between two observations but no "
                "routes. Add one with `mtid guide --ckpt X.pt --data DIR --out Y.pt`, then export "
                "Y.pt with mtid-export."
            )
        return self._router

    @cached_property
    def following(self) -> FollowerModel:
        """Makes followers, and labels whole videos. Raises BundleError if the bundle is older."""
        return FollowerModel(self.router, self._follower)

    def follower(self, task: str | None = None, done: Sequence[str] | None = ()) -> Follower:
        """Something to follow one job with, from its camera's rows.

        `done` names the steps before the first row, and is None if they are unknown.
        """
        return self.following.follower(task, done)

    def route(
        self,
        start: ArrayLike,
        goal: ArrayLike | str | None = None,
        *,
        length: int | None = None,
        done: Sequence[str] | None = None,
        avoid: Sequence[str] = (),
        skip: Sequence[str] = (),
        task: str | None = None,
        top: int = 3,
    ) -> Route:
        """What is left to do from `start`, with up to `top` distinct alternatives.

        `goal` is an observation, the name of the last step, or None for the end of the task.
        `length` asks for exactly that many steps; with no goal, they are the next ones. `done`
        names the steps so far, in order, and is None if they are unknown. The steps of `avoid`
        cannot be done, and block all that depend on them. Those of `skip` count as met.
        """
        router = self.router
        query = router.queries.make(
            goal=goal, length=length, done=done, avoid=avoid, skip=skip, task=task, top=top
        )
        return router.route(start, query)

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

    def _plan(
        self,
        start: Floats,
        goal: Floats,
        seed: int,
        tasks: Sequence[object],
        samples: int,
        noise: ArrayLike | None,
    ) -> list[Plan]:
        manifest, samples, seed = self.manifest, check_samples(samples), check_seed(seed)
        shape = (len(start), samples, manifest.horizon, len(manifest.steps))
        own_noise = None if noise is None else as_noise(noise, *shape)
        given = [None if task is None else self._task_id(task) for task in tasks]
        warn_if_off_scale(start, manifest.feature_rms, "the start")
        warn_if_off_scale(goal, manifest.feature_rms, "the goal")

        if self._sampler is None:  # a guide alone
            return self.router.plan(start, goal, given, manifest.horizon)
        draws = self._sampler.noise(seed, samples) if own_noise is None else own_noise
        plans = self._sampler.plan(start, goal, given, draws)
        verdicts = self._router.familiar(start, goal) if self._router else [None] * len(plans)
        odd = off_scale(start, manifest.feature_rms) | off_scale(goal, manifest.feature_rms)
        return [
            dataclasses.replace(plan, familiar=False if is_odd else familiar)
            for plan, familiar, is_odd in zip(plans, verdicts, odd, strict=True)
        ]

    def _task_id(self, name: object) -> int:
        task = task_id(self.manifest.tasks, name)
        if not self.manifest.task_mask[task]:
            raise InputError(
                f"The model knows no step of the task {name!r}, since no training video shows it. "
                "Leave the task out, or train with videos of it."
            )
        return task

"""The guide: a network that reads evidence from an observation, and what it knows of order."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from mtid_runtime.bundle.follower import StoredFollower
from mtid_runtime.bundle.knowledge import Knowledge
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.observations import OBSERVATION_SECONDS, as_queries
from mtid_runtime.core.plan import Plan
from mtid_runtime.core.vocabulary import task_id
from mtid_runtime.following.follower import Follower
from mtid_runtime.following.model import FollowerModel
from mtid_runtime.routing.evidence import REGRESSED, SKETCH_WIDTH
from mtid_runtime.routing.route import Route
from mtid_runtime.routing.router import Router

KERNEL_SHARPNESS = 2.0
DRIFT_WEIGHT = 0.4
_ROWS_PER_PASS = 1024
_TINY = 1e-12


class Embedding(nn.Module):
    """An observation as a unit vector: the mean of its rows and their drift, in D components."""

    mean: Tensor
    axes: Tensor
    scales: Tensor

    def __init__(self, mean: Tensor, axes: Tensor, scales: Tensor) -> None:
        """`mean` (width,) is the training mean; `axes` (width, D) are orthonormal."""
        super().__init__()
        for name, tensor in (("mean", mean), ("axes", axes), ("scales", scales)):
            self.register_buffer(name, tensor)

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The embedding (B, 2D); and of the rows' mean, its directions and log size (B, 1).

        The directions (B, 2, D) are from the training mean and from zero. Each is shorter than 1
        by what the axes cannot express.
        """
        rows = observations.reshape(-1, OBSERVATION_SECONDS, len(self.mean))
        plain = rows.mean(dim=1)
        centred = plain - self.mean
        still, drift = centred @ self.axes, (rows[:, -1] - rows[:, 0]) @ self.axes
        both = torch.cat([still * self.scales, DRIFT_WEIGHT * drift * self.scales], dim=1)
        size = _length(centred)
        directions = torch.stack([still / size, unit(plain) @ self.axes], dim=1)
        return unit(both), directions, size.log()


class Heads(nn.Module):
    """Kernel regression on M landmarks, which are training observations, and prototypes."""

    landmarks: Tensor  # (2D, M)
    readout: Tensor  # (M, REGRESSED × (A + 1) + C)
    whitening: Tensor  # (2D, 2D)
    prototypes: Tensor  # (2D, 2 (A + 1) + C)
    sketch: Tensor  # picks the first components of the mean, and pads them with zeros

    def __init__(
        self, tasks: int, landmarks: Tensor, readout: Tensor, whitening: Tensor, prototypes: Tensor
    ) -> None:
        super().__init__()
        self.tasks = tasks
        self.register_buffer("landmarks", landmarks)
        self.register_buffer("readout", readout)
        self.register_buffer("whitening", whitening)
        self.register_buffer("prototypes", prototypes)
        sketch = torch.eye(len(landmarks), SKETCH_WIDTH)
        sketch[len(landmarks) // 2 :] = 0
        self.register_buffer("sketch", sketch, persistent=False)

    def forward(self, embedded: Tensor) -> Tensor:
        """All of the evidence but what tells whether it is familiar."""
        regressed = kernel(embedded, self.landmarks) @ self.readout
        alike = unit(embedded @ self.whitening) @ self.prototypes
        steps = [part[:, : -self.tasks] for part in (regressed, alike)]
        tasks = [part[:, -self.tasks :] for part in (regressed, alike)]
        return torch.cat([*steps, *tasks, unit(embedded @ self.sketch)], dim=1)


class Guide(nn.Module):
    directions: Tensor  # (2, D, R), of training observations, to tell what is familiar
    feature_rms: float | None = None  # that of the model which it travels with

    def __init__(
        self,
        knowledge: Knowledge,
        embedding: Embedding,
        heads: Heads,
        directions: Tensor,
        follower: StoredFollower | None = None,
    ) -> None:
        super().__init__()
        self.stored_follower = follower  # format 2 has none
        self.knowledge, self.embedding, self.heads = knowledge, embedding, heads
        self.register_buffer("directions", directions)
        self.eval()

    @classmethod
    def restore(cls, knowledge: Knowledge, state: Mapping[str, Tensor]) -> "Guide":
        """Rebuild a guide from its `knowledge` and `state_dict`, or raise ValueError."""
        shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
        sized = ("embedding.axes", "heads.landmarks", "directions")
        axes, landmarks, directions = (shapes.get(name, ()) for name in sized)
        if (len(axes), len(landmarks), len(directions)) != (2, 2, 3):
            raise ValueError("the guide's weights lack their axes, landmarks or directions")
        (width, kept), count = axes, landmarks[1]
        tasks, ids = len(knowledge.tasks), len(knowledge.steps) + 1
        expected = {
            "embedding.mean": (width,),
            "embedding.axes": (width, kept),
            "embedding.scales": (kept,),
            "heads.landmarks": (2 * kept, count),
            "heads.readout": (count, len(REGRESSED) * ids + tasks),
            "heads.whitening": (2 * kept, 2 * kept),
            "heads.prototypes": (2 * kept, 2 * ids + tasks),
            "directions": (2, kept, directions[2]),
        }
        if shapes != expected:
            raise ValueError("the guide's weights do not fit each other, or its tasks and steps")
        tensors = [state[name].float() for name in expected]
        return cls(knowledge, Embedding(*tensors[:3]), Heads(tasks, *tensors[3:7]), tensors[7])

    @property
    def observation_dim(self) -> int:
        return OBSERVATION_SECONDS * len(self.embedding.mean)

    @cached_property
    def router(self) -> Router:
        return Router(self.knowledge, self.evidence, self.observation_dim, self.feature_rms)

    @cached_property
    def following(self) -> FollowerModel:
        return FollowerModel(self.router, self.stored_follower)

    def follower(self, task: str | None = None, done: Sequence[str] | None = ()) -> Follower:
        """What `Planner.follower` gives for the same arguments."""
        return self.following.follower(task, done)

    def forward(self, observations: Tensor) -> Tensor:
        """Evidence (B, K) from unscaled observations (B, O), laid out as `Evidence` reads it."""
        embedded, directions, log_size = self.embedding(observations)
        cosines = (directions[:, kind] @ self.directions[kind] for kind in range(2))
        likeness = (part.amax(dim=1, keepdim=True) for part in cosines)
        return torch.cat([self.heads(embedded), *likeness, log_size], dim=1)

    @torch.no_grad()
    def evidence(self, observations: Floats) -> Floats:
        """`forward` for any number of observations, in NumPy."""
        parts = torch.tensor(observations, dtype=torch.float32).split(_ROWS_PER_PASS)
        return np.concatenate(
            [self(part.to(self.directions.device)).cpu().numpy() for part in parts]
        )

    def route(self, start: ArrayLike, goal: ArrayLike | str | None = None, **options: Any) -> Route:
        """What `Planner.route` gives for the same arguments."""
        return self.router.route(start, self.router.queries.make(goal=goal, **options))

    def plan(
        self, starts: ArrayLike, goals: ArrayLike, horizon: int, task: str | None = None
    ) -> list[Plan]:
        """For each query, a route of `horizon` steps with each position's step probabilities."""
        start, goal = as_queries(starts, goals, self.observation_dim)
        given = None if task is None else task_id(self.knowledge.tasks, task)
        return self.router.plan(start, goal, [given] * len(start), horizon)


def kernel(embedded: Tensor, landmarks: Tensor) -> Tensor:
    return torch.exp(KERNEL_SHARPNESS * (embedded @ landmarks - 1))


def unit(vectors: Tensor) -> Tensor:
    return vectors / _length(vectors)


def _length(vectors: Tensor) -> Tensor:
    return ((vectors * vectors).sum(dim=1, keepdim=True) + _TINY).sqrt()

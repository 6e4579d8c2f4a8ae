"""A guide's follower, ready to use: on a live stream, or with hindsight on a finished one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mtid_runtime.bundle.follower import StoredFollower
from mtid_runtime.core.arrays import Array, Floats
from mtid_runtime.core.observations import as_rows
from mtid_runtime.core.vocabulary import StepNames
from mtid_runtime.errors import BundleError, InputError
from mtid_runtime.following.chains import Chains
from mtid_runtime.following.eye import Eye
from mtid_runtime.following.follower import Follower
from mtid_runtime.following.hindsight import smooth, stretches
from mtid_runtime.following.scene import Scene
from mtid_runtime.following.tracker import Tracker
from mtid_runtime.following.trust import Calibration
from mtid_runtime.routing.router import Router


class Segment(NamedTuple):
    step: str
    start: float  # seconds
    end: float


@dataclass(frozen=True)
class Timeline:
    task: str
    segments: list[Segment]
    unseen: list[str]  # required steps, once for each time that is missing
    familiar: float  # the share of the seconds that are like the training data


class FollowerModel:
    """Threads may share one."""

    def __init__(self, router: Router, stored: StoredFollower | None) -> None:
        if stored is None:
            raise BundleError(
                "This guide is from an earlier release, and cannot follow a job. Fit it again with "
                "`mtid guide --ckpt X.pt --data DIR --out Y.pt`, then export Y.pt with mtid-export."
            )
        self._router, self._stored, self._knowledge = router, stored, router.knowledge
        self._chains = Chains(router.scoring, stored)
        self._calibration = Calibration(stored.spec.trust)
        self._names = StepNames(self._knowledge.steps)

    @property
    def usual_seconds(self) -> float:
        """The usual length of the longest task."""
        pace = self._stored.spec.pace
        seconds = np.array(pace.step_seconds) + pace.pause_share * pace.pause_seconds
        return max(
            float(np.mean([seconds[list(video)].sum() for video in videos]))
            for videos in self._knowledge.sequences
            if videos
        )

    def follower(self, task: str | None = None, done: Sequence[str] | None = ()) -> Follower:
        """See `Planner.follower`."""
        names = self._router.queries.make(done=done).done
        start = self._chains.anywhere(self._knowledge.sequences) if names is None else None
        ids = [self._names.ids[name] for name in names or ()]
        tracker = Tracker(self._stored, self._chains, self._calibration, ids, start)
        return Follower(self._router, tracker, self._task_id(task))

    def label(self, rows: ArrayLike, task: str | None = None) -> Timeline:
        """The likeliest steps of a whole video, (seconds, width). Unfamiliar seconds have none."""
        given, rows = self._task_id(task), as_rows(rows, len(self._stored.looks.mean))
        familiar, knowledge = self._familiar(rows), self._knowledge
        seconds = np.flatnonzero(familiar)
        if given is None:  # Every second has a vote, since a task's fit fades.
            tracker = Tracker(self._stored, self._chains, self._calibration)
            votes = np.zeros(len(knowledge.tasks))
            for second in seconds if len(votes) > 1 else ():
                tracker.see(rows[None, second])
                votes += self._calibration.task(tracker.task_clues())
            given = tracker.estimate(votes, None).task
        eye = Eye(self._stored.looks, self._stored.spec.pace)
        ids = self._chains.order.step_ids[given]
        chances = smooth(self._chains, (eye.see(rows[None, second]) for second in seconds), given)
        segments = [
            Segment(knowledge.steps[ids[slot]], float(first), last + 1.0)
            for slot, first, last in stretches(chances, seconds.tolist())
        ]
        seen = Counter(segment.step for segment in segments)
        required = Counter(
            {knowledge.steps[i]: n for i, n in knowledge.graphs[given].times.items()}
        )
        unseen = list((required - seen).elements())
        return Timeline(knowledge.tasks[given], segments, unseen, float(familiar.mean()))

    def each_second(self, rows: ArrayLike, task: str | None = None) -> list[str | None]:
        """A baseline: the step that each row looks most like, with no order and no durations."""
        order, given = self._chains.order, self._task_id(task)
        ids = np.unique(order.step_ids if given is None else order.step_ids[given])
        eye, names = Eye(self._stored.looks, self._stored.spec.pace), [*self._knowledge.steps, None]
        return [
            names[ids[eye.see(row[None]).cells[ids, 1:-1].max(axis=1).argmax()]]
            for row in as_rows(rows, len(self._stored.looks.mean))
        ]

    def _familiar(self, rows: Floats) -> Array:
        looks, router = self._stored.looks, self._router
        scenes = accumulate(
            rows, lambda scene, row: scene.after(row, looks, router), initial=Scene()
        )
        return np.array([scene.familiar for scene in scenes][1:])

    def _task_id(self, task: str | None) -> int | None:
        if (task := self._router.queries.make(task=task).task) is None:
            return None
        if not self._knowledge.sequences[index := self._knowledge.tasks.index(task)]:
            raise InputError(
                f"No training video shows the task {task!r}. Leave the task out, or train with one."
            )
        return index

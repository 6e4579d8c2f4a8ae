"""A guide's follower, ready to use: on a live stream, or with hindsight on a finished one."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mtid_runtime.bundle.follower import StoredFollower
from mtid_runtime.core.arrays import Array, Floats
from mtid_runtime.core.observations import OBSERVATION_SECONDS, as_rows
from mtid_runtime.core.vocabulary import StepNames
from mtid_runtime.errors import BundleError, InputError
from mtid_runtime.following.chains import LEAD_IN, Chains
from mtid_runtime.following.eye import Eye, whiten
from mtid_runtime.following.follower import Follower
from mtid_runtime.following.tracker import Tracker
from mtid_runtime.following.trust import Calibration
from mtid_runtime.routing.order import END
from mtid_runtime.routing.router import Router

_ROWS_PER_CALL = 256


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

    def follower(
        self, task: str | None = None, done: Sequence[str] | None = (), *, blind: bool = False
    ) -> Follower:
        """See `Planner.follower`. A `blind` one, a baseline, goes by order and time alone."""
        names = self._router.queries.make(done=done).done
        start = self._chains.anywhere(self._knowledge.sequences) if names is None else None
        ids = [self._names.ids[name] for name in names or ()]
        tracker = Tracker(self._stored, self._chains, ids, start)
        return Follower(self._router, tracker, self._calibration, self._task_id(task), blind)

    def label(self, rows: ArrayLike, task: str | None = None) -> Timeline:
        """The likeliest steps of a whole video, (seconds, width). Unfamiliar seconds have none."""
        given, rows = self._task_id(task), as_rows(rows, len(self._stored.looks.mean))
        familiar, knowledge = self._familiar(rows), self._knowledge
        seconds = np.flatnonzero(familiar)
        room = whiten(self._stored.looks, rows[seconds]).sum(axis=0) / max(len(seconds), 1)

        def replay() -> Tracker:
            return Tracker(self._stored, self._chains, room=room)

        if given is None:  # Every second has a vote, since a task's fit fades.
            tracker, votes = replay(), np.zeros(len(knowledge.tasks))
            for second in seconds if len(votes) > 1 else ():
                tracker.see(rows[None, second])
                votes += self._calibration.task(tracker.task_clues())
            given = tracker.estimate(votes, None).task
        tracker, origins = replay(), []
        for second in seconds:
            tracker.see(rows[None, second])
            origins.append(tracker.cells.origin[given].ravel().astype(np.int32))
        segments = self._segments(given, tracker.cells.best[given], origins, seconds.tolist())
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

    def _segments(
        self, task: int, best: Floats, origins: Sequence[Array], seconds: Sequence[int]
    ) -> list[Segment]:
        """Trace the likeliest path back from the last second."""
        path, cell = [], int(best.argmax())
        for origin in reversed(origins):
            path.append(divmod(cell, best.shape[1]))
            cell = origin[cell] % best.size
        path.reverse()
        segments: list[Segment] = []
        moves = itertools.pairwise([(END, LEAD_IN), *path])
        for second, (before, (slot, cell)) in zip(seconds, moves, strict=True):
            if slot == END or cell in (LEAD_IN, best.shape[1] - 1):
                continue
            if before[0] == slot and LEAD_IN < before[1] <= cell:
                segments[-1] = segments[-1]._replace(end=second + 1.0)
            else:
                step = self._knowledge.steps[self._chains.order.step_ids[task, slot]]
                segments.append(Segment(step, float(second), second + 1.0))
        return segments

    def _familiar(self, rows: Floats) -> Array:
        parts = np.split(rows, range(_ROWS_PER_CALL, len(rows), _ROWS_PER_CALL))
        return np.concatenate(
            [self._router.recognises(np.tile(part, OBSERVATION_SECONDS)) for part in parts]
        )

    def _task_id(self, task: str | None) -> int | None:
        if (task := self._router.queries.make(task=task).task) is None:
            return None
        if not self._knowledge.sequences[index := self._knowledge.tasks.index(task)]:
            raise InputError(
                f"No training video shows the task {task!r}. Leave the task out, or train with one."
            )
        return index

"""The follower that a program holds: rows and told facts in, beliefs and routes out."""

import dataclasses
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from numpy.typing import ArrayLike

from mtid_runtime.core.observations import as_row
from mtid_runtime.core.vocabulary import StepNames
from mtid_runtime.errors import InputError
from mtid_runtime.following.routes import route_from, without_confidence
from mtid_runtime.following.scene import Scene
from mtid_runtime.following.tracker import Tracker
from mtid_runtime.routing.query import MAX_NAMES, RouteQuery
from mtid_runtime.routing.route import Route
from mtid_runtime.routing.router import Router

_MEMORY_LAYOUT = 1  # to be raised when what a stream changes does


@dataclass(frozen=True)
class Belief:
    task: str
    current: str | None  # the step under way; None between steps
    done: list[str]  # the steps completed so far, in order
    confidence: float  # that `current` is right, from 0 to 1
    task_confidence: float  # that `task` is; 1 if it was given
    familiar: bool  # False if the latest second is unlike the training data
    on_task: bool  # False while the stream does not fit the given task


class Follower:
    """Follows one job. Threads may share it, and the same calls always give the same beliefs.

    `belief` is replaced at every change, so reading it never waits.
    """

    def __init__(self, router: Router, tracker: Tracker, task: int | None) -> None:
        self._router, self._tracker, self._task = router, tracker, task
        self._names = StepNames(router.knowledge.steps)
        self._lock = threading.Lock()
        self._scene = Scene()
        self._believe()

    def add(self, row: ArrayLike) -> Belief:
        """Take the next second's features."""
        looks = self._tracker.looks
        values = as_row(row, len(looks.mean), "row").copy()
        with self._lock:
            self._scene = self._scene.after(values, looks, self._router)
            if self._scene.familiar:
                self._tracker.see(values[None])
            else:
                self._tracker.gap += 1
            return self._believe()

    def wait(self, seconds: float) -> Belief:
        """Note that this many seconds have passed without a row."""
        if (
            isinstance(seconds, bool)
            or not isinstance(seconds, Real)
            or not 0 <= seconds < math.inf
        ):
            raise InputError(f"seconds must be a number of at least 0, not {seconds!r}.")
        with self._lock:
            if seconds:
                self._scene = self._scene._replace(rows=())
                self._tracker.gap += float(seconds)
            return self._believe()

    def mark_done(self, step: str) -> Belief:
        """Tell it that a step has been completed once more. One that it saw counts once."""
        ids = self._ids(step, "mark_done")
        with self._lock:
            if self._tracker.facts >= MAX_NAMES:
                raise InputError(
                    f"A job can have {MAX_NAMES:,} steps. Make a follower for each job."
                )
            self._tracker.mark_done(ids)
            return self._believe()

    def begin(self, step: str | None) -> Belief:
        """Tell it that a step is under way, until `mark_done` or the next `begin`.

        A step that was begun and not marked done is not done. None withdraws it.
        """
        ids = None if step is None else self._ids(step, "begin")
        with self._lock:
            self._tracker.begin(ids)
            return self._believe()

    def route(
        self,
        goal: ArrayLike | str | None = None,
        *,
        length: int | None = None,
        avoid: Sequence[str] = (),
        skip: Sequence[str] = (),
        top: int = 3,
    ) -> Route:
        """What is not done yet, from the step under way. The arguments are `Planner.route`'s."""
        make = self._router.queries.make
        return self.answer(make(goal=goal, length=length, avoid=avoid, skip=skip, top=top))

    def answer(self, query: RouteQuery) -> Route:
        """`route`, for a checked query. Its `task` and `done` give way to the belief's."""
        with self._lock:
            belief, estimate, scene = self.belief, self._estimate, self._scene
        router = self._router
        known = dataclasses.replace(query, task=belief.task, done=None)
        asked = router.in_ids(scene.observation(router), known)
        route = route_from(estimate, asked, query.top, router)
        if belief.familiar and belief.on_task:
            return route
        return without_confidence(route, belief.familiar)

    def memory(self) -> dict[str, Any]:
        """What it has seen and been told, as JSON's types and arrays, until its next change.

        A journal keeps this, so that a restart need not go through every second again.
        """
        with self._lock:
            return self._tracker.memory() | self._scene._asdict() | {"layout": _MEMORY_LAYOUT}

    def recall(self, memory: dict[str, Any]) -> None:
        """Go on from the `memory` of a follower of the same guide and task.

        Raises ValueError, and changes nothing, if another release laid it out differently.
        """
        if memory.get("layout") != _MEMORY_LAYOUT:
            raise ValueError("the follower's memory is from another release")
        with self._lock:
            self._tracker.recall(memory)
            self._scene = Scene(memory["rows"], memory["familiar"])
            self._believe()

    def _ids(self, step: object, argument: str) -> list[int]:
        return self._names.ids[self._names.spelling(step, argument)]

    def _believe(self) -> Belief:
        calibration, knowledge = self._tracker.calibration, self._router.knowledge
        logits = calibration.task(self._tracker.task_clues())
        self._estimate = estimate = self._tracker.estimate(logits, self._task)
        on_task = (
            self._task is None or self._tracker.behind(logits, self._task) < calibration.off_task
        )
        self.belief = Belief(
            task=knowledge.tasks[estimate.task],
            current=None if estimate.current is None else knowledge.steps[estimate.current],
            done=[knowledge.steps[step] for step in estimate.done],
            confidence=estimate.confidence * (on_task or estimate.begun is not None),
            task_confidence=float(estimate.tasks[estimate.task]),
            familiar=self._scene.familiar,
            on_task=on_task,
        )
        return self.belief

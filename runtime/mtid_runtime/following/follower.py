"""The follower that a program holds: rows and told facts in, beliefs and routes out."""

import dataclasses
import math
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.observations import OBSERVATION_SECONDS, as_row
from mtid_runtime.core.vocabulary import StepNames
from mtid_runtime.errors import InputError
from mtid_runtime.following.estimate import Estimate
from mtid_runtime.following.tracker import Tracker
from mtid_runtime.following.trust import Calibration, Chance, calibrated
from mtid_runtime.routing.query import MAX_NAMES, RouteQuery
from mtid_runtime.routing.route import Route
from mtid_runtime.routing.router import Router

_MEMORY_LAYOUT = 1  # to be raised when what a stream changes does
_PREFERENCE = 1.0  # of the next steps of all likely histories, beside those of the likeliest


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

    def __init__(
        self,
        router: Router,
        tracker: Tracker,
        calibration: Calibration,
        task: int | None,
    ) -> None:
        self._router, self._tracker, self._calibration = router, tracker, calibration
        self._task = task
        self._names = StepNames(router.knowledge.steps)
        self._lock = threading.Lock()
        self._scene = deque[Floats](maxlen=OBSERVATION_SECONDS)  # the latest rows in a row
        self._familiar = True
        self._believe()

    def add(self, row: ArrayLike) -> Belief:
        """Take the next second's features."""
        values = as_row(row, self._tracker.width, "row").copy()
        with self._lock:
            alone = np.tile(values, (1, OBSERVATION_SECONDS))
            self._familiar = bool(self._router.recognises(alone)[0])
            if not self._familiar:
                return self._miss(1)
            self._scene.append(values)
            self._tracker.see(values[None])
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
            return self._miss(seconds) if seconds else self.belief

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
            belief, estimate, rows = self.belief, self._estimate, list(self._scene)
        scene = (
            np.concatenate(rows[:1] * (OBSERVATION_SECONDS - len(rows)) + rows) if rows else None
        )
        if scene is not None and not self._router.recognises(scene[None])[0]:
            scene = None  # familiar seconds of different steps, whose mean is like none
        known = dataclasses.replace(query, task=belief.task, done=tuple(belief.done))
        asked = self._router.in_ids(scene, known)
        first = estimate.current
        slots = estimate.chains.order.slots[estimate.task]
        if first is not None and (first in (*asked.avoid, *asked.skip) or not slots[first]):
            first = None
        exact = calibrated(self._calibration.state, estimate.state_chance()) * self._fresh(estimate)
        upcoming = np.log(estimate.upcoming + 1e-3)
        prefer = _PREFERENCE * (1 - exact) * (upcoming - upcoming.max())
        route = self._router.answer(
            dataclasses.replace(asked, first=first, prefer=prefer), query.top
        )

        if not (belief.familiar and belief.on_task and route.familiar):
            return _scaled(
                route, 0.0, 0.0, finished=False, familiar=belief.familiar and route.familiar
            )
        if first is not None and route.step_ids[:1] == [first]:
            return _scaled(route, min(exact, belief.confidence), belief.confidence)
        # Either the history is as believed, or the answer is right all the same.
        sure = exact * route.next_confidence
        if route.next_confidence:
            sure += (1 - exact) * self._right_anyway(estimate, route, asked.goal is None)
        if route.finished:
            return _scaled(route, sure / max(route.confidence, 1e-9), sure)
        return _scaled(route, exact, sure)

    def memory(self) -> dict[str, Any]:
        """What it has seen and been told, as JSON's types and arrays, until its next change.

        A journal keeps this, so that a restart need not go through every second again.
        """
        with self._lock:
            own = {"layout": _MEMORY_LAYOUT, "scene": list(self._scene), "familiar": self._familiar}
            return self._tracker.memory() | own

    def recall(self, memory: dict[str, Any]) -> None:
        """Go on from the `memory` of a follower of the same guide and task.

        Raises ValueError, and changes nothing, if another release laid it out differently.
        """
        if memory.get("layout") != _MEMORY_LAYOUT:
            raise ValueError("the follower's memory is from another release")
        with self._lock:
            self._tracker.recall(memory)
            self._scene = deque(memory["scene"], maxlen=OBSERVATION_SECONDS)
            self._familiar = memory["familiar"]
            self._believe()

    def _right_anyway(self, estimate: Estimate, route: Route, to_the_end: bool) -> float:
        """The probability of a route's first step, if its history is not quite the true one."""
        chances, fresh = estimate.first_chances(), self._fresh(estimate)
        if route.finished:
            over = calibrated(self._calibration.over, Chance(float(chances[-1]), True))
            return fresh * estimate.least_done * (over if to_the_end else 0.5)
        chance = Chance(float(chances[route.step_ids[0]]), True)
        return fresh * calibrated(self._calibration.first, chance)

    def _ids(self, step: object, argument: str) -> list[int]:
        return self._names.ids[self._names.spelling(step, argument)]

    def _miss(self, seconds: float) -> Belief:
        self._scene.clear()
        self._tracker.gap += seconds
        return self._believe()

    def _fresh(self, estimate: Estimate) -> float:
        """The probability that nothing has changed since the last second that was seen."""
        unseen = self._tracker.gap if estimate.begun is None else 0
        return math.exp(-unseen / self._tracker.usual_seconds)

    def _believe(self) -> Belief:
        calibration, knowledge = self._calibration, self._router.knowledge
        logits = calibration.task(self._tracker.task_clues())
        self._estimate = estimate = self._tracker.estimate(logits, self._task)
        on_task = (
            self._task is None or self._tracker.behind(logits, self._task) < calibration.off_task
        )
        confidence = calibrated(calibration.current, estimate.current_chance())
        self.belief = Belief(
            task=knowledge.tasks[estimate.task],
            current=None if estimate.current is None else knowledge.steps[estimate.current],
            done=[knowledge.steps[step] for step in estimate.done],
            confidence=confidence * self._fresh(estimate) * (on_task or estimate.begun is not None),
            task_confidence=float(estimate.tasks[estimate.task]),
            familiar=self._familiar,
            on_task=on_task,
        )
        return self.belief


def _scaled(route: Route, share: float, next_confidence: float, **changes: bool) -> Route:
    """The route with a share of its confidence, and never more than that in its first step."""
    share = min(share, next_confidence / max(route.confidence, 1e-9))
    alternatives = [
        dataclasses.replace(one, confidence=min(share, 1) * one.confidence)
        for one in route.alternatives[1:]
    ]
    best = dataclasses.replace(route.alternatives[0], confidence=share * route.confidence)
    return dataclasses.replace(
        route,
        confidence=best.confidence,
        next_confidence=next_confidence,
        alternatives=[best, *alternatives],
        **changes,
    )

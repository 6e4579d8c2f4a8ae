"""A run as the sum of its events. A live session, a resumed one and a replay all go through it."""

import dataclasses
import time
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.vocabulary import StepNames
from mtid_runtime.errors import InputError
from mtid_runtime.planner import Planner
from mtid_runtime.robot.events import Change, Event, Sighting
from mtid_runtime.routing.query import MAX_NAMES, Run
from mtid_runtime.routing.route import Route

if TYPE_CHECKING:
    from mtid_runtime import Follower

NEW_RUN = Run(done=())
MAX_ID_LENGTH = 200
MAX_IDS = 4 * MAX_NAMES

_PLAIN_MEMORY = ("position", "timestamp", "streamed_until", "whole", "_second", "_told", "_begun")

Id = str | int | None


class RunState:
    """Events are made first and applied afterwards, so that a journal can keep them in between.

    Making an event checks it and changes nothing. One thread uses a state at a time.
    """

    def __init__(self, planner: Planner) -> None:
        self._planner, self.progress = planner, NEW_RUN
        self.follower: Follower | None = None
        self.whole = True  # False once seconds are missing from the record
        self.timestamp: float | None = None  # of the last row that the program gave
        self.streamed_until: float | None = None  # Unix time
        self.position = 0  # of the next event
        self._second = self._told = 0
        self._begun: str | None = None
        self._start: Event | None = None
        self._ids: dict[str, tuple[str, str | None]] = {}

    def event(
        self, kind: Change | Sighting, data: dict[str, Any], features: Floats | None = None
    ) -> Event:
        self.position += 1
        return Event(self.position - 1, self._second, time.time(), kind, data, features)

    def start(self, settings: dict[str, Any], follow: bool, id: Id) -> Event:
        if not isinstance(follow, bool):
            raise InputError(f"follow must be true or false, not {follow!r}.")
        run = self._changed(settings, follow)
        (data, goal), (usual, _) = _stored(vars(run)), _stored(vars(NEW_RUN))
        data = {name: value for name, value in data.items() if value != usual[name]}
        return self.event("start", data | {"follow": follow, "id": _as_id(id)}, goal)

    def repeats_start(self, event: Event) -> bool:
        """Whether `event` is the one that began this run, sent again."""
        ours, id = self._start, event.data["id"]
        if ours is None or id is None or ours.data["id"] != id:
            return False
        if (ours.data, _goal(ours)) != (event.data, _goal(event)):
            raise InputError(
                f"The id {id!r} began the present run, with other settings. A new run needs a "
                "new id."
            )
        return True

    def update(self, changes: dict[str, Any]) -> Event:
        run = self._changed(changes, self.follower is not None)
        return self.event("update", *_stored({name: getattr(run, name) for name in changes}))

    def step(self, kind: Change, step: str | None, id: Id) -> Event | None:
        """The event that tells of one step, or None if its `id` has been applied."""
        step, id = self._spelling(kind, step), _as_id(id)
        if id is not None and (earlier := self._ids.get(id)) is not None:
            if earlier == (kind, step):
                return None
            raise InputError(
                f"The id {id!r} was already used in this run, for {earlier[0]} {earlier[1]!r}. "
                "Each change needs an id of its own, and only a retry repeats one."
            )
        done = self.progress.done
        if kind == "done" and done is None and self.follower is None:
            raise InputError("The history is unknown, so no step can join it. Set done first.")
        if kind == "done" and max(len(done or ()), self._told) >= MAX_NAMES:
            raise InputError(f"A run may have {MAX_NAMES:,} steps done. Begin a new one.")
        if id is not None and len(self._ids) >= MAX_IDS:
            raise InputError(f"A run may have {MAX_IDS:,} changes with an id. Begin a new one.")
        return self.event(kind, {"step": step, "id": id})

    def apply(self, event: Event) -> None:
        """A name that this planner lacks, as from another bundle's run, raises InputError."""
        self.position = max(self.position, event.position + 1)
        if event.second > self._second:
            self.whole = False
            self._wait(event.second - self._second)
        match event.kind:
            case "start":
                self._start, self.progress = event, self._changed(_settings(event))
                if event.data["follow"]:
                    self.follower = self._planner.follower(self.progress.task, self.progress.done)
            case "update":
                self._update(_settings(event))
            case "begin" | "done" | "avoid" | "skip":
                self._tell(event.kind, event.data["step"])
                if event.data["id"] is not None:
                    self._ids[event.data["id"]] = event.kind, event.data["step"]
            case "gap":
                self._wait(event.data["seconds"])
                self.streamed_until = event.time
            case "row":
                self._second += 1
                self.streamed_until, self.timestamp = event.time, event.data.get("timestamp")
                if self.follower is not None and event.features is not None:
                    self.follower.add(event.features)

    def memory(self) -> dict[str, Any]:
        """The sum of the events so far, as JSON's types and arrays, until the next one."""
        return {name: getattr(self, name) for name in _PLAIN_MEMORY} | {
            "progress": vars(self.progress),
            "ids": list(self._ids.items()),
            "follower": self.follower and self.follower.memory(),
        }

    def recall(self, memory: dict[str, Any]) -> None:
        """Go on from a `memory` of this run, with only its start applied.

        One of another layout raises KeyError, TypeError or ValueError, and spoils this state.
        """
        vars(self).update({name: memory[name] for name in _PLAIN_MEMORY})
        self.progress = self._changed(memory["progress"])
        self._ids = {id: (kind, step) for id, (kind, step) in memory["ids"]}
        if self.follower is not None:
            self.follower = self._planner.follower(self.progress.task)
            self.follower.recall(memory["follower"])

    def route(self, run: Run, start: Floats | None, length: int | None, top: int) -> Route:
        """The route from `start`, or from the follower. `run` is the progress when it was asked.

        Without a follower, any number of threads may call this at once.
        """
        router = self._planner.router
        query = router.queries.make(run, length=length, top=top)
        if self.follower is None:
            assert start is not None
            return router.route(start, query)
        followed = self.follower.answer(query)
        if start is None:
            return followed
        belief = self.follower.belief
        believed = dataclasses.replace(query, task=belief.task, done=tuple(belief.done))
        return _no_surer(router.route(start, believed), followed)

    @cached_property
    def _names(self) -> StepNames:
        return StepNames(self._planner.router.knowledge.steps)

    def _spelling(self, kind: Change, step: object) -> str | None:
        return None if kind == "begin" and step is None else self._names.spelling(step, kind)

    def _changed(self, changes: dict[str, Any], follow: bool = False) -> Run:
        if not changes and not follow:  # which needs no guide
            return self.progress
        run = self._planner.router.queries.change(self.progress, **changes)
        if follow:
            self._planner.follower(run.task, run.done)  # refuses what cannot be followed
        return run

    def _update(self, changes: dict[str, Any]) -> None:
        task, self.progress = self.progress.task, self._changed(changes)
        run = self.progress
        if self.follower is not None and ("done" in changes or run.task != task):
            # What was believed of another task does not carry over, and some of the job has passed.
            unknown = "done" not in changes and not run.done and self._second > 0
            self.follower = self._planner.follower(run.task, None if unknown else run.done)
            self._told, self._begun = 0, None
        if self._begun in (*run.avoid, *run.skip):
            self._begin(None)

    def _begin(self, step: str | None) -> None:
        self._begun = step
        if self.follower is not None:
            self.follower.begin(step)

    def _tell(self, kind: Change, name: str) -> None:
        if kind == "begin":
            return self._begin(self._spelling(kind, name))
        run, step = self.progress, self._names.spelling(name, kind)
        changes: dict[str, Any] = {}
        if kind == "done" and run.done is not None:
            changes = {"done": (*run.done, step)}
        elif kind in ("avoid", "skip"):  # the later word holds
            other = "skip" if kind == "avoid" else "avoid"
            changes = {
                kind: tuple(dict.fromkeys((*getattr(run, kind), step))),
                other: tuple(kept for kept in getattr(run, other) if kept != step),
            }
        self.progress = dataclasses.replace(run, **changes)
        if kind == "done" and self.follower is not None:
            self.follower.mark_done(step)
            self._told += 1
        if step == self._begun:
            self._begin(None)

    def _wait(self, seconds: int) -> None:
        self._second += seconds
        if self.follower is not None:
            self.follower.wait(seconds)


def _as_id(id: object) -> str | None:
    if id is None:
        return None
    if isinstance(id, bool) or not isinstance(id, str | int | np.integer):
        raise InputError(f"id must be text or a whole number, not a {type(id).__name__}.")
    if not 1 <= len(text := str(id)) <= MAX_ID_LENGTH:
        raise InputError(f"id must have 1 to {MAX_ID_LENGTH} characters, not {len(text):,}.")
    return text


def _stored(settings: dict[str, Any]) -> tuple[dict[str, Any], Floats | None]:
    """Settings as an event's data, and a seen goal as its features."""
    data = {k: list(v) if isinstance(v, tuple) else v for k, v in settings.items()}
    if isinstance(goal := data.get("goal"), np.ndarray):
        return data | {"goal": None}, goal
    return data, None


def _settings(event: Event) -> dict[str, Any]:
    settings = {name: event.data[name] for name in vars(NEW_RUN) if name in event.data}
    return settings if event.features is None else settings | {"goal": event.features}


def _goal(event: Event) -> bytes | None:
    return None if event.features is None else event.features.tobytes()


def _no_surer(route: Route, limit: Route) -> Route:
    """`route` took a believed history for a fact, so it gets no more confidence than `limit`."""
    if route.finished and not limit.finished:
        return limit
    return dataclasses.replace(
        route,
        confidence=min(route.confidence, limit.confidence),
        next_confidence=min(route.next_confidence, limit.next_confidence),
        alternatives=[
            dataclasses.replace(other, confidence=min(other.confidence, limit.confidence))
            for other in route.alternatives
        ],
    )

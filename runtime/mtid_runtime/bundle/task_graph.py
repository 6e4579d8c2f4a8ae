"""What a task requires: which steps, how often, and which steps each one needs first."""

import graphlib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

from pydantic import Field

from mtid_runtime.core.records import Record

MAX_TIMES = 1000


@dataclass(frozen=True)
class GraphStep(Record):
    step: Annotated[int, Field(ge=0)]
    times: Annotated[int, Field(ge=0, le=MAX_TIMES)] = 1
    """How often the task requires it, at the least. With 0 it is optional."""
    needs: tuple[int, ...] = ()
    """The steps that must have been done once before its first time."""
    may_need: tuple[int, ...] = ()
    """The videos leave it open whether it needs these. It does not wait for them, but is blocked
    if one of them fails."""


@dataclass(frozen=True)
class TaskGraph(Record):
    """A step that it does not list is optional, and needs nothing."""

    steps: tuple[GraphStep, ...] = ()
    given: bool = False
    """A person stated it. Otherwise it was learnt from the training videos."""

    def __post_init__(self) -> None:
        if len(self.times) < len(self.steps):
            raise ValueError("steps must list each step once")
        if not all(need in self.times for one in self.steps for need in one.may_need):
            raise ValueError("steps must list every step that another may need")
        try:
            graphlib.TopologicalSorter(self.needs).prepare()
        except graphlib.CycleError:
            raise ValueError("steps must not need each other in a cycle") from None

    @cached_property
    def times(self) -> dict[int, int]:
        return {one.step: one.times for one in self.steps}

    @cached_property
    def needs(self) -> dict[int, tuple[int, ...]]:
        return {one.step: one.needs for one in self.steps}

    @cached_property
    def may_need(self) -> dict[int, tuple[int, ...]]:
        return {one.step: one.may_need for one in self.steps}

    @cached_property
    def named(self) -> tuple[int, ...]:
        """Every step that it lists or that one needs, each after its needs."""
        return tuple(graphlib.TopologicalSorter(self.needs).static_order())

    @cached_property
    def earlier(self) -> dict[int, frozenset[int]]:
        """For each named step, all that it needs, directly or not."""
        return self._needs_through(self.named)

    @cached_property
    def awaited(self) -> dict[int, frozenset[int]]:
        """For each named step, its direct needs. An optional one also hands on its own."""
        return self._needs_through([step for step in self.named if not self.times.get(step)])

    def allows(self, done: Collection[int], step: int) -> bool:
        """Whether `step` may come next. One that is done may always come again."""
        if step in done:
            return True
        if not self.times.get(step) and any(step in self.earlier.get(d, ()) for d in done):
            return False  # an optional step has missed its place
        return all(need in done for need in self.awaited.get(step, ()) if self.times.get(need))

    def is_sound(self, history: Sequence[int]) -> bool:
        """Whether each step was allowed when it came."""
        return all(self.allows(history[:index], step) for index, step in enumerate(history))

    def missing(self, done: Sequence[int]) -> list[int]:
        """The required steps that are not yet done often enough."""
        counts = Counter(done)
        return [step for step, times in self.times.items() if counts[step] < times]

    def completes(self, done: Sequence[int], route: Sequence[int] = ()) -> bool:
        """Whether each step of `route` is allowed after `done`, and nothing is missing then."""
        whole = [*done, *route]
        allowed = (self.allows(whole[:i], whole[i]) for i in range(len(done), len(whole)))
        return all(allowed) and not self.missing(whole)

    def _needs_through(self, passed: Collection[int]) -> dict[int, frozenset[int]]:
        found: dict[int, frozenset[int]] = {}
        passed = set(passed)
        for step in self.named:
            direct = self.needs.get(step, ())
            found[step] = frozenset(direct).union(*(found[n] for n in direct if n in passed))
        return found

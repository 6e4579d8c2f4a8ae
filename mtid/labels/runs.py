"""The steps of one run in a robot's journal, from what it was told and what it believed.

Times count the run's rows, so seconds that have no row are closed up.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mtid_runtime.robot.events import Event

_FLICKER_SECONDS = 5  # a step that is believed again within this time has gone on


class Span(NamedTuple):
    step: str
    start: int
    end: int
    believed: bool = False  # and never told


@dataclass(frozen=True)
class _Told:
    step: str
    begun: int | None  # if the program said so
    earliest: int  # the last change before it, or the first route since then that began with it
    end: int


class RunSteps:
    """Give it a run's events in order. It keeps no features."""

    def __init__(self) -> None:
        self.rows = 0
        self._given_task: str | None = None
        self._seen_task: str | None = None
        self._history: list[_Told | str] = []  # a bare name was done at no known time
        self._begun: dict[str, int] = {}
        self._named: dict[str, int] = {}
        self._last_change = 0
        self._currents: list[tuple[str | None, int]] = []  # each with its first row
        self._believed: list[str] = []

    @property
    def task(self) -> str | None:
        return self._given_task or self._seen_task

    def add(self, event: Event) -> None:
        data = event.data
        match event.kind:
            case "row":
                self.rows += 1
            case "start" | "update":
                self._given_task = data.get("task", self._given_task)
                if "done" in data:
                    self._correct(data["done"] or [])
            case "begin" if data["step"] is None:  # withdrawn
                self._begun.clear()
            case "begin":
                self._begun[data["step"]] = self.rows
            case "done" | "avoid":
                step, begun = data["step"], self._begun.pop(data["step"], None)
                if event.kind == "done":
                    named = self._named.get(step, self.rows)
                    earliest = named if named < self.rows else self._last_change
                    self._history.append(_Told(step, begun, earliest, self.rows))
                self._last_change, self._named = self.rows, {}
            case "answer":
                self._seen_task = data["route"]["task"]
                for step in data["route"]["steps"][:1]:
                    self._named.setdefault(step, self.rows)
            case "belief":
                self._believe(data)

    def spans(self) -> list[Span]:
        """In order of time. A told step of which no second was seen has an empty one."""
        believed, told, last = self._believed_spans(), [], dict[str, int]()
        for fact in self._history:
            if isinstance(fact, str):
                continue
            since, last[fact.step] = last.get(fact.step, -1), fact.end
            before = [span for span in believed if span.start <= fact.end]
            own = next((s for s in reversed(before) if s.step == fact.step and s.end > since), None)
            others = [span.end for span in before if span is not own and span.end < fact.end]
            start, end = max([fact.earliest, *others]), fact.end
            if own is not None:
                believed.remove(own)
                if own.start < end:
                    # Told of after the job had moved on, it ended when it was seen to.
                    moved_on = own is not before[-1] or own.end <= fact.earliest
                    start, end = (own.start, min(own.end, end)) if moved_on else (own.start, end)
                    start = max(start, since)
            if fact.begun is not None:
                start, end = fact.begun, fact.end
            told.append(Span(fact.step, start, end))
        return sorted(told + believed, key=lambda span: (span.start, span.end))

    def inferred(self) -> list[str]:
        """The steps that the follower believes done, though it never had them under way."""
        known = [span.step for span in self.spans()]
        known += [fact for fact in self._history if isinstance(fact, str)]
        return list(Counter(self._believed) - Counter(known))

    def _correct(self, done: list[str]) -> None:
        """A history that is replaced keeps the times of the steps with which both begin."""
        kept = 0
        for fact, name in zip(self._history, done, strict=False):
            if name != (fact if isinstance(fact, str) else fact.step):
                break
            kept += 1
        self._history[kept:] = done[kept:]
        if done[kept:]:
            self._last_change, self._named = self.rows, {}

    def _believe(self, belief: dict[str, Any]) -> None:
        current = belief["current"]
        self._seen_task = belief["task"]
        self._believed = [*belief["done"], *([] if current is None else [current])]
        if not self._currents or self._currents[-1][0] != current:
            self._currents.append((current, max(0, self.rows - 1)))

    def _believed_spans(self) -> list[Span]:
        """When each step of the last belief was under way. Steps that it took back are left out."""
        ends = [*(start for _, start in self._currents[1:]), self.rows]
        stretches = [
            Span(step, start, end, believed=True)
            for (step, start), end in zip(self._currents, ends, strict=False)
            if step is not None and start < end
        ]
        return [_main_part(parts) for parts in _aligned(self._believed, stretches) if parts]


def _aligned(steps: Sequence[str], stretches: Sequence[Span]) -> list[list[Span]]:
    """For each step, its stretches, such that both keep their order and most seconds agree."""
    if not steps:
        return []
    names = np.array(steps)
    best = np.zeros((len(stretches) + 1, len(steps)), np.int32)  # with the steps up to each one
    for index, (step, start, end, _) in enumerate(stretches):
        best[index + 1] = np.maximum.accumulate(best[index] + (end - start) * (names == step))
    parts: list[list[Span]] = [[] for _ in steps]
    at = len(steps) - 1
    for scores, stretch in zip(best[:0:-1], reversed(stretches), strict=True):
        at = int(np.searchsorted(scores, scores[at]))
        if steps[at] == stretch.step:
            parts[at].insert(0, stretch)
    return parts


def _main_part(parts: list[Span]) -> Span:
    joined = parts[:1]
    for part in parts[1:]:
        if part.start - joined[-1].end <= _FLICKER_SECONDS:
            joined[-1] = joined[-1]._replace(end=part.end)
        else:
            joined.append(part)
    return max(joined, key=lambda span: span.end - span.start)

"""Ask a bundle the questions of a journal, and find the answers that differ."""

import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mtid_runtime.core.progress import progress
from mtid_runtime.errors import InputError, MtidWarning, PlanningError
from mtid_runtime.planner import Planner
from mtid_runtime.robot.events import Event
from mtid_runtime.robot.journal import reader
from mtid_runtime.robot.journal.format import BundleRecord, RunRecord
from mtid_runtime.robot.run_state import RunState

SHOWN = 50
CONFIDENCE_TOLERANCE = 0.01  # back ends round differently

_EXACT = ("task", "steps", "finished", "familiar", "blocked", "overdue")
_CONFIDENCES = ("confidence", "next_confidence")


@dataclass(frozen=True)
class Difference:
    run: int
    session: str
    time: float  # Unix time
    second: int  # of the run's stream
    fields: list[str]  # "next_step" if the first steps differ, or "refused" alone
    recorded: dict[str, Any]
    replayed: dict[str, Any]  # only an `error`, if it was refused


@dataclass
class Replay:
    bundle: str
    runs: int = 0
    answers: int = 0  # that were compared
    different: int = 0
    by_field: dict[str, int] = field(default_factory=Counter)
    differences: list[Difference] = field(default_factory=list)  # the first few
    not_compared: dict[str, int] = field(default_factory=Counter)  # answers, by reason


def replay(journal: Path, planner: Planner, shown: int = SHOWN) -> Replay:
    """Each run keeps the history that it had: a replay cannot know what other answers would do."""
    ours, runs = BundleRecord.of(planner.manifest), reader.runs(journal)
    _ = planner.router  # refuses a bundle that gives no routes
    if runs and not any(run.bundle.same_features(ours) for run in runs):
        raise InputError(
            f"The runs in {journal} hold the features of another encoder or width than this "
            "bundle reads, and a journal keeps no pictures. Replay a bundle with the same encoder."
        )
    report = Replay(ours.checksum, len(runs))
    with progress("Replaying runs", len(runs)) as advance, warnings.catch_warnings():
        warnings.simplefilter("ignore", MtidWarning)  # of scenes that `familiar` speaks for
        for run in runs:
            for event, answer in _answers(journal, run, planner, run.bundle.same_features(ours)):
                if isinstance(answer, str):
                    report.not_compared[answer] += 1
                else:
                    _compare(report, run, event, answer, shown)
            advance()
    return report


def _answers(
    journal: Path, run: RunRecord, planner: Planner, readable: bool
) -> Iterator[tuple[Event, dict[str, Any] | str]]:
    """Each recorded answer with the new one, or with the reason why there is none to compare."""
    state, refusal = RunState(planner), None
    for event in reader.events(journal, run.id):
        if readable and refusal is None:
            try:
                state.apply(event)
            except (InputError, PlanningError) as error:  # such as a step that this bundle lacks
                refusal = {"error": str(error)}
        if event.kind != "answer":
            continue
        if not readable:
            yield event, "their features are of another encoder"
        elif state.follower is not None and not state.whole:
            yield event, "rows that the follower saw are no longer in the journal"
        else:
            yield event, refusal or _ask(state, event)


def _ask(state: RunState, event: Event) -> dict[str, Any]:
    try:
        route = state.route(state.progress, event.features, event.data["length"], event.data["top"])
    except (InputError, PlanningError) as error:
        return {"error": str(error)}
    return {name: getattr(route, name) for name in (*_EXACT, *_CONFIDENCES)}


def _compare(report: Replay, run: RunRecord, event: Event, new: dict[str, Any], shown: int) -> None:
    old = {name: event.data["route"][name] for name in (*_EXACT, *_CONFIDENCES)}
    if "error" in new:
        fields = ["refused"]
    else:
        fields = ["next_step"] if old["steps"][:1] != new["steps"][:1] else []
        fields += [name for name in _EXACT if old[name] != new[name]]
        fields += [n for n in _CONFIDENCES if abs(old[n] - new[n]) > CONFIDENCE_TOLERANCE]
    report.answers += 1
    report.different += bool(fields)
    for name in fields:
        report.by_field[name] += 1
    if fields and len(report.differences) < shown:
        where = run.id, run.session, event.time, event.second
        report.differences.append(Difference(*where, fields, old, new))

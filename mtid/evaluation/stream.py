"""Replay videos second by second through the follower, which is told nothing of what is done."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields
from itertools import groupby, pairwise

import numpy as np

from mtid.data.dataset import Dataset, LabelledVideo
from mtid.data.windows import observe
from mtid.evaluation.metrics import Reliability, reliability
from mtid.evaluation.tally import Intervals, Tally, estimate, passes_gate
from mtid.guide.model import Guide
from mtid_runtime.bundle.follower import Pace
from mtid_runtime.bundle.knowledge import Knowledge
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.core.progress import progress
from mtid_runtime.following.follower import Belief, Follower
from mtid_runtime.following.model import Segment

WRONG_TASK_SECONDS = 120  # within which `on_task` should turn False
MAX_WRONG_TASKS = 8  # for each video

_Required = dict[str, Counter[str]]  # for each task, how often it requires each step


@dataclass(frozen=True)
class StreamScores:
    """In percent, but for `changes` and `end_delay`. None is for what was not measured."""

    intervals: Intervals
    current: float | None = None  # of the seconds whose middle lies in a labelled step
    next_step: float | None = None  # of the boundaries
    done_f1: float | None = None
    changes: float | None = None  # of `current`, a minute
    early_end: float | None = None  # of the videos
    end_noticed: float | None = None  # of the videos
    end_delay: float | None = None  # seconds after the last step, where the end is noticed


@dataclass(frozen=True)
class Comparison:
    follower: StreamScores
    each_second: StreamScores  # a baseline without memory
    no_camera: StreamScores  # a baseline of the order and the usual durations
    hindsight: StreamScores  # what `mtid follow` makes of the finished video


@dataclass(frozen=True)
class OnTask:
    """In percent."""

    intervals: Intervals
    right_task: float  # of the seconds, at which `on_task` is True
    wrong_task: float | None = None  # of the tries, in which it turns False in time


@dataclass(frozen=True)
class Stream:
    videos: int
    seconds: int
    boundaries: int
    videos_past_end: int  # that go on after their last step, so that its end can be seen
    no_task: Comparison
    task_given: Comparison
    on_task: OnTask
    confidence: Reliability  # over all seconds, with no task given
    task_confidence: Reliability


@dataclass(frozen=True)
class Followed:
    """A video's timelines: the true one, and `current` with no task and with the task given."""

    name: str
    task: str
    seconds: int
    true: list[Segment]
    no_task: list[Segment]
    task_given: list[Segment]
    current: float | None  # the figure, with no task given


@dataclass(frozen=True)
class _Trace:
    """What a follower said. Each part is indexed by the number of rows that it had seen."""

    beliefs: list[Belief]
    upcoming: dict[int, str | None]
    finished: list[int]  # where "finished" passed the gate


def follow_videos(guide: Guide, dataset: Dataset) -> tuple[Stream, list[Followed]]:
    """Follow each test video, with and without its task. The dataset has the guide's ids."""
    dataset.require("test")
    model, knowledge = guide.following, guide.knowledge
    known = [task for task, seen in zip(knowledge.tasks, knowledge.sequences, strict=True) if seen]
    tallies = defaultdict[tuple[bool, str], list[Tally]](list)  # by "task given" and contender
    required = _required(knowledge)
    on_task, followed, sureness = list[Tally](), list[Followed](), []
    with progress("Following videos", len(dataset.usable["test"])) as advance:
        for video in dataset.read_videos("test"):
            rows, task = video.features, knowledge.tasks[video.task]
            true = [Segment(knowledge.steps[step.id], step.start, step.end) for step in video.steps]
            labels, beliefs = _labels(true, len(rows)), {}
            for given in (False, True):
                told = task if given and task in known else None
                trace = _trace(model.follower(told), rows, _boundaries(true), required)
                beliefs[given] = trace.beliefs[1:]
                hindsight = model.label(rows, told).segments
                named = [next(iter(steps), None) for steps in _labels(hindsight, len(rows))]
                tallies[given, "follower"].append(_judge(trace, true, len(rows)))
                tallies[given, "each_second"].append(_each_second(guide, video, true, told))
                tallies[given, "hindsight"].append(_judge_current(named, labels))

            on_task.append(tally := Tally())
            for belief in beliefs[True]:
                tally.add_percent(right_task=belief.on_task)
            for wrong in _wrong_tasks(known, task, len(followed)):
                said = map(model.follower(wrong).add, rows[:WRONG_TASK_SECONDS])
                tally.add_percent(wrong_task=not all(belief.on_task for belief in said))
            for belief, steps in zip(beliefs[False], labels, strict=True):
                right = belief.current in steps if steps else belief.current is None
                sureness.append(
                    (belief.confidence, right, belief.task_confidence, belief.task == task)
                )
            score = tallies[False, "follower"][-1].mean("current")
            lanes = _spans(beliefs[False]), _spans(beliefs[True])
            followed.append(Followed(video.name, task, len(rows), true, *lanes, score))
            advance()
    for given in (False, True):
        tallies[given, "no_camera"] = _no_camera(guide, followed, known if given else ())

    def comparison(given: bool) -> Comparison:
        found = {f.name: estimate(tallies[given, f.name])[None] for f in fields(Comparison)}
        return Comparison(**{k: StreamScores(e.intervals, **e.means) for k, e in found.items()})

    fit, columns = estimate(on_task)[None], np.array(sureness).T
    stream = Stream(
        videos=len(followed),
        seconds=len(sureness),
        boundaries=sum(len(video.true) for video in followed),
        videos_past_end=sum(
            max(span.end for span in video.true) + OBSERVATION_SECONDS <= video.seconds
            for video in followed
        ),
        no_task=comparison(False),
        task_given=comparison(True),
        on_task=OnTask(fit.intervals, **fit.means),
        confidence=reliability(*columns[:2]),
        task_confidence=reliability(*columns[2:]),
    )
    return stream, followed


def _required(knowledge: Knowledge) -> _Required:
    return {
        task: Counter({knowledge.steps[step]: times for step, times in graph.times.items()})
        for task, graph in zip(knowledge.tasks, knowledge.graphs, strict=True)
    }


def _trace(
    follower: Follower, rows: Floats, boundaries: Collection[int], required: _Required
) -> _Trace:
    """A route costs far more than a second does, so one is asked for only where it counts."""
    trace = _Trace([], {}, [])
    for seen in range(len(rows) + 1):
        belief = follower.add(rows[seen - 1]) if seen else follower.belief
        trace.beliefs.append(belief)
        may_be_finished = belief.current is None and required[belief.task] <= Counter(belief.done)
        if seen in boundaries or may_be_finished:
            route = follower.route(top=1)
            trace.upcoming[seen] = next((s for s in route.steps if s != belief.current), None)
            if route.finished and passes_gate(route):
                trace.finished.append(seen)
    return trace


def _judge(trace: _Trace, true: Sequence[Segment], seconds: int) -> Tally:
    currents = [belief.current for belief in trace.beliefs[1 : seconds + 1]]
    tally = _judge_current(currents, _labels(true, seconds))
    for index, (span, seen) in enumerate(zip(true, _boundaries(true), strict=True)):
        tally.add_percent(next_step=trace.upcoming[seen] == span.step)
        if begun := {earlier.step for earlier in true[:index]}:
            believed = {*trace.beliefs[seen].done, trace.beliefs[seen].current} - {None}
            tally.add_percent(done_f1=2 * len(believed & begun) / (len(believed) + len(begun)))
    early = any(seen <= true[-1].start for seen in trace.finished)
    over = min(max(span.end for span in true), seconds)
    delays = [] if early else [seen - over for seen in trace.finished if over <= seen <= seconds]
    tally.add_percent(early_end=early, end_noticed=bool(delays))
    if delays:
        tally.add(end_delay=delays[0])
    return tally


def _judge_current(currents: Sequence[str | None], labels: Sequence[list[str]]) -> Tally:
    tally = Tally()
    for current, steps in zip(currents, labels, strict=True):
        if steps:
            tally.add_percent(current=current in steps)
    for before, current in pairwise([*currents[:1], *currents]):
        tally.add(changes=60 * (current != before))
    return tally


def _each_second(
    guide: Guide, video: LabelledVideo, true: list[Segment], task: str | None
) -> Tally:
    """Its next step is that of a route from the last three seconds, with no history."""
    rows = video.features
    tally = _judge_current(guide.following.each_second(rows, task), _labels(true, len(rows)))
    starts = observe(rows, np.array(_boundaries(true)) - OBSERVATION_SECONDS)
    for span, start in zip(true, starts, strict=True):
        tally.add_percent(next_step=guide.route(start, task=task, top=1).steps[:1] == [span.step])
    return tally


def _timetable(knowledge: Knowledge, pace: Pace, task: str | None, seconds: int) -> _Trace:
    """The training videos' orders, with each step for its usual time, vote on every second.

    A follower that is shown nothing would be a weaker baseline: in doubt, it names no step.
    """
    names, over = [*knowledge.steps, None], len(knowledge.steps)
    lengths = np.array(pace.step_seconds) + pace.pause_share * pace.pause_seconds
    orders = [
        np.array(order, int)
        for name, videos in zip(knowledge.tasks, knowledge.sequences, strict=True)
        if task in (None, name)
        for order in videos
    ]
    moments = np.arange(seconds + 1)
    now, following, begun = np.zeros((3, len(moments), len(names)))
    for order in orders:
        at = np.searchsorted(np.cumsum(lengths[order]), moments - 0.5, side="right")
        at[0] = -1
        padded = np.append(order, [over] * 2)
        now[moments, padded[at]] += 1
        following[moments, padded[at + 1]] += 1
        for step, first in zip(*np.unique(order, return_index=True), strict=True):
            begun[at >= first, step] += 1
    finished = 2 * now[:, over] > len(orders)
    currents = np.where(finished, over, now[:, :over].argmax(axis=1))
    following[moments, currents] = 0
    trace = _Trace([], {}, np.flatnonzero(finished)[1:].tolist())
    for seen, current in enumerate(currents):
        done = [knowledge.steps[step] for step in np.flatnonzero(2 * begun[seen] > len(orders))]
        trace.beliefs.append(Belief(task or "", names[current], done, 1, 1, True, True))
        trace.upcoming[seen] = names[following[seen, :over].argmax()]
    return trace


def _no_camera(guide: Guide, videos: Iterable[Followed], given: Collection[str]) -> list[Tally]:
    """It says the same of all the videos that it is told the same of, so they share a timetable."""
    assert guide.stored_follower is not None
    pace, groups, tallies = guide.stored_follower.spec.pace, defaultdict(list), []
    for video in videos:
        groups[video.task if video.task in given else None].append(video)
    for task, own in groups.items():
        trace = _timetable(guide.knowledge, pace, task, max(video.seconds for video in own))
        tallies += [_judge(trace, video.true, video.seconds) for video in own]
    return tallies


def _wrong_tasks(known: Sequence[str], task: str, video: int) -> list[str]:
    """Where there are too many to try them all, each video takes the next few."""
    others = [other for other in known if other != task]
    count = min(len(others), MAX_WRONG_TASKS)
    return [others[(video * count + index) % len(others)] for index in range(count)]


def _boundaries(true: Sequence[Segment]) -> list[int]:
    """For each step, the number of rows before the second in which it starts."""
    return [max(0, math.floor(span.start)) for span in true]


def _labels(spans: Iterable[Segment], seconds: int) -> list[list[str]]:
    """For each second, the steps in which its middle lies."""
    labels: list[list[str]] = [[] for _ in range(seconds)]
    for step, start, end in spans:
        for second in range(max(0, math.ceil(start - 0.5)), min(seconds, math.ceil(end - 0.5))):
            labels[second].append(step)
    return labels


def _spans(beliefs: Sequence[Belief]) -> list[Segment]:
    spans, start = [], 0
    for step, run in groupby(belief.current for belief in beliefs):
        end = start + len(list(run))
        if step is not None:
            spans.append(Segment(step, start, end))
        start = end
    return spans

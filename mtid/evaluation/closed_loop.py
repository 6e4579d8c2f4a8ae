"""Replay videos as a robot would meet them: at every boundary, ask what is left to do."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mtid.data.dataset import Dataset
from mtid.data.windows import observe
from mtid.evaluation.tally import Intervals, Tally, estimate, passes_gate
from mtid.guide.examples import boundary_rows
from mtid.guide.model import Guide
from mtid_runtime.bundle.task_graph import TaskGraph
from mtid_runtime.core.progress import progress
from mtid_runtime.routing.route import Route
from mtid_runtime.routing.scoring import Query

THRESHOLDS = tuple(tenths / 10 for tenths in range(10))


@dataclass(frozen=True)
class Threshold:
    """In percent. The answers after the last step count too, where "finished" is the recorded one.

    `recorded` and `allowed` are shares of the answers acted on, and None if there are none.
    """

    threshold: float
    intervals: Intervals
    acted_on: float
    recorded: float | None = None
    allowed: float | None = None


@dataclass(frozen=True)
class LoopScores:
    """In percent. All but `finished_at_end` are means over the boundaries that a step follows."""

    next_step: float  # is the recorded one
    next_allowed: float
    completes: float  # the whole route completes the task
    edit_score: float  # of the route against all the remaining steps
    finished_at_end: float  # of the videos
    finished_early: float
    next_confidence: float
    route_right: float
    route_confidence: float
    intervals: Intervals
    thresholds: list[Threshold]


@dataclass(frozen=True)
class Replayed:
    boundaries: int
    videos: int
    familiar: float  # percent of the observations
    recorded_allowed: float  # percent of the recorded steps, which people too get wrong
    guide: LoopScores
    done_alone: LoopScores  # the same guide without the observation, and with weights of its own


@dataclass(frozen=True)
class ClosedLoop(Replayed):
    tasks: dict[str, Replayed]
    judged_by_file: list[str]  # the tasks whose graph came from a file, and not from the guide


class Judge:
    """A task's graph, and what a graph leaves open: which steps belong, and how often at most."""

    def __init__(self, graph: TaskGraph, videos: Sequence[Sequence[int]]) -> None:
        self._graph = graph
        self._most = Counter(graph.named) | Counter(graph.times)
        for video in videos:
            self._most |= Counter(video)

    def allows(self, done: Sequence[int], step: int) -> bool:
        return done.count(step) < self._most[step] and self._graph.allows(done, step)

    def allows_next(self, done: Sequence[int], route: Route) -> bool:
        if route.step_ids:
            return self.allows(done, route.step_ids[0])
        return route.finished and not self._graph.missing(done)

    def completes(self, done: Sequence[int], route: Sequence[int]) -> bool:
        whole = [*done, *route]
        allowed = (self.allows(whole[:i], whole[i]) for i in range(len(done), len(whole)))
        return all(allowed) and not self._graph.missing(whole)


class _Video(NamedTuple):
    steps: int
    facts: Tally
    guide: Tally
    done_alone: Tally


def replay(
    guide: Guide, dataset: Dataset, graphs: Mapping[int, TaskGraph] | None = None
) -> ClosedLoop:
    """Ask before each step of each test video and after its last, with the true steps as `done`.

    There is no goal and no task. The dataset must have the guide's ids. An answer is judged by
    the graph of the video's true task: that in `graphs`, by task id, or else the guide's own.
    """
    dataset.require("test")
    router, knowledge, graphs = guide.router, guide.knowledge, graphs or {}
    by_task = defaultdict[int, list[_Video]](list)
    with progress("Replaying videos", len(dataset.usable["test"])) as advance:
        for video in dataset.read_videos("test"):
            steps, task = [step.id for step in video.steps], video.task
            judge = Judge(graphs.get(task, knowledge.graphs[task]), knowledge.sequences[task])
            by_task[task].append(tallies := _Video(len(steps), Tally(), Tally(), Tally()))
            starts = observe(video.features, boundary_rows(video, dataset.window)[0])
            for index, values in enumerate(guide.evidence(starts)):
                done, rest = steps[:index], steps[index:]
                seeing = router.answer(Query(router.read(values), done=done), top=1)
                blind = router.answer(Query(None, done=done), top=1)
                _count(tallies.guide, seeing, done, rest, judge)
                _count(tallies.done_alone, blind, done, rest, judge)
                tallies.facts.add_percent(familiar=seeing.familiar)
                if rest:
                    tallies.facts.add_percent(recorded_allowed=judge.allows(done, rest[0]))
            advance()
    by_id = sorted(by_task.items())
    return ClosedLoop(
        **vars(_summarise([video for _, videos in by_id for video in videos])),
        tasks={knowledge.tasks[task]: _summarise(videos) for task, videos in by_id},
        judged_by_file=[knowledge.tasks[task] for task, _ in by_id if task in graphs],
    )


def edit_score(first: Sequence[int], second: Sequence[int]) -> float:
    """One minus the Levenshtein distance over the longer length, from 0 to 1."""
    distances = list(range(len(second) + 1))
    for i, a in enumerate(first, 1):
        above, distances = distances, [i]
        for j, b in enumerate(second):
            distances.append(min(above[j] + (a != b), above[j + 1] + 1, distances[j] + 1))
    return 1 - distances[-1] / max(len(first), len(second), 1)


def _count(tally: Tally, route: Route, done: list[int], rest: list[int], judge: Judge) -> None:
    recorded = route.step_ids[:1] == rest[:1] if rest else route.finished
    allowed = judge.allows_next(done, route)
    if rest:
        tally.add_percent(
            next_step=recorded,
            next_allowed=allowed,
            completes=judge.completes(done, route.step_ids),
            edit_score=edit_score(route.step_ids, rest),
            finished_early=route.finished,
            next_confidence=route.next_confidence,
            route_right=route.step_ids == rest,
            route_confidence=route.confidence,
        )
    else:
        tally.add_percent(finished_at_end=route.finished)
    for threshold in THRESHOLDS:
        acts = passes_gate(route, threshold) and bool(route.finished or route.steps)
        tally.add_percent(threshold, acted_on=acts)
        if acts:
            tally.add_percent(threshold, recorded=recorded, allowed=allowed)


def _summarise(videos: Sequence[_Video]) -> Replayed:
    steps, facts, seeing, blind = zip(*videos, strict=True)
    means = estimate(facts)[None].means
    return Replayed(
        sum(steps), len(videos), **means, guide=_scores(seeing), done_alone=_scores(blind)
    )


def _scores(videos: Sequence[Tally]) -> LoopScores:
    found = estimate(videos)
    thresholds = [Threshold(t, found[t].intervals, **found[t].means) for t in THRESHOLDS]
    return LoopScores(**found[None].means, intervals=found[None].intervals, thresholds=thresholds)

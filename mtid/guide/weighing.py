"""Learn how far to trust each feature of order and of evidence, from held-out videos."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mtid.guide.logistic import AnyTerm, fit_binary, fit_choice
from mtid.guide.priors import prior_weights
from mtid_runtime.bundle.knowledge import DEPTHS, StepTerm, Term, Weights
from mtid_runtime.core.arrays import Array, Floats, Ints
from mtid_runtime.routing.evidence import Evidence
from mtid_runtime.routing.features import OF_OBSERVATION, OF_TASK, Scene, Stop
from mtid_runtime.routing.linear import Linear, NextStep
from mtid_runtime.routing.order import END, Order, Progress
from mtid_runtime.routing.scoring import Query, Scoring, reasons_to_stop

REACHED_SHARE = 0.2  # of the queries with a goal and an open length
_PASSED_SHARE = 0.3  # of those goals: reached some steps ago
_PULL = 8.0
# A video's steps count at every depth, so these examples say less than their number suggests.
_PULL_WITH_HISTORY, _PULL_WITHOUT_HISTORY = 80.0, 40.0
_DEEPEST = 24  # steps ahead, for examples of a route's later steps
_GOAL_DEPTH = 2  # of the last step, in the routes that the weights of a goal are learnt on
_MAX_TASK_CELLS = 2**18  # examples × tasks


@dataclass(frozen=True)
class HeldOut:
    """A video of n steps, as seen by a guide that was fitted without it."""

    task: int
    steps: tuple[int, ...]
    order: Order
    starts: list[Evidence]  # n + 1
    goals: list[Evidence]  # n

    @property
    def slots(self) -> Ints:
        """Of its steps and then the end. A step that the other videos lack is END too."""
        return np.append(self.order.slots[self.task, list(self.steps)], END)

    def later_step(self, boundary: int, stream: np.random.RandomState) -> int:
        """The index of a step after the boundary, as a goal. Near ones are asked for more often."""
        left = len(self.steps) - boundary
        return boundary + int(stream.randint(min(left, 5) if stream.rand() < 0.6 else left))


class _Choices(NamedTuple):
    """H routes through a video, each about to take its true step at one depth."""

    video: HeldOut
    depth: int
    progress: Progress
    begun: Ints  # (H,), the boundary at which each began
    place: Ints  # (H,), and the one that it has reached

    def where(self, kept: Array) -> "_Choices":
        rows = np.flatnonzero(kept)
        return _Choices(
            self.video, self.depth, self.progress.take(rows), self.begun[rows], self.place[rows]
        )

    def learnable(self) -> "_Choices":
        return self.where(
            (self.video.slots[self.place] != END) | (self.place == len(self.video.steps))
        )

    def features(self, model: NextStep) -> Floats:
        return model.features(self.progress, [self.video.starts[i] for i in self.begun], self.depth)


def scorings_of(videos: Sequence[HeldOut], weights: Weights) -> dict[Order, Scoring]:
    return {order: Scoring(order, weights) for order in {video.order for video in videos}}


def fit_weights(videos: Sequence[HeldOut], stream: np.random.RandomState) -> Weights:
    """All but the confidences. Each stage is fitted with the weights of those before it."""
    weights = prior_weights()
    for stage in (_weigh_steps, _weigh_tasks, _weigh_stopping) if videos else ():
        weights = stage(videos, weights, stream)
    return weights


def _weigh_steps(
    videos: Sequence[HeldOut], weights: Weights, stream: np.random.RandomState
) -> Weights:
    """Follow each video from every boundary, and make its true steps likely."""
    known = [part.learnable() for video in videos for part in _with_history(video, stream)]
    unknown = [part.learnable() for video in videos for part in _without_history(video, stream)]
    weights = replace(
        weights,
        step_with_history=_fit_steps(weights.step_with_history, known, _PULL_WITH_HISTORY),
        step_without_history=_fit_steps(
            weights.step_without_history, unknown, _PULL_WITHOUT_HISTORY
        ),
        step_blind=_fit_steps(
            weights.step_blind, [part for part in known if part.depth == 0], _PULL
        ),
    )
    approach = (
        _fit_goal((term,), term.before_last, weights, unknown)[0] for term in weights.approach
    )
    arrival = _fit_goal(weights.arrival, 0, weights, unknown)
    return replace(weights, arrival=arrival, approach=tuple(approach))


def _fit_goal(
    terms: tuple[AnyTerm, ...], before_last: int, weights: Weights, parts: Sequence[_Choices]
) -> tuple[AnyTerm, ...]:
    """What a seen goal adds about a step near the end of a route, when all else is weighed."""
    scorings, examples = scorings_of([part.video for part in parts], weights), []
    by_term = np.array([term.weight for term in weights.step_without_history])
    of_goal = Linear(OF_OBSERVATION, terms).features
    for part in parts:
        video, order = part.video, part.video.order
        part = part.where(part.place + before_last < len(video.steps))
        if part.depth == _GOAL_DEPTH - before_last and len(part.place):
            seen = np.array([of_goal(video.goals[i + before_last]) for i in part.place])
            logits = by_term @ part.features(scorings[order].step_without_history)
            offsets = np.where(order.is_step[video.task], logits, -np.inf)
            features = seen[..., order.step_ids[video.task]]
            examples.append((features, video.slots[part.place], offsets))
    return _fit_joined(terms, examples, _PULL)


def _fit_steps(
    terms: tuple[StepTerm, ...], parts: Sequence[_Choices], pull: float
) -> tuple[StepTerm, ...]:
    models = {order: NextStep(order, terms) for order in {part.video.order for part in parts}}
    examples = []
    for part in (part for part in parts if len(part.place)):
        order, chosen = part.video.order, part.video.slots[part.place]
        offsets = np.where(order.possible[part.progress.task], 0, -np.inf)
        examples.append((part.features(models[order]), chosen, offsets))
    return _fit_joined(terms, examples, pull)


def _with_history(video: HeldOut, stream: np.random.RandomState) -> Iterator[_Choices]:
    order, only = video.order, np.zeros(1, int)
    known = [order.begin([])[0].take(np.array([video.task]))]
    for slot in video.slots[:-1]:
        known.append(order.advance(known[-1], only, slot[None]) if slot != END else known[-1])
    progress = Progress(*map(np.concatenate, zip(*known, strict=True)))
    for depth in range(min(DEPTHS, len(known))):
        place = np.arange(depth, len(known))
        begun = place - depth if depth < DEPTHS - 1 else stream.randint(place - depth + 1)
        yield _Choices(video, depth, progress.take(place), begun, place)


def _without_history(video: HeldOut, stream: np.random.RandomState) -> Iterator[_Choices]:
    """Such a route cannot be followed past a step that the order lacks."""
    order, slots = video.order, video.slots
    begun = np.arange(len(slots))
    progress = order.begin(None)[0].take(np.full(len(slots), video.task))
    for depth in range(min(_DEEPEST, len(slots))):
        share = 1 if depth < DEPTHS - 1 else 3 / len(video.steps)
        choices = _Choices(video, depth, progress, begun, begun + depth)
        yield choices.where(stream.rand(len(begun)) < share)
        rows = np.flatnonzero(slots[begun + depth] != END)
        progress = order.advance(progress, rows, slots[begun[rows] + depth], guess=depth == 0)
        begun = begun[rows]


def _weigh_tasks(
    videos: Sequence[HeldOut], weights: Weights, stream: np.random.RandomState
) -> Weights:
    tasks = len(videos[0].order.videos)
    places = [(video, index) for video in videos for index in range(len(video.steps))]
    scenes, chosen = [], []
    for place in stream.permutation(len(places))[: _MAX_TASK_CELLS // tasks if tasks > 1 else 0]:
        video, index = places[place]
        history = video.order.begin(video.steps[:index] if stream.rand() < 0.5 else None)[1]
        goal = video.goals[video.later_step(index, stream)]
        scenes.append(Scene(video.order, history, video.starts[index], goal))
        chosen.append(video.task)
    offsets = np.array([np.where(scene.order.videos > 0, 0, -np.inf) for scene in scenes])

    # Counted without the held-out videos, the true task would give itself away as the rarer one.
    beside = [video.task for video in videos if video.order is videos[0].order]
    common = np.log(videos[0].order.videos + np.bincount(beside, minlength=tasks) + 1.0)

    def fit(terms: tuple[Term, ...]) -> tuple[Term, ...]:
        features = np.array(list(map(Linear(OF_TASK, terms).features, scenes)))
        if scenes:
            features[:, [term.feature == "videos" for term in terms]] = common
        return fit_choice(terms, features, np.array(chosen), offsets, _PULL)

    from_start, from_both = fit(weights.task_from_start), fit(weights.task_from_both)
    return replace(weights, task_from_start=from_start, task_from_both=from_both)


def _weigh_stopping(
    videos: Sequence[HeldOut], weights: Weights, stream: np.random.RandomState
) -> Weights:
    """Whether a goal shows the end of the task, and whether it has been reached."""
    closing: list[tuple[Floats, bool]] = []
    seen: list[tuple[Floats, bool]] = []
    named: list[tuple[Floats, bool]] = []
    scorings = scorings_of(videos, weights)
    for video in videos:
        scoring, count = scorings[video.order], len(video.steps)
        for index, goal in enumerate(video.goals):
            closing.append((scoring.closing.features(Stop(goal, -1)), index == count - 1))
        for index, start in enumerate(video.starts):
            reached = index > 0 and stream.rand() < REACHED_SHARE
            if not reached and index == count:
                continue
            last = index - 1 if reached else video.later_step(index, stream)
            passed = [i for i in range(index) if video.steps[i] not in video.steps[index:]]
            if reached and passed and stream.rand() < _PASSED_SHARE:
                last = int(stream.choice(passed))
            done = video.steps[:index] if stream.rand() < 0.5 else None
            for examples, score, query in (
                (seen, scoring.reached_seen, Query(start, video.goals[last], None, done)),
                (named, scoring.reached_named, Query(start, video.steps[last])),
            ):
                question = scoring.question(query)
                if question.task_scores.max() > -np.inf:
                    examples.append((score.features(reasons_to_stop(query, question)), reached))
    return replace(
        weights,
        closing=fit_binary(weights.closing, closing, _PULL / 4),
        reached_seen=fit_binary(weights.reached_seen, seen, _PULL / 4),
        reached_named=fit_binary(weights.reached_named, named, _PULL / 4),
    )


def _fit_joined(
    terms: tuple[AnyTerm, ...], examples: Sequence[tuple[Floats, Ints, Floats]], pull: float
) -> tuple[AnyTerm, ...]:
    """`fit_choice` for batches of features, choices and offsets, whose options differ in number."""
    if not examples:
        return terms
    features, chosen, offsets = zip(*examples, strict=True)
    size = max(part.shape[-1] for part in offsets)

    def join(parts: Sequence[Floats], padding: float) -> Floats:
        joined = np.full((sum(map(len, parts)), *parts[0].shape[1:-1], size), padding, np.float32)
        for part, end in zip(parts, np.cumsum([len(part) for part in parts]), strict=True):
            joined[end - len(part) : end, ..., : part.shape[-1]] = part
        return joined

    return fit_choice(
        terms, join(features, 0), np.concatenate(chosen), join(offsets, -np.inf), pull
    )

"""Learn how far to trust each feature of order and of evidence, from held-out videos."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mtid.guide.logistic import fit_binary, fit_choice
from mtid.guide.priors import prior_weights
from mtid_runtime.bundle.knowledge import APPROACH, DEPTHS, HISTORIES, NEXT_STEP_FEATURES
from mtid_runtime.core.arrays import Array, Floats, Ints
from mtid_runtime.routing.evidence import HEADS, Evidence
from mtid_runtime.routing.order import END, FEATURES, Order, Progress
from mtid_runtime.routing.scoring import (
    Query,
    Scoring,
    closing_features,
    reached_features,
    task_features,
)
from mtid_runtime.routing.search import search

REACHED_SHARE = 0.2  # of the queries with a goal and an open length
_PASSED_SHARE = 0.3  # of those goals: reached some steps ago
_PULL = 8.0
_DEEPEST = 24  # steps ahead, for examples of a route's later steps
_MAX_TASK_CELLS = 2**18  # examples × tasks
_MAX_SEARCHES, _RIVALS = 1000, 24


@dataclass(frozen=True)
class HeldOut:
    """A video of n steps, as seen by a guide that was fitted without it."""

    task: int
    steps: tuple[int, ...]
    order: Order
    starts: Evidence  # n + 1
    goals: Evidence  # n

    def later_step(self, boundary: int, stream: np.random.RandomState) -> int:
        """The index of a step after the boundary, as a goal. Near ones are asked for more often."""
        left = len(self.steps) - boundary
        return boundary + int(stream.randint(min(left, 5) if stream.rand() < 0.6 else left))


def row(evidence: Evidence, index: int | Ints) -> Evidence:
    return Evidence(*(part[index] for part in evidence))


def scorings_of(videos: Sequence[HeldOut], weights: dict[str, Floats]) -> dict[Order, Scoring]:
    return {order: Scoring(order, weights) for order in {video.order for video in videos}}


def fit_weights(videos: Sequence[HeldOut], stream: np.random.RandomState) -> dict[str, Floats]:
    weights = prior_weights()
    if videos:
        _weigh_steps(videos, weights, stream)
        _weigh_tasks(videos, weights, stream)
        _weigh_stopping(videos, weights, stream)
        _weigh_approach(videos, weights, stream)
    return weights


def _weigh_steps(
    videos: Sequence[HeldOut], weights: dict[str, Floats], stream: np.random.RandomState
) -> None:
    """Follow each video from every boundary, and make its true steps likely."""
    size = max(video.order.size for video in videos)
    examples = defaultdict(list)
    for video in videos:
        for name, *columns in _step_examples(video, stream):
            examples[name].append(columns)

    def joined(name: str) -> tuple[Floats, Ints, Floats, Floats]:
        features, chosen, offsets, goals = zip(*examples[name], strict=True)
        padded = _join(features, size, 0), _join(offsets, size, -np.inf), _join(goals, size, 0)
        return padded[0], np.concatenate(chosen), padded[1], padded[2]

    for name in examples:
        features, chosen, offsets, goals = joined(name)
        features = _with_end_features(features)
        weights[name] = fit_choice(features, chosen, weights[name], _PULL, offsets)
        if name == "step/known/0":
            count = len(NEXT_STEP_FEATURES)
            features[:, len(FEATURES) : count] = features[:, count + len(FEATURES) : -1] = 0
            weights["step/blind"] = fit_choice(
                features, chosen, weights["step/blind"], _PULL, offsets
            )
        if name == "step/unknown/2":  # what the goal adds, when all else has been weighed
            offsets = offsets + weights[name] @ features
            offsets[:, END], real = -np.inf, chosen != END
            weights["arrival"] = fit_choice(
                goals[real], chosen[real], weights["arrival"], _PULL, offsets[real]
            )


def _step_examples(
    video: HeldOut, stream: np.random.RandomState
) -> Iterator[tuple[str, Floats, Ints, Floats, Floats]]:
    """For a history and a depth: features, true slots, offsets, and features of the step's goal."""
    order, task, count = video.order, video.task, len(video.steps)
    slots = np.append(order.slots[task, list(video.steps)], END)
    learnable = np.append(slots[:-1] != END, True)  # the other videos may lack a step
    starts, goals = (part.steps[..., order.step_ids[task]] for part in (video.starts, video.goals))
    offsets = np.where(order.possible[task], 0, -np.inf).astype(np.float32)

    def examples(progress: Progress, begun: Ints, place: Ints) -> tuple[Floats, Ints, Array, Array]:
        features = np.concatenate([order.features(progress), starts[begun]], axis=1)
        kept, place = learnable[place], place[learnable[place]]
        every = np.tile(offsets, (len(place), 1))
        return features[kept], slots[place], every, goals[np.minimum(place, count - 1)]

    known, only = [order.begin([])[0].take(np.array([task]))], np.zeros(1, int)
    for slot in slots[:-1]:
        known.append(order.advance(known[-1], only, slot[None]) if slot != END else known[-1])
    every_known = Progress(*map(np.concatenate, zip(*known, strict=True)))
    places = np.arange(count + 1)
    for depth in range(min(DEPTHS, count + 1)):
        place = places[depth:]
        begun = place - depth if depth < DEPTHS - 1 else stream.randint(place - depth + 1)
        yield f"step/{HISTORIES[0]}/{depth}", *examples(every_known.take(place), begun, place)

    # Without a history, a route cannot be followed past a step that the order lacks.
    begun, progress = places, order.begin(None)[0].take(np.full(count + 1, task))
    for depth in range(min(_DEEPEST, count + 1)):
        rows = np.flatnonzero(stream.rand(len(begun)) < (1 if depth < DEPTHS - 1 else 3 / count))
        name = f"step/{HISTORIES[1]}/{min(depth, DEPTHS - 1)}"
        yield name, *examples(progress.take(rows), begun[rows], begun[rows] + depth)
        rows = np.flatnonzero(slots[begun + depth] != END)
        progress = order.advance(progress, rows, slots[begun[rows] + depth], guess=depth == 0)
        begun = begun[rows]


def _weigh_tasks(
    videos: Sequence[HeldOut], weights: dict[str, Floats], stream: np.random.RandomState
) -> None:
    tasks = len(videos[0].order.videos)
    places = [(video, index) for video in videos for index in range(len(video.steps))]
    features, offsets, chosen = [], [], []
    for place in stream.permutation(len(places))[: _MAX_TASK_CELLS // tasks if tasks > 1 else 0]:
        video, index = places[place]
        history = video.order.begin(video.steps[:index] if stream.rand() < 0.5 else None)[1]
        ends = row(video.starts, index), row(video.goals, video.later_step(index, stream))
        features.append(task_features(video.order, history, *ends))
        offsets.append(np.where(video.order.videos > 0, 0, -np.inf))
        chosen.append(video.task)
    for name in ("task/start", "task/both") if chosen else ():
        used = np.array(features)[:, : len(weights[name])]
        weights[name] = fit_choice(used, np.array(chosen), weights[name], _PULL, np.array(offsets))


def _weigh_stopping(
    videos: Sequence[HeldOut], weights: dict[str, Floats], stream: np.random.RandomState
) -> None:
    """Whether a goal shows the end of the task, and whether it has been reached."""
    examples: dict[str, list[tuple[Floats, bool]]] = defaultdict(list)
    scorings = scorings_of(videos, weights)
    for video in videos:
        count = len(video.steps)
        for index in range(count):
            features = closing_features(row(video.goals, index))
            examples["closing"].append((features, index == count - 1))
        for index in range(count + 1):
            reached = index > 0 and stream.rand() < REACHED_SHARE
            if not reached and index == count:
                continue
            last = index - 1 if reached else video.later_step(index, stream)
            passed = [i for i in range(index) if video.steps[i] not in video.steps[index:]]
            if reached and passed and stream.rand() < _PASSED_SHARE:
                last = int(stream.choice(passed))
            start = row(video.starts, index)
            done = video.steps[:index] if stream.rand() < 0.5 else None
            for name, query in {
                "reached/seen": Query(start, row(video.goals, last), None, done),
                "reached/named": Query(start, video.steps[last]),
            }.items():
                question = scorings[video.order].question(query)
                if question.task_scores.max() > -np.inf:
                    examples[name].append((reached_features(query, question), reached))
    for name, pairs in examples.items():
        features, outcomes = map(np.array, zip(*pairs, strict=True))
        weights[name] = fit_binary(features, outcomes, weights[name], _PULL / 4)


def _weigh_approach(
    videos: Sequence[HeldOut], weights: dict[str, Floats], stream: np.random.RandomState
) -> None:
    """Train through the search: make a true route likely beside the best ones that it finds."""
    scorings = scorings_of(videos, weights)
    places = [(v, index) for v in videos for index in range(len(v.steps) - APPROACH + 1)]
    features, offsets, chosen = [], [], []
    for place in stream.permutation(len(places))[:_MAX_SEARCHES]:
        video, index = places[place]
        goal, truth = row(video.goals, index + APPROACH - 1), video.steps[index : index + APPROACH]
        question = scorings[video.order].question(Query(row(video.starts, index), goal, APPROACH))
        found = search(question, _RIVALS, 2 * _RIVALS).routes
        routes = [route.steps for route in found]
        if truth in routes:
            backwards = np.array(routes).T[::-1]
            heads = goal.steps[: len(HEADS), backwards].swapaxes(0, 1)
            features.append(heads.reshape(1, -1, len(routes)))
            offsets.append(np.log([[route.weight + 1e-300 for route in found]]))
            chosen.append(routes.index(truth))
    if chosen:
        rivals, known = _join(features, _RIVALS, 0), _join(offsets, _RIVALS, -np.inf)
        weights["approach"] = fit_choice(
            rivals, np.array(chosen), weights["approach"], _PULL, known
        )


def _join(parts: Sequence[Floats], size: int, padding: float) -> Floats:
    """Concatenate arrays whose last axis holds options, of which they have different numbers."""
    joined = np.full((sum(map(len, parts)), *parts[0].shape[1:-1], size), padding, np.float32)
    for part, end in zip(parts, np.cumsum([len(part) for part in parts]), strict=True):
        joined[end - len(part) : end, ..., : part.shape[-1]] = part
    return joined


def _with_end_features(features: Floats) -> Floats:
    """(examples, F, S) to (examples, 2F + 1, S): the end has its own extra weights, and a bias."""
    extra = np.zeros((len(features), features.shape[1] + 1, features.shape[2]), np.float32)
    extra[:, :-1, END], extra[:, -1, END] = features[:, :, END], 1
    return np.concatenate([features, extra], axis=1)

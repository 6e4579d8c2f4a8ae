"""Calibrate confidence in every mode of query, by asking for routes in held-out videos."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from mtid.guide.logistic import fit_binary
from mtid.guide.weighing import REACHED_SHARE, HeldOut, scorings_of
from mtid_runtime.bundle.knowledge import ConfidenceTerm, Weights
from mtid_runtime.core.limits import MAX_LENGTH
from mtid_runtime.routing.confidence import Candidate, candidates, judged_by_its_first_step
from mtid_runtime.routing.evidence import Evidence
from mtid_runtime.routing.features import OF_CHANCES, Chances
from mtid_runtime.routing.linear import Linear
from mtid_runtime.routing.posing import pose
from mtid_runtime.routing.scoring import MODES, Mode, Query

_MAX_QUERIES = 3000
_QUERIES_PER_BOUNDARY = 2
_PULL = 3.0


def calibrate(
    videos: Sequence[HeldOut], weights: Weights, stream: np.random.RandomState
) -> Weights:
    """`weights`, with those of the confidences fitted."""
    firsts, wholes = [], []
    for mode, best, truth in _answers(videos, weights, stream):
        firsts.append((mode, best.chances, best.steps[:1] == truth[:1]))
        if not judged_by_its_first_step(mode, best.steps):
            wholes.append((mode, best.chances, best.steps == truth))
    return dataclasses.replace(
        weights,
        next_confidence=_fit(weights.next_confidence, firsts),
        route_confidence=_fit(weights.route_confidence, wholes),
    )


def _fit(
    terms: tuple[ConfidenceTerm, ...], outcomes: Sequence[tuple[Mode, Chances, bool]]
) -> tuple[ConfidenceTerm, ...]:
    features = Linear(OF_CHANCES, terms).features
    counts = {mode: [mode.has(term) for term in terms] for mode in MODES}
    examples = [(features(chances) * counts[mode], right) for mode, chances, right in outcomes]
    return fit_binary(terms, examples, _PULL)


def _answers(
    videos: Sequence[HeldOut], weights: Weights, stream: np.random.RandomState
) -> Iterator[tuple[Mode, Candidate, tuple[int, ...]]]:
    """The best route and the true one, for queries of each mode in turn at random boundaries."""
    scorings = scorings_of(videos, weights)
    places = [(video, index) for video in videos for index in range(len(video.steps) + 1)]
    for number in range(min(_MAX_QUERIES, _QUERIES_PER_BOUNDARY * len(places))):
        mode, (video, index) = MODES[number % len(MODES)], places[stream.randint(len(places))]
        asked = _ask(video, index, mode, stream)
        if asked and (posed := pose(scorings[video.order], asked[0])):
            yield mode, candidates(posed, asked[0], top=1)[0][0], asked[1]


def _ask(
    video: HeldOut, index: int, mode: Mode, stream: np.random.RandomState
) -> tuple[Query, tuple[int, ...]] | None:
    """A query of this mode at a boundary, and its true route; None if there is no such query."""
    history, kind, length = mode
    steps = video.steps
    if (kind, length) == ("none", "open"):
        end = len(steps)
    elif length == "open" and index and stream.rand() < REACHED_SHARE:
        end = index
    elif index < len(steps):
        end = video.later_step(index, stream) + 1
    else:
        return None
    if (kind, length) == ("named", "open") and end > index:
        end = steps.index(steps[end - 1], index) + 1  # such a route stops at its first arrival
    if end - index > MAX_LENGTH:
        return None
    goals: dict[str, Evidence | int] = {"named": steps[end - 1], "seen": video.goals[end - 1]}
    query = Query(
        video.starts[index],
        goals.get(kind),
        end - index if length == "fixed" else None,
        steps[:index] if history == "known" else None,
        task=video.task if stream.rand() < 0.25 else None,
    )
    return query, steps[index:end]

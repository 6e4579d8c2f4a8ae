"""Calibrate confidence in every mode of query, by asking for routes in held-out videos."""

from collections.abc import Sequence

import numpy as np

from mtid.guide.logistic import fit_binary
from mtid.guide.weighing import REACHED_SHARE, HeldOut, row, scorings_of
from mtid_runtime.bundle.knowledge import MODES
from mtid_runtime.core.arrays import Floats
from mtid_runtime.routing.confidence import candidates, judged_by_its_first_step
from mtid_runtime.routing.evidence import Evidence
from mtid_runtime.routing.scoring import Query
from mtid_runtime.routing.search import MAX_LENGTH

_MAX_QUERIES = 3000
_QUERIES_PER_BOUNDARY = 2
_SHARED_PULL = 3.0
# Every mode starts from the calibration of all together, and leaves it as far as its data asks.
_MODE_PULL = np.array([4.0, 30.0, 30.0, 15.0, 30.0])


def calibrate(
    videos: Sequence[HeldOut], weights: dict[str, Floats], stream: np.random.RandomState
) -> dict[str, Floats]:
    """`weights`, with those of the confidences fitted."""
    scorings = scorings_of(videos, weights)
    places = [(video, index) for video in videos for index in range(len(video.steps) + 1)]
    outcomes: dict[str, list[tuple[str, Floats, bool]]] = {"route": [], "next": []}
    for number in range(min(_MAX_QUERIES, _QUERIES_PER_BOUNDARY * len(places))):
        mode, (video, index) = MODES[number % len(MODES)], places[stream.randint(len(places))]
        asked = ask(video, index, mode, stream)
        if asked and (found := candidates(scorings[video.order], asked[0], top=1)):
            best, truth = found[0][0], asked[1]
            outcomes["next"].append((mode, best.next_features, best.steps[:1] == truth[:1]))
            if not judged_by_its_first_step(mode, best.steps):
                outcomes["route"].append((mode, best.route_features, best.steps == truth))

    fitted = dict(weights)
    for what, examples in outcomes.items():
        if examples:
            modes, features, right = map(np.array, zip(*examples, strict=True))
            shared = fit_binary(features, right, weights[f"{what}/{MODES[0]}"], _SHARED_PULL)
            for mode in MODES:
                own = modes == mode
                fitted[f"{what}/{mode}"] = fit_binary(features[own], right[own], shared, _MODE_PULL)
    return fitted


def ask(
    video: HeldOut, index: int, mode: str, stream: np.random.RandomState
) -> tuple[Query, tuple[int, ...]] | None:
    """A query of this mode at a boundary, and its true route; None if there is no such query."""
    history, kind, length = mode.split("/")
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
    goals: dict[str, Evidence | int] = {"named": steps[end - 1], "seen": row(video.goals, end - 1)}
    query = Query(
        row(video.starts, index),
        goals.get(kind),
        end - index if length == "fixed" else None,
        steps[:index] if history == "known" else None,
        task=video.task if stream.rand() < 0.25 else None,
    )
    return query, steps[index:end]

"""Fit a guide's follower, and calibrate it by following videos that it was fitted without."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mtid.data.catalog import Step
from mtid.data.dataset import LabelledVideo
from mtid.guide.logistic import fit_binary, fit_choice
from mtid.guide.looks import Pieces, Space, cut, fit_looks, fit_pace
from mtid_runtime.bundle.follower import FollowerSpec, Looks, Pace, StoredFollower, Trust
from mtid_runtime.bundle.knowledge import Term
from mtid_runtime.core.arrays import Array, Floats
from mtid_runtime.following.chains import Chains
from mtid_runtime.following.estimate import Estimate
from mtid_runtime.following.eye import Eye, whiten
from mtid_runtime.following.tracker import Tracker
from mtid_runtime.following.trust import OF_CHANCE, OF_DONE, OF_TASK, Calibration, Chance, TaskClues
from mtid_runtime.routing.linear import Linear
from mtid_runtime.routing.scoring import Scoring

_TICKS_PER_STEP = 6  # Held-out videos are followed several seconds at a time, where steps are long.
_TICKS_PER_SAMPLE = 3
_MAX_TICKS, _MAX_WORK = 8000, 2e8  # the second counts the ticks × the numbers in the chains
# The seconds of one video say much the same about its task, and about what is done.
_PULL, _STRONG_PULL = 10.0, 200.0
_LEAST_OF_PRIOR = 0.6
_STILLEST = 2  # the percentile of motion, among the seconds of training
_OFF_TASK = 2.0  # percent of the held-out seconds
_LEAST_OFF_TASK = 1.5

_SHADED = Term("bias", -0.2), Term("logit", 0.7), Term("between steps", 0.0)
_PRIOR = Trust(
    task=(
        Term("videos", 0.2),
        Term("fit", 0.4),
        Term("likeness", 0.25),
        Term("likeness so far", 0.5),
    ),
    done=(Term("bias", 0.5), Term("logit", 0.6), Term("passed", 0.7)),
    current=_SHADED,
    state=_SHADED,
    first=(Term("bias", -0.5), Term("logit", 0.6)),
    over=(Term("bias", 0.5), Term("logit", 0.3)),
    off_task=3.0,
)


class Fold(NamedTuple):
    """A guide without some of the videos."""

    scoring: Scoring
    held_out: Array  # (videos,), flags


@dataclasses.dataclass
class _Outcomes:
    """What the follower made of held-out seconds, beside the truth. `Trust` has the meanings."""

    task: list[tuple[TaskClues, int]] = dataclasses.field(default_factory=list)
    done: list[tuple[Floats, bool]] = dataclasses.field(default_factory=list)
    claims: dict[str, list[tuple[Chance, bool]]] = dataclasses.field(
        default_factory=lambda: {"current": [], "state": [], "first": [], "over": []}
    )

    def add(self, estimate: Estimate, video: LabelledVideo, now: float) -> None:
        left = [step for step in video.steps if now < step.end]
        under_way = [step.id for step in left if step.start <= now]
        done = {step.id for step in video.steps if step.end <= now}
        current = estimate.current in under_way if under_way else estimate.current is None
        exact = current and estimate.task == video.task and set(estimate.done) == done
        self.claims["current"].append((estimate.current_chance(), current))
        self.claims["state"].append((estimate.state_chance(), exact))
        if estimate.task == video.task:
            order = estimate.chains.order
            features = Linear(OF_DONE, _PRIOR.done).features(estimate.done_clues).T
            for slot in np.flatnonzero(order.is_step[video.task]):
                if (step := order.step_ids[video.task, slot]) != estimate.current:
                    self.done.append((features[slot], step in done or step in under_way))
        if estimate.current is None and not exact:
            chances = estimate.first_chances()
            first = int(chances[:-1].argmax())
            right = bool(left) and left[0].id == first
            self.claims["first"].append((Chance(float(chances[first]), True), right))
            if estimate.is_complete:
                self.claims["over"].append((Chance(float(chances[-1]), True), not left))


def fit_follower(
    videos: Iterator[LabelledVideo],
    labels: Sequence[Sequence[Step]],
    folds: Sequence[Fold],
    examined: Sequence[int],
    names: Floats,
    space: Space,
    tasks: int,
) -> StoredFollower:
    """`labels` are the videos' steps, and `examined` those that may be followed, the first first.

    `names` is `name_likeness`.
    """
    pace = fit_pace(labels, len(names) - 1)
    stride = max(1, int(pace.usual_seconds / _TICKS_PER_STEP))
    size = max((fold.scoring.order.size for fold in folds), default=1)
    ticks = np.array([labels[index][-1].end / stride for index in examined])
    budget = min(_MAX_TICKS, _MAX_WORK / (6 * tasks * size**2))
    chosen = {
        index
        for index, spent in zip(examined, ticks.cumsum() - ticks, strict=True)
        if spent < budget
    }
    pieces: list[Pieces] = []
    kept: dict[int, LabelledVideo] = {}
    for index, video in enumerate(videos):
        rows = (video.features - space.mean) @ space.axes
        pieces.append(cut(video.task, rows, video.steps, pace))
        if index in chosen or not (chosen or kept):
            kept[index] = video

    def looks_of(videos: Sequence[Pieces]) -> Looks:
        return fit_looks(videos, pace, tasks, names, space)

    outcomes = _Outcomes()
    for scoring, held_out in folds:
        if followed := [index for index in sorted(chosen) if held_out[index]]:
            looks = looks_of([one for index, one in enumerate(pieces) if not held_out[index]])
            stored = StoredFollower(FollowerSpec(pace, _PRIOR), looks)
            chains = Chains(scoring, stored)
            for index in followed:
                _follow(Tracker(stored, chains, Calibration(_PRIOR)), kept[index], stride, outcomes)
    looks = looks_of(pieces)
    pace = dataclasses.replace(pace, least_motion=_least_motion(kept, looks, pace))
    return StoredFollower(FollowerSpec(pace, _calibrate(outcomes)), looks)


def _follow(tracker: Tracker, video: LabelledVideo, stride: int, outcomes: _Outcomes) -> None:
    task_logits = tracker.calibration.task
    for tick, first in enumerate(range(0, len(video.features), stride)):
        tracker.see(rows := video.features[first : first + stride])
        if tick % _TICKS_PER_SAMPLE == 0:
            outcomes.task.append((clues := tracker.task_clues(), video.task))
            given = video.task if tick % (2 * _TICKS_PER_SAMPLE) else None
            outcomes.add(
                tracker.estimate(task_logits(clues), given), video, first + len(rows) - 0.5
            )


def _calibrate(outcomes: _Outcomes) -> Trust:
    if not outcomes.task:
        return _PRIOR
    fitted = {"done": fit_binary(_PRIOR.done, outcomes.done, _STRONG_PULL)}
    for name, claims in outcomes.claims.items():
        terms = getattr(_PRIOR, name)
        of_chance = Linear(OF_CHANCE, terms).features
        fitted[name] = fit_binary(terms, [(of_chance(one), right) for one, right in claims], _PULL)

    features = np.array([Linear(OF_TASK, _PRIOR.task).features(c) for c, _ in outcomes.task])
    true = np.array([task for _, task in outcomes.task])
    offsets = np.array([np.where(clues.videos > 0, 0, -np.inf) for clues, _ in outcomes.task])
    # Holding a video out weakens its own task. With few videos, that can turn a weight over.
    found = fit_choice(_PRIOR.task, features, true, offsets, _STRONG_PULL)
    task = tuple(
        Term(term.feature, max(term.weight, _LEAST_OF_PRIOR * prior.weight))
        for term, prior in zip(found, _PRIOR.task, strict=True)
    )
    logits = np.array([term.weight for term in task]) @ features + offsets
    behind = logits.max(axis=1) - logits[np.arange(len(true)), true]
    off_task = max(_LEAST_OFF_TASK, float(np.percentile(behind, 100 - _OFF_TASK)))
    return Trust(task=task, off_task=round(off_task, 5), **fitted)


def _least_motion(
    videos: Mapping[int, LabelledVideo], looks: Looks, pace: Pace
) -> tuple[float, ...]:
    motions = []
    for video in videos.values():
        eye = Eye(looks, pace)
        motions += [eye.motion(row[None]) for row in whiten(looks, video.features[:600])]
    return tuple(np.percentile(motions, _STILLEST, axis=0).round(6).tolist())

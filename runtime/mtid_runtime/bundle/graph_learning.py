"""Learn each task's graph from the order of the steps in its training videos.

The videos vote on every pair of steps. Mistakes cluster in a few of them, so a video's vote counts
less the more it leaves out or does in an unusual order. A pair is ordered if the votes against are
few enough to be mistakes, and is left in doubt if they are only a few more. A format-2 guide gets
its graphs from here whenever it is opened.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from mtid_runtime.bundle.task_graph import MAX_TIMES, GraphStep, TaskGraph
from mtid_runtime.core.arrays import Array, Flags, Floats

Videos = Sequence[Sequence[int]]

_MIN_VIDEOS = 4  # three videos agree by chance on one free pair in four
_MIN_VOTES = 3
_REQUIRED_SHARE = 0.55  # of careful videos have a required step, at the least
_MAX_OMISSIONS = 0.15  # by which careless videos lower that share
_USUAL_SHARE = 0.8  # a step that is clearly rarer than this is optional
_REPEATED_SHARE = 0.8  # of those that have a step have it as often as it is required
_EXACT_SHARE = 0.6  # or this share have it exactly so often
_MAJORITY = 0.7  # the least share of the votes that a need has
_NEARLY_ALL = 0.9  # this share is enough, however careful the videos are otherwise
_MAX_MISTAKES = 0.05  # more disagreement than this rate explains is freedom
# A vote's weight falls by e for each 1/10 of the pairs broken, and each 1/5 of the steps left out.
_COST_OF_BREAKING, _COST_OF_OMITTING = 10.0, 5.0
_NOISE = 0.25  # the share of votes against a need, in a task that is done carelessly
_MIN_ODDS = 0.6  # a missed need lets a robot act too early, and an invented one makes it wait
# By this many standard errors, the votes against a need may pass the rate of mistakes; and those
# against a pair that is too doubtful for a need, but is not ruled out.
_NEED_ERRORS, _DOUBT_ERRORS = 1.5, 3.0
_ROUNDS = 4


def learn_graphs(
    sequences: Sequence[Videos], given: Mapping[int, TaskGraph] | None = None
) -> tuple[TaskGraph, ...]:
    """A graph for each task. Those of `given`, by task id, are taken as they are."""
    given = given or {}
    return tuple(given.get(task) or learn_graph(videos) for task, videos in enumerate(sequences))


def support(videos: Videos, step: int, need: int) -> tuple[int, int]:
    """How many videos have `need` before the first `step`, and how many have both."""
    both = [video for video in videos if step in video and need in video]
    return sum(video.index(need) < video.index(step) for video in both), len(both)


def learn_graph(videos: Videos) -> TaskGraph:
    """It lists every step of the videos."""
    steps = sorted({step for video in videos for step in video})
    if not steps:
        return TaskGraph()
    first = np.full((len(videos), len(steps)), np.nan, np.float32)
    counts = np.zeros(first.shape, np.intp)
    for row, video in enumerate(videos):
        own, places, times = np.unique(np.searchsorted(steps, video), True, return_counts=True)
        first[row, own], counts[row, own] = places, times

    required = _required(counts > 0)
    times = required.astype(np.intp)
    needs, doubts = np.zeros((2, len(steps), len(steps)), bool)
    if len(videos) >= _MIN_VIDEOS:
        times *= [_usual_times(column[column > 0]) for column in counts.T]
        omitted = (counts[:, required] == 0).sum(axis=1) / max(1, required.sum())
        shares, possible = _vote(first[:, :, None] > first[:, None], omitted)
        earlier = _without_cycles(shares)
        doubts = possible & required & ~(earlier | earlier.T)
        links, through = doubts.astype(np.float32), earlier & required
        doubts &= through @ links + links @ through == 0  # what is blocked blocks in its turn
        # A need through an optional step is stated too, so that the table reads as it acts.
        needs = earlier & (through.astype(np.float32) @ earlier == 0)

    def ids(chosen: Flags) -> tuple[int, ...]:
        return tuple(steps[index] for index in np.flatnonzero(chosen))

    return TaskGraph(
        tuple(
            GraphStep(step, int(times[i]), ids(needs[i]), ids(doubts[i]))
            for i, step in enumerate(steps)
        )
    )


def _required(has: Flags) -> Flags:
    """(S,), from which steps each video has, (V, S)."""
    share = has.mean(axis=0)
    error = np.sqrt(_USUAL_SHARE * (1 - _USUAL_SHARE) / len(has))
    # Where people leave out the usual steps too, a step's absence says less.
    usual = share[share >= _REQUIRED_SHARE]
    omissions = min(1 - usual.mean(), _MAX_OMISSIONS) if len(usual) else 0.0
    least = max(_REQUIRED_SHARE - omissions, _USUAL_SHARE - 2.5 * error)
    # So does its absence from a video that lacks other usual steps.
    lacks = ~has & (share >= least)
    others = (lacks.sum(axis=1, keepdims=True) - lacks) / max(1, (share >= least).sum())
    weights = np.exp(-_COST_OF_BREAKING * others)
    careful = (weights * has).sum(axis=0) / weights.sum(axis=0)
    often = (np.maximum(share, careful) >= least) & (has.sum(axis=0) >= _MIN_VOTES)
    return np.asarray(often | (share >= max(least, _REQUIRED_SHARE)))


def _usual_times(counts: Array) -> int:
    """Repeats are required only where the videos agree on them."""
    at_least = int(np.sort(counts)[int((1 - _REPEATED_SHARE) * len(counts) + 1e-9)])
    tally = np.bincount(counts)
    agreed = tally.max() >= max(_MIN_VOTES, _EXACT_SHARE * len(counts))
    return min(MAX_TIMES, max(at_least, int(tally.argmax()) if agreed else 1))


def _vote(after: Flags, omitted: Floats) -> tuple[Floats, Flags]:
    """(S, S): the share of the votes for each ordered pair, else 0; and which might be ordered.

    `after` (V, S, S) says that a video has both steps, and the second one first. `omitted` (V,) is
    the share of the required steps that it lacks.
    """

    def tally(weights: Floats) -> Floats:
        return np.asarray(np.einsum("v,vab->ab", weights, after))

    plain = tally(np.ones(len(after)))
    eligible = (plain >= _MIN_VOTES) & (plain > plain.T) & _beyond_chance(plain)
    nearly_all = plain >= _NEARLY_ALL * (plain + plain.T)
    ordered = eligible & (plain >= _MAJORITY * (plain + plain.T))
    for _ in range(_ROUNDS):
        kept, broken = (after[:, pairs].sum(axis=1) for pairs in (ordered, ordered.T))
        faults = _COST_OF_BREAKING * broken / (kept + broken + 10) + _COST_OF_OMITTING * omitted
        weights = np.exp(faults.min() - faults)
        votes, squares = tally(weights), tally(weights**2)
        total = np.maximum(votes + votes.T, 1e-30)
        # Two steps may swap because they are free to. Only wider breaks show that people err.
        wide = ordered & (ordered.astype(np.float32) @ ordered > 1)
        breaks = plain.T[wide].sum() / max(1, (plain + plain.T)[wide].sum())
        rate = min(_MAX_MISTAKES, omitted.mean() + breaks)
        error = np.sqrt(rate * (1 - rate) * (squares + squares.T)) / total
        tolerated = np.minimum(rate + _NEED_ERRORS * error, 1 - _MAJORITY)
        ordered = eligible & (nearly_all | (votes.T / total <= tolerated))
    possible = votes.T / total <= np.minimum(rate + _DOUBT_ERRORS * error, 0.5)
    return np.asarray(ordered * votes / total), possible & (plain > 1) & (rate > 0)


def _beyond_chance(votes: Floats) -> Flags:
    """Which pairs' votes are better explained by an order than by tossing a coin.

    The prior is how often two videos agree on a pair, less how often they disagree. That is near
    zero in a loose task, where some of the many pairs are unanimous by chance.
    """
    total = votes + votes.T
    agreement = ((votes - votes.T) ** 2 - total).sum() / max(1, (total * (total - 1)).sum())
    # Less its standard error under chance, which is that of a mean of Kendall's taus.
    steps, videos = max(2, len(votes)), max(2, total.max())
    error = np.sqrt(4 * (2 * steps + 5) / (9 * steps * (steps - 1) * videos * (videos - 1)))
    prior = np.clip(agreement - error, 0.01, 0.99)
    evidence = votes * np.log(2 * (1 - _NOISE)) + votes.T * np.log(2 * _NOISE)
    return np.asarray(evidence + np.log(prior / (1 - prior) / 2) > np.log(_MIN_ODDS))


def _without_cycles(shares: Floats) -> Flags:
    """The pairs and all that they imply. Of pairs that form a cycle, the weakest is left out."""
    reaches = np.eye(len(shares), dtype=bool)
    strongest = np.argsort(-shares, axis=None, kind="stable")[: np.count_nonzero(shares)]
    for step, need in zip(*np.divmod(strongest, len(shares)), strict=True):
        if not (reaches[step, need] or reaches[need, step]):
            reaches[reaches[:, step]] |= reaches[need]
    np.fill_diagonal(reaches, False)
    return reaches

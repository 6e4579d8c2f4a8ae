"""Label a finished video: each second is judged by what came after it too."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from mtid_runtime.core.arrays import Floats
from mtid_runtime.following.chains import LAST_PHASE, PHASES, Chains
from mtid_runtime.following.eye import Glimpse
from mtid_runtime.routing.order import END

_CUT_SHORT = 0.02  # the weight of a video's last second lying anywhere but at the end of its task


def smooth(chains: Chains, glimpses: Iterable[Glimpse], task: int) -> Floats:
    """(seconds, S, Q): the probability of each of the task's cells, given all the glimpses."""
    cells, ticks = chains.between_steps([()] * chains.shape[0]), []
    for glimpse in glimpses:
        cells, flows = chains.advance(cells, glimpse.seconds)
        cells, _ = chains.weigh(cells, everywhere := chains.in_cells(glimpse.cells))
        evidence = everywhere[task]
        ticks.append((cells.mass[task].copy(), evidence - evidence.max(), flows.of_task(task)))
    future = np.full(chains.shape[1:], _CUT_SHORT)
    future[:, LAST_PHASE:] += chains.upcoming(cells)[task, :, END, None]
    chances = np.empty((len(ticks), *future.shape), np.float32)
    for second, (mass, evidence, flows) in reversed(list(enumerate(ticks))):
        chances[second] = mass * future / (mass * future).sum()
        future = flows.back(future * np.exp(evidence))
        future = np.maximum(future / future.max(), 1e-100)
    return chances


def stretches(chances: Floats, seconds: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """The slot, first second and last second of each step that `smooth`'s result shows."""
    by_phase = chances[..., PHASES]
    by_slot = by_phase.sum(axis=2)
    by_slot[:, END] = 1 - by_slot[:, END + 1 :].sum(axis=1)
    slots = by_slot.argmax(axis=1)
    phases = by_phase[np.arange(len(slots)), slots].argmax(axis=1)
    # A step that goes from its last phase to its first is being done once more.
    again = (np.diff(phases) == 1 - by_phase.shape[2]) & (by_phase.shape[2] > 1)
    cuts = np.flatnonzero(again | (np.diff(slots) != 0)) + 1
    for first, end in itertools.pairwise([0, *cuts.tolist(), len(slots)]):
        if first < end and slots[first] != END:
            yield int(slots[first]), seconds[first], seconds[end - 1]

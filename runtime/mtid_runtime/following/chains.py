"""The filter: where each task would be by now, if the stream showed it.

Each of a task's S slots has Q cells: the lead-in to its step, the step's phases, and the rest after
it. Probability flows through them at the step's usual pace, and on to other steps as the order
model says. The cells of slot 0 are the moment before any step.

A beam of histories loses the true one for good. Here every cell always lives, and holds a summary
of all the histories that reach it: the likeliest one, and the probability that each step is undone.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from mtid_runtime.bundle.follower import StoredFollower
from mtid_runtime.core.arrays import Array, Flags, Floats, Ints
from mtid_runtime.routing.order import END, MEMORY
from mtid_runtime.routing.scoring import Scoring

LEAD_IN, PHASES, LAST_PHASE, REST = 0, slice(1, -1), -2, -1
_MAX_HAZARD = 0.8  # of leaving a cell in one tick, so that even a short step can last longer
_REST_SHARE = 0.03  # of the pauses, which go on for long
_REST_STEPS = 4.0  # how long, in steps of usual length
_MAX_REPEATS = 32  # of a step in a history, unless more are required; this bounds the memory
_SLIP = 0.02  # the share of next steps that follow no order
_OVERLOOKED = 0.6  # the probability that a usual forerunner, if it seems undone, was only missed
_JUST_BEGUN = 0.1  # the probability that a job joined at an unknown point has no step behind it
_JOINED_AT_REST = 0.2  # and, if it has begun, that no step is under way
_NOTHING = 1e-200


class Paths(NamedTuple):
    """A history for each cell, in arrays of one shape. Only completed steps count as done."""

    history: Array  # tuples of step ids, since the chains began
    counts: Ints  # (..., S)
    context: Ints  # in the order model

    def take(self, indices: Ints) -> "Paths":
        parts: list[Array] = [part.take(indices, axis=0) for part in self]
        return Paths(*parts)

    def beside(self, other: "Paths") -> "Paths":
        parts: list[Array] = [np.concatenate(pair) for pair in zip(self, other, strict=True)]
        return Paths(*parts)


class Cells(NamedTuple):
    """The C × S × Q cells. Probabilities are within a task."""

    undone: Floats  # (C, S, Q, S), the probability of the cell with each step not done
    best: Floats  # (C, S, Q), the weight of its likeliest history
    paths: Paths  # (C × S × Q,), that history

    @property
    def mass(self) -> Floats:
        """(C, S, Q): the probability of each cell, since the end is never done."""
        return self.undone[..., END]

    @property
    def history(self) -> Array:
        return self.paths.history.reshape(self.best.shape)

    def mixed(self, other: "Cells", share: float) -> "Cells":
        """These cells, or with probability `share` the others, if a step is under way there."""
        shares = np.zeros(self.best.shape[2])
        shares[PHASES] = share
        ours, theirs = (1 - share) * self.best, shares * other.best
        chosen = np.arange(ours.size) + ours.size * (theirs > ours).ravel()
        undone = (1 - share) * self.undone + shares[:, None] * other.undone
        paths = self.paths.beside(other.paths).take(chosen)
        return Cells(undone, np.maximum(ours, theirs), paths)


class Flows(NamedTuple):
    """The shares that moved in one tick."""

    hazards: Floats  # (C, S, Q), out of each cell
    starting: Floats  # (C, S, S), to each slot, of what left each slot
    resting: Floats  # (C, S), to its own rest, of what left each slot's last phase
    pausing: float  # to a lead-in, of what went to a slot

    def of_task(self, task: int) -> "Flows":
        hazards, starting, resting = (part[task].astype(np.float32) for part in self[:3])
        return Flows(hazards, starting, resting, self.pausing)

    def back(self, later: Floats) -> Floats:
        """For one task: from the likelihood of the future in each cell, that of a tick before."""
        born = self.pausing * later[:, LEAD_IN] + (1 - self.pausing) * later[:, 1]
        moved = np.roll(later, -1, axis=1)
        moved[:, LAST_PHASE:] = (born @ self.starting)[:, None]
        moved[:, LAST_PHASE] += self.resting * later[:, REST]
        return np.asarray(later + self.hazards * (moved - later))


class _Free(NamedTuple):
    """What leaves each slot, from its last phase or from the rest after it."""

    undone: Floats  # (C, S, S)
    best: Floats  # (C, S)
    source: Ints  # (C, S), in `paths`
    paths: Paths  # of all cells, and then of each last phase with its step completed
    following: Floats  # (C, S, S), the probability of each slot as the next


class Chains:
    """Makes and moves cells of shape (C, S, Q), by the guide's order model without a camera."""

    def __init__(self, scoring: Scoring, stored: StoredFollower) -> None:
        self.order, self._pace = order, pace = scoring.order, stored.spec.pace
        self._logits = scoring.step_blind.logits(None, order.possible)
        cells = stored.looks.cells.shape[1]
        self.shape = tasks, size, _ = (*order.step_ids.shape, cells)
        seconds = np.array([*pace.step_seconds, 1e-9])[order.step_ids]  # slot 0 takes no time
        self._rates = np.empty(self.shape)
        self._rates[..., LEAD_IN] = 1 / pace.pause_seconds
        self._rates[..., PHASES] = ((cells - 2) / seconds)[..., None]
        self._rates[..., REST] = 1 / (_REST_STEPS * pace.usual_seconds + pace.pause_seconds)
        self._anywhere = (order.possible / order.possible.sum(axis=1, keepdims=True))[:, None]
        self._step_shares = order.is_step / np.maximum(order.is_step.sum(axis=1, keepdims=True), 1)
        self._most = max(_MAX_REPEATS, int(order.graph.times.max()))
        self._others = 1 - np.diag(np.arange(size) != END)
        forerunners = order.over * order.is_step[..., None] * self._others
        self._left_out = 1 - _OVERLOOKED * forerunners  # [task, after, step]
        self._index = np.arange(np.prod(self.shape)).reshape(self.shape)
        self._tasks = np.arange(tasks)[:, None]
        # The rest describe each slot's last phase, in a row.
        self._last = self._index[..., LAST_PHASE].ravel()
        self._slot = np.tile(np.arange(size), tasks)
        self._name = np.fromiter(((step,) for step in order.step_ids.ravel().tolist()), object)
        self._completed = self._index.size + np.arange(tasks * size).reshape(tasks, size)

    def between_steps(
        self,
        done: Sequence[Sequence[int]],
        undone: Floats | None = None,
        going_on: Floats | None = None,
    ) -> Cells:
        """Each task after its own list of steps, with any doubt about them in `undone` (C, S).

        `going_on` (C, S, Q) has the probabilities that a further step is under way after all.
        """
        paths = self._paths([(task, steps, ()) for task, steps in enumerate(done)])
        mass = np.zeros(self.shape) if going_on is None else going_on.copy()
        mass[:, END, LAST_PHASE:] = np.outer(1 - mass.sum(axis=(1, 2)), (0.8, 0.2))
        undone = paths.counts == 0 if undone is None else undone
        everywhere = paths.take(self._index.ravel() // mass[0].size)
        return Cells(mass[..., None] * undone[:, None, None], mass, everywhere)

    def anywhere(self, sequences: Sequence[Sequence[Sequence[int]]]) -> Cells:
        """Each task at an unknown point, with what training had usually done by then."""
        order, phases = self.order, self.shape[2] - 2
        undone = _JUST_BEGUN * self.between_steps([()] * len(sequences)).undone
        usual = []
        for (task, slot), step in np.ndenumerate(order.step_ids):
            videos = sequences[task]
            pasts = [v[:i] for v in videos for i, other in enumerate(v) if other == step]
            past = sorted(pasts, key=len)[len(pasts) // 2] if pasts else ()
            after = (*past, int(step)) if pasts else ()
            usual += [(task, past, tuple(past)), (task, after, after)]
            if pasts:
                left = np.sum([~np.isin(order.step_ids[task], past) for past in pasts], axis=0)
                share = (1 - _JUST_BEGUN) * left / sum(map(len, videos))
                undone[task, slot, PHASES] = (1 - _JOINED_AT_REST) * share / phases
                undone[task, slot, REST] = _JOINED_AT_REST * share * self._others[slot]
        source = 2 * (self._index // self.shape[2])  # each slot's path before its step, then after
        source[..., REST] += 1
        paths = self._paths(usual).take(source.ravel())
        return Cells(undone, undone[..., END].copy(), paths)

    def advance(self, cells: Cells, seconds: float) -> tuple[Cells, Flows]:
        """One tick of this many seconds, with no evidence."""
        pace, index = self._pace, self._index
        hazards = np.minimum(seconds * self._rates, _MAX_HAZARD * min(seconds, 1))
        moving, leading = cells.undone * hazards[..., None], cells.best * hazards
        free = self._free(moving, leading, cells.paths)
        going = 1 - _REST_SHARE * pace.pause_share
        starting = going * free.following.transpose(0, 2, 1)  # (C, to, from)
        resting = 1 - going + starting[:, END]
        starting[:, END] = 0
        pausing = pace.pause_share * min(1, pace.pause_seconds / max(seconds, 1))

        undone, born = cells.undone - moving, starting @ free.undone
        undone[:, :, PHASES] += moving[:, :, :LAST_PHASE]
        undone[:, :, LEAD_IN] += pausing * born
        undone[:, :, 1] += (1 - pausing) * born
        # Nothing returns to a rest that it left. Otherwise the one after the last step would alone
        # lose nothing, and any long wait would come to look like the end of the job.
        undone[:, :, REST] += resting[..., None] * (free.undone - moving[:, :, REST])

        # The same flows again, in which each cell keeps only the heaviest history.
        best, source = cells.best - leading, index.copy()
        ways = starting * free.best[:, None]
        heaviest, parent = ways.max(axis=2), free.source[self._tasks, ways.argmax(axis=2)]
        for cell, weight, whence in (
            (PHASES, leading[..., :LAST_PHASE], index[..., :LAST_PHASE]),
            (LEAD_IN, pausing * heaviest, parent),
            (1, (1 - pausing) * heaviest, parent),
            (REST, resting * leading[..., LAST_PHASE], self._completed),
        ):
            wins = weight > best[..., cell]
            np.copyto(best[..., cell], weight, where=wins)
            np.copyto(source[..., cell], whence, where=wins)
        cells = Cells(undone, best, free.paths.take(source.ravel()))
        return cells, Flows(hazards, starting, resting, pausing)

    def in_cells(self, evidence: Floats) -> Floats:
        """(C, S, Q) from (A + 1, Q). A task's rests look alike, so that a wait favours none."""
        cells = evidence.take(self.order.step_ids, axis=0)
        resting = (cells[..., REST] * self._step_shares).sum(axis=1, keepdims=True)
        cells[:, 1:, REST], cells[:, END] = resting, np.maximum(cells[:, END], resting)
        return cells

    def weigh(self, cells: Cells, evidence: Floats) -> tuple[Cells, Floats]:
        """The cells given their log likelihoods, and each task's log likelihood."""
        top = evidence.max()
        odds = np.exp(np.maximum(evidence - top, -100))
        total, best = np.einsum("csq,csq->c", cells.mass, odds), cells.best * odds
        undone = cells.undone * (odds / total[:, None, None])[..., None]
        best /= best.max(axis=(1, 2), keepdims=True)
        # Denormal numbers would slow every later tick.
        undone[undone < 1e-100], best[best < 1e-150] = 0, 0
        return cells._replace(undone=undone, best=best), np.log(total) + top

    def upcoming(self, cells: Cells) -> Floats:
        """(C, S, S): the probability of each slot after each slot's step."""
        ending = cells.undone.copy()
        ending[:, :, LAST_PHASE] = ending[:, :, :REST].sum(axis=2)
        heaviest = cells.best[..., :REST].argmax(axis=2)
        chosen, best = self._index.copy(), cells.best.copy()
        chosen[..., LAST_PHASE] = self._index[..., LEAD_IN] + heaviest
        best[..., LAST_PHASE] = best[..., :REST].max(axis=2)
        return self._free(ending, best, cells.paths.take(chosen.ravel())).following

    def mended(
        self, task: int, history: Sequence[int], likely: Flags, earlier: Sequence[int]
    ) -> list[int]:
        """`history` with just the `likely` steps, (S,). One that `earlier` has is not added.

        Any one history has some step wrong, so what most of them agree on is the better guess.
        """
        order, slots = self.order, self.order.slots[task]
        steps = [step for step in history if likely[slots[step]]]
        for step in order.step_ids[task, likely & order.is_step[task]].tolist():
            if step not in steps and step not in earlier:
                later = order.over[task, slots[steps], slots[step]] > 0.5
                steps.insert(int(later.argmax()) if later.any() else len(steps), step)
        return steps

    def _free(self, undone: Floats, best: Floats, paths: Paths) -> _Free:
        order, slot, rows = self.order, self._slot, np.arange(len(self._slot))
        history, counts, context = paths.take(self._last)
        counted = (slot != END) & (counts[rows, slot] < self._most)
        counts[rows, slot] += counted
        np.add(history, self._name, out=history, where=counted)
        context = np.where(slot != END, order.after(context, slot), context)
        paths = paths.beside(Paths(history, counts, context))

        ending, resting = best[..., LAST_PHASE], best[..., REST]
        source = np.where(resting > ending, self._index[..., REST], self._completed)
        undone = undone[:, :, LAST_PHASE] * self._others + undone[:, :, REST]
        chances = self._left_out * undone / (undone[..., END, None] + _NOTHING)
        chances = (chances + 1e-9).astype(np.float32)
        progress = order.doubtful(paths.context.take(source), paths.counts.take(source, 0), chances)
        logits = self._logits(progress, 0).reshape(undone.shape)
        odds = np.exp(logits - logits.max(axis=2, keepdims=True))
        following = (1 - _SLIP) / odds.sum(axis=2, keepdims=True) * odds + _SLIP * self._anywhere
        return _Free(undone, np.maximum(ending, resting), source, paths, following)

    def _paths(self, pasts: Sequence[tuple[int, Sequence[int], tuple[int, ...]]]) -> Paths:
        """From each path's task, all its steps, and those of them that are its history."""
        order, counts, contexts = self.order, [], []
        for task, done, _ in pasts:
            slots = order.slots[task, list(done)]
            slots = slots[slots != END]
            counts.append(np.minimum(np.bincount(slots, minlength=order.size), self._most))
            latest = np.append(END, slots[-MEMORY - 1 :])
            contexts.append(reduce(order.after, latest, np.array(task)))
        history = np.fromiter((history for _, _, history in pasts), object)
        return Paths(history, np.array(counts, np.int16), np.array(contexts))

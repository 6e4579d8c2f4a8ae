"""The order of each task's steps, counted from its training videos.

Within a task a step has a slot, from 1; slot 0 is the end of the task. Tables are padded to S
slots. A guide stores the videos' steps and not these tables, so a change to the counting changes
what stored guides answer, and is a change of format.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtid_runtime.bundle.graph_learning import learn_graphs
from mtid_runtime.bundle.task_graph import TaskGraph
from mtid_runtime.core.arrays import Array, Floats, Ints
from mtid_runtime.routing.graph_tables import GraphTables

END = 0
MEMORY = 8  # the most steps in a context
DISCOUNT = 0.75
_MAX_COUNT = 8  # repeats past this many count as this many
_MAX_CELLS = 2**21  # contexts × S, past which no longer contexts are added
_FOREIGN = -7.0  # log probability of a done step that the task has never had


class Progress(NamedTuple):
    """All that the order remembers of H histories."""

    task: Ints  # (H,)
    context: Ints  # (H,), the longest run of latest steps that training saw
    counts: Ints  # (H, S), how often each step was done
    undone: Floats  # (H, S), the probability that it never was
    conflicts: Floats  # (H, 2, S), `missing` and `passed`, which change together

    @property
    def missing(self) -> Floats:
        """(H, S), how many of the steps that usually precede each one are not done."""
        return self.conflicts[:, 0]

    @property
    def passed(self) -> Floats:
        """(H, S), how many of the steps that it usually precedes are done."""
        return self.conflicts[:, 1]

    def take(self, rows: Ints) -> "Progress":
        parts: list[Array] = [part[rows] for part in self]
        return Progress(*parts)


class Order:
    """`sequences` has, for each task, the step ids of each video.

    A task's steps are those of its videos, and any others that its graph names. Without
    `graphs`, they are learnt.

    A context is a run of latest steps that training saw. Of the N contexts, the first C are the
    empty ones, one a task, and those of one length follow all shorter ones.
    """

    followed: Floats  # (N, S), the log probability of each slot after a context
    task_of: Ints  # (N,), a context's task, which is also the empty context
    last: Ints  # (N,), the context of its last step alone
    last_two: Ints  # (N,), and of its last two
    # Log shares (contexts of at most one step, S) of what came soon after that step, of what came
    # soon before it, and of what followed it in any task.
    ahead: Floats
    behind: Floats
    anywhere: Floats

    def __init__(
        self,
        sequences: Sequence[Sequence[Sequence[int]]],
        vocabulary: int,
        graphs: Sequence[TaskGraph] | None = None,
    ) -> None:
        graphs = graphs or learn_graphs(sequences)
        own = [
            sorted(set(graph.named).union(*videos))
            for graph, videos in zip(graphs, sequences, strict=True)
        ]
        tasks, self.size = len(own), 1 + max(map(len, own))
        self.videos = np.array([len(videos) for videos in sequences])
        # The id `vocabulary` stands for the end, and fills the padding.
        self.step_ids = np.full((tasks, self.size), vocabulary)
        self.slots = np.zeros((tasks, vocabulary + 1), np.intp)  # END if it is not the task's
        for task, steps in enumerate(own):
            self.step_ids[task, 1 : 1 + len(steps)] = steps
            self.slots[task, steps] = np.arange(1, 1 + len(steps))
        self.is_step = self.step_ids < vocabulary
        self.possible = self.is_step | (np.arange(self.size) == END)

        # For each task, the slots of each video and then the end.
        self.recorded = [
            [self.slots[task, [*video, vocabulary]] for video in videos]
            for task, videos in enumerate(sequences)
        ]
        videos = [(task, slots) for task, own in enumerate(self.recorded) for slots in own]
        self._count_precedence(videos)
        self._count_contexts(videos)
        self.graph = GraphTables(graphs, self.slots, self.recorded, self._usually_undone)

    def begin(self, done: Sequence[int] | None) -> tuple[Progress, Floats]:
        """Each task's progress after `done`, and the log probability of `done` under it."""
        tasks = np.arange(len(self.videos))
        counts = np.zeros(self.step_ids.shape, np.intp)
        context, likelihood = tasks, np.zeros(len(tasks))
        if done is not None:
            slots, contexts = self.slots[:, list(done)].T, [self._following[tasks, END]]
            for slot in slots:
                contexts.append(np.where(slot, self._following[contexts[-1], slot], contexts[-1]))
            context, earlier = contexts[-1], np.array(contexts)[:-1]
            likelihood += np.where(slots, self.followed[earlier, slots], _FOREIGN).sum(axis=0)
            np.add.at(counts, (tasks, slots), 1)
            counts[:, END] = 0
        undone = (counts == 0).astype(np.float32)
        conflicts = self._conflicts(undone[:, None])[:, 0]
        return Progress(
            tasks, context, np.minimum(counts, _MAX_COUNT), undone, conflicts
        ), likelihood

    def advance(self, progress: Progress, rows: Ints, slots: Ints, guess: bool = False) -> Progress:
        """The histories `rows`, each after one more step.

        With `guess`, nothing is known of what came before it, and the usual is assumed.
        """
        # This runs at every depth of a search, and `take` is several times faster than indexing.
        task, context = progress.task.take(rows), progress.context.take(rows)
        cells = np.arange(0, len(rows) * self.size, self.size) + slots
        counts = progress.counts.take(rows, axis=0)
        counts.put(cells, np.minimum(counts.take(cells) + 1, _MAX_COUNT))
        undone: Floats
        conflicts: Floats
        if guess:
            undone, conflicts = self._usually_undone[task, slots], self._usual[task, slots]
        else:
            undone = progress.undone.take(rows, axis=0)
            conflicts = self._effects.reshape(-1, 2, self.size).take(task * self.size + slots, 0)
            conflicts *= undone.take(cells)[:, None, None]
            conflicts += progress.conflicts.take(rows, axis=0)
            undone.put(cells, 0)
        context = self._following.take(context * self.size + slots)
        return Progress(task, context, counts, undone, conflicts)

    def excuse(self, progress: Progress, excused: Array) -> Progress:
        """No longer count the steps `excused`, (C, S), as missing. They must not be done later."""
        waived = excused[progress.task] * progress.undone
        conflicts = progress.conflicts.copy()
        for slot in np.flatnonzero(waived.any(axis=0)):
            conflicts[:, 0] += waived[:, slot, None] * self._effects[progress.task, slot, 0]
        return progress._replace(conflicts=conflicts)

    def after(self, context: Ints, slots: Ints) -> Ints:
        """The contexts after one more step."""
        return np.asarray(self._following[context, slots])

    def doubtful(self, context: Ints, counts: Ints, undone: Floats) -> Progress:
        """Histories whose steps are only probably done: (C, n) contexts and (C, n, S) steps."""
        task = np.repeat(np.arange(len(context)), context.shape[1])
        conflicts = np.maximum(self._conflicts(undone), 0).reshape(-1, 2, self.size)
        counts = np.minimum(counts, _MAX_COUNT).reshape(-1, self.size)
        return Progress(task, context.ravel(), counts, undone.reshape(-1, self.size), conflicts)

    def log_repeats(self, progress: Progress) -> Floats:
        """The log probability that each step is done once more, (H, S)."""
        cells = self._again_rows.take(progress.task, axis=0) + progress.counts
        return np.asarray(self._again.take(cells))

    def _conflicts(self, undone: Floats) -> Floats:
        """The conflicts (C, n, 2, S) of n histories for each task, (C, n, S)."""
        missing, passed = -undone @ self._effects[:, :, 0], (1 - undone) @ self._effects[:, :, 1]
        return np.stack([missing, passed], axis=2)

    def _count_precedence(self, videos: Sequence[tuple[int, Ints]]) -> None:
        """Which steps are usually done by the time of another, and how often each is done."""
        tasks, size = self.step_ids.shape
        before = np.zeros((tasks, size, size), np.float32)  # [task, a, b]: b was done before an a
        over = np.zeros_like(before)  # likewise, and b did not come again
        at_least = np.zeros((tasks, size, _MAX_COUNT + 2), np.float32)
        occurrences = np.zeros((tasks, size), np.float32)
        for task, slots in videos:
            happens = slots[:, None] == np.arange(size)
            so_far = happens.cumsum(axis=0)
            before[task] += happens.T.astype(np.float32) @ (so_far > happens)
            over[task] += happens.T.astype(np.float32) @ (so_far - happens >= so_far[-1].clip(1))
            at_least[task] += so_far[-1, :, None] >= np.arange(_MAX_COUNT + 2)
            occurrences[task] += so_far[-1]
        self.frequency = _shares((occurrences + 0.5) * self.possible)
        self.over = over / np.maximum(occurrences[..., None], 1)
        self.presence = (at_least[..., 1] + 0.5) / (at_least[..., 0] + 1)

        done = (before + 0.25) / (occurrences[..., None] + 0.5)
        others = self.is_step[:, None] & ~np.eye(size, dtype=bool)
        effects = np.stack([-(done**3) * others, (1 - done) ** 3 * others], axis=2)
        self._effects = np.ascontiguousarray(effects.transpose(0, 3, 2, 1))  # [task, b, :, a]
        self._usually_undone = (1 - before / np.maximum(occurrences[..., None], 1)) * others
        self._usually_undone[..., END] = 1
        self._usual = self._conflicts(self._usually_undone)

        steps = at_least[self.is_step].sum(axis=0)
        overall = (steps[1:] + 0.05) / (steps[:-1] + 0.5)
        again = (at_least[..., 1:] + overall) / (at_least[..., :-1] + 1)
        self._again = np.log(again, dtype=np.float32).ravel()
        self._again_rows = np.arange(tasks * size).reshape(tasks, size) * (_MAX_COUNT + 1)

    def _count_contexts(self, videos: Sequence[tuple[int, Ints]]) -> None:
        """An n-gram model with absolute discounting, as tables of contexts and successors."""
        tasks, size = self.step_ids.shape
        slot = np.concatenate([slots for _, slots in videos])
        task = np.concatenate([np.full(len(slots), task) for task, slots in videos])
        position = np.concatenate([np.arange(len(slots)) for _, slots in videos])

        def earlier(distance: int) -> Ints:
            """Videos lie end to end, so the END of one stands for the beginning of the next."""
            return np.roll(slot, distance)

        near = np.zeros((tasks, size, size))
        for distance in range(1, 6):
            inside = position >= distance - 1
            np.add.at(near, (task[inside], earlier(distance)[inside], slot[inside]), 0.6**distance)
        ahead = _shares(near + 0.3 * self.frequency[:, None])
        behind = _shares(near.transpose(0, 2, 1) * self.is_step[:, None] + self.frequency[:, None])
        anywhere = _shares(
            self._pairs_in_any_task(task, earlier(1), slot) + self.frequency[:, None]
        )

        table, suffixes = self.frequency, np.tile(np.arange(tasks), (3, 1))  # of 0, 1 and 2 steps
        tables, all_suffixes = [table], [suffixes]
        successors = [np.repeat(np.arange(tasks)[:, None], size, axis=1)]
        places, context, total = np.arange(len(slot)), task, tasks
        for length in range(1, MEMORY + 1):
            kept = position[places] >= length - 1
            keys = context[kept] * size + earlier(length)[places[kept]]
            keys, longer = np.unique(keys, return_inverse=True)
            if length > 1 and (total + len(keys)) * size > _MAX_CELLS:
                break
            shorter, oldest = np.divmod(keys, size)
            # A context is reached from the one that is a step shorter, at the place before.
            reached_from = shorter[longer] if length == 1 else context[np.flatnonzero(kept) - 1]
            places, context = places[kept], longer
            successors[-1][reached_from, earlier(1)[places]] = total + context
            successors.append(successors[-1][shorter])
            counts = np.zeros((len(keys), size), np.float32)
            np.add.at(counts, (context, slot[places]), 1)

            table, suffixes = table[shorter], suffixes[:, shorter]
            suffixes[length:] = total + np.arange(len(keys))
            if length == 1:
                rows = [source[shorter, oldest] for source in (anywhere, ahead, behind)]
                self.anywhere, self.ahead, self.behind = (_log(self.frequency, r) for r in rows)
                table = np.mean([*rows, table], axis=0)
            freed = DISCOUNT * np.count_nonzero(counts, axis=1, keepdims=True)
            table = _shares(np.maximum(counts - DISCOUNT, 0) + freed * table)
            tables.append(table)
            all_suffixes.append(suffixes)
            total += len(keys)
        self.followed = _log(*tables)
        self.task_of, self.last, self.last_two = np.concatenate(all_suffixes, axis=1)
        self._following = np.concatenate(successors)

    def _pairs_in_any_task(self, task: Ints, first: Ints, second: Ints) -> Floats:
        """For each task and two of its slots, how often any video has the two in a row."""
        ids, base = self.step_ids, self.slots.shape[1]
        pairs, counts = np.unique(ids[task, first] * base + ids[task, second], return_counts=True)
        wanted = ids[:, :, None] * base + ids[:, None]
        found = np.minimum(np.searchsorted(pairs, wanted), len(pairs) - 1)
        return np.asarray(counts[found] * (pairs[found] == wanted) * self.possible[:, None], float)


def _log(*shares: Floats) -> Floats:
    return np.asarray(np.log(np.concatenate(shares) + np.float32(1e-4)))


def _shares(counts: Array) -> Floats:
    return np.asarray(counts / counts.sum(axis=-1, keepdims=True), np.float32)

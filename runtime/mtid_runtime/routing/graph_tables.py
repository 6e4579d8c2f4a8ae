"""The task graphs as tables by slot, for work on many histories at once."""

from collections.abc import Sequence

import numpy as np

from mtid_runtime.bundle.task_graph import TaskGraph
from mtid_runtime.core.arrays import Flags, Floats, Ints

_REPEAT_SHARE = 0.1  # a repeat that fewer videos show, or only one of many, is an accident
_MANY = 6


class GraphTables:
    """Of C tasks with S slots each. Slot 0, the end, is not required and has no needs."""

    times: Ints  # (C, S), how often each step is required
    needs: Flags  # (C, S, S), [task, a, b]: a needs b directly, or through optional steps
    earlier: Flags  # (C, S, S), [task, a, b]: a needs b, directly or not
    blockers: Flags  # (C, S, S), [task, a, b]: a is blocked if b is. It needs b, or may do so
    most: Ints  # (C, S), how often a step may be done: as required, or as the videos often do
    to_come: Flags  # (C, S, S), [task, a, b]: b is required and, if a is next, presumably not done
    given: Flags  # (C,)

    def __init__(
        self,
        graphs: Sequence[TaskGraph],
        slots: Ints,
        videos: Sequence[Sequence[Ints]],
        usually_undone: Floats,
    ) -> None:
        """`slots` (C, A + 1) gives each step's slot in each task, and `videos` are in slots.

        `usually_undone` (C, S, S) is how often b was not yet done when a was.
        """
        size = usually_undone.shape[1]
        self.given = np.array([graph.given for graph in graphs])
        self.times = np.zeros((len(graphs), size), np.intp)
        self.needs, self.earlier, self.blockers = np.zeros((3, len(graphs), size, size), bool)
        for task, (graph, slot) in enumerate(zip(graphs, slots, strict=True)):
            for step in graph.named:
                self.times[task, slot[step]] = graph.times.get(step, 0)
                self.needs[task, slot[step], slot[list(graph.awaited[step])]] = True
                self.earlier[task, slot[step], slot[list(graph.earlier[step])]] = True
                self.blockers[task, slot[step], slot[list(graph.may_need.get(step, ()))]] = True
        self.blockers |= self.needs

        self.most = np.maximum(self.times, 1)
        for task, own in enumerate(videos):
            if own:
                counts = np.sort([np.bincount(video, minlength=size) for video in own], axis=0)
                shown = max(int(_REPEAT_SHARE * len(own)), 2 if len(own) >= _MANY else 1)
                self.most[task] = np.maximum(self.most[task], counts[-shown])

        # A step that repeats says little about how far the task has come.
        once = (self.most == 1)[..., None]
        later = self.earlier.transpose(0, 2, 1)
        likely = (usually_undone > np.where(once, 0.5, 0.95)) & ~self.earlier | later & once
        likely &= (self.times > 0)[:, None] & ~np.eye(size, dtype=bool)
        self.to_come = (likely | (likely.astype(np.float32) @ later > 0)) & (self.times > 0)[
            :, None
        ]

    def waiting(self, task: Ints, counts: Ints) -> Flags:
        """(H, S): the steps that are not done and lack a required need, after H histories."""
        unmet = (self.times[task] > 0) & (counts == 0)
        return np.asarray((self.needs[task] & unmet[:, None]).any(axis=2) & (counts == 0))

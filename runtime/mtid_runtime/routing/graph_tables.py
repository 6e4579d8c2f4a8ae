"""The task graphs as tables by slot, for work on many histories at once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mtid_runtime.bundle.task_graph import TaskGraph
from mtid_runtime.core.arrays import Ints

Flags = NDArray[np.bool_]


class GraphTables:
    """Of C tasks with S slots each. Slot 0, the end, is not required and has no needs."""

    times: Ints  # (C, S), how often each step is required
    needs: Flags  # (C, S, S), [task, a, b]: a needs b directly, or through optional steps
    earlier: Flags  # (C, S, S), [task, a, b]: a needs b, directly or not

    def __init__(self, graphs: Sequence[TaskGraph], slots: Ints, size: int) -> None:
        """`slots` (C, A + 1) gives each step's slot in each task."""
        self.times = np.zeros((len(graphs), size), np.intp)
        self.needs, self.earlier = np.zeros((2, len(graphs), size, size), bool)
        for task, (graph, slot) in enumerate(zip(graphs, slots, strict=True)):
            for step in graph.named:
                self.times[task, slot[step]] = graph.times.get(step, 0)
                self.needs[task, slot[step], slot[list(graph.awaited[step])]] = True
                self.earlier[task, slot[step], slot[list(graph.earlier[step])]] = True

    def waiting(self, task: Ints, counts: Ints) -> Flags:
        """(H, S): the steps that are not done and lack a required need, after H histories."""
        unmet = (self.times[task] > 0) & (counts == 0)
        return np.asarray((self.needs[task] & unmet[:, None]).any(axis=2) & (counts == 0))

"""Learn each task's graph from the order of the steps in its training videos."""

from collections.abc import Mapping, Sequence

import numpy as np

from mtid_runtime.bundle.task_graph import GraphStep, TaskGraph

Videos = Sequence[Sequence[int]]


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
    steps = sorted({step for video in videos for step in video})
    if not steps:
        return TaskGraph()
    first = np.array([[v.index(s) if s in v else np.nan for s in steps] for v in videos])
    counts = np.array([[v.count(s) for s in steps] for v in videos])
    times = np.sort(counts, axis=0)[int(0.4 * len(videos))]
    wins = (first[:, :, None] > first[:, None]).sum(axis=0)
    rank = np.nanmean(first, axis=0)
    needs = (wins >= 0.8 * (wins + wins.T)) & (wins >= 3) & (rank[:, None] > rank)
    needs &= ~((needs & (times > 0)) @ needs)
    return TaskGraph(
        tuple(
            GraphStep(step, int(times[i]), tuple(steps[j] for j in np.flatnonzero(needs[i])))
            for i, step in enumerate(steps)
        )
    )

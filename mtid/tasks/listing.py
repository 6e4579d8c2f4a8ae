"""A guide's task graphs beside what the training videos say of them, and as `tasks.csv`."""

import hashlib
import heapq
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from graphlib import TopologicalSorter
from pathlib import Path
from statistics import fmean

from mtid.labels.tables import csv_bytes
from mtid.tasks.reading import COLUMNS
from mtid.text_files import MAX_TEXT_BYTES
from mtid_runtime.bundle.graph_learning import support
from mtid_runtime.bundle.knowledge import Knowledge
from mtid_runtime.bundle.task_graph import TaskGraph
from mtid_runtime.core.atomic import check_output, write_bytes
from mtid_runtime.errors import InputError, OutputError

# Counts have a column each, because a spreadsheet would take "9/12" for a date.
_SUPPORT_COLUMNS = ("videos_in_order", "videos_with_both", "videos_with_step", "videos")
_CHECKSUM = re.compile(rb",checksum ([0-9a-f]{8})(?=\n)")


@dataclass(frozen=True)
class ListedNeed:
    step: str
    videos_in_order: int  # that have the need before the step's first time
    videos_with_both: int


@dataclass(frozen=True)
class ListedStep:
    step: str
    times: int
    videos_with_step: int
    needs: list[ListedNeed]
    may_need: list[ListedNeed] = field(default_factory=list)  # a learnt graph's doubts


@dataclass(frozen=True)
class ListedTask:
    """`steps` has those of the graph and of the videos, in their usual order, after their needs."""

    task: str
    given: bool
    videos: int
    steps: list[ListedStep]


def list_tasks(knowledge: Knowledge) -> list[ListedTask]:
    return [list_task(knowledge, task, graph) for task, graph in enumerate(knowledge.graphs)]


def list_task(knowledge: Knowledge, task: int, graph: TaskGraph) -> ListedTask:
    names, videos = knowledge.steps, knowledge.sequences[task]
    order = {step: place for place, step in enumerate(_usual_order(graph, videos))}

    def listed(step: int, needs: Mapping[int, Sequence[int]]) -> list[ListedNeed]:
        own = sorted(needs.get(step, ()), key=order.__getitem__)
        return [ListedNeed(names[need], *support(videos, step, need)) for need in own]

    steps = [
        ListedStep(
            names[step],
            graph.times.get(step, 0),
            sum(step in video for video in videos),
            listed(step, graph.needs),
            listed(step, graph.may_need),
        )
        for step in order
    ]
    return ListedTask(knowledge.tasks[task], graph.given, len(videos), steps)


def _usual_order(graph: TaskGraph, videos: Sequence[Sequence[int]]) -> list[int]:
    places = defaultdict(list)
    for video in videos:
        for step in set(video):
            places[step].append(video.index(step) / len(video))
    sorter = TopologicalSorter(dict.fromkeys(places, ()) | graph.needs)
    sorter.prepare()
    order, ready = [], list[tuple[float, int]]()
    while sorter.is_active():
        for step in sorter.get_ready():
            heapq.heappush(ready, (fmean(places.get(step, [0.5])), step))
        order.append(heapq.heappop(ready)[1])
        sorter.done(order[-1])
    return order


def write_tasks(tasks: Sequence[ListedTask], path: Path) -> None:
    """The header ends in a checksum, so that only a file that nobody has edited is replaced."""
    if path.suffix.lower() != ".csv":
        raise InputError(f"--out {path}: the name must end in .csv.")
    if path.exists() and not _is_unedited(path):
        raise OutputError(
            f"{path} exists and is not as `mtid tasks` wrote it. It may hold someone's edits, so "
            "it was left alone. Move it away or choose another path."
        )
    check_output(path, _is_unedited, "a tasks.csv")
    rows: list[Sequence[object]] = [COLUMNS + _SUPPORT_COLUMNS]
    for task in tasks:
        for step in task.steps:
            needs = [astuple(need) for need in step.needs]
            counts = step.videos_with_step, task.videos
            rows += [
                [task.task, step.step, need, step.times, in_order, with_both, *counts, None]
                for need, in_order, with_both in needs or [(None, None, None)]
            ]
    content = csv_bytes(rows)
    write_bytes(path, content.replace(b"\n", b",checksum %s\n" % _checksum(content), 1))


def _is_unedited(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size > MAX_TEXT_BYTES:
        return False
    found = _CHECKSUM.search(content := path.read_bytes())
    return found is not None and found[1] == _checksum(_CHECKSUM.sub(b"", content, 1))


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest()[:8].encode()

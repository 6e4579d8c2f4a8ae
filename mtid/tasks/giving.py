"""Choose the graphs that a new guide is given, and notice where its videos contradict them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from mtid.data.catalog import Catalog
from mtid.labels.folders import entries_named
from mtid.labels.reader import warn
from mtid.problem import Problem
from mtid.tasks.listing import ListedTask, list_task
from mtid.tasks.reading import key, read_tasks
from mtid_runtime.bundle.knowledge import Knowledge
from mtid_runtime.bundle.task_graph import GraphStep, TaskGraph
from mtid_runtime.core.progress import log
from mtid_runtime.errors import DataError

# The last two are what Windows makes of the name when it hides suffixes.
_TASKS_FILES = ("tasks.csv", "tasks.xlsx", "tasks.tsv", "tasks.csv.csv", "tasks.csv.txt")
_ENOUGH_VIDEOS = 3  # to contradict a person
_USUAL = 0.8  # of the videos
_EXAMPLES = 5


def given_graphs(
    file: str | Path | None, folder: Path, names: Catalog | Problem, earlier: Knowledge | None
) -> dict[int, TaskGraph]:
    """By task id: those of `file`, else of the folder's `tasks.csv`, else those `earlier` had.

    `earlier` is of the guide that the new one replaces, resumes or is fine-tuned from.
    """
    paths = entries_named(folder, *_TASKS_FILES) if file is None else [Path(file)]
    kept = {} if earlier is None else _carried_over(earlier, names.tasks, names.steps, not paths)
    if not paths:
        if kept:
            log.info("Keeping the graph that was given for %s.", _some(names.tasks, kept))
        return kept
    own = names.task_steps if isinstance(names, Catalog) else names.task_mask
    given, *others = (read_tasks(path, names.tasks, names.steps, own) for path in paths)
    if any(other != given for other in others):
        raise DataError(
            f"{folder} has {' and '.join(path.name for path in paths)}, which differ. Keep one, or "
            "choose one with --tasks."
        )
    log.info("%s gives the graph of %d of the %d tasks.", paths[0], len(given), len(names.tasks))
    if changed := [task for task in kept if given.get(task, kept[task]) != kept[task]]:
        warn(f"{paths[0]} replaces the graph given earlier for {_some(names.tasks, changed)}.")
    if dropped := [task for task in kept if task not in given]:
        warn(
            f"{paths[0]} leaves out {_some(names.tasks, dropped)}, so the graph given earlier "
            "gives way to a learnt one. To keep it, add its rows from `mtid tasks --out`."
        )
    return given


def warn_of_contradictions(knowledge: Knowledge) -> None:
    """Swapped columns and forgotten rows make a file that is valid, and wrong."""
    cases = [
        f"{knowledge.tasks[task]}: {case}"
        for task, graph in enumerate(knowledge.graphs)
        if graph.given
        for case in _contradictions(
            list_task(knowledge, task, graph), {knowledge.steps[step] for step in graph.named}
        )
    ]
    if cases:
        more = [f"and {len(cases) - _EXAMPLES} more"] if cases[_EXAMPLES:] else []
        heading = "The training videos disagree with a given graph, which routes will still obey:"
        warn("\n  ".join([heading, *cases[:_EXAMPLES], *more]))


def _contradictions(task: ListedTask, named: Collection[str]) -> Iterator[str]:
    for step in task.steps:
        seen = step.videos_with_step
        if step.times and not seen:
            yield f"{step.step!r} is required, and no video of this task has it"
        if step.step not in named and seen >= max(_ENOUGH_VIDEOS, _USUAL * task.videos):
            yield f"{step.step!r} is left out, and so optional, but {seen} videos have it"
        for need in step.needs:
            against = need.videos_with_both - need.videos_in_order
            if against >= max(_ENOUGH_VIDEOS, _USUAL * need.videos_with_both):
                yield f"{step.step!r} needs {need.step!r}, but comes first in {against} videos"


def _carried_over(
    earlier: Knowledge, tasks: Sequence[str], steps: Sequence[str], used: bool
) -> dict[int, TaskGraph]:
    """The given graphs in new ids, matched by name. A step that is gone hands on its needs."""
    ids, graphs = _new_ids(earlier.steps, steps), {}
    for old, new in _new_ids(earlier.tasks, tasks).items():
        if (graph := earlier.graphs[old]).given:
            graphs[new], name = _renumbered(graph, ids), tasks[new]
            if used and (gone := [step for step in graph.missing([]) if step not in ids]):
                warn(
                    f"The graph given for {name!r} requires {_some(earlier.steps, gone)}, which "
                    "this dataset lacks. The rest of the graph is kept."
                )
    return graphs


def _new_ids(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    if old == new:  # the benchmarks' names need not be unique
        return {index: index for index in range(len(new))}
    ids, pairs = {key(name): index for index, name in enumerate(new)}, enumerate(map(key, old))
    # Of old names that are now one, the first stands for it.
    return {before: ids.pop(name) for before, name in pairs if name in ids}


def _renumbered(graph: TaskGraph, ids: Mapping[int, int]) -> TaskGraph:
    needs: dict[int, set[int]] = {}
    for step in graph.named:
        direct = graph.needs.get(step, ())
        needs[step] = {new for old in direct for new in ([ids[old]] if old in ids else needs[old])}
    steps = [
        GraphStep(ids[step], times, tuple(sorted(needs[step])))
        for step, times in graph.times.items()
        if step in ids
    ]
    return TaskGraph(tuple(sorted(steps, key=lambda one: one.step)), given=True)


def _some(names: Sequence[str], ids: Collection[int]) -> str:
    shown = ", ".join(repr(names[index]) for index in list(ids)[:_EXAMPLES])
    return shown + (f" and {len(ids) - _EXAMPLES} more" if len(ids) > _EXAMPLES else "")

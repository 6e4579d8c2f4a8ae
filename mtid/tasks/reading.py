"""Read `tasks.csv`, in any form that `steps.csv` may take, into task graphs."""

import difflib
import graphlib
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from mtid.labels.names import visible
from mtid.labels.spellings import name_key
from mtid.labels.tables import Table, read_table
from mtid_runtime.bundle.task_graph import MAX_TIMES, GraphStep, TaskGraph
from mtid_runtime.core.progress import log
from mtid_runtime.errors import DataError

COLUMNS = ("task", "step", "needs", "times")

_ADVICE = "The header must name step and needs, and may name task and times."
_NO_NEED = ("-", "\N{EN DASH}", "\N{EM DASH}", "none", "nothing", "n/a")
_LIKE_TIMES = ("times", "count", "repeats", "repetitions", "quantity", "optional", "required")
_LONGEST_SHOWN = 200
_CYCLE_SHOWN = 12


def key(name: str) -> str:
    """What a name shares with its other spellings, and with itself once written to a table."""
    return name_key(visible(name))


class _Names:
    """Finds a name in any of the spellings that `steps.csv` would join."""

    def __init__(self, kind: str, names: Sequence[str]) -> None:
        self.kind, self.names = kind, names
        self._ids = defaultdict[str, list[int]](list)
        for index, name in enumerate(names):
            self._ids[key(name)].append(index)

    def __contains__(self, cell: str) -> bool:
        return key(cell) in self._ids

    def id(self, cell: str, own: Collection[int] = ()) -> int:
        """A benchmark may give several steps one name. The one among the task's `own` is meant."""
        if cell not in self:
            raise ValueError(f"unknown {self.kind} {cell[:_LONGEST_SHOWN]!r}. {self._advice(cell)}")
        ids = self._ids[key(cell)]
        ids = [index for index in ids if index in own] or ids
        ids = [index for index in ids if visible(self.names[index]) == visible(cell)] or ids
        if len(ids) > 1:
            raise ValueError(f"{len(ids)} {self.kind}s are named {cell!r}, so it could mean any")
        return ids[0]

    def _advice(self, cell: str) -> str:
        parts = [part for part in re.split(r"[,;|+&/]| and ", cell, maxsplit=50) if part.strip()]
        if len(parts) > 1 and all(part in self for part in parts):
            return f"A cell holds one {self.kind}, so give each a row of its own"
        closest = difflib.get_close_matches(cell[:_LONGEST_SHOWN], dict.fromkeys(self.names), 3, 0)
        return f"The closest in the dataset: {', '.join(map(repr, closest))}"


@dataclass
class _Stated:
    """What the rows say of one step, with the line that first says each thing."""

    times: tuple[int, int] | None = None
    needs: dict[int, int] = field(default_factory=dict)


def read_tasks(
    path: Path,
    tasks: Sequence[str],
    steps: Sequence[str],
    task_steps: Sequence[Collection[int]] | None = None,
) -> dict[int, TaskGraph]:
    """The graphs that a file gives, by task id. `task_steps` tells steps of one name apart."""
    table = read_table(path, {name: name for name in COLUMNS}, ("task", "times"), _ADVICE)
    task_names, step_names = _Names("task", tasks), _Names("step", steps)
    _check_unused_columns(path, table, step_names)
    stated = defaultdict[int, dict[int, _Stated]](dict)
    for line, (task_cell, step_cell, need_cell, times_cell) in table.records:
        try:
            if not task_cell and len(tasks) > 1:
                lacks = "task is empty" if "task" in table.titles else "no column is named task"
                raise ValueError(
                    f"{lacks}, and the dataset has {len(tasks)} tasks. Name one on every row"
                )
            if not step_cell:
                raise ValueError("step is empty. Fill it in on every row")
            task = task_names.id(task_cell) if task_cell else 0
            own = task_steps[task] if task_steps else ()
            step = stated[task].setdefault(step_names.id(step_cell, own), _Stated())
            if need_cell and (need_cell in step_names or need_cell.lower() not in _NO_NEED):
                step.needs.setdefault(step_names.id(need_cell, own), line)
            if times_cell:
                times = _times(times_cell)
                step.times = step.times or (times, line)
                if step.times[0] != times:
                    raise ValueError(
                        f"times is {times} for {step_cell!r}, but {step.times[0]} on line "
                        f"{step.times[1]}. Give one number on all of a step's rows"
                    )
        except ValueError as error:
            raise DataError(f"{path}, line {line}: {error}.") from None
    return {task: _graph(path, own, steps) for task, own in sorted(stated.items())}


def _times(cell: str) -> int:
    text = cell.strip("xX× ").replace(",", ".")
    with suppress(ValueError):  # 1,000 could be one or a thousand
        if text != "1.000" and (number := float(text)) in range(MAX_TIMES + 1):
            return int(number)
    raise ValueError(
        f"times is {cell[:_LONGEST_SHOWN]!r}; expected a whole number up to {MAX_TIMES}, or 0 for "
        "an optional step"
    )


def _graph(path: Path, stated: dict[int, _Stated], names: Sequence[str]) -> TaskGraph:
    _check_acyclic(path, stated, names)
    needed = {need: line for step in stated.values() for need, line in step.needs.items()}
    rowless = {need: _Stated() for need in needed if need not in stated}
    for need in rowless:
        log.info(
            "%s, line %d: %r has no row of its own, so it is required once and needs nothing.",
            *(path, needed[need], names[need]),
        )
    steps = (
        GraphStep(step, one.times[0] if one.times else 1, tuple(sorted(one.needs)))
        for step, one in sorted((stated | rowless).items())
    )
    return TaskGraph(tuple(steps), given=True)


def _check_acyclic(path: Path, stated: dict[int, _Stated], names: Sequence[str]) -> None:
    try:
        graphlib.TopologicalSorter({step: one.needs for step, one in stated.items()}).prepare()
    except graphlib.CycleError as error:
        cycle = reversed(error.args[1])
        links = [(stated[step].needs[need], step, need) for step, need in pairwise(cycle)]
        last = links.index(max(links))  # the row that closes it
        told = [
            f"{names[step]!r} needs {names[need]!r} (line {line})"
            for line, step, need in (links[last:] + links[:last])[:_CYCLE_SHOWN]
        ]
        more = ", and so on" if links[_CYCLE_SHOWN:] else ""
        raise DataError(
            f"{path}, line {links[last][0]}: the needs form a cycle, so no step of it could be "
            f"first: {', '.join(told)}{more}. Remove one; to repeat a step, use times."
        ) from None


def _check_unused_columns(path: Path, table: Table, steps: _Names) -> None:
    """A need or a count under another title would be lost without a word."""
    for title, cells in table.unused():
        values = set(cells) - {""}
        if values and all(value in steps for value in values):
            raise DataError(
                f"{path}: the column {title or 'without a title'!r} holds names of steps, and only "
                "step and needs are read. Give each need a row of its own, and remove that column."
            )
        alike = difflib.get_close_matches(title.lower(), _LIKE_TIMES, 1, 0.8)
        if values and alike and ("times" not in table.titles or alike[0] in _LIKE_TIMES[-2:]):
            raise DataError(
                f"{path}: the column {title!r} would not be read. Only one named times says how "
                "often a step is required, with 0 for an optional step. Use that, or call it notes."
            )

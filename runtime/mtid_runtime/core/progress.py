"""How the library tells of its work: the `mtid` logger, and progress on standard error.

Rich is imported at first use, so that a robot's process that only plans is spared its memory.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING

from mtid_runtime.core.text import printable

if TYPE_CHECKING:
    from rich.console import Console

log = logging.getLogger("mtid")


@cache
def console(stderr: bool) -> "Console":
    from rich.console import Console

    return Console(soft_wrap=True, stderr=stderr, markup=False, emoji=False, highlight=False)


@contextmanager
def progress(description: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(count=1, note="")`: a bar on a terminal, a line every tenth in a log.

    Silent unless the `mtid` logger is enabled for INFO, which the commands do.
    """
    from rich.progress import (
        BarColumn,
        MofNCompleteColumn,
        Progress,
        TextColumn,
        TimeRemainingColumn,
    )

    draw = log.isEnabledFor(logging.INFO) and console(True).is_terminal
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
    )
    bar = Progress(*columns, console=console(True), redirect_stdout=False)
    task = bar.add_task(printable(description), total=total, completed=done, note="")

    def advance(count: int = 1, note: str = "") -> None:
        nonlocal done
        tenth_passed = 10 * (done + count) // max(total, 1) > 10 * done // max(total, 1)
        done += count
        bar.update(task, completed=done, note=printable(note))
        if tenth_passed and not draw and (bar.tasks[0].elapsed or 0) > 2:
            log.info("%s: %d/%d %s", description, done, total, note)

    with bar if draw else nullcontext():
        yield advance

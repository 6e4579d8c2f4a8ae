"""What the commands print: results on standard output, everything else on standard error."""

import json
from collections.abc import Container, Iterable, Sequence

from mtid_runtime.core.progress import console
from mtid_runtime.core.text import printable


def say(text: str = "") -> None:
    console(False).print(printable(text))


def notify(text: str, style: str = "") -> None:
    console(True).print(printable(text), style=style)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], left: Container[int] = (0,)
) -> None:
    """The columns of `left` hold words, and the others figures."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, column in enumerate(columns):
        table.add_column(
            Text(column), justify="left" if index in left else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    # A pipe has no width to fit, and folded cells would defeat grep.
    (console(False) if console(False).is_terminal else Console(width=400)).print(table)

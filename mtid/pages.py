"""What the HTML reports share: one file that needs no network, in which names stay text."""

import io
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from markupsafe import Markup, escape
from matplotlib import rc_context
from matplotlib.figure import Figure

from mtid_runtime.core.atomic import check_output, starts_with, write_bytes
from mtid_runtime.core.text import printable

BLUE, GREY = "#1565c0", "#8a94a3"

_PAGE = Markup("""<!doctype html>
<html lang="en"><head><meta name="generator" content="{command}"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 60rem; margin: 2rem auto; padding: 0 1rem }}
.table {{ overflow-x: auto; margin: 1.5rem 0 }}
table {{ border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }}
th, td {{ padding: .3rem .6rem; text-align: right; border-bottom: 1px solid #d9dee5 }}
th:first-child, td:first-child {{ text-align: left }}
th {{ border-bottom-color: #1c2430 }}
.plot {{ width: 100%; height: auto }}
{style}</style></head><body>
<h1>{title}</h1>
{body}
</body></html>
""")


def check_page_output(path: Path, command: str) -> None:
    """Refuse a path that holds anything but an earlier page from `command`."""
    check_output(path, starts_with(f'content="{command}"'.encode(), within=128), "a report")


def write_page(path: Path, command: str, title: str, parts: Iterable[str], style: str = "") -> None:
    """A part that is not `Markup` becomes a paragraph of text. `style` is more CSS."""
    check_page_output(path, command)
    body = Markup("\n").join(p if isinstance(p, Markup) else tag("p", p) for p in parts)
    page = _PAGE.format(command=command, title=title, style=Markup(style), body=body)
    write_bytes(path, page.encode())


def text(value: object) -> Markup:
    return value if isinstance(value, Markup) else escape(printable(str(value)))


def tag(name: str, *content: object) -> Markup:
    return Markup(f"<{name}>{''.join(map(text, content))}</{name}>")


def table(columns: Iterable[object], rows: Iterable[Iterable[object]]) -> Markup:
    def row(kind: str, cells: Iterable[object]) -> Markup:
        return tag("tr", *(tag(kind, cell) for cell in cells))

    whole = tag("table", row("th", columns), *(row("td", cells) for cells in rows))
    return Markup('<div class="table">{}</div>').format(whole)


def plot_style() -> AbstractContextManager[None]:
    """Draw and call `svg` within this: labels then stay text, and `$` starts no formula."""
    return rc_context({"text.parse_math": False, "svg.fonttype": "none", "font.size": 9})


def svg(figure: Figure) -> Markup:
    drawing = io.StringIO()
    figure.savefig(
        drawing, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return Markup('<svg class="plot"' + drawing.getvalue().partition("<svg")[2])

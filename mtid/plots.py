"""What the plots share. Matplotlib is loaded only once one is drawn."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mtid_runtime.core.atomic import check_output, publish, starts_with
from mtid_runtime.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class PlotFile:
    """A kind of plot. `mark` goes into its files, and only a file that has it is replaced."""

    mark: str

    def check_output(self, path: Path) -> None:
        if path.suffix.lower() not in (".png", ".svg"):
            raise InputError(f"--plot {path}: the name must end in .png or .svg.")
        check_output(path, starts_with(self.mark.encode(), within=2048), "a plot")

    @contextmanager
    def drawing(self, path: Path, inches: tuple[float, float]) -> Iterator["Figure"]:
        """Yield a figure, in which `$` starts no formula, and then write it."""
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        self.check_output(path)
        with rc_context({"text.parse_math": False}), publish(path) as draft:
            yield (figure := Figure(figsize=inches, layout="constrained"))
            figure.savefig(draft, dpi=150, metadata={"Title": self.mark})


def clock(seconds: float) -> str:
    minutes, rest = divmod(max(0, math.floor(seconds)), 60)
    return f"{minutes}:{rest:02}"

"""Label finished recordings with hindsight, and draw their timelines."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mtid.data.catalog import Skipped
from mtid.following.inputs import Recording
from mtid.following.label_file import LabelFile
from mtid.labels.reader import MODEL, Row
from mtid.plots import PlotFile, clock
from mtid_runtime.core.progress import progress
from mtid_runtime.core.text import printable
from mtid_runtime.errors import InputError
from mtid_runtime.following.model import FollowerModel, Timeline

MAX_PLOTTED = 20
LEAST_FAMILIAR = 0.5  # of a recording's seconds, for its rows to be written
PLOT = PlotFile("MTID timeline plot")
_LABEL_WIDTH, _ROW_INCHES = 60, 0.24


@dataclass(frozen=True)
class Labelled:
    recording: Recording
    seconds: int
    timeline: Timeline

    def rows(self) -> list[Row]:
        video, task = self.recording, self.timeline.task
        return [
            Row(video.path, "", video.name, task, one.step, one.start, one.end, labelled_by=MODEL)
            for one in self.timeline.segments
        ]


@dataclass(frozen=True)
class Labelling:
    labelled: list[Labelled] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    written: list[Labelled] = field(default_factory=list)  # those whose rows were added


def label_recordings(
    model: FollowerModel, recordings: Sequence[Recording], task: str | None, out: Path | None
) -> Labelling:
    """`out` gains the rows of the recordings that it has no steps for, also if this is stopped."""
    result, labels = Labelling(), None if out is None else LabelFile(out)
    if labels is not None:
        labels.check_extensible()
    unreadable = []
    try:
        with progress("Following", len(recordings)) as advance:
            for recording in recordings:
                name = recording.name
                advance(0, note=name)
                if not (labels and labels.has_steps(name) and recordings[1:]):
                    try:
                        rows = recording.read()
                        noted = labels.task_of(name) if labels else None
                        timeline = model.label(rows, task or noted)
                        result.labelled.append(Labelled(recording, len(rows), timeline))
                    except InputError as error:
                        if not recordings[1:]:
                            raise
                        unreadable.append(Skipped(name, str(error)))
                advance()
    finally:
        if out is not None:
            _write(result, recordings, LabelFile(out))  # someone may have saved it meanwhile
    result.skipped.extend(unreadable)
    if unreadable and not result.labelled:
        reasons = "".join(f"\n  {entry.video}: {entry.reason}" for entry in unreadable[:10])
        raise InputError(f"No recording could be followed.{reasons}")
    return result


def _write(result: Labelling, recordings: Sequence[Recording], labels: LabelFile) -> None:
    found = {one.recording.name: one for one in result.labelled}
    for name in (recording.name for recording in recordings):
        if labels.has_steps(name):
            result.skipped.append(Skipped(name, f"{labels.path.name} already has its steps"))
        elif name in found and found[name].timeline.familiar < LEAST_FAMILIAR:
            result.skipped.append(Skipped(name, "most of it is unlike the training videos"))
        elif name in found and not found[name].timeline.segments:
            result.skipped.append(Skipped(name, "no step was seen, so it has no rows"))
        elif name in found:
            result.written.append(found[name])
    if result.written:
        labels.add([row for one in result.written for row in one.rows()])


def plot_timelines(labelled: Sequence[Labelled], path: Path) -> None:
    """For each recording, a row for each step, with the required ones never seen at the bottom."""
    orders = [
        list(dict.fromkeys([*(s.step for s in one.timeline.segments), *one.timeline.unseen]))
        for one in labelled
    ]
    heights = [_ROW_INCHES * len(steps) + 0.9 for steps in orders]
    with PLOT.drawing(path, (12, sum(heights))) as figure:
        panels = figure.subplots(len(orders), squeeze=False, height_ratios=heights)[:, 0]
        for axes, one, steps in zip(panels, labelled, orders, strict=True):
            for row, step in enumerate(steps):
                own = [s for s in one.timeline.segments if s.step == step]
                bars = [(s.start, s.end - s.start) for s in own]
                axes.broken_barh(bars, (row - 0.35, 0.7), color="tab:blue")
                if step in one.timeline.unseen:
                    words = "not seen often enough" if own else "never seen"
                    axes.text(
                        one.seconds, row, f"{words} ", color="tab:red", ha="right", va="center"
                    )
            axes.set_yticks(range(len(steps)), map(_shortened, steps))
            axes.set(xlim=(0, one.seconds), ylim=(max(len(steps), 1) - 0.4, -0.6))
            axes.set_title(_shortened(f"{one.recording.name}: {one.timeline.task}"), loc="left")
            axes.locator_params(axis="x", steps=[1, 1.2, 3, 6, 10], integer=True)
            axes.xaxis.set_major_formatter(lambda seconds, _: clock(seconds))
            axes.grid(alpha=0.3)
            axes.set_axisbelow(True)


def _shortened(name: str) -> str:
    return printable(name if len(name) <= _LABEL_WIDTH else f"{name[: _LABEL_WIDTH - 1]}…")

"""`mtid follow`."""

import dataclasses
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mtid.cli.features import Camera, Fps, Topic
from mtid.cli.options import print_skipped
from mtid.plots import clock
from mtid_runtime.cli.command import BackendOption, JsonFlag
from mtid_runtime.cli.terminal import print_json, print_table, say
from mtid_runtime.core.atomic import sole_writer
from mtid_runtime.core.text import command_line
from mtid_runtime.core.vocabulary import task_id
from mtid_runtime.errors import InputError

if TYPE_CHECKING:
    from mtid.following.timelines import Labelled


def follow_command(
    model: Annotated[Path, typer.Argument(help="A bundle or a checkpoint.")],
    inputs: Annotated[
        list[Path],
        typer.Argument(help="Videos, LeRobot datasets, ROS bags or features, or folders of them."),
    ],
    task: Annotated[str | None, typer.Option(help="The task. Default: it is recognised.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the timelines (.png, .svg).")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="steps.csv", help="Add the steps as model-labelled rows.")
    ] = None,
    camera: Camera = None,
    topic: Topic = None,
    fps: Fps = None,
    feature_fps: Annotated[
        float | None, typer.Option(help="Rows a second in features. Default: their dataset's.")
    ] = None,
    encoder: Annotated[
        str | None, typer.Option(help="Where a checkpoint's encoder is now, if it has moved.")
    ] = None,
    backend: BackendOption = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Find the steps in finished recordings, and the required ones that were never seen."""
    from mtid.following.inputs import Finder
    from mtid.following.timelines import MAX_PLOTTED, PLOT, label_recordings, plot_timelines
    from mtid.following.trained import open_trained

    if plot is not None:
        PLOT.check_output(plot)
    with (
        open_trained(model, backend, encoder) as trained,
        sole_writer(out) if out else nullcontext(),
    ):
        if task is not None:
            task_id(trained.tasks, task)
        recordings, left_out = Finder(trained, camera, topic, fps, feature_fps).find(inputs)
        if plot is not None and len(recordings) > MAX_PLOTTED:
            raise InputError(
                f"--plot draws up to {MAX_PLOTTED} recordings, and there are {len(recordings)}. "
                "Leave it out, or give fewer."
            )
        result = label_recordings(trained.following, recordings, task, out)
    if plot is not None and result.labelled:
        plot_timelines(result.labelled, plot)
    skipped, rows = left_out + result.skipped, sum(len(one.rows()) for one in result.written)
    if as_json:
        videos = [
            {"video": one.recording.name, "seconds": one.seconds}
            | vars(one.timeline)
            | {"segments": [segment._asdict() for segment in one.timeline.segments]}
            for one in result.labelled
        ]
        left = [dataclasses.asdict(entry) for entry in skipped]
        print_json({"videos": videos, "skipped": left, "rows_written": rows})
        return
    for one in result.labelled:
        _print(one)
    if skipped:
        print_skipped(skipped)
    if out is not None:
        say(f"Model-labelled rows added to {out}: {rows}. Videos: {len(result.written)}.")
    if out is not None and result.written:
        say("Next: correct them, and clear labelled_by in the rows that you have checked.")
        if any(one.recording.is_footage for one in result.written):
            given = {"--camera": camera, "--topic": topic, "--fps": fps}
            flags = [word for pair in given.items() if pair[1] is not None for word in pair]
            say("To train on them, the dataset needs their features:")
            for path in inputs:
                say(f"  {command_line('mtid', 'features', path, '--out', out.parent, *flags)}")


def _print(labelled: "Labelled") -> None:
    timeline = labelled.timeline
    say(f"{labelled.recording.name}: {timeline.task}, {clock(labelled.seconds)} long.")
    if unlike := round((1 - timeline.familiar) * labelled.seconds):
        say(f"{unlike} of its {labelled.seconds} seconds are unlike training, and show no step.")
    if timeline.segments:
        rows = ([clock(s.start), clock(s.end), s.step] for s in timeline.segments)
        print_table(["Start", "End", "Step"], rows, left=(2,))
    say("Required steps never seen:" if timeline.unseen else "Every required step was seen.")
    for step, times in Counter(timeline.unseen).items():
        say(f"  {step}" + (f" ({times} times)" if times > 1 else ""))
    say()

"""`mtid convert`."""

import dataclasses
import warnings
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from mtid.cli.data import print_dataset, print_names, read_all, summary
from mtid.config import DataConfig
from mtid.data.catalog import Skipped
from mtid.data.conversion import convert
from mtid.data.recordings import description_files, features_path, read_recordings
from mtid.footage.folder import find_footage
from mtid.labels.reader import Options, Row
from mtid.labels.steps_csv import read_steps
from mtid.labels.times import Unit
from mtid_runtime.cli.command import JsonFlag
from mtid_runtime.cli.terminal import notify, print_json, say
from mtid_runtime.core.limits import MIN_HORIZON
from mtid_runtime.core.text import command_line
from mtid_runtime.errors import InputError

_NO_STEPS = "The dataset has tasks but no steps, so steps.csv is a template with the tasks in it."


def convert_command(
    source: Annotated[
        Path,
        typer.Argument(
            help="A LeRobot dataset, ROS bags, a robot's journal, an MS-TCN folder, tables, or "
            "files of ELAN, Label Studio or BORIS."
        ),
    ],
    out: Annotated[Path, typer.Option(help="A new folder, or one from `mtid features`.")],
    features: Annotated[Path | None, typer.Option(help="A folder of <video>.npy to copy.")] = None,
    videos: Annotated[Path | None, typer.Option(help="A table of video, task, split.")] = None,
    fps: Annotated[
        float | None, typer.Option(help="Frames a second, where the source does not say.")
    ] = None,
    feature_fps: Annotated[
        float | None,
        typer.Option(help="Rows of features a second. Default: their dataset's, else --fps."),
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="LABEL", help="A label that is not a step.")
    ] = None,
    split: Annotated[int | None, typer.Option(help="MS-TCN: which split. Default: 1.")] = None,
    tier: Annotated[
        str | None,
        typer.Option(help="ELAN, LeRobot, Label Studio, BORIS: the tier, tag or subject to read."),
    ] = None,
    topic: Annotated[str | None, typer.Option(help="Bags: the topic that names the steps.")] = None,
    annotator: Annotated[str | None, typer.Option(help="Label Studio: whose labels.")] = None,
    label_config: Annotated[
        Path | None, typer.Option(help="Label Studio: the project's labeling config, as XML.")
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="OURS=THEIRS", help="Tables: a column's name, as in step=narration."),
    ] = None,
    unit: Annotated[Unit | None, typer.Option(help="Tables: the unit of the times.")] = None,
    sheet: Annotated[str | None, typer.Option(help="Workbooks: which sheet.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Turn labels from another tool into a dataset, and check it as `mtid data` does."""
    pairs = [assignment.partition("=") for assignment in column or []]
    titles = {ours.strip().lower(): theirs.strip() for ours, _, theirs in pairs}
    if len(titles) < len(pairs):
        raise InputError("--column names one of our columns twice. Keep one.")
    options = Options(
        features=features,
        videos=videos,
        fps=fps,
        feature_fps=feature_fps,
        ignore=tuple(ignore or ()),
        split=split,
        tier=tier,
        topic=topic,
        annotator=annotator,
        column=titles,
        unit=unit,
        sheet=sheet,
        label_config=label_config,
    )
    has_features = convert(source, out, options)
    notify(f"Wrote {out / 'steps.csv'}.")
    if has_features:
        print_dataset(read_all(out, MIN_HORIZON, DataConfig()), MIN_HORIZON, as_json)
    elif rows := (labels := read_steps(out / "steps.csv", Options())).rows:
        _print_labels(source, out, rows, as_json)
    elif as_json:
        notify(_NO_STEPS)
        waiting = [Skipped(video, "no steps in steps.csv yet") for video in labels.unfilled]
        print_json({"steps": 0, "skipped": [dataclasses.asdict(entry) for entry in waiting]})
    else:
        say(_NO_STEPS)
        say(f"Next: give each step a row in {out / 'steps.csv'}.")
        if not description_files(out):
            say(f"Then: {command_line('mtid', 'features', source, '--out', out)}")


def _print_labels(source: Path, out: Path, rows: list[Row], as_json: bool) -> None:
    catalog = read_recordings(out)
    for doubt in catalog.doubts():
        warnings.warn(doubt, stacklevel=1)
    found = Counter(row.step for row in rows)
    counts = [found[name] for name in catalog.steps]
    if as_json:
        waiting = [Skipped(video.name, "no feature file yet") for video in catalog.videos]
        print_json(summary(catalog, counts, waiting))
        return
    print_names(catalog, counts, catalog.videos)
    say(f"Videos: {len(catalog.videos)}, without features so far, so there are no windows. Next:")
    if description_files(out) and catalog.encoder is None:  # a rate of the user's own features
        say(f"  Copy each <video>.npy into {features_path(out)}.")
    else:
        footage = find_footage(source)
        videos = source if footage.bags or footage.datasets else "VIDEO_DIR"
        say(f"  {command_line('mtid', 'features', videos, '--out', out)}")

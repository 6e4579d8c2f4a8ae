"""`mtid features`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from mtid.cli.options import print_skipped
from mtid.data.recordings import steps_files
from mtid.features.encoders import DEFAULT_ENCODER
from mtid.footage.folder import find_footage
from mtid.labels.steps_csv import is_template
from mtid_runtime.cli.command import JsonFlag
from mtid_runtime.cli.terminal import print_json, say
from mtid_runtime.core.text import command_line

Camera = Annotated[str | None, typer.Option(help="LeRobot: which camera, if there are several.")]
Topic = Annotated[str | None, typer.Option(help="Bags: which image topic, if there are several.")]
Fps = Annotated[
    float | None,
    typer.Option(help="The frame rate of bare streams that state none, such as .mjpeg."),
]


def features_command(
    videos: Annotated[
        Path, typer.Argument(help="A video, a LeRobot dataset or a ROS bag, or a folder of them.")
    ],
    out: Annotated[Path, typer.Option(help="The dataset folder to write or extend.")],
    encoder: Annotated[
        str | None, typer.Option(help=f"Hugging Face name or folder. Default: {DEFAULT_ENCODER}.")
    ] = None,
    camera: Camera = None,
    topic: Topic = None,
    fps: Fps = None,
    as_json: JsonFlag = False,
) -> None:
    """Turn videos, LeRobot episodes or ROS bags into a dataset, with a steps.csv to fill in."""
    from mtid.features.extraction import extract_features

    report = extract_features(videos, out, encoder, camera=camera, topic=topic, fps=fps)
    if as_json:
        print_json(dataclasses.asdict(report))
        return
    say(f"Videos extracted: {len(report.extracted)}. Already up to date: {len(report.reused)}.")
    print_skipped(report.skipped)
    check = command_line("mtid", "data", out)
    if not all(map(is_template, steps_files(out))):
        say(f"Next, once each video has its steps in {steps_files(out)[0]}: {check}")
    elif find_footage(videos).datasets:
        say(f"Next: {command_line('mtid', 'convert', videos, '--out', out)}")
    else:
        say(f"Next: give each step a row in {out / 'steps.csv'}.")
        say(f"Then: {check}")

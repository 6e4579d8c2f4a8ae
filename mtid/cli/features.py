"""`mtid features`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from mtid.cli.options import print_skipped
from mtid.features.encoders import DEFAULT_ENCODER
from mtid_runtime.cli.command import JsonFlag
from mtid_runtime.cli.terminal import print_json, say
from mtid_runtime.core.text import command_line


def features_command(
    videos: Annotated[Path, typer.Argument(help="A folder of videos.")],
    out: Annotated[Path, typer.Option(help="The dataset folder to write or extend.")],
    encoder: Annotated[
        str | None, typer.Option(help=f"Hugging Face name or folder. Default: {DEFAULT_ENCODER}.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Turn videos into a dataset, with a steps.csv to fill in."""
    from mtid.features.extraction import extract_features

    report = extract_features(videos, out, encoder)
    if as_json:
        print_json(dataclasses.asdict(report))
        return
    say(f"Videos extracted: {len(report.extracted)}. Already up to date: {len(report.reused)}.")
    print_skipped(report.skipped)
    say(f"Next: give each step a row in {out / 'steps.csv'}.")
    say(f"Then: {command_line('mtid', 'data', out)}")

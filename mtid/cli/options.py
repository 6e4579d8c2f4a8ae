"""The options and output that several `mtid` commands share."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from mtid.config import DataConfig, WindowSetting, parse_settings
from mtid.data.catalog import Skipped
from mtid.models.kind import PresetName
from mtid.models.registry import KINDS, default_config
from mtid_runtime.cli.terminal import say

Data = Annotated[Path, typer.Option(help="Recordings, CrossTask, COIN or NIV.")]
Horizon = Annotated[int, typer.Option(help="Steps in a plan, 3 to 16.")]
Window = Annotated[
    WindowSetting | None,
    typer.Option(help="Observed seconds. Default: before for recordings, pdpp for the benchmarks."),
]
Model = Annotated[str, typer.Option(help=f"The planner: {', '.join(KINDS)}.")]
Preset = Annotated[
    PresetName | None, typer.Option(help="Default: paper for the benchmarks, else small.")
]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="See `mtid settings`.")
]
Tasks = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Task graphs to obey. Default: the dataset's tasks.csv."),
]
Out = Annotated[Path, typer.Option(help="The checkpoint to write.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
AllowTrainedFlag = Annotated[
    bool,
    typer.Option(
        "--allow-trained-videos", help="Score test videos that the checkpoint was trained on."
    ),
]


def settings_from(assignments: list[str] | None, window: str | None = None) -> dict[str, object]:
    return ({"data.window": window} if window else {}) | parse_settings(assignments or [])


def data_config_from(assignments: list[str] | None, window: str | None) -> DataConfig:
    """How to read a dataset when there is no model to say so."""
    settings = settings_from(assignments, window)
    config = DataConfig(**vars(default_config(settings=settings).data))
    return config if "data.window" in settings else dataclasses.replace(config, window=None)


def print_skipped(skipped: list[Skipped]) -> None:
    say(f"Skipped: {len(skipped)}.")
    for entry in skipped:
        say(f"  {entry.video}: {entry.reason}")

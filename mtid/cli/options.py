"""The options and output that several `mtid` commands share."""

from pathlib import Path
from typing import Annotated

import typer

from mtid.config import WindowSetting, parse_settings
from mtid.data.catalog import Skipped
from mtid.models.kind import PresetName
from mtid.models.registry import KINDS
from mtid_runtime.cli.terminal import say

Data = Annotated[Path, typer.Option(help="Recordings, CrossTask, COIN or NIV.")]
Horizon = Annotated[int, typer.Option(help="Steps in a plan, 3 to 16.")]
Window = Annotated[WindowSetting | None, typer.Option(help="Observed seconds. Default: pdpp.")]
Model = Annotated[str, typer.Option(help=f"The planner: {', '.join(KINDS)}.")]
Preset = Annotated[
    PresetName | None, typer.Option(help="Default: paper for the benchmarks, else small.")
]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="See `mtid settings`.")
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


def print_skipped(skipped: list[Skipped]) -> None:
    say(f"Skipped: {len(skipped)}.")
    for entry in skipped:
        say(f"  {entry.video}: {entry.reason}")

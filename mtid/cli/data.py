"""`mtid data`."""

import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, get_args

import typer

from mtid.cli.options import Horizon, Settings, Window, data_config_from, print_skipped
from mtid.config import DataConfig
from mtid.data.catalog import Catalog, Skipped, Video
from mtid.data.dataset import Dataset, SkippedWarning, load_dataset
from mtid.data.windows import save_windows
from mtid.labels.reader import Split
from mtid_runtime.cli.command import JsonFlag
from mtid_runtime.cli.terminal import print_json, say
from mtid_runtime.errors import DataError, MtidWarning

_LISTED_TASKS, _LISTED_STEPS, _RAREST_STEPS = 40, 200, 40
_HELD_OUT: tuple[Split, ...] = ("val", "test")


def data_command(
    folder: Annotated[Path, typer.Argument(help="Recordings, CrossTask, COIN or NIV.")],
    horizon: Horizon = 3,
    window: Window = None,
    split: Annotated[Split, typer.Option(help="Which windows --out gets.")] = "test",
    out: Annotated[Path | None, typer.Option(help="Write the windows as .npz.")] = None,
    assignments: Settings = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a dataset, count its windows and list what is skipped."""
    config = data_config_from(assignments, window)
    dataset = read_all(folder, horizon, config)
    if out is not None:
        save_windows(dataset.require(split), out)
    print_dataset(dataset, horizon, as_json)
    if out is not None and not as_json:
        say(f"Wrote the {split} windows to {out}.")


def read_all(folder: Path, horizon: int, config: DataConfig) -> Dataset:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SkippedWarning)  # print_dataset lists them all
        dataset = load_dataset(folder, horizon, config, get_args(Split))
    try:
        dataset.catalog.check_trainable()
    except DataError as error:
        warnings.warn(str(error), MtidWarning, stacklevel=1)
    for split in _HELD_OUT:  # training and evaluation refuse these
        if copies := dataset.describe_copies_across(split):
            warnings.warn(copies, MtidWarning, stacklevel=1)
    return dataset


def print_dataset(dataset: Dataset, horizon: int, as_json: bool) -> None:
    counts = dataset.step_counts.tolist()
    windows = {name: len(w) for name, w in dataset.windows.items() if name != "val" or len(w)}
    usable = [video for videos in dataset.usable.values() for video in videos]
    model_labelled = _model_labelled(usable)
    if as_json:
        found: dict[str, object] = {
            "split": dataset.split_source,
            "observation_dim": dataset.observation_dim,
        }
        found |= {"windows": windows, "model_labelled": model_labelled}
        print_json(summary(dataset.catalog, counts, dataset.skipped) | found)
        return
    print_names(dataset.catalog, counts, usable)
    say(f"Observations: {dataset.observation_dim} values, window setting {dataset.window}.")
    say(f"Windows at T={horizon}: {', '.join(f'{n} {name}' for name, n in windows.items())}.")
    print_skipped(dataset.skipped)


def summary(catalog: Catalog, counts: Sequence[int], skipped: list[Skipped]) -> dict[str, object]:
    """The JSON report, as it stands before any features are read."""
    return {
        "dataset": catalog.kind,
        "split": None,
        "tasks": len(catalog.tasks),
        "steps": len(catalog.steps),
        "observation_dim": None,
        "windows": {"train": 0, "test": 0},
        "skipped": [dataclasses.asdict(entry) for entry in skipped],
        "task_names": catalog.tasks,
        "step_names": catalog.steps,
        "step_counts": counts,
        "model_labelled": _model_labelled(catalog.videos),
    }


def print_names(catalog: Catalog, counts: Sequence[int], videos: Sequence[Video]) -> None:
    """`counts` says how often each step occurs in `videos`."""
    more = "; ..." if catalog.tasks[_LISTED_TASKS:] else ""
    say(f"Tasks ({len(catalog.tasks)}): {'; '.join(catalog.tasks[:_LISTED_TASKS])}{more}")
    steps = list(zip(counts, catalog.steps, strict=True))
    if len(steps) > _LISTED_STEPS:
        say(f"Steps ({len(steps)}), and how often the rarest occur; --json has them all:")
        steps = sorted(steps)[:_RAREST_STEPS]
    else:
        say(f"Steps ({len(steps)}), and how often each occurs:")
    for count, name in steps:
        say(f"{count:7}  {name}")
    if (by_model := _model_labelled(videos))["steps"]:
        say(
            f"Model-labelled: {by_model['steps']} of {sum(counts)} steps, in {by_model['videos']} "
            f"of {len(videos)} videos."
        )
    if by_model["test_videos"]:
        say(
            f"The test split has model-labelled steps in {by_model['test_videos']} of its videos, "
            "so a score on it is partly agreement with that model. Give those the split train."
        )


def _model_labelled(videos: Sequence[Video]) -> dict[str, int]:
    marked = [video for video in videos if video.model_labelled]
    return {
        "steps": sum(video.model_labelled for video in marked),
        "videos": len(marked),
        "test_videos": sum(video.split == "test" for video in marked),
    }

"""`mtid`. Each command imports its own work, so that `mtid data` runs without PyTorch."""

import dataclasses
import json
import warnings
from pathlib import Path
from typing import Annotated

import typer

from mtid.config import Config, ModelName, WindowSetting, parse_settings
from mtid.data.catalog import DatasetKind, Skipped, Split
from mtid.data.dataset import load_dataset
from mtid.data.windows import save_windows
from mtid.features.encoder import DEFAULT_ENCODER
from mtid.presets import PresetName, preset_config
from mtid_runtime.allocator import reuse_freed_memory
from mtid_runtime.command import JsonFlag, new_app, run
from mtid_runtime.terminal import command_line, print_json, say

app = new_app("Train and evaluate procedure planners.")

Data = Annotated[Path, typer.Option(help="Recordings, CrossTask, COIN or NIV.")]
Horizon = Annotated[int, typer.Option(help="Steps in a plan, 3 to 16.")]
Window = Annotated[WindowSetting | None, typer.Option(help="Observed seconds. Default: pdpp.")]
Model = Annotated[ModelName, typer.Option(help="Which planner.")]
Preset = Annotated[
    PresetName | None, typer.Option(help="Default: paper for the benchmarks, else small.")
]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="See `mtid settings`.")
]
Out = Annotated[Path, typer.Option(help="The checkpoint to write.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]


@app.command("data")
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
    config = Config().updated(_settings(assignments, window)).data
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Videos skipped")  # the full list follows
        dataset = load_dataset(folder, horizon, config)
    if out is not None:
        save_windows(dataset.require(split), out)
    catalog, counts = dataset.catalog, {name: len(w) for name, w in dataset.windows.items()}
    if as_json:
        print_json(
            {
                "dataset": catalog.kind,
                "split": dataset.split_source,
                "tasks": len(catalog.tasks),
                "steps": len(catalog.steps),
                "observation_dim": dataset.observation_dim,
                "windows": counts,
                "skipped": [dataclasses.asdict(entry) for entry in dataset.skipped],
                "task_names": catalog.tasks,
                "step_names": catalog.steps,
            }
        )
        return
    for kind, names in (("Tasks", catalog.tasks), ("Steps", catalog.steps)):
        say(f"{kind} ({len(names)}): {'; '.join(names[:40])}{'; ...' if names[40:] else ''}")
    say(f"Observations: {dataset.observation_dim} values, window setting {config.window}.")
    say(f"Windows at T={horizon}: {counts['train']} train, {counts['test']} test.")
    _print_skipped(dataset.skipped)
    if out is not None:
        say(f"Wrote the {split} windows to {out}.")


@app.command("train")
def train_command(
    data: Data,
    out: Out,
    horizon: Horizon = 3,
    model: Model = "mtid",
    preset: Preset = None,
    window: Window = None,
    train_steps: Annotated[int | None, typer.Option(help="Cap each stage's updates.")] = None,
    seed: Annotated[int, typer.Option(help="Seed of the weights and batches.")] = 0,
    assignments: Settings = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with a stopped run.")] = False,
    device: Device = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Train a planner. The test split is never read."""
    from mtid.training.processes import is_lead_process
    from mtid.training.trainer import train

    reuse_freed_memory()
    summary = train(
        data,
        horizon,
        out,
        model=model,
        preset=preset,
        settings=_settings(assignments, window),
        train_steps=train_steps,
        seed=seed,
        resume=resume,
        device=device,
    )
    if not is_lead_process():
        return
    if as_json:
        print_json(dataclasses.asdict(summary))
        return
    say(f"Wrote {out}: {summary.parameters:,} parameters, trained on {summary.windows} windows.")
    say(f"Next: {command_line('mtid', 'eval', '--ckpt', out, '--data', data)}")
    say(f"Then: {command_line('mtid-export', '--ckpt', out)}")


@app.command("eval")
def eval_command(
    ckpt: Annotated[Path, typer.Option(help="The checkpoint to score.")],
    data: Data,
    seed: Annotated[int, typer.Option(help="Seed of the noise.")] = 0,
    samples: Annotated[int, typer.Option(help="Plans per window; above 1, adds KL and more.")] = 1,
    ddim_steps: Annotated[int, typer.Option(help="Denoising steps.")] = 10,
    compare: Annotated[
        list[Path] | None, typer.Option(help="Score this checkpoint too; repeatable.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Plot errors by position (.png, .svg).")] = None,
    assignments: Settings = None,
    device: Device = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Score a checkpoint on the test split, beside the Random and Retrieval baselines."""
    from mtid.evaluation.evaluate import evaluate
    from mtid.evaluation.presentation import check_plot_output, plot_errors, print_evaluation

    if plot is not None:
        check_plot_output(plot)
    evaluation = evaluate(
        ckpt,
        data,
        seed=seed,
        samples=samples,
        ddim_steps=ddim_steps,
        compare=compare or (),
        settings=_settings(assignments),
        device=device,
    )
    if plot is not None:
        plot_errors(evaluation, plot)
    if as_json:
        print_json(evaluation.to_json())
    else:
        print_evaluation(evaluation)


@app.command("import")
def import_command(
    planner: Annotated[Path, typer.Option(help="The authors' diffusion checkpoint.")],
    classifier: Annotated[Path, typer.Option(help="The authors' task classifier.")],
    data: Annotated[Path, typer.Option(help="The dataset, for its names; no features needed.")],
    horizon: Annotated[int, typer.Option(help="The horizon that it was trained for.")],
    out: Out,
    window: Window = None,
    assignments: Settings = None,
    as_json: JsonFlag = False,
) -> None:
    """Convert the MTID or PDPP authors' checkpoints."""
    from mtid.importing import import_checkpoint

    settings = _settings(assignments, window)
    model = import_checkpoint(planner, classifier, data, horizon, out, settings).model
    parameters = sum(parameter.numel() for parameter in model.parameters())
    if as_json:
        print_json({"checkpoint": str(out), "model": model.config.model, "parameters": parameters})
        return
    say(f"Wrote {out}: {model.config.model} with {parameters:,} parameters.")
    say(f"Next: {command_line('mtid-export', '--ckpt', out)}")


@app.command("features")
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
    _print_skipped(report.skipped)
    say(f"Next: give each step a row in {out / 'steps.csv'}.")
    say(f"Then: {command_line('mtid', 'data', out)}")


@app.command("settings")
def settings_command(
    model: Model = "mtid",
    preset: Preset = "paper",
    dataset: Annotated[DatasetKind, typer.Option(help="For its schedule.")] = "crosstask",
    steps: Annotated[int, typer.Option(help="Size of the step vocabulary.")] = 105,
    as_json: JsonFlag = False,
) -> None:
    """List every --set key, with its value in a preset."""
    settings = preset_config(model, preset, dataset, steps).settings()
    if as_json:
        print_json(settings)
        return
    for key, value in settings.items():
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        say(f"{key}={text}")


def _settings(assignments: list[str] | None, window: str | None = None) -> dict[str, object]:
    return ({"data.window": window} if window else {}) | parse_settings(assignments or [])


def _print_skipped(skipped: list[Skipped]) -> None:
    say(f"Skipped: {len(skipped)}.")
    for entry in skipped:
        say(f"  {entry.video}: {entry.reason}")


def main() -> None:
    run(app)

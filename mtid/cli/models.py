"""The commands that make a checkpoint, and `mtid settings`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from mtid.cli.options import (
    Data,
    Device,
    Model,
    Out,
    Preset,
    Settings,
    Tasks,
    Window,
    settings_from,
)
from mtid.config import WindowSetting
from mtid.data.catalog import DatasetKind
from mtid.models.registry import KINDS, default_preset, own_keys, preset_config
from mtid_runtime.cli.command import JsonFlag
from mtid_runtime.cli.terminal import print_json, say
from mtid_runtime.core.allocator import reuse_freed_memory
from mtid_runtime.core.progress import log
from mtid_runtime.core.text import command_line


def train_command(
    data: Data,
    out: Out,
    horizon: Annotated[
        int | None, typer.Option(help="Steps in a plan, 3 to 16. Default: 3.")
    ] = None,
    model: Annotated[str | None, typer.Option(help=f"{', '.join(KINDS)}. Default: mtid.")] = None,
    init: Annotated[Path | None, typer.Option(help="Fine-tune from this checkpoint.")] = None,
    preset: Preset = None,
    window: Window = None,
    tasks: Tasks = None,
    train_steps: Annotated[int | None, typer.Option(help="Cap each stage's updates.")] = None,
    seed: Annotated[int, typer.Option(help="Seed of the weights and batches.")] = 0,
    assignments: Settings = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with a stopped run.")] = False,
    device: Device = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Train a planner, and fit a guide for routes. The test split is never read."""
    from mtid.training.processes import is_lead_process
    from mtid.training.trainer import train

    reuse_freed_memory()
    summary = train(
        data,
        horizon,
        out,
        model=model,
        preset=preset,
        settings=settings_from(assignments, window),
        train_steps=train_steps,
        seed=seed,
        resume=resume,
        device=device,
        init=init,
        tasks=tasks,
    )
    if not is_lead_process():
        return
    if as_json:
        print_json(dataclasses.asdict(summary))
        return
    planner = f"{summary.parameters:,} parameters and " if summary.parameters else ""
    say(f"Wrote {out}: {planner}a guide, trained on {summary.windows} windows.")
    if summary.validation_sr is not None:
        say(f"SR on the validation videos: {summary.validation_sr:.1f}.")
    say(f"Next: {command_line('mtid', 'eval', '--ckpt', out, '--data', data)}")
    say(f"Then: {command_line('mtid-export', '--ckpt', out)}")


def guide_command(
    ckpt: Annotated[Path, typer.Option(help="The checkpoint that needs a guide.")],
    data: Data,
    out: Out,
    tasks: Tasks = None,
    seed: Annotated[int, typer.Option(help="Seed of the fit.")] = 0,
    assignments: Settings = None,
    as_json: JsonFlag = False,
) -> None:
    """Fit a checkpoint's guide again, or give one to an older or imported checkpoint."""
    from mtid.training.add_guide import add_guide

    settings = settings_from(assignments)
    model = add_guide(ckpt, data, out, settings=settings, seed=seed, tasks=tasks).model
    if as_json:
        print_json({"checkpoint": str(out), "model": model.config.model})
        return
    planner = "" if model.config.model == "guide" else f"the planner of {ckpt}, with "
    say(f"Wrote {out}: {planner}a new guide.")
    say(f"Next: {command_line('mtid-export', '--ckpt', out)}")


def import_command(
    planner: Annotated[Path, typer.Option(help="The authors' diffusion checkpoint.")],
    classifier: Annotated[Path, typer.Option(help="The authors' task classifier.")],
    data: Annotated[Path, typer.Option(help="The dataset, for its names; no features needed.")],
    horizon: Annotated[int, typer.Option(help="The horizon that it was trained for.")],
    out: Out,
    window: Annotated[
        WindowSetting | None,
        typer.Option(help="The window that it was trained with. Default: pdpp, the authors' own."),
    ] = None,
    assignments: Settings = None,
    as_json: JsonFlag = False,
) -> None:
    """Convert the MTID or PDPP authors' checkpoints."""
    from mtid.importing import import_checkpoint

    settings = settings_from(assignments, window)
    model = import_checkpoint(planner, classifier, data, horizon, out, settings).model
    parameters = sum(parameter.numel() for parameter in model.parameters())
    if as_json:
        print_json({"checkpoint": str(out), "model": model.config.model, "parameters": parameters})
        return
    say(f"Wrote {out}: {model.config.model} with {parameters:,} parameters.")
    say(f"Next: {command_line('mtid-export', '--ckpt', out)}")
    add_guide = command_line("mtid", "guide", "--ckpt", out, "--data", data, "--out", out)
    say(f"For routes, first: {add_guide}")


def settings_command(
    model: Model = "mtid",
    preset: Preset = None,
    dataset: Annotated[DatasetKind, typer.Option(help="For its schedule.")] = "crosstask",
    steps: Annotated[int, typer.Option(help="Size of the step vocabulary.")] = 105,
    as_json: JsonFlag = False,
) -> None:
    """List every --set key, with its meaning and its value in a preset."""
    preset = preset or default_preset(dataset)
    config = preset_config(model, preset, dataset, steps)
    log.info("The %s preset of %s, for --dataset %s --steps %d.", preset, model, dataset, steps)
    if as_json:
        print_json(config.settings())
        return
    for key in own_keys(model):
        value, facts = config.settings()[key], config.facts(key)
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        choices = f" ({', '.join(map(str, facts['enum']))})" if "enum" in facts else ""
        limit = f" (at most {facts['limit']:,})" if facts.get("limit") else ""
        say(f"{f'{key}={text}':42}  {facts['description'].rstrip('.')}{choices}{limit}.")

"""`mtid-export`."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, cast

import typer

from mtid_export.engines.build import BuildReport, build_engines
from mtid_export.engines.cli import finish_build, print_build
from mtid_runtime.backends.tensorrt import EngineStore, current_platform
from mtid_runtime.bundle import Bundle
from mtid_runtime.cli.command import JsonFlag, new_app
from mtid_runtime.cli.terminal import notify, print_json, print_table, say
from mtid_runtime.core.precisions import PRECISIONS, TABLE, Precision
from mtid_runtime.core.text import command_line
from mtid_runtime.errors import BackendError, EngineError, InputError

app = new_app()


@app.command()
def export(
    ckpt: Annotated[Path, typer.Option(help="A checkpoint from mtid train or mtid import.")],
    out: Annotated[Path | None, typer.Option(help="Default: the checkpoint's name.")] = None,
    fast: Annotated[
        bool, typer.Option("--fast", help="Search for the quickest bundle that keeps the plans.")
    ] = False,
    precision: Annotated[
        list[str] | None, typer.Option(help=f"{', '.join(TABLE)}; repeatable. Default: fp32, fp16.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(help="Verify on its validation split, else its training split.")
    ] = None,
    ddim_steps: Annotated[
        str | None, typer.Option(metavar="N|auto", help="Denoising steps. Default: 10.")
    ] = None,
    min_agreement: Annotated[
        float | None,
        typer.Option(
            help="Percent of plans to keep. Default: 99; 97 for integers; 98 with --fast."
        ),
    ] = None,
    encoder: Annotated[str | None, typer.Option(help="The encoder's folder, if it moved.")] = None,
    engines: Annotated[bool, typer.Option(help="Build engines if TensorRT is installed.")] = True,
    force: Annotated[
        bool, typer.Option("--force", help="Replace a bundle that was made from other weights.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Turn a checkpoint into a verified bundle of ONNX graphs and TensorRT engines."""
    from mtid_export.export import export_bundle

    bundle = export_bundle(
        ckpt,
        out,
        fast=fast,
        precisions=cast(list[Precision], precision) or None,
        data=data,
        ddim_steps=None if ddim_steps is None else _parse_steps(ddim_steps),
        min_agreement=min_agreement,
        encoder=encoder,
        force=force,
    )
    if not as_json:
        _print_bundle(bundle)
    report = _build_if_possible(bundle, engines, notify if as_json else say)
    if as_json:
        manifest = dataclasses.asdict(bundle.manifest)
        print_json(
            {
                "bundle": str(bundle.root),
                "ddim_steps": bundle.manifest.ddim_steps,
                "verification": manifest["verification"],
                "step_search": manifest["step_search"],
                "fast": manifest["fast"],
                "judged_on": manifest["judged_on"],
                "build": report and dataclasses.asdict(report),
            }
        )
    else:
        if report:
            print_build(report)
        ends = ("--start", "START.npy", "--goal", "GOAL.npy")
        say(f"Next: {command_line('mtid-plan', bundle.root, *ends)}")
    if report:
        finish_build(report)


def _parse_steps(text: str) -> int | Literal["auto"]:
    if text == "auto":
        return "auto"
    if not text.isdecimal() or int(text) < 1:
        raise InputError(f"--ddim-steps must be a positive whole number or auto, not {text!r}.")
    return int(text)


def _print_bundle(bundle: Bundle) -> None:
    from mtid_export.fast.summary import summary_rows
    from mtid_export.queries import describe_queries
    from mtid_export.verification import describe

    manifest = bundle.manifest
    say(f"Wrote {bundle.root} ({', '.join(manifest.graphs)}), verified against PyTorch:")
    if manifest.fast:
        print_table(("", "Fast", "Exact"), summary_rows(manifest))
    else:
        for precision, result in manifest.verification.items():
            say(f"  {describe(precision, result)}")
    if search := manifest.step_search:
        say(
            f"DDIM steps: {manifest.ddim_steps}, which keeps {search.agreement[-1]:.1f}% of the "
            f"ten-step plans. Distinct plans in {search.samples} samples: "
            f"{search.distinct_plans:.2f}, against {search.distinct_plans_at_ten:.2f}."
        )
    if manifest.judged_on:
        say(f"Agreement was judged on {describe_queries(manifest.judged_on)}.")


def _build_if_possible(
    bundle: Bundle, wanted: bool, tell: Callable[[str], None]
) -> BuildReport | None:
    precisions = bundle.manifest.precisions
    if not set(PRECISIONS["tensorrt"]) & set(precisions):
        tell(f"No engine was built: {' or '.join(precisions).upper()} is for the CPU.")
        return None
    command = EngineStore(bundle, "fp16" if "fp16" in precisions else "fp32").build_command()
    try:
        if not wanted or "fp16" not in precisions:
            raise BackendError("FP16 engines were not asked for.")
        current_platform()
    except BackendError as reason:
        tell(f"No engine was built. {reason} Copy the bundle to the robot and run: {command}")
        return None
    try:
        return build_engines(bundle)
    except BackendError as error:
        raise EngineError(f"{error} The bundle is whole; to try again, run: {command}") from None

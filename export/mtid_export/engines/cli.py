"""`mtid-build`."""

import dataclasses
from typing import Annotated

import typer

from mtid_export.engines.build import MAX_BATCH, WORKSPACE_MIB, BuildReport, build_engines
from mtid_runtime.backends.tensorrt import ANY_RTX_GPU, ENCODER_ON_CPU
from mtid_runtime.bundle import Bundle
from mtid_runtime.cli.command import BundleArgument, JsonFlag, new_app
from mtid_runtime.cli.terminal import print_json, say
from mtid_runtime.core.precisions import PRECISIONS
from mtid_runtime.core.progress import log
from mtid_runtime.errors import EngineError

app = new_app()
_PRECISIONS = f"{' or '.join(PRECISIONS['tensorrt'])}. Default: the first that the bundle has."


@app.command()
def build(
    bundle: BundleArgument,
    precision: Annotated[str | None, typer.Option(help=_PRECISIONS)] = None,
    max_batch: Annotated[int, typer.Option(help="Queries × samples in one pass.")] = MAX_BATCH,
    workspace_mib: Annotated[int, typer.Option(help="Builder's scratch memory.")] = WORKSPACE_MIB,
    force: Annotated[bool, typer.Option("--force", help="Rebuild up-to-date engines.")] = False,
    rtx_20: Annotated[
        bool, typer.Option("--rtx-20", help="Build for an RTX 20-series card that is not here.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Build a bundle's TensorRT engines for this machine, then test them on its GPU."""
    report = build_engines(
        Bundle.open(bundle),
        precision,
        max_batch=max_batch,
        workspace_mib=workspace_mib,
        force=force,
        rtx_20=rtx_20,
    )
    if as_json:
        print_json(dataclasses.asdict(report))
    else:
        print_build(report)
    finish_build(report)


def print_build(report: BuildReport) -> None:
    say(f"{report.precision} engines for {report.platform}:")
    for engine in report.engines:
        outcome = "up to date" if engine.reused else f"built in {engine.seconds:.1f} s"
        instead = f", in {engine.fallback} since the usual build failed" if engine.fallback else ""
        say(f"  {engine.graph}: {outcome}{instead}")
    untested = "They have not been run: there is no usable GPU of that kind."
    say(report.selftest.verdict() if report.selftest else untested)
    if report.platform.gpu == ANY_RTX_GPU:
        say("A Jetson or an RTX 20-series card needs its own engines: run mtid-build there.")


def finish_build(report: BuildReport) -> None:
    if report.encoder_on_cpu:
        log.warning("%s %s", ENCODER_ON_CPU, report.next_step)
    elif report.selftest and not report.selftest.passed:
        raise EngineError(
            f"{report.selftest.verdict()} Its engine will be refused. {report.next_step}"
        )

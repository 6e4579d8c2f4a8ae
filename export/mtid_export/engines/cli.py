"""`mtid-build`."""

import dataclasses
from typing import Annotated

import typer

from mtid_export.engines.build import MAX_BATCH, WORKSPACE_MIB, BuildReport, build_engines
from mtid_runtime.backends.tensorrt.engine_store import ANY_RTX_GPU
from mtid_runtime.bundle import Bundle
from mtid_runtime.cli.command import BundleArgument, JsonFlag, new_app, run
from mtid_runtime.cli.terminal import print_json, say
from mtid_runtime.core.precisions import PRECISIONS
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
    as_json: JsonFlag = False,
) -> None:
    """Build a bundle's TensorRT engines for this machine, then test them on its GPU."""
    report = build_engines(
        Bundle.open(bundle),
        precision,
        max_batch=max_batch,
        workspace_mib=workspace_mib,
        force=force,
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
    say(report.selftest.verdict() if report.selftest else "They have not been run: no usable GPU.")
    if report.platform.gpu == ANY_RTX_GPU:
        say("A Jetson needs its own engines: run mtid-build there.")


def finish_build(report: BuildReport) -> None:
    if report.selftest and not report.selftest.passed:
        raise EngineError(
            f"{report.selftest.verdict()} Its engine will be refused. {report.next_step}"
        )


def main() -> None:
    run(app)

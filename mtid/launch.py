"""The commands' entry points. Nothing slow is imported until Ctrl-C has been seen to."""

import importlib
import os
import signal
from functools import partial


def _launch(module: str) -> None:
    usual = signal.getsignal(signal.SIGINT)
    if usual is signal.default_int_handler:
        # Inside a library's import, KeyboardInterrupt can turn into any error, or be lost.
        signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))
    from mtid_runtime.cli.command import run

    app = importlib.import_module(module).app
    try:
        signal.signal(signal.SIGINT, usual)
        run(app)
    except (KeyboardInterrupt, Exception) as error:
        if not _interrupted(error):
            raise
        raise SystemExit(128 + signal.SIGINT) from None


def _interrupted(error: BaseException | None) -> bool:
    """Commands import PyTorch late, and an import wraps the interruption in an error of its own."""
    return error is not None and (
        isinstance(error, KeyboardInterrupt) or _interrupted(error.__context__)
    )


mtid = partial(_launch, "mtid.cli")
export = partial(_launch, "mtid_export.cli")
build = partial(_launch, "mtid_export.engines.cli")
plan = partial(_launch, "mtid_runtime.cli.plan")
serve = partial(_launch, "mtid_runtime.cli.serve")
ros = partial(_launch, "mtid_runtime.cli.ros")
bench = partial(_launch, "mtid_bench.cli")
demo = partial(_launch, "mtid_bench.demo")

"""How every command starts and ends: one message for a mistake, never a traceback."""

import io
import logging
import sys
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from mtid_runtime.cli.terminal import notify, say
from mtid_runtime.core.extras import decline_telemetry, missing_extra
from mtid_runtime.core.precisions import PRECISIONS, TABLE
from mtid_runtime.core.progress import log
from mtid_runtime.errors import MtidError, MtidWarning

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
BundleArgument = Annotated[Path, typer.Argument(help="A folder written by mtid-export.")]
BackendOption = Annotated[str, typer.Option(help=f"auto, {' or '.join(PRECISIONS)}.")]
PrecisionOption = Annotated[str | None, typer.Option(help=f"One of {', '.join(TABLE)}.")]
JournalOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Record the runs here, and resume them.")
]
JournalSizeOption = Annotated[float, typer.Option(help="The journal's size limit, in MB.")]


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notify(record.getMessage())


def new_app(description: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=description,
        add_completion=False,
        no_args_is_help=description is not None,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def run(app: typer.Typer) -> None:
    """Run a command line and exit."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    decline_telemetry()  # other libraries import ONNX Runtime too
    log.handlers, log.propagate = [_Notices()], False
    log.setLevel(logging.INFO)
    with warnings.catch_warnings():
        warnings.simplefilter("default", MtidWarning)
        warnings.showwarning = lambda message, *_: notify(f"Warning: {message}", "yellow")
        try:
            _with_version(typer.main.get_command(app))(help_option_names=["-h", "--help"])
        except MtidError as error:
            _fail(str(error))
        except ModuleNotFoundError as error:
            if (explained := missing_extra(error)) is None:
                raise
            _fail(str(explained))
        except OSError as error:
            _fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.")
        except MemoryError:
            _fail("Out of memory. Use a smaller model or batch.")


def _with_version(command: Any) -> Any:
    def show(asked: bool) -> None:
        if asked:
            say(f"mtid {version('mtid')}")
            raise typer.Exit

    flag = typer.Option("--version", callback=show, is_eager=True, help="Show the version.")

    def template(asked: Annotated[bool, flag] = False) -> None: ...

    # Typer makes options only from a function's parameters.
    (holder := new_app()).command()(template)
    (option,) = typer.main.get_command(holder).params
    option.expose_value = False
    for each in (command, *getattr(command, "commands", {}).values()):
        each.params.append(option)
    return command


def _fail(message: str) -> NoReturn:
    notify(f"Error: {message}", "red")
    sys.exit(1)

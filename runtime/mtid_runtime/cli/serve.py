"""`mtid-serve`."""

import signal
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from mtid_runtime.cli.command import (
    BackendOption,
    BundleArgument,
    JournalOption,
    JournalSizeOption,
    PrecisionOption,
    new_app,
)
from mtid_runtime.cli.terminal import notify
from mtid_runtime.planner import Planner
from mtid_runtime.robot.journal.writer import MAX_MB, Journal
from mtid_runtime.robot.service.sessions import MAX_SESSIONS, Sessions
from mtid_runtime.vision.rolling import MAX_AGE

app = new_app()


@app.command()
def serve(
    bundle: BundleArgument,
    host: Annotated[str, typer.Option(help="Any but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 picks a free one.")] = 8000,
    token_file: Annotated[
        Path | None, typer.Option(help="Holds the token that callers send. Or set MTID_TOKEN.")
    ] = None,
    max_age: Annotated[
        float, typer.Option(help="Seconds without a frame after which the camera is stale.")
    ] = MAX_AGE,
    noiseless: Annotated[
        bool, typer.Option("--noiseless", help="The cameras are simulated: equal frames are fine.")
    ] = False,
    max_sessions: Annotated[
        int, typer.Option(min=0, max=1024, help="Named sessions, beside the default one.")
    ] = MAX_SESSIONS,
    journal: JournalOption = None,
    journal_mb: JournalSizeOption = MAX_MB,
    backend: BackendOption = "auto",
    precision: PrecisionOption = None,
    threads: Annotated[int | None, typer.Option(help="Default: every usable core.")] = None,
) -> None:
    """Answer requests for plans and routes over HTTP."""
    from mtid_runtime.robot.service.server import bind, create_server, read_token

    token = read_token(token_file)
    with (
        bind(host, port, token) as listener,
        nullcontext() if journal is None else Journal(journal, journal_mb) as kept,
        Planner.load(bundle, backend, precision, threads=threads) as planner,
        Sessions(planner, kept, max_sessions, max_age=max_age, noiseless=noiseless) as sessions,
    ):
        server = create_server(sessions, token)
        # uvicorn raises the signal again once it has stopped, which would skip the clean-up.
        signal.signal(signal.SIGTERM, server.handle_exit)
        listener.listen()
        address = f"[{host}]" if ":" in host else host
        notify(
            f"Serving {bundle} with {planner.backend} {planner.precision} at "
            f"http://{address}:{listener.getsockname()[1]}"
        )
        for notice in sessions.notices:
            notify(notice)
        server.run([listener])

"""`mtid-serve`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from mtid_runtime.cli.command import BackendOption, BundleArgument, PrecisionOption, new_app
from mtid_runtime.cli.terminal import notify
from mtid_runtime.planner import Planner
from mtid_runtime.robot.session import MAX_AGE, Session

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
    backend: BackendOption = "auto",
    precision: PrecisionOption = None,
    threads: Annotated[int | None, typer.Option(help="Default: every usable core.")] = None,
) -> None:
    """Answer requests for plans and routes over HTTP."""
    from mtid_runtime.robot.service.server import bind, create_server, read_token

    token = read_token(token_file)
    with (
        bind(host, port, token) as listener,
        Planner.load(bundle, backend, precision, threads=threads) as planner,
        Session(planner, max_age=max_age) as session,
    ):
        server = create_server(session, token)
        # uvicorn raises the signal again once it has stopped, which would skip the clean-up.
        signal.signal(signal.SIGTERM, server.handle_exit)
        listener.listen()
        address = f"[{host}]" if ":" in host else host
        notify(
            f"Serving {bundle} with {planner.backend} {planner.precision} at "
            f"http://{address}:{listener.getsockname()[1]}"
        )
        server.run([listener])

"""Listen on an address, with a token unless it is a loopback one."""

import os
import re
import socket
from pathlib import Path

import uvicorn

from mtid_runtime.core.limits import check_range
from mtid_runtime.errors import InputError
from mtid_runtime.robot.service.connections import Connection
from mtid_runtime.robot.service.gate import is_loopback
from mtid_runtime.robot.service.routes import create_app
from mtid_runtime.robot.service.sessions import Sessions

TOKEN_VARIABLE = "MTID_TOKEN"
_MAX_TOKEN = 1024


def read_token(file: Path | None) -> str | None:
    """The token in `file`, else the one in the environment."""
    source, text = TOKEN_VARIABLE, os.environ.get(TOKEN_VARIABLE)
    if file is not None:
        with file.open(encoding="utf-8-sig", errors="replace") as opened:
            source, text = str(file), opened.read(2 * _MAX_TOKEN)
    if text is None:
        return None
    if not re.fullmatch(f"[!-~]{{1,{_MAX_TOKEN}}}", text.strip()):
        raise InputError(
            f"{source} must hold the token alone: one word of up to {_MAX_TOKEN:,} ASCII "
            "characters, saved as UTF-8. Make one with: openssl rand -hex 32"
        )
    return text.strip()


def bind(host: str, port: int, token: str | None) -> socket.socket:
    """A socket that refuses callers until its `listen` is called."""
    check_range("port", port, 0, 65_535)
    if token is None and not is_loopback(host):
        raise InputError(
            f"Other machines could reach {host!r}, so it needs a token. Give --token-file, or set "
            f"{TOKEN_VARIABLE}."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # Only with the protocol named does asyncio turn off Nagle's algorithm, which delays replies.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Change --host or --port."
        ) from None
    return listener


def create_server(sessions: Sessions, token: str | None = None) -> uvicorn.Server:
    """Its `run([listener])` ends on SIGTERM or Ctrl-C, once the requests under way are answered."""
    config = uvicorn.Config(
        create_app(sessions, token),
        http=Connection,  # on h11: httptools gains little, and takes headers of any size
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
    )
    return uvicorn.Server(config)

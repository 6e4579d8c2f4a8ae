"""What every request must pass before its body is parsed."""

import asyncio
import hmac
import ipaddress
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

MAX_BODY_BYTES = 16 * 2**20
MAX_WAITING = 64
BODY_SECONDS = 30.0
FRAMES_PATH = "/frames"
BODY = "mtid.body"  # its key in the request's scope

_SMALL_BODY = 2**18
_ROOM = 2 * MAX_BODY_BYTES  # for the larger bodies of one queue, all together


def reply(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """JSON in ASCII, which can quote any text that a request held."""
    return Response(json.dumps(content, allow_nan=False), status, headers, "application/json")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class _Queue:
    """Bounds the number of requests under way, and the memory that their bodies hold."""

    def __init__(self) -> None:
        self._waiting = self._reserved = 0
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        if self._waiting >= MAX_WAITING:
            message = f"{MAX_WAITING} requests are already waiting, which is the limit. Try again."
            raise HTTPException(429, message, {"Retry-After": "1"})
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1

    @asynccontextmanager
    async def room(self, size: int) -> AsyncIterator[None]:
        """Until there is room, the rest of the body waits in its connection."""
        while self._reserved + size > _ROOM:
            self._freed.clear()
            await self._freed.wait()
        self._reserved += size
        try:
            yield
        finally:
            self._reserved -= size
            self._freed.set()


class Gate:
    """Frames are counted apart from other requests, so that a flood of plans starves no camera."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token
        self._frames, self._others = _Queue(), _Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        try:
            self._check_caller(headers)
            if scope["method"] in ("POST", "PUT"):
                await self._admit(headers, scope, receive, send)
            else:
                await self._app(scope, receive, send)
        except HTTPException as refusal:
            answer = reply({"error": refusal.detail}, refusal.status_code, refusal.headers)
            await answer(scope, receive, send)

    def _check_caller(self, headers: Headers) -> None:
        # Browsers add these to what a page sends, and a page cannot remove them.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise HTTPException(403, "Web pages may not call this service.")
        if self._token is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(given.strip().encode(), self._token.encode())
            if not right or scheme.lower() != "bearer":
                message = "Send the service's token in the header Authorization: Bearer TOKEN."
                raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
            return
        # A page that points its own name at this machine counts as the same site.
        host = headers.get("host", "localhost")
        if not is_loopback(
            host[1:].partition("]")[0] if host[:1] == "[" else host.partition(":")[0]
        ):
            raise HTTPException(
                403, "Without a token, call this service as localhost or 127.0.0.1."
            )

    async def _admit(self, headers: Headers, scope: Scope, receive: Receive, send: Send) -> None:
        frame = scope["path"] == FRAMES_PATH
        queue = self._frames if frame else self._others
        declared = None if "transfer-encoding" in headers else int(headers.get("content-length", 0))
        _check_size(declared or 0)
        async with queue.place(), AsyncExitStack() as held:
            body = bytearray()
            if await _read_body(receive, body, _SMALL_BODY):
                await held.enter_async_context(queue.room(declared or MAX_BODY_BYTES))
                await _read_body(receive, body, MAX_BODY_BYTES)
            kind = headers.get("content-type", "").partition(";")[0].strip().lower()
            if body and not frame and kind != "application/json":
                raise HTTPException(
                    415, "Send JSON, with the header Content-Type: application/json."
                )
            if kind.startswith("multipart/"):
                raise HTTPException(415, "Send the file's bytes alone, as curl --data-binary does.")
            scope[BODY] = bytes(body)
            del body
            try:
                await self._app(scope, receive, send)
            finally:
                scope.pop(BODY, None)  # the connection keeps its last scope


async def _read_body(receive: Receive, body: bytearray, enough: int) -> bool:
    """Add to `body` until it is whole or over `enough` bytes. Says whether more is to come."""

    async def read() -> bool:
        more = True
        while more and len(body) <= enough:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise HTTPException(400, "The body was cut short.")
            body.extend(message.get("body", b""))
            _check_size(len(body))
            more = message.get("more_body", False)
        return more

    try:
        return await asyncio.wait_for(read(), BODY_SECONDS)
    except asyncio.TimeoutError:
        message = f"The body did not arrive within {BODY_SECONDS:g} s."
        raise HTTPException(408, message, {"Connection": "close"}) from None


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(
            413, f"A request's body may have {MAX_BODY_BYTES // 2**20} MiB at most."
        )

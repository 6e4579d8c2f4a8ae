"""Close a connection whose other end has gone quiet. uvicorn does so only between requests."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

IDLE_SECONDS = 10.0


class Connection(H11Protocol):
    """A request's head must be whole in time, however it trickles, and replies must be taken."""

    _awaiting: asyncio.TimerHandle | None = None
    _sending: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()

    def on_response_complete(self) -> None:
        self._await_request()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._sending = self.loop.call_later(IDLE_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._sending)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._awaiting)
        _cancel(self._sending)

    def _await_request(self) -> None:
        last = self.cycle

        def expire() -> None:
            if self.cycle is last:
                self.transport.abort()

        _cancel(self._awaiting)
        self._awaiting = self.loop.call_later(IDLE_SECONDS, expire)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()

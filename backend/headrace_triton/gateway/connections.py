"""Adds to uvicorn the limits on a connection that it lacks."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from headrace_triton.launch.proxy.connection import UNREAD_SECONDS
from headrace_triton.launch.proxy.heads import HEAD_SECONDS

MAX_HEAD_BYTES = 2**16


class BoundedProtocol(HttpToolsProtocol):
    """Drops a client whose headers are too long or too slow, or who leaves a response unread."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._head_bytes: int | None = 0
        """The size so far of a request's line and headers. It is None while a body is arriving."""
        self._head_timer = self.loop.call_later(HEAD_SECONDS, transport.abort)
        self._unread_timer: asyncio.TimerHandle | None = None

    def connection_lost(self, exc: Exception | None) -> None:
        self._head_timer.cancel()
        if self._unread_timer is not None:
            self._unread_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """Only data that belongs to one head from its first byte to its last is counted."""
        was_in_head = self._head_bytes is not None
        cycle = self.cycle
        super().data_received(data)
        if was_in_head and self._head_bytes is not None and self.cycle is cycle:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are longer than the limit of {MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_timer.cancel()
        self._head_timer = self.loop.call_later(HEAD_SECONDS, self.transport.abort)

    def on_headers_complete(self) -> None:
        self._head_timer.cancel()
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def pause_writing(self) -> None:
        self._unread_timer = self.loop.call_later(UNREAD_SECONDS, self.transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._unread_timer is not None:
            self._unread_timer.cancel()
        super().resume_writing()

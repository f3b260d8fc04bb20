"""Carries one response from Triton to a client."""

import asyncio
from typing import cast

import httptools

from headrace_triton.launch.proxy.errors import unavailable

TRITON_LOST = "the server stopped before it had answered"


class Relay(asyncio.Protocol):
    """A connection to Triton for one request. Every streamed token passes here, so the bytes go on as they are.

    The parser only finds the response's end. The methods that start with `on_` are its callbacks.
    """

    def __init__(self, client: asyncio.Transport, streams: bool) -> None:
        loop = asyncio.get_running_loop()
        self.begun: asyncio.Future[None] = loop.create_future()
        """It is done at the response's first byte, or when Triton has gone."""
        self.ended: asyncio.Future[bool] = loop.create_future()
        """Its result says whether the response was whole."""
        self.triton: asyncio.Transport
        self._client = client
        self._streams = streams
        self._parser = httptools.HttpResponseParser(self)
        self._last_data = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.triton = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if not self._last_data:
            self.begun.set_result(None)
        self._last_data = data
        self._pass_on(data)
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        if not self.ended.done():
            self.ended.set_result(True)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.begun.done():
            self.begun.set_result(None)
        if not self.ended.done():
            self._report_loss()
            self.ended.set_result(False)

    def _pass_on(self, data: bytes) -> None:
        if not self._client.is_closing():
            self._client.write(data)

    def _report_loss(self) -> None:
        error = unavailable(TRITON_LOST)
        if not self._last_data:
            self._write(error.response())
        elif self._streams and self._last_data.endswith((b"\n\n\r\n", b"\r\n\r\n")):
            # What was passed on ends with a whole event, or with the headers.
            self._write_last_event(b"data: %s\n\n" % error.body())

    def _write_last_event(self, event: bytes) -> None:
        self._write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(event), event))

    def _write(self, data: bytes) -> None:
        if not self._client.is_closing():
            self._client.write(data)


class UnchunkingRelay(Relay):
    """Serves a client of HTTP/1.0, as nginx is by default. The closing of the connection ends the body."""

    def __init__(self, client: asyncio.Transport, streams: bool) -> None:
        self._headers: list[bytes] = []
        super().__init__(client, streams)

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() not in (b"transfer-encoding", b"connection"):
            self._headers.append(b"%s: %s\r\n" % (name, value))

    def on_headers_complete(self) -> None:
        self._write(b"HTTP/1.0 %d \r\n%s\r\n" % (self._parser.get_status_code(), b"".join(self._headers)))

    def on_body(self, data: bytes) -> None:
        self._write(data)

    def _pass_on(self, data: bytes) -> None:
        """Passes nothing on, since the parser's callbacks write the response."""

    def _write_last_event(self, event: bytes) -> None:
        self._write(event)

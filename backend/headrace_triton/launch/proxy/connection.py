"""One client's connection, whose requests go to Triton one after another."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import cast

from headrace_triton.launch.proxy.bodies import Body, BodyMemory, BodyReader
from headrace_triton.launch.proxy.errors import HttpError, closing_response, unavailable
from headrace_triton.launch.proxy.heads import MAX_LINE_BYTES, Head, read_head
from headrace_triton.launch.proxy.policy import Policy
from headrace_triton.launch.proxy.relay import Relay, UnchunkingRelay
from headrace_triton.launch.proxy.upstream import Upstream

logger = logging.getLogger(__name__)

UNREAD_SECONDS = 300
"""A client that takes none of its response for this long has left."""

_LINGER_SECONDS = 60
_REMINDER_SECONDS = 0.5
_STOPPING = "the server is stopping"


@dataclass
class Port:
    """What the connections to one public port share."""

    upstream: Upstream
    policy: Policy
    memory: BodyMemory
    max_connections: int
    on_disconnect: Callable[[str], None]
    is_draining: bool = False
    connections: set["Connection"] = field(default_factory=set)
    spare: dict["Connection", None] = field(default_factory=dict)
    """The connections that have no request at Triton, with the one that has been silent for longest first."""


class Connection(asyncio.Protocol):
    def __init__(self, port: Port) -> None:
        self._port = port
        self._loop = asyncio.get_running_loop()
        self._reader = asyncio.StreamReader(MAX_LINE_BYTES)
        self._left: asyncio.Future[None] = self._loop.create_future()
        self._relay: Relay | None = None
        self._is_idle = True
        self._unread_timer: asyncio.TimerHandle | None = None
        self._transport: asyncio.Transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._reader.set_transport(transport)
        port = self._port
        if len(port.connections) >= port.max_connections:
            if not port.spare:
                self._transport.write(unavailable(f"{port.max_connections} requests are open, the limit").response())
                self._transport.close()
                return
            next(iter(port.spare)).abort()
        port.connections.add(self)
        port.spare[self] = None
        self._task = self._loop.create_task(self._serve())

    def data_received(self, data: bytes) -> None:
        self._reader.feed_data(data)
        if self in self._port.spare:
            self._port.spare[self] = self._port.spare.pop(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._reader.feed_eof()
        self._left.set_result(None)
        self.resume_writing()

    def pause_writing(self) -> None:
        self._unread_timer = self._loop.call_later(UNREAD_SECONDS, self.abort)
        # Triton can exit only once its responses have been read.
        if self._relay is not None and not self._port.is_draining:
            self._relay.triton.pause_reading()

    def resume_writing(self) -> None:
        if self._unread_timer is not None:
            self._unread_timer.cancel()
            self._unread_timer = None
        self._resume_relay()

    def drain(self) -> None:
        """Closes the connection if it is idle. The port must be draining already."""
        self._resume_relay()
        if self._is_idle:
            self._transport.close()

    def abort(self) -> None:
        self._port.spare.pop(self, None)
        self._transport.abort()

    @property
    def owes_response(self) -> bool:
        return self._relay is not None or self._transport.get_write_buffer_size() > 0

    def _resume_relay(self) -> None:
        if self._relay is not None and not self._relay.triton.is_closing():
            self._relay.triton.resume_reading()

    async def _serve(self) -> None:
        try:
            await self._serve_requests()
            self._transport.close()
            await self._left
        except Exception as error:
            # The message and the traceback could quote a header.
            logger.error("the HTTP proxy dropped a connection after a %s", type(error).__name__)
        finally:
            self.abort()
            self._port.connections.discard(self)

    async def _serve_requests(self) -> None:
        try:
            while first_byte := await self._reader.read(1):
                self._is_idle = False
                head = await read_head(self._reader, first_byte)
                if not await self._serve_request(head) or self._port.is_draining:
                    return
                self._is_idle = True
        except HttpError as error:
            await self._answer_and_linger(error.response())
        except EOFError:
            pass

    async def _serve_request(self, head: Head) -> bool:
        """Returns whether the connection can take another request."""
        if self._port.is_draining and head.path == b"/v2/health/live":
            await self._answer_and_linger(closing_response(HTTPStatus.OK, b""))
            return False
        self._check_not_draining()
        body = Body(self._port.memory, self._port.policy.admit(head))
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(body.discard)
            body_reader = BodyReader(self._reader, head, body)
            if (head.get(b"expect") or b"").lower() == b"100-continue" and not head.is_http_1_0:
                self._write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await body_reader.read()
            self._port.spare.pop(self, None)
            cleanup.callback(self._end_relay)
            relay, token = await self._forward(head, body)
            await self._wait_for(relay.begun)
            while not relay.begun.done():
                # The client has left, and a model may get the request only later, as the steps of an ensemble do.
                self._report_disconnect(token)
                await asyncio.wait([relay.begun], timeout=_REMINDER_SECONDS)
            body.discard()
            await self._wait_for(relay.ended)
            if not relay.ended.done():
                self._report_disconnect(token)
                return False
            return relay.ended.result() and head.keeps_alive

    async def _forward(self, head: Head, body: Body) -> tuple[Relay, str | None]:
        request = await self._port.policy.rewrite(head, body.take())
        self._check_not_draining()
        if self._transport.is_closing():
            raise EOFError
        kind = UnchunkingRelay if head.is_http_1_0 else Relay
        relay = kind(self._transport, streams=head.path.endswith(b"/generate_stream"))
        await self._port.upstream.connect(relay)
        self._relay = relay
        if not relay.triton.is_closing():
            relay.triton.writelines(request.pieces)
            if self._unread_timer is not None and not self._port.is_draining:
                relay.triton.pause_reading()  # The client has yet to read an earlier response.
        return relay, request.token

    def _end_relay(self) -> None:
        if self._relay is not None:
            self._relay.triton.abort()
            self._relay = None
        self._port.spare[self] = None

    async def _wait_for(self, event: asyncio.Future) -> None:
        """Waits until the event is done or the client has left."""
        if not event.done():
            await asyncio.wait([event, self._left], return_when=asyncio.FIRST_COMPLETED)

    def _report_disconnect(self, token: str | None) -> None:
        if token is not None:
            self._port.on_disconnect(token)

    def _check_not_draining(self) -> None:
        if self._port.is_draining:
            raise unavailable(_STOPPING)

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    async def _answer_and_linger(self, response: bytes) -> None:
        """Many clients read only after they have sent their whole body, and closing now would reset them."""
        if self._transport.is_closing():
            return
        self._transport.write(response)
        self._transport.write_eof()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while await self._reader.read(2**20):
                    pass

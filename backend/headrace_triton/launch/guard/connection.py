"""One client's connection, whose frames go on to Triton once they have been checked."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

from headrace_triton.launch.guard import frames
from headrace_triton.launch.guard.frames import GrpcError, ProtocolError, Status
from headrace_triton.launch.guard.headers import HeaderReader
from headrace_triton.launch.guard.messages import MessageReader
from headrace_triton.launch.guard.metadata import read_metadata
from headrace_triton.launch.guard.relay import FrameRelay
from headrace_triton.launch.proxy.connection import UNREAD_SECONDS
from headrace_triton.launch.proxy.errors import HttpError
from headrace_triton.launch.proxy.policy import Policy
from headrace_triton.launch.proxy.upstream import Upstream

logger = logging.getLogger(__name__)

MAX_STREAMS = 16384
"""The most streams that one connection may have open."""

_TURN_SECONDS = 0.001


class MessageMemory:
    """Counts the bytes of unfinished messages, which Triton holds. When full, it refuses the largest."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._sizes: dict[tuple[FrameRelay, int], int] = {}
        self._used = 0

    def count(self, relay: FrameRelay, stream_id: int, size: int) -> None:
        self._used += size - self._sizes.pop((relay, stream_id), 0)
        if size == 0:
            return
        self._sizes[relay, stream_id] = size
        if self._used > self._capacity:
            largest_relay, largest_id = max(self._sizes, key=self._sizes.__getitem__)
            message = f"UNAVAILABLE: unfinished requests fill the limit of {self._capacity} bytes; try again later"
            largest_relay.refuse(largest_id, GrpcError(message, Status.UNAVAILABLE))


@dataclass
class GrpcPort:
    """What the connections to the public gRPC port share."""

    upstream: Upstream
    policy: Policy
    memory: MessageMemory
    max_connections: int
    on_disconnect: Callable[[str], None]
    large_headers_turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    connections: dict["GrpcConnection", None] = field(default_factory=dict)
    """The open connections, with the oldest first."""


class GrpcConnection(asyncio.Protocol):
    """Reads a client's frames. Its `FrameRelay` carries Triton's frames back."""

    def __init__(self, port: GrpcPort) -> None:
        self._port = port
        self._loop = asyncio.get_running_loop()
        self._reader = asyncio.StreamReader()
        self._headers = HeaderReader(self._reader, port.large_headers_turn)
        self._streams: dict[int, MessageReader] = {}
        self._last_stream_id = 0
        self._turn_ends_at = 0.0
        self._unread_timer: asyncio.TimerHandle | None = None
        self._transport: asyncio.Transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._reader.set_transport(transport)
        self._relay = FrameRelay(self._transport, self._end_stream, self._port.on_disconnect)
        connections = self._port.connections
        connections[self] = None
        self._task = self._loop.create_task(self._serve())
        if len(connections) > self._port.max_connections:
            idle = next(connection for connection in connections if not connection._streams)
            del connections[idle]
            idle._transport.abort()

    def data_received(self, data: bytes) -> None:
        self._reader.feed_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._task.cancel()
        self._port.connections.pop(self, None)
        if self._unread_timer is not None:
            self._unread_timer.cancel()

    def pause_writing(self) -> None:
        self._unread_timer = self._loop.call_later(UNREAD_SECONDS, self._transport.abort)
        if not self._relay.triton.is_closing():
            self._relay.triton.pause_reading()

    def resume_writing(self) -> None:
        if self._unread_timer is not None:
            self._unread_timer.cancel()
        if not self._relay.triton.is_closing():
            self._relay.triton.resume_reading()

    @property
    def owes_response(self) -> bool:
        return bool(self._streams) or self._transport.get_write_buffer_size() > 0

    async def _serve(self) -> None:
        try:
            await self._port.upstream.connect(self._relay)
            with contextlib.closing(self._relay):
                await self._forward_frames()
        except HttpError:
            pass  # Triton has stopped listening, and a closed connection tells a gRPC client so.
        except ProtocolError as error:
            self._relay.tell_client(frames.go_away(self._last_stream_id, error))
        except Exception as error:
            # The message and the traceback could quote a header.
            logger.error("the gRPC guard dropped a connection after a %s", type(error).__name__)
        finally:
            self._transport.close()

    async def _forward_frames(self) -> None:
        if await self._reader.readexactly(len(frames.PREFACE)) != frames.PREFACE:
            raise ProtocolError("this port speaks gRPC without TLS")
        self._relay.calls.send(frames.PREFACE)
        while True:
            await self._give_way()
            kind, flags, stream_id, length = await frames.read_header(self._reader)
            if kind == frames.DATA:
                await self._forward_data(flags, stream_id, length)
            elif kind == frames.HEADERS:
                await self._forward_headers(flags, stream_id, length)
            elif kind == frames.CONTINUATION or length > frames.MAX_PAYLOAD_BYTES:
                raise ProtocolError(f"a frame of type {kind} and {length} bytes was not expected")
            elif kind == frames.RST_STREAM:
                await self._reader.readexactly(length)
                self._relay.cancel(stream_id)
            else:
                self._relay.calls.send(frames.frame(kind, flags, stream_id, await self._reader.readexactly(length)))

    async def _give_way(self) -> None:
        """Waits while Triton is behind, and lets other clients' responses pass between the buffered frames."""
        await self._relay.is_writable.wait()
        if time.monotonic() > self._turn_ends_at:
            await asyncio.sleep(0)
            self._turn_ends_at = time.monotonic() + _TURN_SECONDS

    async def _forward_headers(self, flags: int, stream_id: int, length: int) -> None:
        if stream_id <= self._last_stream_id:
            raise ProtocolError("a gRPC client's headers must open a new stream")
        self._last_stream_id = stream_id
        fields = await self._headers.read(flags, stream_id, length)
        self._relay.open_stream(stream_id)
        try:
            if len(self._streams) >= MAX_STREAMS:
                raise GrpcError(f"the connection has {MAX_STREAMS} open streams, the limit", Status.RESOURCE_EXHAUSTED)
            metadata = read_metadata(fields)
            self._streams[stream_id] = MessageReader(self._port.policy, fields)
        except GrpcError as error:
            self._relay.refuse(stream_id, error)
            return
        if metadata.timeout is not None:
            self._relay.end_after(stream_id, metadata.timeout)
        if metadata.ends_at_first_error:
            self._relay.end_at_first_error(stream_id)
        self._relay.calls.open(stream_id, flags, metadata.forwarded)

    async def _forward_data(self, flags: int, stream_id: int, length: int) -> None:
        """Each piece goes on as a frame of its own, so that a refusal can follow any of them. Padding stays behind."""
        num_padding = 0
        if flags & frames.PADDED:
            num_padding = 1 + (await self._reader.readexactly(1))[0]
        num_missing = length - num_padding
        if num_missing < 0:
            raise ProtocolError("a frame's padding is longer than the frame")
        while True:
            piece = await self._reader.read(min(num_missing, frames.MAX_PAYLOAD_BYTES))
            num_missing -= len(piece)
            await self._forward_piece(0 if num_missing else flags & frames.END_STREAM, stream_id, piece)
            if num_missing == 0:
                break
            await self._give_way()
        if num_padding:
            await self._reader.readexactly(num_padding - 1)
            self._relay.give_back(0, num_padding)
            if stream_id in self._streams:
                self._relay.give_back(stream_id, num_padding)

    async def _forward_piece(self, flags: int, stream_id: int, piece: bytes) -> None:
        if messages := self._streams.get(stream_id):
            try:
                await messages.feed(piece)
            except GrpcError as error:
                self._relay.refuse(stream_id, error)
        # The stream may also have ended while the piece was being checked.
        if messages := self._streams.get(stream_id):
            self._relay.calls.send_data(stream_id, flags, piece)
            self._port.memory.count(self._relay, stream_id, messages.held_bytes)
        else:
            self._relay.give_back(0, len(piece))

    def _end_stream(self, stream_id: int) -> None:
        if self._streams.pop(stream_id, None):
            self._port.memory.count(self._relay, stream_id, 0)

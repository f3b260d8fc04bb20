"""The calls that one connection has open at Triton, and the safe way to end one early.

Triton's gRPC server takes two locks in one order for a cancel, and in the other order for a response. If the two meet,
every stream of every client hangs. So a call that nobody waits for is not reset. The models are told to end its
requests, and Triton sees only a client that has no more to send.
"""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from headrace_triton.launch.guard import frames
from headrace_triton.launcher_link import CLIENT_PARAMETER

RESET_SECONDS = 2.0
"""An abandoned call that is still open after this long is reset, which is how models of other backends learn of it."""


@dataclass(slots=True)
class _Call:
    token: str
    """The models know the call's requests by it."""
    is_half_closed: bool
    has_sent_data: bool = False
    reset_timer: asyncio.TimerHandle | None = None


class TritonCalls:
    """Everything that the guard sends to Triton on one connection goes through this object."""

    def __init__(self, triton: asyncio.Transport, on_disconnect: Callable[[str], None]) -> None:
        self._triton = triton
        self._on_disconnect = on_disconnect
        self._calls: dict[int, _Call] = {}
        self._is_closing = False

    def send(self, data: bytes) -> None:
        """Takes whole frames."""
        if not self._triton.is_closing():
            self._triton.write(data)

    def open(self, stream_id: int, flags: int, fields: frames.Fields) -> None:
        flags &= frames.END_STREAM
        call = _Call(secrets.token_hex(12), is_half_closed=bool(flags))
        self._calls[stream_id] = call
        self.send(frames.headers(stream_id, flags, [*fields, (CLIENT_PARAMETER.encode(), call.token.encode())]))

    def send_data(self, stream_id: int, flags: int, piece: bytes) -> None:
        call = self._calls[stream_id]
        call.has_sent_data = True
        call.is_half_closed |= bool(flags & frames.END_STREAM)
        self.send(frames.frame(frames.DATA, flags, stream_id, piece))

    def give_back(self, stream_id: int, num_bytes: int) -> None:
        """Widens Triton's windows by bytes that the client never got."""
        if num_bytes:
            self.send(frames.window_update(0, num_bytes) + frames.window_update(stream_id, num_bytes))

    def abandon(self, stream_id: int) -> None:
        """Ends the call's requests. Triton discards a message that it has only in part."""
        call = self._calls.get(stream_id)
        if call is None or call.reset_timer is not None:
            return
        call.reset_timer = asyncio.get_running_loop().call_later(RESET_SECONDS, self._reset, stream_id)
        if call.has_sent_data:
            self._on_disconnect(call.token)
        if not call.is_half_closed:
            self.send(frames.frame(frames.DATA, frames.END_STREAM, stream_id, b""))

    def forget(self, stream_id: int) -> None:
        """Notes that Triton has ended the call."""
        call = self._calls.pop(stream_id, None)
        if call is not None and call.reset_timer is not None:
            call.reset_timer.cancel()
        self._close_if_due()

    def close(self) -> None:
        """Abandons all calls. The connection closes after the last, since closing it would cancel them."""
        self._is_closing = True
        for stream_id in self._calls:
            self.abandon(stream_id)
        if not self._triton.is_closing():
            self._triton.resume_reading()
        self._close_if_due()

    def _reset(self, stream_id: int) -> None:
        self.send(frames.reset(stream_id, frames.CANCEL))
        self.forget(stream_id)

    def _close_if_due(self) -> None:
        if self._is_closing and not self._calls:
            self._triton.close()

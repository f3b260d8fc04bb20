"""Carries Triton's frames to one client, and fits the guard's own frames in between them."""

import asyncio
from collections.abc import Callable
from typing import cast

from headrace_triton.launch.guard import frames
from headrace_triton.launch.guard.frames import FRAME_HEADER, GrpcError

_MAX_UNSENT_BYTES = 2**22


class FrameRelay(asyncio.Protocol):
    """A connection to Triton. Every streamed token passes here, so only the frames' headers are read."""

    def __init__(self, client: asyncio.Transport, on_stream_end: Callable[[int], None]) -> None:
        self.triton: asyncio.Transport
        self.is_writable = asyncio.Event()
        self.is_writable.set()
        self._client = client
        self._on_stream_end = on_stream_end
        self._partial_header = b""
        self._num_missing = 0
        """The bytes of Triton's current frame that have yet to arrive."""
        # Nothing may come before Triton's first frame, nor between the frames of a header block.
        self._must_wait = True
        self._has_headers: dict[int, bool] = {}
        """For each open stream, whether Triton has sent the response's headers."""
        self._refusals: dict[int, GrpcError] = {}
        """The refusals that wait for a gap between Triton's frames."""
        self._own_frames = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.triton = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.is_writable.set()
        self._client.close()
        for stream_id in list(self._has_headers):
            self.forget_stream(stream_id)

    def pause_writing(self) -> None:
        self.is_writable.clear()

    def resume_writing(self) -> None:
        self.is_writable.set()

    def data_received(self, data: bytes) -> None:
        data = self._partial_header + data
        offset = self._num_missing
        num_written = 0
        last_start = len(data) - FRAME_HEADER.size
        while offset <= last_start:
            word, flags, stream_id = FRAME_HEADER.unpack_from(data, offset)
            if word & 0xFF != frames.DATA:
                # Triton answers the guard's reset with an error of its own, which must not overtake the refusal.
                if self._refusals and not self._must_wait:
                    self._write_own_frames_after(data[num_written:offset])
                    num_written = offset
                self._note_frame(word & 0xFF, flags, stream_id)
            offset += FRAME_HEADER.size + (word >> 8)
        self._partial_header = data[offset:]
        self._num_missing = max(offset - len(data), 0)
        if not self._client.is_closing():
            self._client.write(data[num_written:offset])
        if self._refusals or self._own_frames:
            self._write_own_frames()

    def send(self, data: bytes) -> None:
        """Takes whole frames for Triton."""
        if not self.triton.is_closing():
            self.triton.write(data)

    def open_stream(self, stream_id: int) -> None:
        self._has_headers[stream_id] = False

    def forget_stream(self, stream_id: int) -> None:
        self._has_headers.pop(stream_id, None)
        self._refusals.pop(stream_id, None)
        self._on_stream_end(stream_id)

    def refuse(self, stream_id: int, error: GrpcError) -> None:
        """To Triton it looks like a client's cancel, and to the client like an error of Triton's."""
        if stream_id in self._has_headers and stream_id not in self._refusals:
            self.send(frames.reset(stream_id, frames.CANCEL))
            self._refusals[stream_id] = error
            self._on_stream_end(stream_id)
            self._write_own_frames()

    def give_back(self, stream_id: int, num_bytes: int) -> None:
        """Widens a window of the client's by bytes that Triton never got. The connection's has the id 0."""
        if num_bytes:
            self.tell_client(frames.window_update(stream_id, num_bytes))

    def tell_client(self, frame: bytes) -> None:
        self._own_frames += frame
        self._write_own_frames()

    def _note_frame(self, kind: int, flags: int, stream_id: int) -> None:
        self._must_wait = kind in (frames.HEADERS, frames.CONTINUATION) and not flags & frames.END_HEADERS
        if kind == frames.RST_STREAM or (kind == frames.HEADERS and flags & frames.END_STREAM):
            self.forget_stream(stream_id)
        elif kind == frames.HEADERS and stream_id in self._has_headers:
            self._has_headers[stream_id] = True

    def _write_own_frames_after(self, data: bytes) -> None:
        """`data` holds Triton's bytes up to the end of a frame."""
        if not self._client.is_closing():
            self._client.write(data)
        self._num_missing = 0
        self._write_own_frames()

    def _write_own_frames(self) -> None:
        if self._client.is_closing():
            return
        if len(self._own_frames) + self._client.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            self._client.abort()  # The client keeps sending what is refused, and reads nothing.
        elif self._num_missing == 0 and not self._must_wait:
            encoded = [bytes(self._own_frames)]
            for stream_id, error in self._refusals.items():
                encoded.append(frames.trailers(stream_id, error, self._has_headers.pop(stream_id)))
                encoded.append(frames.reset(stream_id, frames.NO_ERROR))
            self._own_frames.clear()
            self._refusals.clear()
            self._client.write(b"".join(encoded))

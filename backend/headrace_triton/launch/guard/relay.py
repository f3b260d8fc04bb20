"""Carries Triton's frames to one client, and fits the guard's own frames in between them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from headrace_triton.launch.guard import frames
from headrace_triton.launch.guard.calls import TritonCalls
from headrace_triton.launch.guard.frames import FRAME_HEADER, GrpcError, Status
from headrace_triton.launch.guard.statuses import ErrorFinder

_MAX_UNSENT_BYTES = 2**22


@dataclass(slots=True)
class _Response:
    """The state of a stream on which the client still listens."""

    has_headers: bool = False
    error_finder: ErrorFinder | None = None
    deadline: asyncio.TimerHandle | None = None


class FrameRelay(asyncio.Protocol):
    """A connection to Triton. Every streamed token passes here, so as a rule only the frames' headers are read."""

    def __init__(
        self, client: asyncio.Transport, on_stream_end: Callable[[int], None], on_disconnect: Callable[[str], None]
    ) -> None:
        self.triton: asyncio.Transport
        self.calls: TritonCalls
        self.is_writable = asyncio.Event()
        self.is_writable.set()
        self._client = client
        self._on_stream_end = on_stream_end
        self._on_disconnect = on_disconnect
        self._responses: dict[int, _Response] = {}
        self._partial_frame = bytearray()
        self._num_awaited = 0
        """The size that the partial frame must reach before it is worth another look."""
        # Nothing may come before Triton's first frame, nor between the frames of a header block.
        self._must_wait = True
        self._own_frames = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.triton = cast(asyncio.Transport, transport)
        self.calls = TritonCalls(self.triton, self._on_disconnect)

    def connection_lost(self, error: Exception | None) -> None:
        self.is_writable.set()
        self._client.close()
        self.close()

    def pause_writing(self) -> None:
        self.is_writable.clear()

    def resume_writing(self) -> None:
        self.is_writable.set()

    def data_received(self, data: bytes) -> None:
        if self._partial_frame:
            self._partial_frame += data
            if len(self._partial_frame) < self._num_awaited:
                return
            data = bytes(self._partial_frame)
        offset = 0
        num_written = 0
        while (end := offset + FRAME_HEADER.size) <= len(data):
            word, flags, stream_id = FRAME_HEADER.unpack_from(data, offset)
            end += word >> 8
            if end > len(data):
                break
            if word & 0xFF != frames.DATA:
                self._note_frame(word & 0xFF, flags, stream_id)
                if self._own_frames:
                    self._write(data[num_written:end])
                    num_written = end
                    self._write_own_frames()
            elif (response := self._responses.get(stream_id)) is None or response.error_finder is not None:
                self._write(data[num_written:offset])
                num_written = end
                self._filter_data(stream_id, data[offset + FRAME_HEADER.size : end])
            offset = end
        self._write(data[num_written:offset])
        self._partial_frame[:] = data[offset:]
        self._num_awaited = end - offset

    def open_stream(self, stream_id: int) -> None:
        self._responses[stream_id] = _Response()

    def end_at_first_error(self, stream_id: int) -> None:
        self._responses[stream_id].error_finder = ErrorFinder()

    def end_after(self, stream_id: int, seconds: float) -> None:
        error = GrpcError("Deadline Exceeded", Status.DEADLINE_EXCEEDED)
        timer = asyncio.get_running_loop().call_later(seconds, self.refuse, stream_id, error)
        self._responses[stream_id].deadline = timer

    def cancel(self, stream_id: int) -> None:
        """Ends the stream's requests. The client gets no more of their responses."""
        self._forget_stream(stream_id)
        self.calls.abandon(stream_id)

    def refuse(self, stream_id: int, error: GrpcError) -> None:
        """Cancels the stream, and gives the client what looks like an error of Triton's."""
        if response := self._responses.get(stream_id):
            self.cancel(stream_id)
            trailers = frames.trailers(stream_id, error, response.has_headers)
            self.tell_client(trailers + frames.reset(stream_id, frames.NO_ERROR))

    def close(self) -> None:
        for stream_id in list(self._responses):
            self._forget_stream(stream_id)
        self.calls.close()

    def give_back(self, stream_id: int, num_bytes: int) -> None:
        """Widens a window of the client's by bytes that Triton never got. The connection's has the id 0."""
        if num_bytes:
            self.tell_client(frames.window_update(stream_id, num_bytes))

    def tell_client(self, frame: bytes) -> None:
        self._own_frames += frame
        self._write_own_frames()

    def _note_frame(self, kind: int, flags: int, stream_id: int) -> None:
        """Even the headers of a canceled stream go on to the client, since they may change its HPACK table."""
        self._must_wait = kind in (frames.HEADERS, frames.CONTINUATION) and not flags & frames.END_HEADERS
        if kind == frames.RST_STREAM or (kind == frames.HEADERS and flags & frames.END_STREAM):
            self._forget_stream(stream_id)
            self.calls.forget(stream_id)
        elif kind == frames.HEADERS and stream_id in self._responses:
            self._responses[stream_id].has_headers = True

    def _filter_data(self, stream_id: int, payload: bytes) -> None:
        """Takes the data of a stream that has been canceled, or that ends at its first error."""
        response = self._responses.get(stream_id)
        if response is None or response.error_finder is None:
            self.calls.give_back(stream_id, len(payload))
            return
        self._write(frames.data(stream_id, response.error_finder.feed(payload)))
        if error := response.error_finder.error:
            self.refuse(stream_id, error)

    def _forget_stream(self, stream_id: int) -> None:
        response = self._responses.pop(stream_id, None)
        if response is None:
            return
        if response.deadline is not None:
            response.deadline.cancel()
        if response.error_finder is not None:
            self.calls.give_back(stream_id, len(response.error_finder.held))
        self._on_stream_end(stream_id)

    def _write(self, data: bytes) -> None:
        if data and not self._client.is_closing():
            self._client.write(data)

    def _write_own_frames(self) -> None:
        if self._client.is_closing():
            self._own_frames.clear()
        elif len(self._own_frames) + self._client.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            self._client.abort()  # The client keeps sending what is refused, and reads nothing.
        elif not self._must_wait:
            self._client.write(bytes(self._own_frames))
            self._own_frames.clear()

"""Turns a stream's first error response into its status, for a client that sends `triton_grpc_error: true`.

Triton has this mode too, but it then frees the stream while models are still responding on it, and crashes.
"""

import re

from headrace_triton.error_codes import read_error
from headrace_triton.launch.guard.frames import MESSAGE_PREFIX_BYTES, GrpcError, Status

_ERROR_FIELD = re.compile(rb"\x0a([\x80-\xff]{0,4}[\x00-\x7f])")
"""A response with an error starts with the tag of its `error_message`, and that field's length."""
_MAX_ERROR_BYTES = 2048  # Clients take 8 KiB of trailers, and percent-encoding can triple the text.


class ErrorFinder:
    """Follows the uncompressed messages that Triton sends on one stream."""

    def __init__(self) -> None:
        self.held = b""
        """These bytes are an error, or the start of a message that may turn out to be one."""
        self.error: GrpcError | None = None
        self._num_passing = 0

    def feed(self, data: bytes) -> bytes:
        """Takes the stream's next bytes, and returns those that may go on to the client."""
        data = self.held + data
        offset = self._num_passing
        while (start := offset + MESSAGE_PREFIX_BYTES) <= len(data):
            length = int.from_bytes(data[offset + 1 : start])
            head_length = min(length, _MAX_ERROR_BYTES)
            if start + head_length > len(data):
                break
            head = data[start : start + head_length]
            if field := _ERROR_FIELD.match(head):
                text_length = sum((byte & 0x7F) << (7 * index) for index, byte in enumerate(field[1]))
                self.error = _error(head[field.end() : field.end() + text_length].decode(errors="replace"))
                break
            offset = start + length
        self.held = data[offset:]
        self._num_passing = max(offset - len(data), 0)
        return data[:offset]


def _error(message: str) -> GrpcError:
    code, _ = read_error(message)
    return GrpcError(message, Status.INVALID_ARGUMENT if code == "INVALID_ARG" else Status[code])

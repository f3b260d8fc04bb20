"""The parts of HTTP/2 (RFC 9113) and of gRPC's statuses that the guard reads and writes."""

import asyncio
import enum
import struct
from urllib.parse import quote

import hpack

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
FRAME_HEADER = struct.Struct(">IBI")
"""Its first number holds the payload's length above the frame's type. The flags and the stream's id follow."""
MAX_PAYLOAD_BYTES = 2**14
"""Every peer takes frames of this size."""
MESSAGE_PREFIX_BYTES = 5
"""Before each gRPC message stand a flag for compression and the message's length."""

DATA = 0
HEADERS = 1
RST_STREAM = 3
GOAWAY = 7
WINDOW_UPDATE = 8
CONTINUATION = 9

END_STREAM = 0x01
END_HEADERS = 0x04
PADDED = 0x08
PRIORITY = 0x20

NO_ERROR = 0
PROTOCOL_ERROR = 1
CANCEL = 8

_STREAM_ID_MASK = 2**31 - 1

Fields = list[tuple[bytes, bytes]]


class Status(enum.IntEnum):
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    RESOURCE_EXHAUSTED = 8
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


class GrpcError(Exception):
    """Ends one stream with this message and status."""

    def __init__(self, message: str, status: Status = Status.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.status = status


class ProtocolError(Exception):
    """The client's frames cannot be followed any further, so its connection ends."""


async def read_header(reader: asyncio.StreamReader) -> tuple[int, int, int, int]:
    """Returns a frame's type, its flags, its stream's id and its payload's length."""
    word, flags, stream_id = FRAME_HEADER.unpack(await reader.readexactly(FRAME_HEADER.size))
    return word & 0xFF, flags, stream_id & _STREAM_ID_MASK, word >> 8


def frame(kind: int, flags: int, stream_id: int, payload: bytes) -> bytes:
    return FRAME_HEADER.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def data(stream_id: int, payload: bytes) -> bytes:
    """Returns as many frames as the payload needs."""
    starts = range(0, len(payload), MAX_PAYLOAD_BYTES)
    return b"".join(frame(DATA, 0, stream_id, payload[start : start + MAX_PAYLOAD_BYTES]) for start in starts)


def headers(stream_id: int, flags: int, fields: Fields) -> bytes:
    """No field is indexed, so the receiver's HPACK table stays as it is."""
    block = hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*field) for field in fields], huffman=False)
    return frame(HEADERS, flags | END_HEADERS, stream_id, block)


def reset(stream_id: int, code: int) -> bytes:
    return frame(RST_STREAM, 0, stream_id, code.to_bytes(4))


def window_update(stream_id: int, num_bytes: int) -> bytes:
    return frame(WINDOW_UPDATE, 0, stream_id, num_bytes.to_bytes(4))


def go_away(last_stream_id: int, error: ProtocolError) -> bytes:
    return frame(GOAWAY, 0, 0, last_stream_id.to_bytes(4) + PROTOCOL_ERROR.to_bytes(4) + str(error).encode())


def trailers(stream_id: int, error: GrpcError, follows_headers: bool) -> bytes:
    fields = [] if follows_headers else [(b":status", b"200"), (b"content-type", b"application/grpc")]
    message = quote(str(error), safe=" ,;:'()[]")
    fields += [(b"grpc-status", b"%d" % error.status), (b"grpc-message", message.encode())]
    return headers(stream_id, END_STREAM, fields)

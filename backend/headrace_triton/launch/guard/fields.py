"""Walks a request's protobuf as its bytes arrive, and refuses one that has too much of something.

A protobuf parser needs the whole message, and builds the very objects that are to be counted. This keeps no tensor.
"""

import math
from collections import Counter
from collections.abc import Generator

from headrace_triton.launch.guard.frames import GrpcError
from headrace_triton.launch.proxy.contents import MAX_DIMENSIONS, MAX_ELEMENTS

MAX_REPEATS = 1024
"""The limit on each of a request's inputs, outputs, parameters and unknown fields."""
MAX_FIELDS = 2**16
MAX_NAME_BYTES = 2**16
MAX_INTEGER_BYTES = 2**25
"""Triton needs up to eight bytes for each byte of the integers in an input's `contents`."""

_VARINT = 0
_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}
_INVALID = "the request is not a valid protobuf message"

# These are the messages of Triton's grpc_service.proto, with what each of their field numbers holds.
_MESSAGES = {
    "inference": {1: "model", 2: "name", 3: "name", 4: "parameter", 5: "input", 6: "output", 7: "raw input"},
    "input": {1: "name", 2: "name", 3: "shape", 4: "parameter", 5: "contents"},
    "output": {1: "name", 2: "output parameter"},
    "parameter": {1: "name", 2: "value"},
    "output parameter": {1: "output key", 2: "value"},
    "value": dict.fromkeys(range(1, 6), "data"),
    "contents": dict.fromkeys(range(1, 6), "integers") | dict.fromkeys(range(6, 9), "data"),
    "other": dict.fromkeys(range(1, 16), "data"),
}
_NAMES = ("model", "name", "output key")
_COUNTED_AS = {
    "input": "inputs",
    "raw input": "raw inputs",
    "output": "outputs",
    "parameter": "parameters",
    "output parameter": "parameters",
    "unknown": "unknown fields",
}


class FieldWalker:
    """Its generators yield when they have used up the bytes that have arrived."""

    def __init__(self, is_inference: bool) -> None:
        self.model: bytes | None = None
        """It is None until the first field has shown whether the message starts with a model's name."""
        self.classifies = False
        self._piece = b""
        self._piece_start = 0
        self._position = 0
        self._is_between_fields = True
        self._counts: Counter[str] = Counter()
        self._shape: list[int] = []
        self._steps = self._read_request("inference" if is_inference else "other")

    def feed(self, piece: bytes) -> None:
        self._piece = piece
        next(self._steps)
        self._piece_start += len(piece)
        self._piece = b""

    def finish(self) -> None:
        self._steps.close()
        if not self._is_between_fields:
            raise GrpcError(_INVALID)

    def _read_request(self, message: str) -> Generator[None, None, None]:
        while True:
            while self._num_unread() == 0:
                yield
            self._is_between_fields = False
            yield from self._read_field(message)
            self._is_between_fields = True

    def _read_field(self, message: str) -> Generator[None, None, None]:
        tag = yield from self._read_varint()
        wire_type = tag & 7
        # Triton would drop the high bits of such a tag, and so read another field than this does.
        if tag >= 2**32:
            raise GrpcError(_INVALID)
        kind = _MESSAGES[message].get(tag >> 3, "unknown")
        if self.model is None and kind != "model":
            self.model = b""
        self._count("fields", MAX_FIELDS)
        if kind in _COUNTED_AS:
            self._count(_COUNTED_AS[kind], MAX_REPEATS)
        if wire_type == _DELIMITED:
            length = yield from self._read_varint()
            yield from self._read_delimited(kind, length)
        elif wire_type == _VARINT:
            value = yield from self._read_varint()
            if kind == "shape":
                self._add_dimension(value)
        elif wire_type in _FIXED_SIZES:
            yield from self._read_bytes(_FIXED_SIZES[wire_type], keep=False)
        else:
            raise GrpcError(_INVALID)

    def _read_delimited(self, kind: str, length: int) -> Generator[None, None, None]:
        end = self._position + length
        if kind == "input":
            self._shape = []
        if kind == "integers":
            self._count("bytes of integers outside raw_input_contents", MAX_INTEGER_BYTES, length)
        if kind in _MESSAGES:
            while self._position < end:
                yield from self._read_field(kind)
        elif kind == "shape":
            while self._position < end:
                self._add_dimension((yield from self._read_varint()))
        elif kind in _NAMES:
            yield from self._read_name(kind, length)
        else:
            yield from self._read_bytes(length, keep=False)
        if self._position != end:
            raise GrpcError(_INVALID)

    def _read_name(self, kind: str, length: int) -> Generator[None, None, None]:
        if length > MAX_NAME_BYTES:
            raise GrpcError(f"a name or the id of the request has {length} bytes; the limit is {MAX_NAME_BYTES}")
        name = yield from self._read_bytes(length, keep=kind != "name")
        if kind == "model":
            self.model = name
        elif name == b"classification":
            self.classifies = True

    def _read_varint(self) -> Generator[None, None, int]:
        value = 0
        for shift in range(0, 70, 7):
            while self._num_unread() == 0:
                yield
            byte = self._piece[self._position - self._piece_start]
            self._position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise GrpcError(_INVALID)

    def _read_bytes(self, count: int, keep: bool) -> Generator[None, None, bytes]:
        kept = b""
        while True:
            start = self._position - self._piece_start
            taken = min(count, self._num_unread())
            if keep:
                kept += self._piece[start : start + taken]
            self._position += taken
            count -= taken
            if count == 0:
                return kept
            yield

    def _num_unread(self) -> int:
        return self._piece_start + len(self._piece) - self._position

    def _count(self, what: str, limit: int, amount: int = 1) -> None:
        self._counts[what] += amount
        if self._counts[what] > limit:
            raise GrpcError(f"the request has more {what} than the limit of {limit}")

    def _add_dimension(self, size: int) -> None:
        """A negative size arrives as a number from 2**63."""
        self._shape.append(size)
        if len(self._shape) > MAX_DIMENSIONS or size >= 2**63:
            raise GrpcError(f"an input's shape must be a list of up to {MAX_DIMENSIONS} integers from 0")
        if math.prod(max(dimension, 1) for dimension in self._shape) > MAX_ELEMENTS:
            raise GrpcError(f"an input's shape starts with {self._shape}; the limit is {MAX_ELEMENTS} elements")

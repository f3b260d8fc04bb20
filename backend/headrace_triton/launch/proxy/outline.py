"""Finds the structure of a JSON body without parsing its values, and refuses one that would cost Triton too much.

Triton's parser recurses, and its handling of keys is quadratic. Text that is not JSON passes, since Triton stops at
the first wrong byte and explains it. A parser would hold the GIL for the whole body, so this scans in slices.
"""

import asyncio
import json
from dataclasses import dataclass

import numpy as np

from headrace.base.messages import show
from headrace_triton.launch.proxy.errors import bad_request

MAX_DEPTH = 64
MAX_KEYS = 1024
MAX_KEY_BYTES = 1024
MAX_VALUES = 2**21

_SLICE_BYTES = 2**16
_IS_MARK = bytes(code in b'"[]{}:' for code in range(256))
_DEPTH_STEPS = np.zeros(256, np.int64)
_DEPTH_STEPS[list(b"[{")] = 1
_DEPTH_STEPS[list(b"]}")] = -1


@dataclass(frozen=True, slots=True)
class Member:
    """One key of an object."""

    key: str
    depth: int
    """It is 1 for the keys of the outermost object."""
    object_offset: int
    value_offset: int


class Outline:
    """The keys and the number of values of a JSON text. They are known once `scan` has run."""

    def __init__(self, text: memoryview) -> None:
        self.text = text
        self.members: dict[tuple[int, str], Member] = {}
        """Each is filed under its object's offset and its key."""
        self.num_values = 1
        """An upper bound, which is one too high for each empty array or object."""
        self.closing_offset: int | None = None
        """Where the outermost value closes, if it is an array or an object."""
        self._depth = 0
        self._in_string = False
        self._in_escape = False
        self._last_quotes = np.zeros(2, np.int64)
        self._open_objects: dict[int, int] = {}
        self._num_objects = 0

    async def scan(self) -> None:
        for start in range(0, len(self.text), _SLICE_BYTES):
            if start:
                await asyncio.sleep(0)
            piece = self._mask_escapes(bytes(self.text[start : start + _SLICE_BYTES]))
            if not self._in_string or b'"' in piece:
                self._scan_slice(piece, start)

    def _mask_escapes(self, piece: bytes) -> bytes:
        """Afterwards every quote opens or closes a string. Offsets stay as they were."""
        if self._in_escape:
            piece = b"_" + piece[1:]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._in_escape = piece.endswith(b"\\")
        return piece

    def _scan_slice(self, piece: bytes, start: int) -> None:
        unquoted = b"".join(piece.split(b'"')[self._in_string :: 2])
        self.num_values += unquoted.count(b",") + unquoted.count(b"[") + unquoted.count(b"{")
        if self.num_values > MAX_VALUES:
            raise bad_request(
                f"the request's JSON has more values than the limit of {MAX_VALUES}; send large tensors in binary"
            )
        offsets = np.frombuffer(piece.translate(_IS_MARK), np.bool_).nonzero()[0]
        if not len(offsets):
            return
        marks = np.frombuffer(piece, np.uint8)[offsets]
        offsets += start
        is_quote = marks == ord('"')
        quotes_so_far = is_quote.cumsum()
        is_outside = (quotes_so_far & 1) == self._in_string
        steps = _DEPTH_STEPS[marks] * is_outside
        depths = self._depth + steps.cumsum()
        if depths.max() > MAX_DEPTH:
            raise bad_request(f"the request's JSON is nested deeper than the limit of {MAX_DEPTH}")
        quotes = np.concatenate([self._last_quotes, offsets[is_quote]])
        for index in (is_outside & ((marks == ord(":")) | (marks == ord("{")))).nonzero()[0].tolist():
            if marks[index] == ord("{"):
                self._add_object(int(depths[index]), int(offsets[index]))
            else:
                opening, closing = quotes[quotes_so_far[index] : quotes_so_far[index] + 2].tolist()
                self._add_member(self.text[opening : closing + 1], int(depths[index]), int(offsets[index]) + 1)
        closings = offsets[(steps < 0) & (depths == 0)]
        if self.closing_offset is None and len(closings):
            self.closing_offset = int(closings[0])
        self._depth = int(depths[-1])
        self._in_string = not is_outside[-1]
        self._last_quotes = quotes[-2:]

    def _add_object(self, depth: int, offset: int) -> None:
        self._open_objects[depth] = offset
        self._num_objects += 1
        if self._num_objects > MAX_KEYS:
            raise bad_request(f"the request's JSON has more objects than the limit of {MAX_KEYS}")

    def _add_member(self, quoted_key: memoryview, depth: int, value_offset: int) -> None:
        if len(self.members) == MAX_KEYS:
            raise bad_request(f"the request's JSON has more keys than the limit of {MAX_KEYS}")
        if len(quoted_key) - 2 > MAX_KEY_BYTES:
            raise bad_request(f"a key of the request's JSON is longer than the limit of {MAX_KEY_BYTES} bytes")
        key = decode_string(quoted_key)
        if key is None or "\0" in key or depth not in self._open_objects:
            raise bad_request(
                f"failed to parse the request JSON: the colon at byte {value_offset - 1} must follow a key, "
                "which is UTF-8 text in double quotes"
            )
        member = Member(key, depth, self._open_objects[depth], value_offset)
        # For each repetition of a key, Triton would copy its first value again.
        if self.members.setdefault((member.object_offset, key), member) is not member:
            raise bad_request(f"the request's JSON has the key {show(key)} twice in one object")


def decode_string(quoted: bytes | memoryview) -> str | None:
    """Returns None unless it is a JSON string of valid UTF-8."""
    if quoted[:1] != b'"':
        return None
    try:
        text: str = json.loads(str(quoted, "utf-8"))
        text.encode()
    except ValueError:
        return None
    return text

"""What the engine and a grammar worker say to each other: frames of a JSON header and raw bytes. Nothing is pickled.

The engine first sends a `Spec`. The worker reports `SLOW` after each turn of its compile, and then `COMPILED` or
`REFUSED`. From then on, it gives one `ANSWERS` frame for each frame of questions.

A question is `[session, matcher, variant, kept, token_ids]`. It moves a matcher back to its first `kept` tokens and on
through `token_ids`. Its answer is `[status, seconds, error]`, and a bitmask in the payload if the status has one.
"""

import json
import struct
from dataclasses import asdict, dataclass
from enum import IntEnum
from typing import Any, Self

from headrace.protocol.request import CallGrammar, Grammar

SLOW = "slow"
COMPILED = "compiled"
REFUSED = "refused"
ANSWERS = "answers"

_SIZES = struct.Struct("<II")
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Status(IntEnum):
    """How some tokens stand to a grammar. The first three come with a bitmask."""

    OPEN = 0
    ACCEPTING = 1
    """The answer may end here, or go on."""
    COMPLETE = 2
    """Nothing more could follow, so no step is spent on an EOS."""
    MISFIT = 3
    ERROR = 4


@dataclass(frozen=True, slots=True)
class Variant:
    """What precedes the grammar's own text. `resume` and `header` are those of a reasoning format."""

    resume: str = ""
    header: str = ""
    may_pad: bool = False
    """Whitespace may come first."""


@dataclass(frozen=True, slots=True)
class Spec:
    """All that one worker compiles."""

    grammar: Grammar
    starts_text: bool
    variants: tuple[Variant, ...]

    def to_header(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_header(cls, header: dict[str, Any]) -> Self:
        fields = header["grammar"]
        calls = CallGrammar(**fields["calls"]) if fields["calls"] else None
        variants = tuple(Variant(**variant) for variant in header["variants"])
        return cls(Grammar(**fields | {"calls": calls}), header["starts_text"], variants)


def pack(header: Any, payload: bytes = b"") -> bytes:
    text = _encode(header).encode()
    return _SIZES.pack(len(text), len(payload)) + text + payload


def unpack(buffer: bytearray) -> tuple[Any, bytes] | None:
    """Takes the first frame out of the buffer, or returns None if it has not fully arrived."""
    if len(buffer) < _SIZES.size:
        return None
    header_size, payload_size = _SIZES.unpack_from(buffer)
    middle = _SIZES.size + header_size
    end = middle + payload_size
    if len(buffer) < end:
        return None
    header = json.loads(buffer[_SIZES.size : middle].decode())
    payload = bytes(buffer[middle:end])
    del buffer[:end]
    return header, payload

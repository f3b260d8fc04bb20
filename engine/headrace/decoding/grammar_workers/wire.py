"""Defines the messages between the engine and a grammar worker: a JSON header and raw bytes. Nothing is pickled.

The engine first sends a `GrammarSpec`. The worker reports `SLOW` after each turn of its compile, and then `COMPILED` or
`REFUSED`. From then on, it sends one `RESULTS` frame for each frame of queries.

A query is `[session id, sequence index, variant, num_kept, token_ids]`. It rolls a matcher back to its first `num_kept`
tokens, and advances it through `token_ids`. Its result is `[status, seconds, error]`, with a bitmask in the payload if
the status has one.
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
RESULTS = "results"

_SIZES = struct.Struct("<II")
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class MatchStatus(IntEnum):
    """Says whether some tokens match a grammar. The first three statuses come with a bitmask."""

    OPEN = 0
    """The tokens match so far, and more must follow."""
    ACCEPTING = 1
    """The output may end here, or go on."""
    COMPLETE = 2
    """Nothing more could follow, so no step is spent on an EOS."""
    MISMATCH = 3
    """The tokens do not match, as may happen with a draft."""
    ERROR = 4


@dataclass(frozen=True, slots=True)
class Variant:
    """Describes what precedes the grammar's own text. `resume` and `header` are those of a reasoning format."""

    resume: str = ""
    header: str = ""
    may_pad: bool = False
    """Whether whitespace may come first."""


@dataclass(frozen=True, slots=True)
class GrammarSpec:
    """Describes all that one worker compiles."""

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
    payload_start = _SIZES.size + header_size
    end = payload_start + payload_size
    if len(buffer) < end:
        return None
    header = json.loads(buffer[_SIZES.size : payload_start].decode())
    payload = bytes(buffer[payload_start:end])
    del buffer[:end]
    return header, payload

"""Rewrites the native dialect's log-probs into the forms of OpenAI's APIs.

Positions are decoded and encoded one at a time. One call for all would hold the GIL for seconds on a long answer.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec


class Candidate(msgspec.Struct):
    logprob: float
    rank: int
    decoded_token: str
    bytes: list[int]


_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_position = msgspec.json.Decoder(dict[int, Candidate]).decode


def _positions(logprobs: bytes | None) -> Iterator[list[tuple[int, Candidate]]]:
    """Yields the candidates of each position by their ids. The chosen token is first."""
    for position in _decode_list(logprobs or b"[]"):
        yield list(_decode_position(position).items())


def _encoded(value: Any) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def _token(token_id: int, candidate: Candidate, as_ids: bool) -> str:
    """A token that is not whole UTF-8 is spelled with escapes, as OpenAI does."""
    if as_ids:
        return f"token_id:{token_id}"
    data = bytes(candidate.bytes)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _by_rank(candidates: list[tuple[int, Candidate]]) -> list[tuple[int, Candidate]]:
    return sorted(candidates, key=lambda entry: entry[1].rank)


def for_chat(logprobs: bytes | None, count: int, as_ids: bool = False) -> list[msgspec.Raw]:
    """`count` is the number of alternatives for each position."""

    def describe(token_id: int, candidate: Candidate) -> dict[str, Any]:
        return {"token": _token(token_id, candidate, as_ids), "logprob": candidate.logprob, "bytes": candidate.bytes}

    entries = []
    for candidates in _positions(logprobs):
        top = [describe(*entry) for entry in _by_rank(candidates)[:count]]
        entries.append(_encoded(describe(*candidates[0]) | {"top_logprobs": top}))
    return entries


def for_prompt(logprobs: bytes) -> msgspec.Raw:
    """Returns vLLM's `prompt_logprobs`, in which the first token has null."""
    return msgspec.Raw(b"[null]" if logprobs == b"[]" else b"[null," + logprobs[1:])


@dataclass
class CompletionLogprobs:
    """The `logprobs` of a choice of `/v1/completions`."""

    tokens: list[str] = field(default_factory=list)
    token_logprobs: list[float | None] = field(default_factory=list)
    top_logprobs: list[msgspec.Raw | None] = field(default_factory=list)
    text_offset: list[int] = field(default_factory=list)

    def add_first_token(self, token: str) -> None:
        """Nothing predicts a prompt's first token."""
        self.tokens.append(token)
        self.token_logprobs.append(None)
        self.top_logprobs.append(None)
        self.text_offset.append(0)

    def add(self, logprobs: bytes | None, offset: int, as_ids: bool) -> int:
        """Takes the offset of the first token in the text, and returns the offset after the last."""
        for candidates in _positions(logprobs):
            token_id, chosen = candidates[0]
            self.tokens.append(_token(token_id, chosen, as_ids))
            self.token_logprobs.append(chosen.logprob)
            top: dict[str, float] = {}
            for other_id, other in _by_rank(candidates):
                top.setdefault(_token(other_id, other, as_ids), other.logprob)
            self.top_logprobs.append(_encoded(top))
            self.text_offset.append(offset)
            offset += len(chosen.decoded_token)
        return offset

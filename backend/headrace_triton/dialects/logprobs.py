"""Scores as JSON, in vLLM's format."""

import json
from collections.abc import Iterable
from typing import Any

from headrace.api.result import TokenScores

_LOWEST = -9999.0  # JSON has no infinity


def logprobs_json(places: Iterable[TokenScores], *, with_bytes: bool = False) -> bytes:
    """An object for each place, by token id, with the chosen token first."""
    # One call for all places would hold the GIL for seconds, and with it every stream of this model. Joining bytes
    # releases the GIL, whereas joining or encoding a string does not.
    pieces = [b"["]
    for index, place in enumerate(places):
        if index:
            pieces.append(b", ")
        pieces.append(json.dumps(_described(place, with_bytes)).encode())
    pieces.append(b"]")
    return b"".join(pieces)


def _described(place: TokenScores, with_bytes: bool) -> dict[int, dict[str, Any]]:
    chosen = place.chosen
    rows = (chosen.token_id, chosen.logprob, chosen.rank, chosen.text, chosen.token_bytes), *place.others.rows()
    described: dict[int, dict[str, Any]] = {}
    for token_id, logprob, rank, text, token_bytes in rows:
        described[token_id] = {
            "logprob": logprob if logprob > _LOWEST else _LOWEST,
            "rank": rank,
            "decoded_token": text,
        }
        if with_bytes:
            described[token_id]["bytes"] = list(token_bytes)
    return described

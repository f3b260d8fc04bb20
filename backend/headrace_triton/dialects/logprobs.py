"""Scores as JSON, in vLLM's format."""

import json
from collections.abc import Iterable
from typing import Any

from headrace.result import Candidate, TokenScores

_LOWEST = -9999.0  # JSON has no infinity


def logprobs_json(places: Iterable[TokenScores], *, with_bytes: bool = False) -> str:
    """An object for each place, by token id, with the chosen token first."""
    # One call for all places would hold the GIL for seconds, and with it every stream of this model.
    objects = ({one.token_id: _described(one, with_bytes) for one in (place.chosen, *place.others)} for place in places)
    return f"[{', '.join(map(json.dumps, objects))}]"


def _described(candidate: Candidate, with_bytes: bool) -> dict[str, Any]:
    described: dict[str, Any] = {
        "logprob": candidate.logprob if candidate.logprob > _LOWEST else _LOWEST,
        "rank": candidate.rank,
        "decoded_token": candidate.text,
    }
    if with_bytes:
        described["bytes"] = list(candidate.token_bytes)
    return described

"""Scores as JSON, in vLLM's format."""

import json
from collections.abc import Iterable

from headrace.frontend import Frontend
from headrace.result import TokenScores

_LOWEST = -9999.0  # JSON has no infinity


def logprobs_json(places: Iterable[TokenScores], frontend: Frontend) -> str:
    """An object for each place, by token id, with the chosen token first."""
    return json.dumps(
        [
            {
                one.token_id: {
                    "logprob": one.logprob if one.logprob > _LOWEST else _LOWEST,
                    "rank": one.rank,
                    "decoded_token": frontend.token_text(one.token_id),
                }
                for one in (place.chosen, *place.others)
            }
            for place in places
        ]
    )

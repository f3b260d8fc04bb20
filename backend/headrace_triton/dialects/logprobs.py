"""Log-probs as JSON, in vLLM's format."""

import json
from collections.abc import Iterable
from typing import Any

from headrace.api.result import TokenScores

_MIN_LOGPROB = -9999.0  # JSON has no infinity.


def logprobs_json(positions: Iterable[TokenScores], *, with_bytes: bool = False) -> bytes:
    """Returns a list with an object for each position. Its keys are token ids, with the chosen token first."""
    # One call for all positions would hold the GIL for seconds, and with it every stream of this model. Joining bytes
    # releases the GIL, whereas joining or encoding a string does not.
    chunks = [b"["]
    for index, scores in enumerate(positions):
        if index:
            chunks.append(b", ")
        chunks.append(json.dumps(_candidates_by_id(scores, with_bytes)).encode())
    chunks.append(b"]")
    return b"".join(chunks)


def _candidates_by_id(scores: TokenScores, with_bytes: bool) -> dict[int, dict[str, Any]]:
    chosen = scores.chosen
    rows = [(chosen.token_id, chosen.logprob, chosen.rank, chosen.text, chosen.token_bytes), *scores.others.rows()]
    candidates: dict[int, dict[str, Any]] = {}
    for token_id, logprob, rank, text, token_bytes in rows:
        candidates[token_id] = {
            "logprob": logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB,
            "rank": rank,
            "decoded_token": text,
        }
        if with_bytes:
            candidates[token_id]["bytes"] = list(token_bytes)
    return candidates

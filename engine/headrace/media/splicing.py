"""Puts images' tokens into a prompt, in place of the one token that each had. No torch."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from headrace.base.errors import HeadraceError, RequestError
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.request import EngineRequest, PromptEmbeddings


def check_length(request: EngineRequest, expansions: Sequence[list[int]], model: ModelInfo) -> int:
    """Returns the room for new tokens."""
    length = len(request.prompt_token_ids) + sum(len(one) - 1 for one in expansions)
    room = model.room(length, request.num_sequences)
    if length > model.max_prompt_len or room < max(request.stopping.words_after, 1):
        raise RequestError(
            f"with its images, the prompt has {length} tokens, which leaves room for {max(room, 0)} new ones; "
            f"the limit is {model.max_prompt_len}"
        )
    if request.logprobs.context_logits and 4 * length * model.vocab_size > model.max_logits_bytes:
        raise RequestError(
            f"with its images, the prompt's logits exceed {model.max_logits_bytes} bytes (max_logits_bytes)"
        )
    return room


def spliced(
    request: EngineRequest, expansions: Sequence[list[int]], rows: np.ndarray, model: ModelInfo
) -> EngineRequest:
    """What the job says of places in its prompt moves along."""
    assert model.vision is not None
    placeholder, unused, virtual_ids = model.vision.token_id, iter(expansions), itertools.count(model.vocab_size)
    expanded = (own for one in request.prompt_token_ids for own in (next(unused) if one == placeholder else [one]))
    prompt = [next(virtual_ids) if one == placeholder else one for one in expanded]
    if (count := next(virtual_ids) - model.vocab_size) != len(rows):
        raise HeadraceError(
            f"the checkpoint's processor gave {count} image tokens, but its tower {len(rows)} embeddings"
        )
    places = [place for place, one in enumerate(request.prompt_token_ids) if one == placeholder]

    def moved(place: int) -> int:
        return place + sum(len(one) - 1 for one in expansions[: bisect.bisect_left(places, place)])

    room = check_length(request, expansions, model)
    return replace(
        request,
        prompt_token_ids=prompt,
        images=(),
        prompt_embeddings=PromptEmbeddings(rows, model.vocab_size),
        stopping=replace(request.stopping, max_tokens=min(request.stopping.max_tokens, room)),
        logprobs=replace(request.logprobs, prompt_start=moved(request.logprobs.prompt_start)),
        retention=tuple(
            replace(one, start=moved(one.start), end=one.end and moved(one.end)) for one in request.retention
        ),
    )

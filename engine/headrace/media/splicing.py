"""Expands each image's placeholder in a prompt into that image's tokens. This module imports no torch."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from headrace.base.errors import HeadraceError, RequestError
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.request import EngineRequest, PromptEmbeddings


def check_length(request: EngineRequest, expansions: Sequence[list[int]], model: ModelInfo) -> int:
    """Checks that the prompt fits with its images, and returns how many new tokens there is room for."""
    length = len(request.prompt_token_ids) + _added_tokens(expansions)
    room = model.max_new_tokens(length, request.num_sequences)
    if length > model.max_prompt_len or room < max(request.stopping.words_after, 1):
        raise RequestError(
            f"with its images, the prompt has {length} tokens, which leaves room for {max(room, 0)} new ones; "
            f"the limit is {model.max_prompt_len}"
        )
    if request.logprobs.context_logits and 4 * length * model.logits_size > model.max_logits_bytes:
        raise RequestError(
            f"with its images, the prompt's logits exceed {model.max_logits_bytes} bytes (max_logits_bytes)"
        )
    return room


def splice_images(
    request: EngineRequest, expansions: Sequence[list[int]], embeddings: np.ndarray, model: ModelInfo
) -> EngineRequest:
    """Returns the request with prompt embeddings in place of its images. Options that name positions are shifted.

    `expansions` has the tokens of each image, in which a placeholder stands for each row of `embeddings`.
    """
    assert model.vision is not None
    placeholder = model.vision.token_id
    prompt = _expand_placeholders(request.prompt_token_ids, placeholder, expansions)
    embedded_positions = _positions_of(placeholder, prompt)
    if len(embedded_positions) != len(embeddings):
        raise HeadraceError(
            f"the checkpoint's processor gave {len(embedded_positions)} image tokens, "
            f"but its tower {len(embeddings)} embeddings"
        )
    for token_id, position in enumerate(embedded_positions, model.logits_size):
        prompt[position] = token_id
    image_positions = _positions_of(placeholder, request.prompt_token_ids)

    def shift(position: int) -> int:
        return position + _added_tokens(expansions[: bisect.bisect_left(image_positions, position)])

    room = check_length(request, expansions, model)
    return replace(
        request,
        prompt_token_ids=prompt,
        images=(),
        prompt_embeddings=PromptEmbeddings(embeddings, model.logits_size),
        stopping=replace(request.stopping, max_tokens=min(request.stopping.max_tokens, room)),
        logprobs=replace(request.logprobs, prompt_start=shift(request.logprobs.prompt_start)),
        retention=tuple(
            replace(span, start=shift(span.start), end=None if span.end is None else shift(span.end))
            for span in request.retention
        ),
    )


def _expand_placeholders(prompt: Sequence[int], placeholder: int, expansions: Sequence[list[int]]) -> list[int]:
    remaining = iter(expansions)
    expanded: list[int] = []
    for token_id in prompt:
        if token_id == placeholder:
            expanded += next(remaining)
        else:
            expanded.append(token_id)
    return expanded


def _positions_of(wanted: int, token_ids: Sequence[int]) -> list[int]:
    return [position for position, token_id in enumerate(token_ids) if token_id == wanted]


def _added_tokens(expansions: Sequence[list[int]]) -> int:
    return sum(len(token_ids) - 1 for token_ids in expansions)

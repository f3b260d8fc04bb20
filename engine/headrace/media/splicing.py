"""Replaces each placeholder in a prompt by the tokens of its file. This module imports no torch."""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer

from headrace.base.errors import RequestError
from headrace.media.items import EncodedMedia
from headrace.protocol.media import MropePositions, PromptEmbeddings
from headrace.protocol.model_info import MediaInfo, ModelInfo
from headrace.protocol.request import EngineRequest
from headrace.protocol.tokenizer_info import TokenizerInfo
from headrace_kernels import EMBEDDED_BIT

_SEAM_TOKENS = 4
"""Where two texts meet, up to so many tokens on each side may merge with the other's."""


def check_prompt_length(length: int, limit: int) -> None:
    if length > limit:
        raise RequestError(f"with its media, the prompt has {length} tokens; the limit is {limit}")


class Splicer:
    def __init__(self, info: MediaInfo, tokenizer: TokenizerInfo, has_spans: bool, has_stand_ins: bool) -> None:
        self._info = info
        self._tokenizer_info = tokenizer
        self._has_spans = has_spans
        self._has_stand_ins = has_stand_ins

    def find_places(self, request: EngineRequest) -> list[range]:
        """Returns the part of the prompt that each file replaces."""
        prompt = request.prompt_token_ids
        placeholders = set(self._info.placeholders.values())
        places = []
        for index in (index for index, token_id in enumerate(prompt) if token_id in placeholders):
            is_framed = tuple(prompt[max(index - 1, 0) : index + 2 : 2]) == self._info.frame
            places.append(range(index - 1, index + 2) if is_framed else range(index, index + 1))
        return places

    def splice(
        self, request: EngineRequest, places: Sequence[range], items: Sequence[EncodedMedia], model: ModelInfo
    ) -> EngineRequest:
        """Returns the request with prompt embeddings in place of its files. Options that name positions are shifted."""
        prompt, starts = self._expand(request.prompt_token_ids, places, items)
        embedded = [start + item.embedded - item.embedded[0] for start, item in zip(starts, items, strict=True)]
        all_embedded = np.concatenate(embedded)
        token_ids = np.array(prompt)
        stand_ins = token_ids[all_embedded] | EMBEDDED_BIT if self._has_stand_ins else None
        token_ids[all_embedded] = model.logits_size + np.arange(len(all_embedded))
        positions = _mrope_positions(starts, items)
        spans = [
            span
            for file, own in zip(request.media, embedded, strict=True)
            if self._has_spans and file.kind != "audio"
            for span in _runs(own)
        ]
        room = _check_limits(request, len(prompt), positions, spans, model)

        # A position after a file keeps its distance from the next file's embeddings, or from the prompt's end.
        ends = [place.stop for place in places]
        growths = [0]
        for index in range(1, len(places)):
            growths.append(starts[index] - int(items[index].embedded[0]) - places[index].start)
        growths.append(len(prompt) - len(request.prompt_token_ids))

        def shift(position: int) -> int:
            return position + growths[bisect.bisect_right(ends, position)]

        prompt_start = shift(request.logprobs.prompt_start)
        if request.logprobs.num_prompt_logprobs is not None:
            prompt_start = max(prompt_start, int(all_embedded[-1]) + 1)
        rows = np.concatenate([item.rows for item in items])
        return replace(
            request,
            prompt_token_ids=token_ids.tolist(),
            media=(),
            prompt_embeddings=PromptEmbeddings(rows, model.logits_size, stand_ins),
            mrope_positions=positions,
            bidirectional_spans=tuple(spans),
            stopping=replace(request.stopping, max_tokens=min(request.stopping.max_tokens, room)),
            logprobs=replace(request.logprobs, prompt_start=prompt_start),
            retention=tuple(
                replace(span, start=shift(span.start), end=None if span.end is None else shift(span.end))
                for span in request.retention
            ),
        )

    def _expand(
        self, prompt: list[int], places: Sequence[range], items: Sequence[EncodedMedia]
    ) -> tuple[list[int], list[int]]:
        """Returns the prompt with the files' tokens, and the index of each file's first embedded token."""
        expanded: list[int] = []
        starts = []
        text: list[int] = []
        end = 0
        for place, item in zip(places, items, strict=True):
            first = int(item.embedded[0])
            last = int(item.embedded[-1])
            expanded += self._joined(self._joined(text, prompt[end : place.start]), item.token_ids[:first])
            starts.append(len(expanded))
            expanded += item.token_ids[first : last + 1]
            text = item.token_ids[last + 1 :]
            end = place.stop
        return expanded + self._joined(text, prompt[end:]), starts

    def _joined(self, left: list[int], right: list[int]) -> list[int]:
        """transformers tokenizes a prompt after it has expanded the placeholders, so line breaks merge at a seam."""
        if not (left and right):
            return left + right
        sizes = range(_SEAM_TOKENS, 0, -1)
        tail = next((left[-size:] for size in sizes if self._is_plain_text(left[-size:])), None)
        head = next((right[:size] for size in sizes if self._is_plain_text(right[:size])), None)
        if tail is None or head is None:
            return left + right
        seam = self._encode(self._tokenizer.decode(tail) + self._tokenizer.decode(head))
        return left[: -len(tail)] + seam + right[len(head) :] if self._special_ids.isdisjoint(seam) else left + right

    def _is_plain_text(self, token_ids: list[int]) -> bool:
        """It is false for a user's text that spells a control token, since that would not be encoded as it was."""
        return self._special_ids.isdisjoint(token_ids) and self._encode(self._tokenizer.decode(token_ids)) == token_ids

    def _encode(self, text: str) -> list[int]:
        token_ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return token_ids

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return self._tokenizer_info.load()

    @functools.cached_property
    def _special_ids(self) -> frozenset[int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return frozenset(token_id for token_id, token in added.items() if token.special)


def _runs(indices: np.ndarray) -> list[tuple[int, int]]:
    return [(int(run[0]), int(run[-1]) + 1) for run in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)]


def _mrope_positions(starts: Sequence[int], items: Sequence[EncodedMedia]) -> MropePositions | None:
    """Text counts on from where the file before it has left off."""
    parts = []
    end = 0
    delta = 0
    for start, item in zip(starts, items, strict=True):
        if item.positions is None:
            return None
        first = int(item.embedded[0])
        last = int(item.embedded[-1])
        own = item.positions[first : last + 2] - first + start + delta
        parts += [np.repeat(np.arange(end, start)[:, None] + delta, own.shape[1], axis=1), own[:-1]]
        end = start + last + 1 - first
        delta = int(own[-1].max()) - end
    return MropePositions(delta, axes=np.concatenate(parts).astype(np.int32))


def _check_limits(
    request: EngineRequest,
    length: int,
    positions: MropePositions | None,
    spans: Sequence[tuple[int, int]],
    model: ModelInfo,
) -> int:
    """Checks that the prompt fits with its media, and returns how many new tokens there is room for."""
    check_prompt_length(length, model.max_prompt_len)
    room = model.max_new_tokens(length, request.num_sequences)
    if positions is not None and positions.axes is not None:
        last_position = max(length + positions.delta, int(positions.axes.max()) + 1)
        room = min(room, model.max_model_len - last_position)
    if room < max(request.stopping.words_after, 1):
        raise RequestError(
            f"with its media, the prompt has {length} tokens, which leaves room for {max(room, 0)} new ones"
        )
    if request.logprobs.context_logits and 4 * length * model.logits_size > model.max_logits_bytes:
        raise RequestError(
            f"with its media, the prompt's logits exceed {model.max_logits_bytes} bytes (max_logits_bytes)"
        )
    if spans and request.logprobs.context_logits:
        raise RequestError("return_context_logits cannot be applied to images whose tokens attend to each other")
    longest = max((end - start for start, end in spans), default=0)
    if longest > model.max_bidirectional_tokens:
        raise RequestError(
            f"an image has {longest} tokens that must be in one step; the limit is {model.max_bidirectional_tokens}, "
            "which max_num_tokens less max_batch_size sets, or else the model's window"
        )
    return room

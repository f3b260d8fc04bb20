"""Applies a checkpoint's generation config to the logits, as transformers' logits processors do."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from headrace.decoding.logits_processors import base
from headrace.decoding.logits_processors.token_sequences import BadSequences, NoRepeats
from headrace.protocol.model_info import GenerationConstraints, ModelInfo
from headrace.protocol.request import EngineRequest
from headrace.scheduling.step import Ban, Bias, LogitsEdit


def forced_eos_id(request: EngineRequest) -> int | None:
    """The id that must end this job's answer if it reaches `max_tokens`. A request's own constraints come first."""
    guidance = request.logits_params
    if guidance is None or guidance.script is None or guidance.grammar or guidance.allowed_ids or request.exports_kv:
        return None
    return guidance.script.forced_eos_id


class SequenceBias(base.LogitsProcessor[None]):
    """Adds a bias to the last id of each sequence whose other ids have just come."""

    def __init__(self, biases: Iterable[tuple[tuple[int, ...], float]]) -> None:
        by_prefix: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
        for token_ids, bias in biases:
            by_prefix[token_ids[:-1]][token_ids[-1]] = bias
        self._prefix_lengths = sorted({len(prefix) for prefix in by_prefix})
        self._edits = {
            prefix: Bias(np.fromiter(values, np.int64), np.fromiter(values.values(), np.float32))
            for prefix, values in by_prefix.items()
        }

    def edits(self, state: None, token_ids: list[int]) -> Iterator[LogitsEdit]:
        for length in self._prefix_lengths:
            if length > len(token_ids):
                return
            edit = self._edits.get(tuple(token_ids[len(token_ids) - length :]))
            if edit is not None:
                yield edit


class GenerationConfigProcessors:
    """The rules that depend only on a token's place. Those that read the tokens before it are in `guides`."""

    def __init__(self, request: EngineRequest, script: GenerationConstraints, model: ModelInfo) -> None:
        self.length_offset = script.length_offset
        self._script = script
        self.guides = _guides(request, script)
        self._eos_ids = sorted(request.stopping.token_ids & {*model.eos_token_ids, request.stopping.end_id})
        self._min_new_tokens = max(
            script.min_new_tokens - script.length_offset, script.min_length - len(request.prompt_token_ids)
        )
        forced = dict(enumerate(script.opening))
        if (eos_id := forced_eos_id(request)) is not None:
            forced[request.stopping.max_tokens - 1] = (eos_id,)
        self._forced = {place: base.allow_only(token_ids, model.vocab_size) for place, token_ids in forced.items()}

    def is_forced(self, num_generated: int) -> bool:
        """Whether the checkpoint alone decides the next token, so that no other guide may ban it."""
        return num_generated in self._forced

    def edits(self, num_generated: int) -> Iterator[LogitsEdit]:
        if self.is_forced(num_generated):
            yield self._forced[num_generated]
            return
        banned = list(self._script.suppressed)
        if num_generated == len(self._script.opening):
            banned += self._script.suppressed_first
        if num_generated < self._min_new_tokens:
            banned += self._eos_ids
        if banned:
            yield Ban(banned)


def _guides(request: EngineRequest, script: GenerationConstraints) -> list[base.LogitsProcessor[Any]]:
    guides: list[base.LogitsProcessor[Any]] = []
    if script.sequence_bias:
        guides.append(SequenceBias(script.sequence_bias))
    if script.bad_sequences:
        guides.append(BadSequences(script.bad_sequences))
    if request.logits_params is not None and request.logits_params.grammar:
        return guides  # A grammar repeats its punctuation, so a ban on repeats would leave it no token.
    if script.no_repeat_ngram_size:
        guides.append(NoRepeats(script.no_repeat_ngram_size, request.prompt_token_ids))
    if size := script.encoder_no_repeat_ngram_size:
        source = request.encoder_input.token_ids if request.encoder_input else request.prompt_token_ids
        ngrams = {tuple(source[start : start + size]) for start in range(len(source) - size + 1)}
        guides.append(BadSequences(ngrams))
    return guides

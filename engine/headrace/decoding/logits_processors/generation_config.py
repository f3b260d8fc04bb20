"""Applies a checkpoint's generation config to the logits, as transformers' logits processors do."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from headrace.decoding.logits_processors import base
from headrace.decoding.logits_processors.timestamps import Timestamps
from headrace.decoding.logits_processors.token_sequences import BadSequences, NoRepeatNgrams
from headrace.protocol.model_info import GenerationConstraints, ModelInfo
from headrace.protocol.request import EngineRequest
from headrace.scheduling.step import Ban, Bias, LogitsEdit


def forced_eos_id(request: EngineRequest) -> int | None:
    """Returns the id that must end the output if it reaches `max_tokens`. A request's own constraints come first."""
    params = request.logits_params
    if params is None or params.constraints is None or params.grammar or params.allowed_token_ids or request.exports_kv:
        return None
    return params.constraints.forced_eos_id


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
    """Applies the rules that depend only on a token's position in the output."""

    def __init__(self, request: EngineRequest, constraints: GenerationConstraints, model: ModelInfo) -> None:
        self.length_offset = constraints.length_offset
        self._constraints = constraints
        self.history_processors = _history_processors(request, constraints)
        """These apply the rules that read the earlier tokens. They are run by the request's chain."""
        if constraints.timestamps is not None:
            start = len(request.prompt_token_ids) + len(constraints.opening)
            self.history_processors.append(Timestamps(constraints.timestamps, start, model.vocab_size))
        self._eos_ids = sorted(request.stopping.token_ids & {*model.eos_token_ids, request.stopping.end_id})
        self._min_new_tokens = max(
            constraints.min_new_tokens - constraints.length_offset,
            constraints.min_length - len(request.prompt_token_ids),
        )
        forced = dict(enumerate(constraints.opening))
        eos_id = forced_eos_id(request)
        if eos_id is not None:
            forced[request.stopping.max_tokens - 1] = (eos_id,)
        self._forced = {index: base.allow_only(token_ids, model.logits_size) for index, token_ids in forced.items()}

    def is_forced(self, num_generated: int) -> bool:
        """Whether the checkpoint alone decides the next token, so that no other logits processor may ban it."""
        return num_generated in self._forced

    def edits(self, num_generated: int) -> Iterator[LogitsEdit]:
        if self.is_forced(num_generated):
            yield self._forced[num_generated]
            return
        banned = list(self._constraints.suppressed)
        if num_generated == len(self._constraints.opening):
            banned += self._constraints.suppressed_first
        if num_generated < self._min_new_tokens:
            banned += self._eos_ids
        if banned:
            yield Ban(banned)


def _history_processors(request: EngineRequest, constraints: GenerationConstraints) -> list[base.LogitsProcessor[Any]]:
    processors: list[base.LogitsProcessor[Any]] = []
    if constraints.sequence_bias:
        processors.append(SequenceBias(constraints.sequence_bias))
    if constraints.bad_sequences:
        processors.append(BadSequences(constraints.bad_sequences))
    if request.logits_params is not None and request.logits_params.grammar:
        return processors  # A grammar repeats its punctuation, so a ban on repeats would leave it no token.
    if constraints.no_repeat_ngram_size:
        processors.append(NoRepeatNgrams(constraints.no_repeat_ngram_size, request.prompt_token_ids))
    size = constraints.encoder_no_repeat_ngram_size
    if size:
        input_ids = request.encoder_input.token_ids if request.encoder_input else request.prompt_token_ids
        ngrams = {tuple(input_ids[start : start + size]) for start in range(len(input_ids) - size + 1)}
        processors.append(BadSequences(ngrams))
    return processors

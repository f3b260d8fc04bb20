"""Runs a model that the paged cache cannot serve. Each sequence has a cache of transformers' own, and runs alone."""

import contextlib
import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from headrace.models.families.spec import DecoderSpec, OwnCache, Stepping
from headrace.models.layers.loader import WeightLoader
from headrace.models.layers.network import ForwardPass, sampling_bytes
from headrace.models.layers.recorder import ForwardContext
from headrace.models.transformers_backend.modules import place_language_model
from headrace_kernels.batch import BatchLimits, StepShape
from headrace_kernels.interface import Program

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
_SCORE_BYTES = 12
"""Eager attention holds about three float32 copies of its scores."""


@dataclass
class SequenceCache:
    cache: Any = None
    length: int = 0
    """The number of tokens that `cache` has taken in."""


class Stepper:
    """Calls a module on a sequence's new tokens."""

    def __init__(self, module: Any, stepping: Stepping) -> None:
        arguments = inspect.signature(module.forward).parameters
        self._module = module
        self._mode = stepping.mode
        self._passes_positions = stepping.passes_positions
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in arguments), _CACHE_ARGUMENTS[0])
        self._keeps_some_logits = "logits_to_keep" in arguments

    def advance(self, state: SequenceCache, ids: torch.Tensor, num_outputs: int) -> torch.Tensor | None:
        """Returns the logits of the last tokens, if any are wanted. `ids` is the whole sequence so far."""
        if not num_outputs and self._mode != "chunks":
            return None  # The tokens are left for the call that wants logits, which takes a prompt in one piece.
        if self._mode == "none":
            return self._call(ids, num_outputs, use_cache=False).logits[0, -num_outputs:]
        pieces = ids[state.length :].split(1 if state.length and self._mode == "tokens" else len(ids))
        logits = []
        for piece in pieces:
            num_kept = min(max(num_outputs, 1), len(piece))
            options = {self._cache_argument: state.cache}
            if self._passes_positions:
                options["position_ids"] = torch.arange(state.length, state.length + len(piece), device=ids.device)[None]
            result = self._call(piece, num_kept, use_cache=True, **options)
            state.cache = result[self._cache_argument]
            state.length += len(piece)
            logits.append(result.logits[0, -num_kept:])
        return torch.cat(logits)[-num_outputs:] if num_outputs else None

    def _call(self, ids: torch.Tensor, num_outputs: int, **options: Any) -> Any:
        if self._keeps_some_logits:
            options["logits_to_keep"] = num_outputs
        return self._module(input_ids=ids[None], **options)


class OwnCacheModel:
    """The `Network` of a model whose sequences each have a cache of transformers' own."""

    def __init__(self, spec: DecoderSpec, module: Any, loader: WeightLoader) -> None:
        assert spec.own_cache is not None
        self.spec = spec
        self.module = module
        self.kernels = loader.kernels
        self.own_cache: OwnCache = spec.own_cache
        self.packed_weights = place_language_model(module, loader)

    def buffer_bytes(self, limits: BatchLimits) -> int:
        num_tokens = min(limits.tokens, limits.length) if self.own_cache.stepping.mode == "chunks" else limits.length
        scores = _SCORE_BYTES * self.own_cache.num_heads * limits.length
        activations = 4 * 4 * (self.spec.hidden_size + self.spec.intermediate_size)
        return num_tokens * (scores + activations) + sampling_bytes(self.spec, limits)

    def build(self, context: ForwardContext) -> ForwardPass:
        program = _SequenceProgram(self, context)
        unused = self.kernels.buffer(1, self.spec.hidden_size)
        return ForwardPass([program], program.inputs, unused, logits=program.logits, fork_states=program.fork)


class _SequenceProgram(Program):
    def __init__(self, network: OwnCacheModel, context: ForwardContext) -> None:
        self._batch = context.batch
        self._spec = spec = network.spec
        self._embedding = network.module.get_input_embeddings()
        self._stepper = Stepper(network.module, network.own_cache.stepping)
        self.inputs = network.kernels.buffer(context.batch.limits.tokens if spec.towers else 1, spec.hidden_size)
        self._caches: dict[int, SequenceCache] = {}
        """The cache of each batch row. Memory is kept for every row, so a cache stays until its row is reused."""
        self.logits = network.kernels.buffer(context.batch.limits.outputs, network.spec.vocab_size, torch.float32)

    def fork(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        copies = [copy.deepcopy(self._caches.get(source, SequenceCache())) for source in sources]
        self._caches.update(zip(targets, copies, strict=True))

    def _with_embeddings(self, new_ids: torch.Tensor, start: int) -> contextlib.AbstractContextManager[Any]:
        """Within it, an id past the vocabulary is looked up in `inputs`. The ids are the step's from `start` on."""
        if self._spec.towers is None:
            return contextlib.nullcontext()
        is_text = new_ids[:, None] < self._spec.vocab_size
        rows = self.inputs[start : start + len(new_ids)]

        def embed(_: Any, __: Any, looked_up: torch.Tensor) -> torch.Tensor:
            return torch.where(is_text, looked_up, rows.to(looked_up.dtype))

        hook: contextlib.AbstractContextManager[Any] = self._embedding.register_forward_hook(embed)
        return hook

    @torch.no_grad()
    def run(self, shape: StepShape) -> None:
        batch = self._batch
        output_tokens = batch.output_tokens[: shape.outputs].tolist()
        logits = []
        for row, start, position, length, num_kept in batch.read_runs(shape):
            if position == 0:
                self._caches[row] = SequenceCache()
            ids = batch.tokens[row, : position + length].long()
            num_outputs = sum(start <= token < start + num_kept for token in output_tokens)
            with self._with_embeddings(ids[position : position + num_kept], start):
                ids = ids % self._spec.vocab_size
                logits.append(self._stepper.advance(self._caches[row], ids[: position + num_kept], num_outputs))
            if num_drafted := length - num_kept:
                logits.append(self._stepper.advance(copy.deepcopy(self._caches[row]), ids, num_drafted))
        if found := [part[:, : self.logits.shape[1]] for part in logits if part is not None]:
            self.logits[: shape.outputs] = torch.cat(found)

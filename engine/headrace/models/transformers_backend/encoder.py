"""Runs an encoder that has no family through transformers' layers, one input at a time."""

import contextlib
import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from headrace.base.errors import first_line
from headrace.models.families.modules import Block, MlpSpec
from headrace.models.families.spec import SEQUENCE_CLASSIFICATION, DecoderSpec, NotNativeError, TaskHead
from headrace.models.layers.loader import WeightLoader
from headrace.models.layers.network import ForwardPass
from headrace.models.layers.pooler import record_pooling
from headrace.models.layers.recorder import ForwardContext
from headrace.models.transformers_backend.model import on_one_thread
from headrace.models.transformers_backend.modules import place_language_model
from headrace.models.transformers_backend.own_cache_probing import NO_ATTENTION, context_length
from headrace.models.transformers_backend.probing import probe_ids
from headrace_kernels import ops
from headrace_kernels.batch import BatchLimits, StepShape
from headrace_kernels.interface import Program

_MAX_DEFAULT_LENGTH = 8192
# Eager attention keeps several float32 matrices of scores for each head.
_SCORE_BYTES = 12
_ROUNDING = 0.02


def _forward(module: Any, ids: torch.Tensor, token_types: torch.Tensor | None, has_head: bool) -> torch.Tensor:
    """Returns the rows that the module gives for one input."""
    options = {} if token_types is None else {"token_type_ids": token_types[None]}
    output = module(input_ids=ids[None], attention_mask=torch.ones_like(ids)[None], **options)
    result: torch.Tensor = output.logits if has_head else output.last_hidden_state
    return result.flatten(0, -2)


@torch.no_grad()
def describe_encoder(module: Any, task: str | None) -> DecoderSpec:
    """Raises `NotNativeError` if the module does not turn token ids alone into what the task calls for."""
    config = module.config.get_text_config()
    takes_types = "token_type_ids" in inspect.signature(module.forward).parameters
    num_token_types = max(getattr(config, "type_vocab_size", 2) or 0, 1) if takes_types else 1
    try:
        vocab_size = config.vocab_size
        ids = probe_ids(vocab_size, getattr(config, "pad_token_id", None))
        types = torch.zeros_like(ids) if num_token_types > 1 else None
        rows = _forward(module, ids, types, task is not None)
        untyped = _forward(module, ids, None, task is not None)
        reversed_start = _forward(module, torch.cat([ids[:-1].flip(0), ids[-1:]]), types, task is not None)
        half = len(ids) // 2
        changed = _forward(module, torch.cat([ids[:half], ids[half:].flip(0)]), types, task is not None)
    except MemoryError:
        raise
    except Exception as error:  # The model's code may fail in any way.
        raise NotNativeError(f"it does not run on token ids alone ({first_line(error)})") from error
    if len(rows) != (1 if task == SEQUENCE_CLASSIFICATION else len(ids)):
        raise NotNativeError("it does not give one result for each token")
    if not torch.allclose(rows, untyped, rtol=_ROUNDING, atol=_ROUNDING * float(rows.abs().max())):
        raise NotNativeError("token_type_ids of 0 give another result than none, and its tokenizer may give either")
    if task != SEQUENCE_CLASSIFICATION and torch.equal(rows[-1], reversed_start[-1]):
        raise NotNativeError("its tokens do not see each other, as happens if a kernel that it needs is missing")
    width = rows.shape[1]
    hidden_size = width if task is None else config.hidden_size
    max_positions = context_length(module, config)
    return DecoderSpec(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        layers=((Block(NO_ATTENTION), Block(MlpSpec(4 * hidden_size, "transformers'"))),),
        max_positions=max_positions,
        default_length=min(max_positions, _MAX_DEFAULT_LENGTH),
        norm_eps=0.0,
        tied_embeddings=True,
        causal=False,
        generates=False,
        hides_later_tokens=task is None and torch.allclose(rows[:half], changed[:half], atol=1e-5),
        token_types=num_token_types,
        task=task,
        task_head=TaskHead(width) if task else None,
    )


class TransformersEncoder:
    """The `Network` of an encoder that has no family."""

    def __init__(self, spec: DecoderSpec, module: Any, loader: WeightLoader, modes: Sequence[str]) -> None:
        self.spec = spec
        self.module = module
        self.kernels = loader.kernels
        self.modes = modes
        self.packed_weights = place_language_model(module, loader)

    def buffer_bytes(self, limits: BatchLimits) -> int:
        num_heads = getattr(self.module.config, "num_attention_heads", 1)
        activations = 4 * (8 * self.spec.intermediate_size + 2 * self.spec.num_labels)
        return int(limits.tokens * activations + _SCORE_BYTES * num_heads * limits.length**2)

    def build(self, context: ForwardContext) -> ForwardPass:
        program = _EncoderProgram(self, context)
        return ForwardPass([program], self.kernels.buffer(1, self.spec.hidden_size), program.results)


class _EncoderProgram(Program):
    def __init__(self, network: TransformersEncoder, context: ForwardContext) -> None:
        spec = network.spec
        kernels = network.kernels
        limits = context.batch.limits
        self._network = network
        self._batch = context.batch
        self._is_pooled = spec.task == SEQUENCE_CLASSIFICATION
        self._rows = kernels.buffer(max(limits.tokens, limits.outputs), spec.num_labels or spec.hidden_size)
        calls: list[ops.Op] = []
        modes = () if self._is_pooled else network.modes
        self.results = record_pooling(calls, kernels, self._rows, modes, limits.outputs)
        self._pooling = kernels.build(calls, context.batch) if calls else None

    @torch.no_grad()
    def run(self, shape: StepShape) -> None:
        network = self._network
        spec = network.spec
        batch = self._batch
        # Each input is in the step whole, and its last token is an output. The spare row has only padding.
        ends = (batch.output_tokens[: shape.outputs] + 1).tolist()
        with on_one_thread() if network.kernels.has_own_threads else contextlib.nullcontext():
            for output, (start, end) in enumerate(itertools.pairwise([0, *ends])):
                row = int(batch.token_rows[start])
                if row == batch.limits.rows - 1:
                    continue
                typed_ids = batch.tokens[row, : end - start].long()
                token_types = typed_ids // spec.vocab_size if spec.token_types > 1 else None
                result = _forward(network.module, typed_ids % spec.vocab_size, token_types, spec.task is not None)
                self._rows[slice(output, output + 1) if self._is_pooled else slice(start, end)] = result
        if self._pooling is not None:
            self._pooling.run(shape)

"""The interface between the model runner and a model's layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.parts import Linear
from headrace.models.layers.positions import RopeTable
from headrace.models.layers.recorder import ForwardContext
from headrace_kernels import ops
from headrace_kernels.batch import BatchLimits
from headrace_kernels.interface import Program


@dataclass(frozen=True)
class Taps:
    """What a model's pass shares with a draft head."""

    states: torch.Tensor
    """Each token's row has the hidden states that `ForwardContext.taps` names, side by side."""
    embed_tokens: ops.Weight
    lm_head: Linear
    buffers: dict[tuple[str, int], torch.Tensor]


@dataclass(frozen=True)
class ForwardPass:
    """A forward pass that is ready to run, and the buffers through which the runner talks to it."""

    programs: Sequence[Program]
    """`program_variant` chooses among these. Without adapter slots there is only one."""
    inputs: torch.Tensor
    """The runner writes prompt embeddings here, in the rows of the tokens whose ids are past the vocabulary."""
    states: torch.Tensor
    """For each output, the hidden state before the LM head, or a pooled vector, or a classifier's logits.

    A model that classifies tokens has a row for each token instead.
    """
    deepstack_inputs: Sequence[torch.Tensor] = ()
    """Each is added to the residual after one of the first layers. The runner keeps it zero except for images."""
    rope_tables: Sequence[RopeTable] = ()
    """The tables of multimodal RoPE."""
    logits: torch.Tensor | None = None
    routes: torch.Tensor | None = None
    """The chosen experts, with the shape [MoE layers, tokens, top-k]."""
    expert_load: torch.Tensor | None = None
    broadcast_sampled: Sequence[ops.Op] = ()
    fork_states: Callable[[Sequence[int], Sequence[int]], None] | None = None
    """If the pass keeps each row's state by itself, this copies those of the source rows to the target rows."""
    taps: Taps | None = None


class Network(Protocol):
    """A model whose weights are loaded. `Decoder`, `Pooler` and the classes for transformers' layers are such."""

    spec: DecoderSpec

    def buffer_bytes(self, limits: BatchLimits) -> int:
        """Returns an upper estimate of the memory that a runner needs besides the weights and the KV cache."""

    def build(self, context: ForwardContext) -> ForwardPass: ...


def sampling_bytes(spec: DecoderSpec, limits: BatchLimits) -> int:
    """Returns an upper estimate of the buffers that grow with the vocabulary or with the context."""
    # These are the logits, their saved copy, the sampler's scratch space, and one copy on its way between those.
    logits_bytes = 16 * limits.outputs * spec.vocab_size
    # These are the rows' token histories and RoPE's cosines and sines.
    context_bytes = 5 * limits.length * (limits.rows + spec.head_dim)
    return logits_bytes + context_bytes

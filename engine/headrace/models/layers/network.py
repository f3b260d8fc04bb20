"""What a runner needs of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.stack import Memory
from headrace_kernels import ops
from headrace_kernels.batch import Batch, BatchLimits
from headrace_kernels.interface import Kernels, Program


@dataclass(frozen=True)
class Forward:
    programs: Sequence[Program]
    """For steps without adapters, and if there are slots, for those with."""
    inputs: torch.Tensor
    """Takes the embeddings of ids past the vocabulary, by token."""
    states: torch.Tensor
    """By output: what precedes the head, or an encoder's pooled row."""
    logits: torch.Tensor | None = None
    routes: torch.Tensor | None = None
    """[layers, tokens, choices]"""
    expert_load: torch.Tensor | None = None
    broadcast_sampled: Sequence[ops.Op] = ()


class Network(Protocol):
    spec: DecoderSpec

    def buffer_bytes(self, limits: BatchLimits) -> int:
        """An upper estimate of what a runner needs besides weights and KV."""

    def build(self, memory: Memory) -> Forward: ...


def build_programs(kernels: Kernels, calls: Sequence[ops.Op], batch: Batch) -> list[Program]:
    plain = [call for call in calls if not isinstance(call, ops.Adapt)]
    return [kernels.build(own, batch) for own in ([plain, calls] if len(plain) < len(calls) else [plain])]


def sampling_bytes(spec: DecoderSpec, limits: BatchLimits) -> int:
    """Logits, the sampler's scratch, and logits before they are widened; then histories and the RoPE table."""
    return 12 * limits.outputs * spec.vocab_size + 5 * limits.length * (limits.rows + spec.head_dim)

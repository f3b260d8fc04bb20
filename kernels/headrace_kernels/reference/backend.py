"""The reference backend, which runs a list of kernel calls one by one in PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from headrace_kernels import ops
from headrace_kernels.batch import Batch, StepShape
from headrace_kernels.interface import Kernels, Program
from headrace_kernels.reference import attention, gathered, grouped, layers, recurrent, sampler, scoring

_KERNELS: dict[type, Callable[[Any, Batch, StepShape], None]] = {
    ops.Embed: layers.embed,
    ops.Gather: layers.gather,
    ops.Norm: layers.norm,
    ops.Linear: layers.linear,
    ops.Pool: layers.pool,
    ops.Fetch: layers.fetch,
    ops.Adapt: grouped.adapt,
    ops.AdaptHeads: grouped.adapt_heads,
    ops.Rescale: grouped.rescale,
    ops.SavedHead: grouped.saved_head,
    ops.Route: grouped.route,
    ops.Experts: grouped.experts,
    ops.MeanSquares: attention.mean_squares,
    ops.RopeWrite: attention.rope_write,
    ops.NormRope: attention.norm_rope,
    ops.Attention: attention.attention,
    ops.Store: gathered.store,
    ops.Index: gathered.index,
    ops.GatheredAttention: gathered.gathered_attention,
    ops.HeadLinear: layers.head_linear,
    ops.EmbedNgrams: layers.embed_ngrams,
    ops.Select: layers.select,
    ops.Multiply: layers.multiply,
    ops.Match: layers.match,
    ops.GatedNorm: layers.gated_norm,
    ops.CausalConv: recurrent.causal_conv,
    ops.Recurrence: recurrent.recurrence,
    ops.Activation: layers.activation,
    ops.Sample: sampler.sample,
    ops.Mask: sampler.mask,
    ops.Score: scoring.score,
    ops.Exchange: lambda op, _, shape: op.run(shape),
}


class ReferenceProgram(Program):
    def __init__(self, calls: Sequence[ops.Op], batch: Batch) -> None:
        self._calls = calls
        self._batch = batch

    @torch.no_grad()
    def run(self, shape: StepShape) -> None:
        for call in self._calls:
            _KERNELS[type(call)](call, self._batch, shape)


class ReferenceKernels(Kernels):
    kv_layout = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.activation_dtype = torch.float32

    def build(self, calls: Sequence[ops.Op], batch: Batch) -> Program:
        return ReferenceProgram(calls, batch)

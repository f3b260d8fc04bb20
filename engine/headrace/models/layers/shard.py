"""The part of a model that a rank holds. By default that is all of it, and no call involves another rank."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch

from headrace.models.families.spec import DecoderSpec, MoeSpec
from headrace.protocol.model_info import LoraSite
from headrace_kernels import ops
from headrace_kernels.batch import Batch

if TYPE_CHECKING:
    from headrace.models.layers import parts
    from headrace.models.layers.moe import MoeLayer


class TpSplit(enum.Enum):
    """How tensor parallelism splits a linear layer."""

    COLUMN = enum.auto()
    """Each rank computes a slice of the outputs of each fused projection."""
    QKV = enum.auto()
    """Like `COLUMN`, for fused queries, keys and values. KV heads are replicated if there are fewer than ranks."""
    KV = enum.auto()
    """Like `QKV`, for keys and values alone."""
    ROW = enum.auto()
    """Each rank takes a slice of the inputs, and an all-reduce adds up the results."""


@dataclass(frozen=True)
class LinearSlice:
    """The slice of a linear layer that one rank holds. The layer may be several projections that are fused."""

    widths: tuple[int, ...]
    """The full output width of each projection."""
    outputs: tuple[slice, ...]
    inputs: slice

    @classmethod
    def whole(cls, widths: Sequence[int], num_inputs: int) -> Self:
        return cls(tuple(widths), tuple(slice(0, width) for width in widths), slice(0, num_inputs))

    def take(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Slices and fuses weights or biases. `tensors` has one for each projection, or one that holds them all."""
        projections = tensors if len(tensors) > 1 else tensors[0].split(list(self.widths))
        slices = (tensor[rows] for tensor, rows in zip(projections, self.outputs, strict=True))
        return torch.cat([tensor[:, self.inputs] if tensor.ndim > 1 else tensor for tensor in slices])

    def local_site(self, site: LoraSite) -> LoraSite:
        """Returns the site with the sizes that it has on this rank."""
        return replace(site, widths=tuple(map(_length, self.outputs)), inputs=_length(self.inputs))


@dataclass(frozen=True)
class Shard:
    """A rank's position in tensor and pipeline parallelism.

    The leader, rank 0, has `tp_rank` 0 in the last pipeline stage. Subclasses add the communication between ranks.
    """

    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1

    @property
    def is_first(self) -> bool:
        return self.pp_rank == 0

    @property
    def is_last(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    @property
    def is_leader(self) -> bool:
        return self.is_last and self.tp_rank == 0

    @property
    def num_ranks(self) -> int:
        return self.tp_size * self.pp_size

    def local_spec(self, spec: DecoderSpec) -> DecoderSpec:
        """Returns the sizes that this rank computes with. If KV heads are too few, several ranks hold the same one."""
        return replace(
            spec,
            num_heads=spec.num_heads // self.tp_size,
            num_kv_heads=max(spec.num_kv_heads // self.tp_size, 1),
            intermediate_size=spec.intermediate_size // self.tp_size,
            encoder=self.local_spec(spec.encoder) if spec.encoder else None,
        )

    def layers(self, spec: DecoderSpec) -> range:
        """Returns this rank's layers. The last stages get the fewest, since the very last also has the head."""
        start = _ceil_div(spec.num_layers * self.pp_rank, self.pp_size)
        stop = _ceil_div(spec.num_layers * (self.pp_rank + 1), self.pp_size)
        return range(start, stop)

    def tp_slice(self, width: int, max_slices: int | None = None) -> slice:
        """Returns this rank's slice of a dimension. All slices have one length, so the last may reach past the end.

        If there are more ranks than `max_slices`, neighboring ranks get the same slice.
        """
        num_slices = min(self.tp_size, max_slices or self.tp_size)
        size = _ceil_div(width, num_slices)
        index = self.tp_rank * num_slices // self.tp_size
        return slice(index * size, (index + 1) * size)

    def experts(self, moe: MoeSpec) -> slice:
        """Returns the experts that this rank holds."""
        return self.tp_slice(moe.num_experts)

    def slice_linear(self, spec: DecoderSpec, site: LoraSite, split: TpSplit) -> LinearSlice | None:
        """Returns this rank's slice of a linear layer, or None if the layer belongs to another pipeline stage."""
        if site.layer not in self.layers(spec):
            return None
        whole = LinearSlice.whole(site.widths, site.inputs)
        match split:
            case TpSplit.ROW:
                return replace(whole, inputs=self.tp_slice(site.inputs))
            case TpSplit.COLUMN:
                outputs = [self.tp_slice(width) for width in site.widths]
            case TpSplit.QKV:
                q_width, *kv_widths = site.widths
                outputs = [self.tp_slice(q_width), *(self.tp_slice(width, spec.num_kv_heads) for width in kv_widths)]
            case TpSplit.KV:
                outputs = [self.tp_slice(width, spec.num_kv_heads) for width in site.widths]
        return replace(whole, outputs=tuple(outputs))

    def num_parameters(self, spec: DecoderSpec, resident_share: float) -> int:
        """Returns an upper bound on the parameters that this rank keeps on its device."""
        dense = spec.layer_parameters
        local_experts = 0
        if moe := spec.moe:
            per_expert = 3 * spec.hidden_size * moe.intermediate_size * len(moe.layers)
            dense -= per_expert * moe.num_experts
            local_experts = per_expert * _length(self.experts(moe))
        share = resident_share * len(self.layers(spec)) / spec.num_layers
        embeddings = spec.num_parameters - spec.layer_parameters
        return int(share * (dense / self.tp_size + local_experts)) + embeddings

    def all_reduce(self, x: torch.Tensor, rows: ops.Rows) -> list[ops.Op]:
        """Returns the calls that sum `x` in place over the tensor-parallel ranks."""
        return []

    def moe_calls(
        self, moe: "MoeLayer", layer: int, experts: "parts.Experts", x: torch.Tensor, residual: torch.Tensor
    ) -> list[ops.Op]:
        """Returns the calls that add the experts' results to the residual."""
        calls = moe.calls(layer, experts, x, residual, accumulate=self.tp_rank == 0)
        return calls + self.all_reduce(residual, ops.Rows.TOKENS)

    def with_pipeline_calls(self, calls: list[ops.Op], residual: torch.Tensor, moe: "MoeLayer | None") -> list[ops.Op]:
        """Surrounds a stage's calls with those that receive from the stage before and send to the stage after."""
        return calls

    def gather_logits(self, part: torch.Tensor, logits: torch.Tensor | None) -> list[ops.Op]:
        """Returns the calls that bring each rank's part of the logits to rank 0."""
        return []

    def broadcast_sampled(self, batch: Batch) -> list[ops.Op]:
        """Returns the calls that send the sampled ids to the other ranks that embed them."""
        return []


UNSHARDED = Shard()


def _length(span: slice) -> int:
    return int(span.stop - span.start)


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)

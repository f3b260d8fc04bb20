"""The part of a model that a rank holds. By default that is all of it, and no call involves another rank."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch

from headrace.models.families.modules import MoeSpec
from headrace.models.families.spec import DecoderSpec
from headrace.protocol.model_info import LoraSite
from headrace_kernels import ops
from headrace_kernels.batch import Batch
from headrace_kernels.formats import QuantizedMatrix
from headrace_kernels.formats.fusing import fuse
from headrace_kernels.formats.grouping import take_inputs

if TYPE_CHECKING:
    from headrace.models.layers.moe import MoeBuffers, RoutedExperts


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

    def take_quantized(self, matrices: Sequence[QuantizedMatrix]) -> QuantizedMatrix | None:
        """Does what `take` does. Returns None if no format holds all the projections."""
        if len(matrices) < len(self.widths):
            ends = itertools.accumulate(self.widths)
            matrices = [matrices[0][end - width : end] for width, end in zip(self.widths, ends, strict=True)]
        fused = fuse([matrix[rows] for matrix, rows in zip(matrices, self.outputs, strict=True)])
        return None if fused is None else take_inputs(fused, self.inputs)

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
        """Returns the sizes that this rank computes with."""
        layers = tuple(
            tuple(replace(block, module=block.module.sharded(self.tp_size)) for block in layer) for layer in spec.layers
        )
        return replace(spec, layers=layers, encoder=self.local_spec(spec.encoder) if spec.encoder else None)

    def layers(self, spec: DecoderSpec) -> range:
        """Returns this rank's layers. The last stages get the fewest, since the very last also has the head."""
        if self.pp_size == 1:
            return range(spec.num_layers)
        allowed = spec.stage_starts
        bounds = []
        for stage in range(self.pp_size):
            even_start = _ceil_div(spec.num_layers * stage, self.pp_size)
            # Each later stage must be left a start of its own.
            index = min(bisect.bisect_left(allowed, even_start), len(allowed) - (self.pp_size - stage))
            bounds.append(allowed[index])
            allowed = allowed[index + 1 :]
        bounds.append(spec.num_layers)
        return range(bounds[self.pp_rank], bounds[self.pp_rank + 1])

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

    def num_parameters(self, spec: DecoderSpec, resident_share: float) -> int:
        """Returns an upper bound on the parameters that this rank keeps on its device."""
        dense = spec.layer_parameters
        local_experts = 0
        if moe := spec.moe:
            per_expert = moe.expert_parameters(spec.hidden_size) * len(spec.moe_layers)
            dense -= per_expert * moe.num_experts
            local_experts = per_expert * _length(self.experts(moe))
        share = resident_share * len(self.layers(spec)) / spec.num_layers
        embeddings = spec.num_parameters - spec.layer_parameters
        return int(share * (dense / self.tp_size + local_experts)) + embeddings

    def all_reduce(self, x: torch.Tensor, rows: ops.Rows) -> list[ops.Op]:
        """Returns the calls that sum `x` in place over the tensor-parallel ranks."""
        return []

    def expert_calls(
        self, experts: "RoutedExperts", buffers: "MoeBuffers", x: torch.Tensor, out: torch.Tensor, accumulate: bool
    ) -> list[ops.Op]:
        """Returns the calls that write or add this rank's part of the experts' results to `out`."""
        return experts.calls(buffers, x, out, accumulate)

    def with_pipeline_calls(
        self, calls: list[ops.Op], carried: Sequence[torch.Tensor], moe: "MoeBuffers | None"
    ) -> list[ops.Op]:
        """Surrounds a stage's calls with those that receive from the stage before and send to the stage after.

        `carried` has the buffers that go from stage to stage, each with a row for each token.
        """
        return calls

    def gather_logits(self, part: torch.Tensor, logits: torch.Tensor | None) -> list[ops.Op]:
        """Returns the calls that bring each rank's part of the logits to rank 0."""
        return []

    def broadcast_sampled(self, batch: Batch, shift: int = 0) -> list[ops.Op]:
        """Returns the calls that send the sampled ids to the other ranks that embed them. `shift` is the sampler's."""
        return []


UNSHARDED = Shard()


def _length(span: slice) -> int:
    return int(span.stop - span.start)


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)

"""Which part of a model a rank holds. By default that is all of it, and no call involves another rank."""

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


@dataclass(frozen=True)
class Cut:
    """A rank's share of a product whose outputs come in parts."""

    widths: tuple[int, ...]
    outputs: tuple[slice, ...]
    inputs: slice

    @classmethod
    def whole(cls, widths: Sequence[int], inputs: int) -> Self:
        return cls(tuple(widths), tuple(slice(0, width) for width in widths), slice(0, inputs))

    def rows(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Takes a vector or a matrix for each part, or one for all."""
        parts = tensors if len(tensors) > 1 else tensors[0].split(list(self.widths))
        owned = (part[own] for part, own in zip(parts, self.outputs, strict=True))
        return torch.cat([part[:, self.inputs] if part.ndim > 1 else part for part in owned])

    def of(self, site: LoraSite) -> LoraSite:
        return replace(site, widths=tuple(map(_length, self.outputs)), inputs=_length(self.inputs))


def _length(span: slice) -> int:
    return int(span.stop - span.start)


@dataclass(frozen=True)
class Shard:
    """A stage is a run of layers, and its pieces split each of them. Rank 0 is the first piece of the last stage."""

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
        """The sizes that a piece computes with. Where KV heads are too few, several pieces hold the same one."""
        return replace(
            spec,
            num_heads=spec.num_heads // self.tp_size,
            num_kv_heads=max(spec.num_kv_heads // self.tp_size, 1),
            intermediate_size=spec.intermediate_size // self.tp_size,
            encoder=spec.encoder and self.local_spec(spec.encoder),
        )

    def layers(self, spec: DecoderSpec) -> range:
        """The last stages get the fewest, since the very last also has the head."""
        return range(*(-(-spec.num_layers * stage // self.pp_size) for stage in (self.pp_rank, self.pp_rank + 1)))

    def span(self, width: int, most_pieces: int | None = None) -> slice:
        """Of the same length for every piece, so the last may reach past the end."""
        count = min(self.tp_size, most_pieces or self.tp_size)
        size, index = -(-width // count), self.tp_rank * count // self.tp_size
        return slice(index * size, (index + 1) * size)

    def experts(self, mixture: MoeSpec) -> slice:
        return self.span(mixture.num_experts)

    def cut(self, spec: DecoderSpec, site: LoraSite) -> Cut | None:
        """A product that widens is split by its outputs, and the one that narrows again by its inputs."""
        whole = Cut.whole(site.widths, site.inputs)
        if site.layer not in self.layers(spec):
            return None
        if site.role.endswith("out"):
            return replace(whole, inputs=self.span(site.inputs))
        limits = (
            [None, spec.num_kv_heads, spec.num_kv_heads][-len(site.widths) :]
            if site.role.endswith("kv")
            else [None] * 2
        )
        return replace(whole, outputs=tuple(map(self.span, site.widths, limits)))

    def num_parameters(self, spec: DecoderSpec, resident_share: float) -> int:
        """At most."""
        layers, experts = spec.layer_parameters, 0
        if mixture := spec.moe:
            each = 3 * spec.hidden_size * mixture.intermediate_size * len(mixture.layers)
            layers, experts = layers - each * mixture.num_experts, each * _length(self.experts(mixture))
        share = resident_share * len(self.layers(spec)) / spec.num_layers
        return int(share * (layers / self.tp_size + experts)) + spec.num_parameters - spec.layer_parameters

    def all_reduce(self, x: torch.Tensor, rows: ops.Rows) -> list[ops.Op]:
        """Over the pieces, in place."""
        return []

    def moe_calls(
        self, mixer: "MoeLayer", layer: int, experts: "parts.Experts", x: torch.Tensor, residual: torch.Tensor
    ) -> list[ops.Op]:
        """Adds the experts' results to the residual."""
        return mixer.calls(layer, experts, x, residual, self.tp_rank == 0) + self.all_reduce(residual, ops.Rows.TOKENS)

    def with_pipeline_calls(
        self, calls: list[ops.Op], residual: torch.Tensor, mixer: "MoeLayer | None"
    ) -> list[ops.Op]:
        """A stage's calls, with what must precede and follow them."""
        return calls

    def gather_logits(self, part: torch.Tensor, logits: torch.Tensor | None) -> list[ops.Op]:
        """Brings each piece's logits to rank 0."""
        return []

    def broadcast_sampled(self, batch: Batch) -> list[ops.Op]:
        """Tells the sampled ids to the other ranks that look them up."""
        return []


UNSHARDED = Shard()

"""Which part of a model a rank holds. By default that is all of it, and no call involves another rank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch

from headrace.models.families.spec import DecoderSpec, Mixture
from headrace.protocol.model_info import Site
from headrace_kernels import ops
from headrace_kernels.batch import Batch

if TYPE_CHECKING:
    from headrace.models.layers import parts
    from headrace.models.layers.moe import Mixer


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

    def of(self, site: Site) -> Site:
        return replace(site, widths=tuple(map(_length, self.outputs)), inputs=_length(self.inputs))


def _length(span: slice) -> int:
    return int(span.stop - span.start)


@dataclass(frozen=True)
class Shard:
    """A stage is a run of layers, and its pieces split each of them. Rank 0 is the first piece of the last stage."""

    piece: int = 0
    pieces: int = 1
    stage: int = 0
    stages: int = 1

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    @property
    def leads(self) -> bool:
        return self.is_last and self.piece == 0

    @property
    def num_ranks(self) -> int:
        return self.pieces * self.stages

    def own(self, spec: DecoderSpec) -> DecoderSpec:
        """The sizes that a piece computes with. Where KV heads are too few, several pieces hold the same one."""
        return replace(
            spec,
            query_heads=spec.query_heads // self.pieces,
            kv_heads=max(spec.kv_heads // self.pieces, 1),
            intermediate=spec.intermediate // self.pieces,
            encoder=spec.encoder and self.own(spec.encoder),
        )

    def layers(self, spec: DecoderSpec) -> range:
        """The last stages get the fewest, since the very last also has the head."""
        return range(*(-(-spec.layers * stage // self.stages) for stage in (self.stage, self.stage + 1)))

    def span(self, width: int, most_pieces: int | None = None) -> slice:
        """Of the same length for every piece, so the last may reach past the end."""
        count = min(self.pieces, most_pieces or self.pieces)
        size, index = -(-width // count), self.piece * count // self.pieces
        return slice(index * size, (index + 1) * size)

    def experts(self, mixture: Mixture) -> slice:
        return self.span(mixture.experts)

    def cut(self, spec: DecoderSpec, site: Site) -> Cut | None:
        """A product that widens is split by its outputs, and the one that narrows again by its inputs."""
        whole = Cut.whole(site.widths, site.inputs)
        if site.layer not in self.layers(spec):
            return None
        if site.role.endswith("out"):
            return replace(whole, inputs=self.span(site.inputs))
        limits = [None, spec.kv_heads, spec.kv_heads][-len(site.widths) :] if site.role.endswith("kv") else [None] * 2
        return replace(whole, outputs=tuple(map(self.span, site.widths, limits)))

    def num_parameters(self, spec: DecoderSpec, resident_share: float) -> int:
        """At most."""
        layers, experts = spec.layer_parameters, 0
        if mixture := spec.mixture:
            each = 3 * spec.hidden * mixture.intermediate * len(mixture.layers)
            layers, experts = layers - each * mixture.experts, each * _length(self.experts(mixture))
        share = resident_share * len(self.layers(spec)) / spec.layers
        return int(share * (layers / self.pieces + experts)) + spec.num_parameters - spec.layer_parameters

    def summed(self, x: torch.Tensor, rows: ops.Rows) -> list[ops.Op]:
        """Over the pieces, in place."""
        return []

    def mixed(
        self, mixer: "Mixer", layer: int, experts: "parts.Experts", x: torch.Tensor, residual: torch.Tensor
    ) -> list[ops.Op]:
        """Adds the experts' results to the residual."""
        return mixer.calls(layer, experts, x, residual, self.piece == 0) + self.summed(residual, ops.Rows.TOKENS)

    def around(self, calls: list[ops.Op], residual: torch.Tensor, mixer: "Mixer | None") -> list[ops.Op]:
        """A stage's calls, with what must precede and follow them."""
        return calls

    def gathered(self, part: torch.Tensor, logits: torch.Tensor | None) -> list[ops.Op]:
        """Brings each piece's logits to rank 0."""
        return []

    def after_sampling(self, batch: Batch) -> list[ops.Op]:
        """Tells the sampled ids to the other ranks that look them up."""
        return []


WHOLE = Shard()

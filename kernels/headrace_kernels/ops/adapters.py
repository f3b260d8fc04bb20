"""Calls that differ by the adapter of a row."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from headrace_kernels.ops.common import Rows


@dataclass(frozen=True)
class SavedTables:
    """For each slot, a whole matrix that may replace the model's embedding or its LM head."""

    values: Tensor
    """A plain tensor [slots, the most rows, hidden size] in the backend's dtype."""
    num_rows: Tensor
    """An int32 count for each slot, which is 0 if its adapter keeps the model's matrix."""


@dataclass(frozen=True)
class AdapterExtras:
    """What adapters may hold besides low-rank matrices."""

    gains: Tensor
    """For each slot, DoRA's factor on each output of each site, less 1, in float32."""
    site_starts: Sequence[int]
    """The column of `gains` at which each site starts."""
    embeddings: SavedTables | None = None
    heads: SavedTables | None = None
    used_slots: set[int] = field(default_factory=set)
    """The indices of the slots that hold any of these now."""


@dataclass(frozen=True)
class AdapterSlots:
    """Low-rank adapters on the device. A site is a `Linear` that they may change."""

    values: Tensor
    """A row for each slot, which holds one site after another as `Kernels.pack_adapter` gives them."""
    directory: Tensor
    """An int32 tensor [slots, sites, 2] of where a site starts and of its rank, which is 0 for an unchanged site."""
    max_rank: int
    extras: AdapterExtras | None = None


@dataclass(frozen=True)
class Adapt:
    """Adds `x @ down.T @ up.T` of each row's adapter. Each part of `out`, of `widths`, has a pair of its own."""

    x: Tensor
    out: Tensor
    slots: AdapterSlots
    site: int
    widths: tuple[int, ...]
    rows: Rows = Rows.TOKENS


@dataclass(frozen=True)
class AdaptHeads:
    """Adds a low-rank product to each head. `x` and `out` are views of the shape [tokens, heads, width].

    The site is one plain matrix with a row for each rank. Each row's dot product with a head of `x` multiplies another
    part of that row, which is added to the head of `out`.
    """

    x: Tensor
    out: Tensor
    slots: AdapterSlots
    site: int
    row_width: int
    x_columns: tuple[int, int]
    """The column at which the first head's part starts, and the distance from one head's to the next."""
    out_columns: tuple[int, int]


@dataclass(frozen=True)
class Rescale:
    """Applies DoRA's factors: it writes or adds `x + gain * (x - bias)`. Tensors are views [rows, heads, width].

    A row without an adapter has gains of 0.
    """

    x: Tensor
    out: Tensor
    gains: Tensor
    """A view of `AdapterExtras.gains`, whose rows are the slots."""
    bias: Tensor | None = None
    """The layer's bias, which the gains must not scale. It can be given only if there is a single head."""
    accumulate: bool = False
    rows: Rows = Rows.TOKENS


@dataclass(frozen=True)
class SavedHead:
    """Replaces the logits of each output whose adapter has an LM head. Those past its rows become minus infinity."""

    x: Tensor
    out: Tensor
    tables: SavedTables
    cap: float = 0.0
    rows: Rows = Rows.OUTPUTS

"""Calls that differ by the adapter of a row."""

from dataclasses import dataclass

from torch import Tensor

from headrace_kernels.ops.common import Rows


@dataclass(frozen=True)
class AdapterSlots:
    """Low-rank adapters on the device. A site is a `Linear` that they may change."""

    values: Tensor
    """A row for each slot, which holds one site after another as `Kernels.pack_adapter` gives them."""
    directory: Tensor
    """An int32 tensor [slots, sites, 2] of where a site starts and of its rank, which is 0 for an unchanged site."""
    max_rank: int


@dataclass(frozen=True)
class Adapt:
    """Adds `x @ down.T @ up.T` of each row's adapter. Each part of `out`, of `widths`, has a pair of its own."""

    x: Tensor
    out: Tensor
    slots: AdapterSlots
    site: int
    widths: tuple[int, ...]
    rows: Rows = Rows.TOKENS

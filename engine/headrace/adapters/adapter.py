"""An adapter on its way from a file or a request to the device. This module imports no torch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.protocol.model_info import LoraSite

LoraMatrices = dict[tuple[int, int], tuple[np.ndarray, np.ndarray]]
"""An adapter's matrices, by the index of the `LoraSite` and of the fused projection (the part) within it.

A has the shape [rank, inputs]. B has the shape [outputs, rank], and the adapter's scale is multiplied into it.
"""


@dataclass(frozen=True, slots=True, eq=False)
class Adapter:
    """An adapter in host memory, laid out as a slot holds it."""

    digest: bytes
    values: Any
    """A flat tensor with the packed matrices of all sites."""
    directory: Any
    """A tensor that has, for each site, its offset in `values` and its rank."""
    pinned_as: str | None = None
    """The name under which the operator has pinned the adapter, if it is pinned."""
    pairs: LoraMatrices | None = None
    """The unpacked matrices are kept only if other ranks need them."""


def split_by_part(
    site_index: int, site: LoraSite, parts: list[int], lora_a: np.ndarray, lora_b: np.ndarray
) -> LoraMatrices:
    """Splits the matrices of a module whose outputs are these parts of its site, in this order. The parts share A."""
    boundaries = np.cumsum([site.widths[part] for part in parts])[:-1]
    return {(site_index, part): (lora_a, rows) for part, rows in zip(parts, np.split(lora_b, boundaries), strict=True)}

"""An adapter on its way from a file or a request to the device. This module imports no torch."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headrace.protocol.model_info import LoraSite

LoraMatrices = dict[tuple[int, int], tuple[np.ndarray, np.ndarray]]
"""An adapter's matrices, by the index of the `LoraSite` and of the fused projection (the part) within it.

A has the shape [rank, inputs]. B has the shape [outputs, rank], and the adapter's scale is multiplied into it.
"""


@dataclass(frozen=True)
class AdapterWeights:
    """An adapter as it was read, in float32."""

    pairs: LoraMatrices
    factors: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)
    """DoRA's factor on each output, for some of the keys of `pairs`."""
    embedding: np.ndarray | None = None
    """This and `head` replace the model's matrices. Any low-rank terms are merged into them."""
    head: np.ndarray | None = None
    added_tokens: frozenset[tuple[int, str]] = frozenset()
    """The id and the text of each added token of the tokenizer that was saved with such a matrix."""
    depends_on_model: bool = False
    """Whether any of this was computed from the model's weights, and must be again when those change."""

    def arrays(self) -> list[np.ndarray]:
        tables = [table for table in (self.embedding, self.head) if table is not None]
        return [*(matrix for pair in self.pairs.values() for matrix in pair), *self.factors.values(), *tables]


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
    weights: AdapterWeights | None = None
    """The unpacked weights are kept only if other ranks need them."""
    gains: Any = None
    """This, `embedding` and `head` are the tensors for `ops.AdapterExtras`, if the adapter has such."""
    embedding: Any = None
    head: Any = None


def split_by_part(
    site_index: int, site: LoraSite, parts: list[int], lora_a: np.ndarray, lora_b: np.ndarray
) -> LoraMatrices:
    """Splits the matrices of a module whose outputs are these parts of its site, in this order. The parts share A."""
    boundaries = np.cumsum([site.widths[part] for part in parts])[:-1]
    return {(site_index, part): (lora_a, rows) for part, rows in zip(parts, np.split(lora_b, boundaries), strict=True)}

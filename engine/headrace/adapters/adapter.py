"""An adapter on its way from a file or a request to the device. No torch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.protocol.model_info import LoraSite

Pairs = dict[tuple[int, int], tuple[np.ndarray, np.ndarray]]
"""By site and part: A as [rank, inputs], and B as [outputs, rank] with the scale multiplied in."""


@dataclass(frozen=True, slots=True, eq=False)
class Adapter:
    """In host memory, laid out as a slot holds it."""

    digest: bytes
    values: Any
    directory: Any
    pinned_as: str | None = None
    pairs: Pairs | None = None
    """Kept only if other ranks need them."""


def split_pair(index: int, site: LoraSite, parts: list[int], down: np.ndarray, up: np.ndarray) -> Pairs:
    """Of a module that may cover several parts of its site, in this order."""
    ups = np.split(up, np.cumsum([site.widths[part] for part in parts])[:-1])
    return {(index, part): (down, own) for part, own in zip(parts, ups, strict=True)}

"""Blocks outside the device, and the copies to and from it that precede a step."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np


@dataclass(slots=True, weakref_slot=True, eq=False)
class HostBlock:
    """A block's bytes in host memory. It is filled once, so whoever refers to it may rely on it."""

    data: np.ndarray | None = None
    wait: Callable[[], object] = bool
    """Returns when a copy from the device has ended."""


@dataclass(slots=True)
class BlockTransfers:
    reads: list[tuple[int, HostBlock]] = field(default_factory=list)
    """Blocks to copy out, before anything in the step overwrites them."""
    writes: list[tuple[int, HostBlock]] = field(default_factory=list)
    """Blocks to fill, just before the forward pass."""
    saves: list[tuple[bytes, HostBlock]] = field(default_factory=list)
    """For storage, by name, once the step has been launched."""

    def __bool__(self) -> bool:
        return bool(self.reads or self.writes or self.saves)

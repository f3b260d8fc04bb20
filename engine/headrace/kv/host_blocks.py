"""KV blocks in host memory, and the copies between them and the device that precede a step."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np


def _return_at_once() -> None:
    """Stands in for the wait of a block that no asynchronous copy fills."""


@dataclass(slots=True, weakref_slot=True, eq=False)
class HostBlock:
    """A block's bytes in host memory. It is filled once and never reused, so whoever refers to it may rely on it."""

    data: np.ndarray | None = None
    """This is None until the copy from the device has been launched."""
    wait: Callable[[], object] = _return_at_once
    """Returns when the copy from the device has ended."""


@dataclass(slots=True)
class BlockTransfers:
    """The copies of one step between the device, host memory and storage."""

    reads: list[tuple[int, HostBlock]] = field(default_factory=list)
    """The device blocks to copy to the host, before anything in the step overwrites them."""
    writes: list[tuple[int, HostBlock]] = field(default_factory=list)
    """The device blocks to fill from the host, just before the forward pass."""
    saves: list[tuple[bytes, HostBlock]] = field(default_factory=list)
    """The host blocks to write to storage once the step has been launched, each with its block hash."""

    def __bool__(self) -> bool:
        return bool(self.reads or self.writes or self.saves)

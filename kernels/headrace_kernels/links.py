"""What a row reads besides its own tokens and blocks. It imports no torch, since the scheduler fills it in."""

from typing import NamedTuple


class RowLinks(NamedTuple):
    adapter_slot: int = 0
    """Slots count from 1, and 0 stands for the base model."""
    length: int = 0
    """The length of what the row attends to without a causal mask: itself in an encoder, or the encoder's output."""
    source_blocks: tuple[int, ...] = ()

"""What a row reads besides its own tokens and blocks. No torch, since schedulers fill it in."""

from typing import NamedTuple


class RowLinks(NamedTuple):
    adapter_slot: int = 0
    """From 1. 0 is the base model."""
    length: int = 0
    """Of what it attends to whole: itself in an encoder, and the encoder's output in a decoder."""
    source_blocks: tuple[int, ...] = ()

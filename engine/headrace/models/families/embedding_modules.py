"""Describes the modules that look tokens up again inside a layer, in an embedding of their own."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class PerLayerEmbeddingSpec:
    """Gemma 4's small MLP, whose gate multiplies this layer's part of a second embedding of the token."""

    width: int
    vocab_size: int
    activation: str
    media_token_id: int = 0
    """The id that is looked up for the tokens of images and audio."""

    def num_parameters(self, hidden_size: int) -> int:
        return self.width * (self.vocab_size + 3 * hidden_size)

    def can_shard(self, tp_size: int) -> bool:
        return self.width % tp_size == 0

    def sharded(self, tp_size: int) -> Self:
        return replace(self, width=self.width // tp_size)

    def check(self) -> None:
        if self.width < 1:
            raise ValueError("hidden_size_per_layer_input must not be negative")


@dataclass(frozen=True)
class NgramHashes:
    """The integers that a checkpoint stores for `ops.EmbedNgrams`."""

    multipliers: tuple[int, ...]
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]


@dataclass(frozen=True)
class NgramSpec:
    """Qwen4's embedding of hashed n-grams. Each residual stream takes as much of it as it matches that embedding."""

    num_heads: int
    """The heads are equally many for each length of n-grams, from 2 to `max_length`."""
    head_dim: int
    max_length: int
    head_rows: int
    """A head has a little more than so many rows."""
    row_multiple: int
    """The stored table is padded to a multiple of so many rows."""
    num_shards: int
    """The number of tensors that the stored table is cut into, unless it is whole."""
    boundary_id: int
    num_taps: int
    """The taps of the convolution lie `max_length` tokens apart."""
    streams_width: int
    hashes: NgramHashes | None = None
    """These are read when the weights are opened."""
    name: str = "ple"

    @property
    def reach(self) -> int:
        """How many tokens the convolution spans."""
        return (self.num_taps - 1) * self.max_length + 1

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return ((self.reach - 1) * self.streams_width,)

    def num_parameters(self, hidden_size: int) -> int:
        return self.num_heads * self.head_dim * (self.head_rows + self.streams_width + hidden_size)

    def can_shard(self, tp_size: int) -> bool:
        return self.num_heads % tp_size == 0

    def sharded(self, tp_size: int) -> Self:
        return replace(self, num_heads=self.num_heads // tp_size)

    def check(self) -> None:
        if self.num_taps < 2:
            raise ValueError("ple_conv_kernel_size must be at least 2")

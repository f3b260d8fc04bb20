"""Attention over whole blocks of keys and values, and what prepares its inputs."""

from dataclasses import dataclass

from torch import Tensor

from headrace_kernels.ops.common import Rows
from headrace_kernels.quantization import FP8


@dataclass(frozen=True)
class PagedKV:
    """One layer's part of the KV pool. In 8 bits, a head of a token has a float32 scale, which fits it to the codes."""

    blocks: Tensor
    """The shape is [blocks, 2, KV heads, BLOCK_TOKENS, width]. Each backend has its own order inside a head."""
    block_table: Tensor
    """The shape is [batch rows, blocks of a sequence]."""
    num_heads: int
    head_dim: int
    fp8: bool = False
    """Whether the bytes of int8 `blocks` are FP8 codes."""

    @property
    def num_kv_heads(self) -> int:
        return self.blocks.shape[2]

    @property
    def group(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def is_scaled(self) -> bool:
        return not self.blocks.is_floating_point()

    @property
    def codes(self) -> Tensor:
        return self.blocks.view(FP8) if self.fp8 else self.blocks


@dataclass(frozen=True)
class Window:
    """A token attends to at most `size` tokens: the first `sinks` of its sequence, and the latest, itself included.

    The sinks look as near as if the tokens between had never been there. For that, a query is turned back by their
    number, so no stored key changes. Blocks that hold neither kind are not read.
    """

    size: int
    sinks: int = 0
    rotation: Tensor | None = None
    """The table of cosines and sines that `RopeWrite` has."""
    chunk: int = 0
    """If this is set, the sequence is cut into chunks of so many tokens, and a token sees none before its own chunk."""

    @property
    def rotary_dim(self) -> int:
        return 0 if self.rotation is None else self.rotation.shape[1]

    @property
    def recent(self) -> int:
        return self.size - self.sinks


@dataclass(frozen=True)
class MeanSquares:
    """Finds the mean square of each token's queries and that of its keys, over all heads, times `factor`."""

    qkv: Tensor
    out: Tensor
    """The shape is [tokens, 2], in float32."""
    query_width: int
    key_width: int
    factor: float = 1.0


@dataclass(frozen=True)
class RopeWrite:
    """Normalizes and rotates the query and key heads of `qkv`, then stores keys and values in the pool."""

    qkv: Tensor
    kv: PagedKV
    rotation: Tensor | None = None
    """A float32 table [positions, rotary_dim], with the cosines and then the sines in each row."""
    head_scales: Tensor | None = None
    """The RMSNorm scales for query heads and for key heads, as [2, head_dim]."""
    eps: float = 0.0
    is_interleaved: bool = False
    """Whether RoPE pairs neighboring values. They move into two halves, in queries and keys alike, and stay so."""
    query_scales: Tensor | None = None
    """A float32 factor on the queries for each position."""
    mean_squares: Tensor | None = None
    """With this result of `MeanSquares`, a norm spans all heads, and `head_scales` has a row for each of them."""

    @property
    def rotary_dim(self) -> int:
        """How many values at the start of a head are rotated."""
        return 0 if self.rotation is None else self.rotation.shape[1]


@dataclass(frozen=True)
class NormRope:
    """Normalizes and rotates heads as `RopeWrite` does. `x` and `out` are views of the shape [rows, heads, width]."""

    x: Tensor
    out: Tensor
    scales: Tensor | None = None
    """The RMSNorm scales, as [heads, width], or as [1, width] if the heads share them."""
    eps: float = 0.0
    rotation: Tensor | None = None
    is_interleaved: bool = False
    rows: Rows = Rows.TOKENS
    """RoPE needs a row for each token."""

    @property
    def rotary_dim(self) -> int:
        return 0 if self.rotation is None else self.rotation.shape[1]


@dataclass(frozen=True)
class Attention:
    """Causal attention of the query heads in `qkv` over keys and values as the pool stores them."""

    qkv: Tensor
    out: Tensor
    kv: PagedKV
    scale: float
    window: Window | None = None
    whole: bool = False
    """If this is set, attention is not causal, and a token sees the first `Batch.lengths` positions of its row.

    A window then reaches as far ahead of a token as behind it.
    """
    bias: Tensor | None = None
    """A float32 table [heads, 2 * length - 1] by the key's position less the query's, with 0 in the middle."""
    cap: float = 0.0
    """If this is set, a score becomes `cap * tanh(score / cap)`."""
    sink_logits: Tensor | None = None
    """For each query head, a learned float32 score that joins the softmax, and has no value to add."""
    looks_ahead: bool = False
    """Whether a token also sees the next `Batch.lookahead` tokens, which must be in the same step."""

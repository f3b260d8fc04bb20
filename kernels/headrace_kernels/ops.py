"""The kernel calls that a forward pass is made of, as plain data.

A model lists these once, over fixed buffers. Each form turns the list into a program that runs for any step.
"""

import math
from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from headrace_kernels.quantisation import FP8


class Rows(IntEnum):
    """Which count of a step says how many rows a call covers. Indexes a `StepShape`."""

    TOKENS = 0
    SPANS = 1
    OUTPUTS = 2


@dataclass(frozen=True)
class Weight:
    """A matrix of `outputs` by `inputs`, laid out as the form that packed it likes."""

    data: Tensor
    outputs: int
    inputs: int
    scales: Tensor | None = None  # of 8-bit codes, as `quantise` gives them, unless they lie in `data`


@dataclass(frozen=True)
class PagedKV:
    """One layer's part of the KV pool. In 8 bits, a head of a token has a float32 scale, which fits it to the codes."""

    blocks: Tensor  # [blocks, 2, KV heads, BLOCK_TOKENS, width]; the order inside a head is the form's own
    block_table: Tensor  # [batch rows, blocks of a sequence]
    query_heads: int
    head_dim: int
    fp8: bool = False  # how to read the bytes of int8 `blocks`

    @property
    def kv_heads(self) -> int:
        return self.blocks.shape[2]

    @property
    def group(self) -> int:
        return self.query_heads // self.kv_heads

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
    rotation: Tensor | None = None  # as in `RopeWrite`

    @property
    def recent(self) -> int:
        return self.size - self.sinks


@dataclass(frozen=True)
class Embed:
    """Looks up each token's id in `table`, and adds its position's row of `position_table`."""

    table: Weight
    out: Tensor
    position_table: Weight | None = None


@dataclass(frozen=True)
class Gather:
    """Copies the rows of the tokens that get logits."""

    x: Tensor
    out: Tensor
    rows: Rows = Rows.OUTPUTS


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or LayerNorm when there is a bias."""

    x: Tensor
    out: Tensor
    scale: Tensor
    bias: Tensor | None
    eps: float
    rows: Rows = Rows.TOKENS


@dataclass(frozen=True)
class Linear:
    """`x @ weight.T + bias`, written to `out` or added to it."""

    x: Tensor
    out: Tensor
    weight: Weight
    bias: Tensor | None = None
    accumulate: bool = False
    rows: Rows = Rows.TOKENS


@dataclass(frozen=True)
class RopeWrite:
    """Normalises and rotates the query and key heads of `qkv`, then stores keys and values in the pool."""

    qkv: Tensor
    kv: PagedKV
    rotation: Tensor | None = None  # float32 [positions, head_dim]: cosines, then sines
    head_scales: Tensor | None = None  # [2, head_dim]: RMSNorm scales for query heads and for key heads
    eps: float = 0.0


@dataclass(frozen=True)
class Attention:
    """Causal attention of the query heads in `qkv` over keys and values as the pool stores them."""

    qkv: Tensor
    out: Tensor
    kv: PagedKV
    scale: float
    window: Window | None = None


# Each of these functions is `x * sigmoid(x * (a + b * x * x))` for its own (a, b), so one kernel serves all.
_GELU_SLOPE = math.sqrt(8 / math.pi)
SIGMOID_CURVES = {"silu": (1.0, 0.0), "gelu_tanh": (_GELU_SLOPE, _GELU_SLOPE * 0.044715)}


@dataclass(frozen=True)
class Activation:
    """Applies `function` to `x`. When gated, `x` is twice as wide as `out` and its second half multiplies the first."""

    x: Tensor
    out: Tensor
    function: str
    gated: bool
    rows: Rows = Rows.TOKENS


@dataclass(frozen=True)
class Sample:
    """Picks a token for each output, into `Batch.sampled`, and if kept, the row's history. Penalises `logits`."""

    logits: Tensor


Op = Embed | Gather | Norm | Linear | RopeWrite | Attention | Activation | Sample

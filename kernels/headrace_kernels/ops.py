"""The kernel calls that a forward pass is made of, as plain data.

A model lists these once, over fixed buffers. Each form turns the list into a program that runs for any step.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from headrace_kernels.quantization import FP8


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
    scales: Tensor | None = None  # of 8-bit codes, as `quantize` gives them, unless they lie in `data`


@dataclass(frozen=True)
class PagedKV:
    """One layer's part of the KV pool. In 8 bits, a head of a token has a float32 scale, which fits it to the codes."""

    blocks: Tensor  # [blocks, 2, KV heads, BLOCK_TOKENS, width]; the order inside a head is the form's own
    block_table: Tensor  # [batch rows, blocks of a sequence]
    num_heads: int
    head_dim: int
    fp8: bool = False  # how to read the bytes of int8 `blocks`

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
    rotation: Tensor | None = None  # as in `RopeWrite`

    @property
    def recent(self) -> int:
        return self.size - self.sinks


@dataclass(frozen=True)
class Embed:
    """Looks up each token's id in `table`, times `scale`, and adds its position's row of `position_table`.

    An id past the table stands for the row that `out` holds already. With `type_table`, it is instead a plain id plus
    the table's length times the token's type.
    """

    table: Weight
    out: Tensor
    position_table: Weight | None = None
    scale: float = 1.0
    type_table: Weight | None = None


@dataclass(frozen=True)
class Gather:
    """Copies the rows of the tokens that get logits."""

    x: Tensor
    out: Tensor
    rows: Rows = Rows.OUTPUTS


POOLINGS = ("cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean")
"""By sentence-transformers' names. The last weighs the n-th token by n."""


@dataclass(frozen=True)
class Pool:
    """Makes one row of each output's sequence, which must lie in the step whole."""

    x: Tensor
    out: Tensor
    mode: str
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
    accumulate: bool = False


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
class AdapterSlots:
    """Low-rank adapters on the device. A site is a `Linear` that they may change."""

    values: Tensor  # [slots, room]: site after site, as `Kernels.pack_adapter` gives them
    directory: Tensor  # int32 [slots, sites, 2]: where a site starts, and its rank, which is 0 if it is left alone
    max_rank: int


@dataclass(frozen=True)
class Adapt:
    """Adds `x @ down.T @ up.T` of each row's adapter. Each part of `out`, of `widths`, has a pair of its own."""

    x: Tensor
    out: Tensor
    slots: AdapterSlots
    site: int
    widths: tuple[int, ...]
    rows: Rows = Rows.TOKENS


@dataclass(frozen=True)
class Route:
    """Chooses each token's likeliest experts, in order and with ties by number, and counts them in `load`."""

    logits: Tensor
    chosen: Tensor  # int32 [tokens, experts of a token]
    shares: Tensor  # float32, likewise
    normalize: bool  # whether a token's shares add up to 1
    load: Tensor  # int64 [experts]; the batch's last row pads steps, and does not count


@dataclass(frozen=True)
class Experts:
    """Adds the gated MLPs that `Route` chose to `out`, by their shares. The weights come from `Kernels.stack`."""

    x: Tensor
    out: Tensor
    route: Route
    ups: Sequence[Weight]
    downs: Sequence[Weight]
    function: str
    # Room for the work, with a row for each token and choice.
    widened: Tensor
    activated: Tensor
    results: Tensor
    first: int = 0  # the expert that the weights begin with; a choice of one that they lack adds nothing
    accumulate: bool = True


@dataclass(frozen=True)
class Fetch:
    """Copies weights from host memory into a buffer that other weights use too."""

    source: Tensor
    out: Tensor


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
    whole: bool = False  # not causal: a token sees the first `Batch.lengths` of its row's table
    bias: Tensor | None = None  # float32 [heads, 2 * length - 1], by the key's position less the query's; 0 is central
    cap: float = 0.0  # if set, a score becomes `cap * tanh(score / cap)`


# Each of these functions is `x * sigmoid(x * (a + b * x * x))` for its own (a, b), so one kernel serves all.
_GELU_SLOPE = math.sqrt(8 / math.pi)
SIGMOID_CURVES = {"silu": (1.0, 0.0), "gelu_tanh": (_GELU_SLOPE, _GELU_SLOPE * 0.044715)}
ACTIVATIONS = (*SIGMOID_CURVES, "gelu", "relu", "tanh")


@dataclass(frozen=True)
class Activation:
    """Applies `function` to `x`. When gated, `x` is twice as wide as `out` and its second half multiplies the first."""

    x: Tensor
    out: Tensor
    function: str
    gated: bool
    rows: Rows = Rows.TOKENS
    limit: float = 1.0  # of tanh, which keeps its slope at 0


@dataclass(frozen=True)
class Sample:
    """Picks a token for each output, into `Batch.sampled`, and if kept, the row's history.

    Penalises `logits`, for the ids of the history that they cover.
    """

    logits: Tensor


@dataclass(frozen=True)
class Exchange:
    """A break for work with other devices. The host calls `action` with the count of rows, unless that is 0."""

    action: Callable[[int], object]
    rows: Rows = Rows.TOKENS

    def run(self, shape: Sequence[int]) -> None:
        if count := shape[self.rows]:
            self.action(count)


Op = (
    Embed
    | Gather
    | Pool
    | Norm
    | Linear
    | Adapt
    | Route
    | Experts
    | Fetch
    | RopeWrite
    | Attention
    | Activation
    | Sample
    | Exchange
)

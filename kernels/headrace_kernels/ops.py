"""The kernel calls that a forward pass is made of, as plain data.

A model lists these once, over fixed buffers. Each backend turns the list into a program that runs for any step.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from headrace_kernels.quantization import FP8


class Rows(IntEnum):
    """Says which of a step's counts is the number of rows that a call covers. It is an index into a `StepShape`."""

    TOKENS = 0
    SPANS = 1
    OUTPUTS = 2


@dataclass(frozen=True)
class Weight:
    """A matrix of `outputs` by `inputs`, in the layout of the backend that packed it."""

    data: Tensor
    outputs: int
    inputs: int
    scales: Tensor | None = None
    """The scales of 8-bit codes, as `quantize` gives them, unless the backend keeps them in `data`."""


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
"""The pooling modes, by sentence-transformers' names. `weightedmean` weighs the n-th token by n."""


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
    """Computes `x @ weight.T + bias`, and writes it to `out` or adds it there."""

    x: Tensor
    out: Tensor
    weight: Weight
    bias: Tensor | None = None
    accumulate: bool = False
    rows: Rows = Rows.TOKENS


@dataclass(frozen=True)
class AdapterSlots:
    """Low-rank adapters on the device. A site is a `Linear` that they may change."""

    values: Tensor
    """A row for each slot, which holds one site after another as `Kernels.pack_adapter` gives them."""
    directory: Tensor
    """An int32 tensor [slots, sites, 2] of where a site starts and of its rank, which is 0 for an unchanged site."""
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


SMALLEST_TOTAL_SHARE = 1e-20
"""This is added to the sum of a token's routing weights before they are divided by it, since sigmoids can all be 0."""


@dataclass(frozen=True)
class Route:
    """Chooses each token's experts of the highest scores, in order and with ties by number, and counts them."""

    logits: Tensor
    chosen: Tensor
    """The chosen experts, as int32 [tokens, top-k]."""
    shares: Tensor
    """The routing weights of those experts, as float32."""
    normalize: bool
    """Whether a token's routing weights are scaled to add up to 1."""
    load: Tensor
    """An int64 count of tokens for each expert. The batch's last row pads steps, and does not count."""
    uses_sigmoid: bool = False
    """Whether an expert's score is the sigmoid of its logit, instead of its share of the softmax."""
    bias: Tensor | None = None
    """These float32 values are added to the scores for the choice, but not to the routing weights."""
    num_groups: int = 1
    """Groups are equal runs of experts, and need a `bias`. A group's score is the sum of its two highest."""
    num_chosen_groups: int = 1
    """A token chooses its experts from so many groups, those of the highest scores."""
    factor: float = 1.0
    """The factor on the final routing weights."""


@dataclass(frozen=True)
class Experts:
    """Adds the MLPs that `Route` chose to `out`, by their shares. The weights come from `Kernels.stack`."""

    x: Tensor
    out: Tensor
    route: Route
    ups: Sequence[Weight]
    downs: Sequence[Weight]
    activation: "Activation"
    """Its buffers and `results` are room for the work, with a row for each token and choice."""
    results: Tensor
    first: int = 0
    """The index of the first expert in the weights. The choice of an expert that they lack adds nothing."""
    accumulate: bool = True
    up_biases: Tensor | None = None
    """This and `down_biases` come from `Kernels.buffer`, and have a row for each expert in the weights."""
    down_biases: Tensor | None = None
    weighs_inputs: bool = False
    """Whether a share multiplies an expert's input instead of its result. Such experts have no biases."""


@dataclass(frozen=True)
class Fetch:
    """Copies weights from host memory into a buffer that other weights use too."""

    source: Tensor
    out: Tensor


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
class Attention:
    """Causal attention of the query heads in `qkv` over keys and values as the pool stores them."""

    qkv: Tensor
    out: Tensor
    kv: PagedKV
    scale: float
    window: Window | None = None
    whole: bool = False
    """If this is set, attention is not causal, and a token sees the first `Batch.lengths` positions of its row."""
    bias: Tensor | None = None
    """A float32 table [heads, 2 * length - 1] by the key's position less the query's, with 0 in the middle."""
    cap: float = 0.0
    """If this is set, a score becomes `cap * tanh(score / cap)`."""
    sink_logits: Tensor | None = None
    """For each query head, a learned float32 score that joins the softmax, and has no value to add."""


@dataclass(frozen=True)
class Select:
    """Copies the columns of `x` that the int32 vector `columns` names, in that order."""

    x: Tensor
    out: Tensor
    columns: Tensor


@dataclass(frozen=True)
class SigmoidGate:
    """Multiplies `out` by the sigmoid of `gate`. If that is narrower, each of its values covers an equal run."""

    gate: Tensor
    out: Tensor


@dataclass(frozen=True)
class GatedNorm:
    """An RMSNorm of each group of `group_size` values, and a product with the SiLU of `gate`."""

    x: Tensor
    gate: Tensor
    out: Tensor
    scale: Tensor
    """It has a value for each column."""
    group_size: int
    eps: float
    gates_first: bool


@dataclass(frozen=True)
class CausalConv:
    """Convolves each channel over its sequence's latest tokens. `Batch` says how a step treats the state."""

    x: Tensor
    out: Tensor
    state: Tensor
    """For each batch row, the inputs of the tokens before the step, oldest first, in float32."""
    weight: Tensor
    """The shape is [taps, channels], and the last tap is the token's own."""
    bias: Tensor | None = None
    uses_silu: bool = False
    input_gate: Tensor | None = None
    """This multiplies the input, and `output_gate` the result."""
    output_gate: Tensor | None = None


@dataclass(frozen=True)
class Recurrence:
    """Linear attention with a decay: the gated delta rule if there are `betas`, and otherwise Mamba2's scan.

    Each head has a matrix S of [key_dim, value_dim]. A token's step is `softplus(steps + step_bias)` within
    `step_limits`. S first decays by `exp(step * decay_rates)`, and then gains the outer product of the key with

    - for the delta rule, `sigmoid(beta) * (value - key @ S)`. Keys and queries are scaled to length 1 beforehand, and
      queries further by `key_dim ** -0.5`.
    - for Mamba2, `step * value`. The result also gains `skip * value`.

    The result is `query @ S`. Tokens are taken one by one, so a prefill and decodes give the same sums.
    """

    queries: Tensor
    """This and `keys` may have fewer heads, each of which then serves a run of heads."""
    keys: Tensor
    values: Tensor
    steps: Tensor
    out: Tensor
    state: Tensor
    """For each batch row, the matrices of all heads in float32, in the backend's own order. See `Batch`."""
    key_dim: int
    decay_rates: Tensor
    """This, `step_bias` and `skip` have a float32 value for each head."""
    step_bias: Tensor
    betas: Tensor | None = None
    skip: Tensor | None = None
    step_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def num_heads(self) -> int:
        return self.steps.shape[1]

    @property
    def heads_per_key(self) -> int:
        return self.num_heads * self.key_dim // self.keys.shape[1]

    @property
    def value_dim(self) -> int:
        return self.values.shape[1] // self.num_heads


L2_NORM_EPS = 1e-6
"""The delta rule adds this to the squared length of a key or a query."""

# Each of these functions is `x * sigmoid(x * (a + b * x * x))` for its own (a, b), so one kernel serves all.
_GELU_SLOPE = math.sqrt(8 / math.pi)
SIGMOID_CURVES = {"silu": (1.0, 0.0), "gelu_tanh": (_GELU_SLOPE, _GELU_SLOPE * 0.044715)}
ACTIVATIONS = (*SIGMOID_CURVES, "gelu", "relu", "relu2", "tanh", "clamped_swiglu")


@dataclass(frozen=True)
class Activation:
    """Applies `function` to `x`. When gated, `x` is twice as wide as `out` and its second half multiplies the first."""

    x: Tensor
    out: Tensor
    function: str
    gated: bool
    rows: Rows = Rows.TOKENS
    limit: float = 1.0
    """The bound of `tanh`, whose slope at 0 stays 1, or that of both inputs of `clamped_swiglu`."""
    slope: float = 1.0
    """`clamped_swiglu` is gated, and gives `gate * sigmoid(slope * gate) * (up + 1)`. Its gate has no lower bound."""

    @property
    def sigmoid_curve(self) -> tuple[float, float]:
        return SIGMOID_CURVES.get(self.function, (self.slope, 0.0))


@dataclass(frozen=True)
class Sample:
    """Picks a token for each output into `Batch.sampled`, and appends it to the row's history if it is kept.

    It first applies the penalties to `logits`, in place, for the ids in the history.
    """

    logits: Tensor
    rows: Rows = Rows.OUTPUTS


@dataclass(frozen=True)
class Mask:
    """Sets the logits of the tokens that are not allowed to minus infinity. The shape's outputs count the masks."""

    logits: Tensor
    bitmask: Tensor
    """Each int32 row has the index of an output, and then a bit for each token, which is set if it is allowed."""
    rows: Rows = Rows.OUTPUTS


@dataclass(frozen=True)
class Score:
    """Carries out the tasks of `headrace_kernels.scoring`, after `Sample`. The shape's outputs count the tasks."""

    logits: Tensor
    saved_logits: Tensor
    tasks: Tensor
    records: Tensor
    """The int32 words of the records, and of the ids that tasks name."""
    rows: Rows = Rows.OUTPUTS


@dataclass(frozen=True)
class Exchange:
    """Work with other devices. The host calls `action` with the count of rows, unless that is 0."""

    action: Callable[[int], object]
    rows: Rows = Rows.TOKENS
    is_capturable: bool = False
    """Whether `action` only queues work on the device that depends on the count alone, so that a graph can hold it."""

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
    | MeanSquares
    | RopeWrite
    | Attention
    | Select
    | SigmoidGate
    | GatedNorm
    | CausalConv
    | Recurrence
    | Activation
    | Sample
    | Mask
    | Score
    | Exchange
)

"""Calls that treat each row by itself."""

import math
from dataclasses import dataclass

from torch import Tensor

from headrace_kernels.ops.adapters import SavedTables
from headrace_kernels.ops.common import Rows, Weight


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
    saved: SavedTables | None = None
    """An id that the table of its row's adapter has is looked up there instead."""
    shift: int = 0
    """How many positions past the token the id lies in its row. A draft head embeds the next token."""


@dataclass(frozen=True)
class Gather:
    """Copies the rows of the tokens that get logits, or those that the int32 vector `sources` names."""

    x: Tensor
    out: Tensor
    rows: Rows = Rows.OUTPUTS
    sources: Tensor | None = None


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
class Select:
    """Copies the columns of `x` that the int32 vector `columns` names, in that order."""

    x: Tensor
    out: Tensor
    columns: Tensor
    rows: Rows = Rows.TOKENS


@dataclass(frozen=True)
class GatedNorm:
    """An RMSNorm of each group of `group_size` values, and a product with the SiLU of `gate`."""

    x: Tensor
    gate: Tensor
    out: Tensor
    scale: Tensor
    """The norm's weight, with a value for each column."""
    group_size: int
    eps: float
    gates_first: bool
    uses_sigmoid: bool = False
    """Whether the sigmoid of `gate` takes the place of its SiLU."""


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
class Multiply:
    """Writes or adds `factor * x * gate` to `out`. The tensors are views of the shape [rows, groups, width].

    `x` and `gate` may be expanded along the groups, and `gate` along the width too. If `out` has only one group, it
    gets the sum over the groups.
    """

    x: Tensor
    out: Tensor
    gate: Tensor | None = None
    uses_sigmoid: bool = False
    """Whether the sigmoid of `gate` takes its place."""
    factor: float = 1.0
    accumulate: bool = False
    rows: Rows = Rows.TOKENS


def sigmoid_gate(gate: Tensor, out: Tensor) -> Multiply:
    """Multiplies `out` by the sigmoid of `gate`. If that is narrower, each of its values covers an equal run."""
    if gate.shape[1] == out.shape[1]:
        return Multiply(out[:, None], out[:, None], gate[:, None], uses_sigmoid=True)
    runs = out.unflatten(1, (gate.shape[1], -1))
    return Multiply(runs, runs, gate[:, :, None].expand_as(runs), uses_sigmoid=True)


SMALLEST_MATCH = 1e-6
"""`Match` takes the root of no smaller magnitude than this, unless it is 0."""


@dataclass(frozen=True)
class Match:
    """Gives the signed square root of `factor` times the dot product of each group of `x` with that of `other`."""

    x: Tensor
    """This and `other` are views of the shape [tokens, groups, width]."""
    other: Tensor
    out: Tensor
    factor: float


@dataclass(frozen=True)
class EmbedNgrams:
    """Looks up one row of `table` for each head, by a hash of the token and of those just before it.

    A head's hash is the exclusive or of each id times that head's multiplier. Its row is that hash modulo the head's
    size, plus its offset. An n-gram reaches back no further than the last `boundary_id`, which also pads it.
    """

    table: Tensor
    """A plain matrix in the backend's dtype."""
    out: Tensor
    multipliers: Tensor
    """An int64 tensor [heads, n], which starts with the token's own. A head of shorter n-grams ends with zeros."""
    sizes: Tensor
    """This and `offsets` have an int64 value for each head."""
    offsets: Tensor
    boundary_id: int

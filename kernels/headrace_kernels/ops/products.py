"""Products with weights: dense, by head, and of experts."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from headrace_kernels.ops.common import Rows, Weight
from headrace_kernels.ops.rowwise import Activation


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
class HeadLinear:
    """Multiplies each head by a matrix of its own. `x` and `out` are views of the shape [tokens, heads, width]."""

    x: Tensor
    out: Tensor
    weights: Tensor
    """These come from `Kernels.pack_heads`."""


@dataclass(frozen=True)
class Fetch:
    """Copies weights from host memory into a buffer that other weights use too."""

    source: Tensor
    out: Tensor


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
    ranks_groups_by_best: bool = False
    """Whether a group's score is only its highest."""
    factor: float = 1.0
    """The factor on the final routing weights."""
    expert_factors: Tensor | None = None
    """A further float32 factor on the routing weight of each expert."""


@dataclass(frozen=True)
class Experts:
    """Adds the MLPs that `Route` chose to `out`, by their shares. The weights come from `Kernels.stack`."""

    x: Tensor
    out: Tensor
    route: Route
    ups: Sequence[Weight]
    downs: Sequence[Weight]
    activation: Activation
    """The activation between an expert's products. Its buffers and `results` have a row for each token and choice."""
    results: Tensor
    first: int = 0
    """The index of the first expert in the weights. The choice of an expert that they lack adds nothing."""
    accumulate: bool = True
    up_biases: Tensor | None = None
    """This and `down_biases` come from `Kernels.buffer`, and have a row for each expert in the weights."""
    down_biases: Tensor | None = None
    weighs_inputs: bool = False
    """Whether a share multiplies an expert's input instead of its result. Such experts have no biases."""

"""Calls that carry a state from token to token."""

import math
from dataclasses import dataclass

from torch import Tensor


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

"""Describes the mixers that keep a state of a fixed size for each sequence, in place of keys and values.

`state_sizes` counts the float32 values of each part of that state: the convolution's inputs, and any matrices.
"""

import math
from dataclasses import dataclass, replace
from typing import Self


def _check_taps(key: str, num_taps: int) -> None:
    if num_taps < 2:
        raise ValueError(f"{key} must be at least 2")


@dataclass(frozen=True)
class ShortConvSpec:
    """LFM2's convolution, with a gate before it and a gate after it."""

    width: int
    num_taps: int
    bias: bool = False
    name: str = "conv"

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return ((self.num_taps - 1) * self.width,)

    def num_parameters(self, hidden_size: int) -> int:
        return 4 * hidden_size * self.width

    def can_shard(self, tp_size: int) -> bool:
        return self.width % tp_size == 0

    def sharded(self, tp_size: int) -> Self:
        return replace(self, width=self.width // tp_size)

    def check(self) -> None:
        _check_taps("conv_L_cache", self.num_taps)


@dataclass(frozen=True)
class GatedDeltaNetSpec:
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    num_taps: int
    is_grouped_by_head: bool = False
    """Whether the input projections are Qwen3-Next's two, whose outputs are ordered by key head."""
    has_sigmoid_gate: bool = False
    """Whether the output gate is a sigmoid instead of a SiLU."""
    name: str = "linear_attn"

    @property
    def qkv_widths(self) -> list[int]:
        return [self.num_key_heads * self.key_dim] * 2 + [self.num_value_heads * self.value_dim]

    @property
    def gate_widths(self) -> list[int]:
        """The widths of the output gate, of the betas and of the steps."""
        return [self.num_value_heads * self.value_dim, self.num_value_heads, self.num_value_heads]

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return (self.num_taps - 1) * sum(self.qkv_widths), self.num_value_heads * self.key_dim * self.value_dim

    def num_parameters(self, hidden_size: int) -> int:
        return hidden_size * (sum(self.qkv_widths) + sum(self.gate_widths) + self.qkv_widths[2])

    def can_shard(self, tp_size: int) -> bool:
        return self.num_key_heads % tp_size == 0

    def sharded(self, tp_size: int) -> Self:
        return replace(
            self, num_key_heads=self.num_key_heads // tp_size, num_value_heads=self.num_value_heads // tp_size
        )

    def check(self) -> None:
        _check_taps("linear_conv_kernel_dim", self.num_taps)
        if self.num_key_heads < 1 or self.num_value_heads % self.num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")


@dataclass(frozen=True)
class Mamba2Spec:
    name: str
    num_heads: int
    head_dim: int
    num_groups: int
    state_dim: int
    num_taps: int
    norm_eps: float
    conv_bias: bool = True
    projection_bias: bool = False
    step_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def width(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def conv_widths(self) -> list[int]:
        """The widths of x, B and C, which act as values, keys and queries."""
        return [self.width] + [self.num_groups * self.state_dim] * 2

    @property
    def input_widths(self) -> list[int]:
        """The widths of the output gate, of the convolution's input and of the steps."""
        return [self.width, sum(self.conv_widths), self.num_heads]

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return (self.num_taps - 1) * sum(self.conv_widths), self.width * self.state_dim

    def num_parameters(self, hidden_size: int) -> int:
        return hidden_size * (sum(self.input_widths) + self.width)

    def can_shard(self, tp_size: int) -> bool:
        return tp_size == 1

    def sharded(self, tp_size: int) -> Self:
        return self

    def check(self) -> None:
        _check_taps("the size of the convolution's kernel", self.num_taps)
        if self.num_groups < 1 or self.num_heads % self.num_groups:
            raise ValueError("the number of Mamba2's groups must divide that of its heads")


RecurrentSpec = ShortConvSpec | GatedDeltaNetSpec | Mamba2Spec

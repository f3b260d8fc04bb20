"""The parts of a layer, with their weights in the kernels' hands. Calling one gives its kernel calls."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from headrace_kernels import ops


@dataclass(frozen=True)
class Norm:
    scale: torch.Tensor
    bias: torch.Tensor | None
    eps: float

    def __call__(self, x: torch.Tensor, out: torch.Tensor, rows: ops.Rows, accumulate: bool = False) -> list[ops.Op]:
        return [ops.Norm(x, out, self.scale, self.bias, self.eps, rows, accumulate)]


@dataclass(frozen=True)
class Linear:
    weight: ops.Weight
    bias: torch.Tensor | None = None
    fetches: Sequence[ops.Fetch] = ()
    site: int = 0
    widths: tuple[int, ...] = ()
    """Of the parts that adapters change apart."""

    def __call__(
        self,
        x: torch.Tensor,
        out: torch.Tensor,
        rows: ops.Rows,
        slots: ops.AdapterSlots | None = None,
        accumulate: bool = False,
    ) -> list[ops.Op]:
        adapters = [ops.Adapt(x, out, slots, self.site, self.widths, rows)] if slots else []
        return [*self.fetches, ops.Linear(x, out, self.weight, self.bias, accumulate, rows), *adapters]


@dataclass(frozen=True)
class Mlp:
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Experts:
    router: Linear
    ups: Sequence[ops.Weight]
    downs: Sequence[ops.Weight]
    fetches: Sequence[ops.Fetch]
    first: int = 0


@dataclass(frozen=True)
class CrossAttention:
    norm: Norm
    queries: Linear
    keys_and_values: Linear
    out: Linear


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    head_scales: torch.Tensor | None
    attention_out: Linear
    cross: CrossAttention | None
    mlp_norm: Norm
    mlp: Mlp | Experts
    output_norms: Sequence[Norm | None]

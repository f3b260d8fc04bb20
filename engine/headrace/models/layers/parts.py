"""The parts of a module, whose weights the kernels have packed. Calling a part returns its kernel calls."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from headrace_kernels import ops


@dataclass(frozen=True)
class Norm:
    """A LayerNorm if it has a bias, and otherwise an RMSNorm."""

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
    """The copies that bring an offloaded weight to the device."""
    lora_site: int = 0
    """The index of this layer in the model's list of `LoraSite`."""
    lora_widths: tuple[int, ...] = ()
    """The output width of each fused projection, since each has LoRA matrices of its own."""

    def __call__(
        self,
        x: torch.Tensor,
        out: torch.Tensor,
        rows: ops.Rows,
        slots: ops.AdapterSlots | None = None,
        accumulate: bool = False,
    ) -> list[ops.Op]:
        calls: list[ops.Op] = [*self.fetches, ops.Linear(x, out, self.weight, self.bias, accumulate, rows)]
        if slots:
            calls.append(ops.Adapt(x, out, slots, self.lora_site, self.lora_widths, rows))
        return calls


@dataclass(frozen=True)
class HeadLinear:
    weights: torch.Tensor

    def __call__(self, x: torch.Tensor, out: torch.Tensor, slots: ops.AdapterSlots | None) -> list[ops.Op]:
        return [ops.HeadLinear(x, out, self.weights)]

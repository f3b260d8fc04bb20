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
class LatentProjection:
    """The projection that would make each head's key and value of a latent. Its two halves are applied apart."""

    transposed_keys: torch.Tensor
    values: torch.Tensor
    widths: tuple[int, int]
    """The sizes of a head's key and of its value."""
    lora_site: int

    def absorb(self, queries: torch.Tensor, out: torch.Tensor, slots: ops.AdapterSlots | None) -> list[ops.Op]:
        """Turns queries into queries for latents, and may change them in doing so."""
        product = ops.HeadLinear(queries, out, self.transposed_keys)
        if slots is None:
            return [product]
        row_width, columns, gains = self._site(slots, out, slice(0, self.widths[0]))
        adapt = ops.AdaptHeads(queries, out, slots, self.lora_site, row_width, columns, (0, 0))
        return [ops.Rescale(queries, queries, gains), product, adapt]

    def expand(self, latents: torch.Tensor, out: torch.Tensor, slots: ops.AdapterSlots | None) -> list[ops.Op]:
        """Turns each head's weighted sum of latents into that of values."""
        product = ops.HeadLinear(latents, out, self.values)
        if slots is None:
            return [product]
        row_width, columns, gains = self._site(slots, latents, slice(self.widths[0], None))
        adapt = ops.AdaptHeads(latents, out, slots, self.lora_site, row_width, (0, 0), columns)
        return [product, adapt, ops.Rescale(out, out, gains)]

    def _site(
        self, slots: ops.AdapterSlots, latents: torch.Tensor, half: slice
    ) -> tuple[int, tuple[int, int], torch.Tensor]:
        """Returns the width of an adapter's rows, the columns of one half in them, and that half's gains."""
        assert slots.extras is not None
        _, num_heads, latent_dim = latents.shape
        head_width = sum(self.widths)
        gains = slots.extras.gains.narrow(1, slots.extras.site_starts[self.lora_site], num_heads * head_width)
        columns = latent_dim + half.start, head_width
        return latent_dim + num_heads * head_width, columns, gains.unflatten(1, (num_heads, -1))[..., half]

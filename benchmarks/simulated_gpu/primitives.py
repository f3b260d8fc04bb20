"""Stand-ins for the functions of torch that only a GPU has. Each insists on what the real one requires."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional


def _mm(
    left: torch.Tensor, right: torch.Tensor, out_dtype: torch.dtype | None = None, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    product = (left.float() @ right.float()).to(out_dtype or left.dtype)
    if left.dtype != right.dtype or (out is not None and (out.dtype, out.shape) != (product.dtype, product.shape)):
        raise RuntimeError("the operands of mm do not fit")
    return product if out is None else out.copy_(product)


def _scaled_mm(
    left: torch.Tensor,
    right: torch.Tensor,
    left_scales: torch.Tensor,
    right_scales: torch.Tensor,
    *,
    out_dtype: torch.dtype,
    use_fast_accum: bool,
    out: torch.Tensor,
) -> torch.Tensor:
    has_layout = left.stride(1) == right.stride(0) == 1 and right.shape[0] % 16 == right.shape[1] % 16 == 0
    has_scales = (left_scales.shape, right_scales.shape) == ((len(left), 1), (1, right.shape[1]))
    if not (has_layout and has_scales and out.dtype == out_dtype == torch.bfloat16):
        raise RuntimeError("the operands of _scaled_mm do not fit")
    return out.copy_((left.float() * left_scales) @ (right.float() * right_scales))


def _flash_attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *, is_causal: bool, scale: float
) -> tuple[torch.Tensor]:
    if any(one.ndim != 4 or one.stride(-1) != 1 or one.itemsize != 2 for one in (queries, keys, values)):
        raise RuntimeError("the operands of flash attention do not fit")
    results = functional.scaled_dot_product_attention(
        queries.float(), keys.float(), values.float(), is_causal=is_causal, scale=scale, enable_gqa=True
    )
    return (results.to(queries.dtype),)


STAND_INS: dict[str, Callable[..., Any]] = {
    "mm": _mm,
    "_scaled_mm": _scaled_mm,
    "_scaled_dot_product_flash_attention": _flash_attention,
}

"""Rounds activations to FP8, with one scale for each row."""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl

from headrace_kernels import SMALLEST_PEAK
from headrace_kernels.cuda.launch import Workspace
from headrace_kernels.quantization import FP8, FP8_PEAK

_SMALLEST_PEAK = tl.constexpr(SMALLEST_PEAK)
_FP8_PEAK = tl.constexpr(FP8_PEAK)
_EXPONENT = tl.constexpr(0x7F800000)
_SMALLEST_NORMAL = tl.constexpr(2.0**-6)


class Rounded(NamedTuple):
    """A buffer of activations in FP8, with a scale for each row."""

    codes: torch.Tensor
    scales: torch.Tensor

    @classmethod
    def scratch_for(cls, x: torch.Tensor, workspace: Workspace) -> Self:
        codes = workspace.scratch("codes", tuple(x.shape), torch.int8).view(FP8)
        return cls(codes, workspace.scratch("scales", (len(x),), torch.float32))


@triton.jit
def fp8_scale(peak: tl.tensor) -> tl.tensor:
    """Returns the scale that maps `peak` to the largest FP8 value."""
    return tl.div_rn(tl.maximum(peak, _SMALLEST_PEAK), _FP8_PEAK)


@triton.jit
def as_fp8(unscaled: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Divides by `scale` and rounds to FP8, exactly as the reference does.

    Quotients of bfloat16 values often fall on rounding ties, so the approximate `/` would change their codes.
    The rounding is a sum that keeps three bits of fraction, since a cast that goes through float16 would round twice.
    """
    values = tl.div_rn(unscaled, scale)
    power = (values.to(tl.int32, bitcast=True) & _EXPONENT).to(tl.float32, bitcast=True)
    rounder = tl.maximum(power, _SMALLEST_NORMAL) * (1.5 * 2**20)
    return (values + rounder - rounder).to(tl.float8e4nv)


@triton.jit
def store_rounded_row(codes: tl.tensor, scale: tl.tensor, values: tl.tensor, inside: tl.tensor) -> None:
    """Stores a whole row as FP8 codes, and its scale."""
    widened = tl.where(inside, values.to(tl.float32), 0.0)
    row_scale = fp8_scale(tl.max(tl.abs(widened)))
    tl.store(scale, row_scale)
    tl.store(codes, as_fp8(widened, row_scale), inside)

"""Rounding to FP8."""

import triton
import triton.language as tl

from headrace_kernels import SMALLEST_PEAK
from headrace_kernels.quantisation import FP8_PEAK

_SMALLEST_PEAK, _FP8_PEAK = tl.constexpr(SMALLEST_PEAK), tl.constexpr(FP8_PEAK)
_EXPONENT, _SMALLEST_NORMAL = tl.constexpr(0x7F800000), tl.constexpr(2.0**-6)


@triton.jit
def fp8_step(peak: tl.tensor) -> tl.tensor:
    """The scale that maps `peak` to the largest FP8 value."""
    return tl.div_rn(tl.maximum(peak, _SMALLEST_PEAK), _FP8_PEAK)


@triton.jit
def as_fp8(unscaled: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Divides by `step` and rounds to FP8, exactly as the reference does.

    Quotients of bfloat16 values often fall on rounding ties, so the approximate `/` would change their codes.
    The rounding is a sum that keeps three bits of fraction, since the interpreter's cast drops a carry.
    """
    values = tl.div_rn(unscaled, step)
    power = (values.to(tl.int32, bitcast=True) & _EXPONENT).to(tl.float32, bitcast=True)
    rounder = tl.maximum(power, _SMALLEST_NORMAL) * (1.5 * 2**20)
    return (values + rounder - rounder).to(tl.float8e4nv)

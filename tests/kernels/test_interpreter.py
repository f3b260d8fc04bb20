"""The interpreter of the CUDA kernels rounds and divides as a GPU does."""

import pytest
import torch
import triton
import triton.language as tl

from headrace_kernels.cuda.fp8 import as_fp8, fp8_scale
from headrace_kernels.cuda.interpreter import prepare_interpreter
from headrace_kernels.quantization import FP8, to_fp8

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the interpreter does not run")

SIZE = 4096
VALUES = torch.randn(SIZE, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def prepared():
    prepare_interpreter()


@triton.jit
def square(out, x, SIZE: tl.constexpr):
    values = tl.load(x + tl.arange(0, SIZE)).to(out.dtype.element_ty)
    tl.store(out + tl.arange(0, SIZE), values * values if out.dtype.element_ty == tl.bfloat16 else values)


@triton.jit
def round_row(codes, x, EXACT: tl.constexpr, SIZE: tl.constexpr):
    values = tl.load(x + tl.arange(0, SIZE)).to(tl.float32)
    scale = fp8_scale(tl.max(tl.abs(values)))
    tl.store(codes + tl.arange(0, SIZE), as_fp8(values, scale) if EXACT else (values / scale).to(tl.float8e4nv))


def test_casts_and_bfloat16_arithmetic_round_to_nearest():
    squares = torch.empty(SIZE, dtype=torch.bfloat16)
    square[(1,)](squares, VALUES, SIZE)
    assert torch.equal(squares, VALUES.bfloat16().square())
    codes = torch.empty(SIZE, dtype=FP8)
    square[(1,)](codes, VALUES * 200, SIZE)
    assert torch.equal(codes.float(), (VALUES * 200).clamp(-448, 448).to(FP8).float())


def test_the_approximate_division_flips_fp8_codes_on_ties_and_the_kernels_own_does_not():
    num_flipped = {True: 0, False: 0}
    for peak in torch.linspace(4, 8, 33):
        row = VALUES.clamp(-4, 4).bfloat16()
        row[0] = peak
        wanted, _, _ = to_fp8(row.float())
        for is_exact in num_flipped:
            codes = torch.empty(SIZE, dtype=FP8)
            round_row[(1,)](codes, row, is_exact, SIZE)
            num_flipped[is_exact] += int((codes.float() != wanted.float()).sum())
    assert num_flipped[True] == 0 < num_flipped[False]

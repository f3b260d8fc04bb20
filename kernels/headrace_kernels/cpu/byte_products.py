"""Exact products of unsigned bytes of weights and signed bytes of inputs, and the rounding of inputs for them.

Without VNNI, a processor adds the products of two neighbors in 16 bits. With whole bytes of weights, that fits only if
the two inputs add up to at most `PAIR_LIMIT`. Scaling them for that costs less than half a bit, and takes a quarter
fewer instructions than moving the weights' signs to the inputs.
"""

import numpy as np
from llvmlite import ir
from numba import types

from headrace_kernels import SMALLEST_PEAK
from headrace_kernels.cpu.jit import FEATURES, HAS_VNNI, LANES, helper
from headrace_kernels.cpu.pointers import Pointer, primitive
from headrace_kernels.cpu.vectors import VECTOR, WORDS, lane_max, llvm, load, maximum, splat

PAIR_LIMIT = 128
HAS_BYTE_OPERATIONS = ("+avx512bw" if LANES == 16 else "+avx2") in FEATURES
ADDS_PAIRS = HAS_BYTE_OPERATIONS and not HAS_VNNI

OCTETS = ir.VectorType(ir.IntType(8), 4 * LANES)
SHORT_SUMS = ir.VectorType(ir.IntType(16), 2 * LANES)
_MULTIPLY, _WIDEN, _LOOK_UP = (
    ("x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512", "x86.avx512.pshuf.b.512")
    if LANES == 16
    else ("x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd", "x86.avx2.pshuf.b")
)


@primitive(VECTOR, VECTOR)
def _neighbors(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    return builder.shuffle_vector(values, values, WORDS([lane ^ 1 for lane in range(LANES)]))


@helper
def group_scale(x: Pointer, start: int, size: int, width: int, limits_pairs: bool) -> float:
    """Returns what a code stands for, in the group of `size` inputs from `start` on."""
    peak = splat(SMALLEST_PEAK)
    for lane in range(0, size, LANES):
        own = load(x, start + lane, width)
        peak = maximum(maximum(peak, own), splat(0) - own)
        if limits_pairs:
            pairs = own + _neighbors(own)
            peak = maximum(maximum(peak, pairs), splat(0) - pairs)
    return lane_max(peak) * np.float32(1 / 127)


@primitive(types.void, types.int64, VECTOR)
def store_codes(builder: ir.IRBuilder, address: ir.Value, codes: ir.Value) -> None:
    narrow = builder.trunc(builder.fptosi(codes, WORDS), ir.VectorType(ir.IntType(8), LANES))
    builder.store(narrow, builder.inttoptr(address, narrow.type.as_pointer()), align=1)


def multiply_pairs(builder: ir.IRBuilder, weights: ir.Value, x: ir.Value) -> ir.Value:
    return llvm(builder, _MULTIPLY, SHORT_SUMS, weights, x)


def widen_sums(builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
    """Adds the two halves of each word."""
    return llvm(builder, _WIDEN, WORDS, sums, SHORT_SUMS([1] * 2 * LANES))


def look_up(builder: ir.IRBuilder, table: list[int], indices: ir.Value) -> ir.Value:
    """Replaces each byte by its entry in a table of 16."""
    return llvm(builder, _LOOK_UP, OCTETS, OCTETS(table * (LANES // 4)), indices)


def add_quads(builder: ir.IRBuilder, weights: ir.Value, x: ir.Value, total: ir.Value) -> ir.Value:
    """Adds the four products of each word's bytes to that word of `total`."""
    if HAS_VNNI:
        # llvmlite's LLVM still takes this intrinsic's older signature, with words.
        operands = (builder.bitcast(operand, WORDS) for operand in (weights, x))
        return llvm(builder, f"x86.avx512.vpdpbusd.{32 * LANES}", WORDS, total, *operands)
    if ADDS_PAIRS:
        return builder.add(total, widen_sums(builder, multiply_pairs(builder, weights, x)))
    shorts = ir.VectorType(ir.IntType(16), 4 * LANES)
    products = builder.mul(builder.zext(weights, shorts), builder.sext(x, shorts))
    for byte in range(4):
        own = builder.shuffle_vector(products, products, WORDS(list(range(byte, 4 * LANES, 4))))
        total = builder.add(total, builder.sext(own, WORDS))
    return total

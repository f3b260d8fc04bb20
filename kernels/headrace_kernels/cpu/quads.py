"""Products of int8 weights and int8 inputs, with four multiplications to a word.

A panel's word holds one output's codes for four inputs. Two more rows follow: the outputs' scales, and their offsets. A
row of inputs holds its codes, then a scale for each group of them, then the sum of what the codes stand for. Small
models have a few huge activations, and groups keep those from costing the others their precision.
"""

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from headrace_kernels import SMALLEST_PEAK
from headrace_kernels.cpu.jit import FEATURES, HAS_VNNI, LANES, PANEL, helper
from headrace_kernels.cpu.pointers import floats, ints, primitive
from headrace_kernels.cpu.product import I64, Tile
from headrace_kernels.cpu.vectors import (
    FLOATS,
    VECTOR,
    WORDS,
    fma,
    lane_max,
    lane_sum,
    llvm,
    load,
    maximum,
    multiply_add,
    nearest,
    settled,
    splat,
)

GROUP = 32
_GROUP_ROWS = GROUP // 4
# VNNI takes one operand unsigned.
_CODE_SHIFT = 128 if HAS_VNNI else 0
_I8 = ir.IntType(8)
_I16 = ir.IntType(16)


@helper
def num_groups(inputs: int) -> int:
    return (inputs + GROUP - 1) // GROUP


def as_quads(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Packs the codes and scales that `quantize` gives into [outputs, words]."""
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % GROUP)).contiguous().view(torch.uint8) ^ _CODE_SHIFT
    ends = torch.stack([scales[0], scales[1] - _CODE_SHIFT * scales[0]], dim=1)
    return torch.cat([codes.view(torch.int32), ends.view(torch.int32)], dim=1)


@helper
def read_quad_column(out: int, panels: int, width: int, column: int) -> None:
    depth = num_groups(width) * _GROUP_ROWS
    first = panels + ((column & -PANEL) * (depth + 2) + (column & (PANEL - 1))) * 4
    output_scale = floats(first)[depth * PANEL]
    offset = floats(first)[(depth + 1) * PANEL]
    for index in range(width):
        code = ints(first)[index // 4 * PANEL] >> index % 4 * 8 & 0xFF
        floats(out)[index] = np.float32(code if HAS_VNNI else np.int8(code)) * output_scale + offset


@primitive(types.void, types.int64, VECTOR)
def store_codes(builder: ir.IRBuilder, address: ir.Value, codes: ir.Value) -> None:
    narrow = builder.trunc(builder.fptosi(codes, WORDS), ir.VectorType(_I8, LANES))
    builder.store(narrow, builder.inttoptr(address, narrow.type.as_pointer()), align=1)


@helper
def round_to_quads(out: int, values: int, width: int) -> None:
    """Rounds a row of inputs to int8. A NaN reaches the row's sum, and through it every output."""
    groups = num_groups(width)
    x = floats(values)
    total = splat(0)
    scales = floats(out + groups * GROUP)
    for group in range(groups):
        peak = splat(SMALLEST_PEAK)
        for lane in range(0, GROUP, LANES):
            own = load(x, group * GROUP + lane, width)
            peak = maximum(maximum(peak, own), splat(0) - own)
        scales[group] = scale = lane_max(peak) * np.float32(1 / 127)
        for lane in range(0, GROUP, LANES):
            codes = nearest(load(x, group * GROUP + lane, width) * splat(np.float32(1) / scale))
            store_codes(out + group * GROUP + lane, codes)
            total = fma(codes, splat(scale), total)
    scales[groups] = lane_sum(total)


def _add_quads_vnni(builder: ir.IRBuilder, weights: ir.Value, x: ir.Value, total: ir.Value) -> ir.Value:
    # llvmlite's LLVM still takes this intrinsic's older signature, with words.
    operands = (builder.bitcast(operand, WORDS) for operand in (weights, x))
    return llvm(builder, f"x86.avx512.vpdpbusd.{32 * LANES}", WORDS, total, *operands)


def _add_quads_avx2(builder: ir.IRBuilder, weights: ir.Value, x: ir.Value, total: ir.Value) -> ir.Value:
    """Moves the weights' signs to the inputs, so that no pair of products overflows 16 bits."""
    halves = ir.VectorType(_I16, 2 * LANES)
    sizes = llvm(builder, f"abs.v{4 * LANES}i8", weights.type, weights, cgutils.false_bit)
    pairs = llvm(builder, "x86.avx2.pmadd.ub.sw", halves, sizes, llvm(builder, "x86.avx2.psign.b", x.type, x, weights))
    return builder.add(total, llvm(builder, "x86.avx2.pmadd.wd", WORDS, pairs, halves([1] * 2 * LANES)))


def _add_quads_avx512(builder: ir.IRBuilder, weights: ir.Value, x: ir.Value, total: ir.Value) -> ir.Value:
    """Moves the weights' signs to the inputs by a masked subtraction, since AVX-512 has no instruction for that."""
    halves = ir.VectorType(_I16, 2 * LANES)
    zero = weights.type(None)
    sizes = llvm(builder, f"abs.v{4 * LANES}i8", weights.type, weights, cgutils.false_bit)
    signed = builder.select(builder.icmp_signed("<", weights, zero), builder.sub(zero, x), x)
    pairs = llvm(builder, "x86.avx512.pmaddubs.w.512", halves, sizes, signed)
    return builder.add(total, llvm(builder, "x86.avx512.pmaddw.d.512", WORDS, pairs, halves([1] * 2 * LANES)))


def _add_quads_anywhere(builder: ir.IRBuilder, weights: ir.Value, x: ir.Value, total: ir.Value) -> ir.Value:
    products = builder.mul(*(builder.sext(operand, ir.VectorType(_I16, 4 * LANES)) for operand in (weights, x)))
    for byte in range(4):
        own = builder.shuffle_vector(products, products, WORDS(list(range(byte, 4 * LANES, 4))))
        total = builder.add(total, builder.sext(own, WORDS))
    return total


if HAS_VNNI:
    add_quads = _add_quads_vnni
elif LANES == 16 and "+avx512bw" in FEATURES:
    add_quads = _add_quads_avx512
elif LANES == 8 and "+avx2" in FEATURES:
    add_quads = _add_quads_avx2
else:
    add_quads = _add_quads_anywhere


class QuadTile(Tile):
    """A tile whose round is one group of inputs. Its exact sums need registers of their own, so it is half as high."""

    max_rows = Tile.max_rows // 2
    round_rows = _GROUP_ROWS
    fetches_windows = True

    def _start_sums(self) -> None:
        self._clear_sums()

    def _add_round(self, index: ir.Value) -> None:
        builder = self.builder
        quads = ir.VectorType(_I8, 4 * LANES)
        exact = [[WORDS(None), WORDS(None)] for _ in self.sums]
        for place in range(_GROUP_ROWS):
            k = self._offset(I64(place), index, I64(_GROUP_ROWS))
            weights = [builder.bitcast(half, quads) for half in self._panel_row(k)]
            for row, pair in enumerate(exact):
                x = builder.bitcast(self._input(row, k), quads)
                for half, weight in enumerate(weights):
                    pair[half] = settled(builder, add_quads(builder, weight, x, pair[half]))
        for row, (pair, totals) in enumerate(zip(exact, self.sums, strict=True)):
            scale = self._input(row, builder.add(self.depth, index))
            for own, total in zip(pair, totals, strict=True):
                builder.store(multiply_add(builder, builder.sitofp(own, FLOATS), scale, builder.load(total)), total)

    def _finish_sums(self, rounds: ir.Value) -> None:
        builder = self.builder
        output_scales = self._panel_row(self.depth)
        offsets = self._panel_row(builder.add(self.depth, I64(1)))
        for row, pair in enumerate(self.sums):
            x_sum = self._input(row, builder.add(self.depth, rounds))
            for output_scale, offset, total in zip(output_scales, offsets, pair, strict=True):
                builder.store(
                    multiply_add(builder, builder.load(total), output_scale, builder.fmul(offset, x_sum)), total
                )
        self._add_bias()

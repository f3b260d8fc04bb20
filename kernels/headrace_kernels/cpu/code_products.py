"""Products of quantized weights and int8 inputs.

Each step of 16 or 32 columns is an exact sum of integers, which is then scaled. The codes count as unsigned, and the
step's sum of inputs makes up for their zero and their offset. A row of inputs holds its codes, then a scale for each
round, then the sum of what the codes stand for in each step.
"""

import itertools

import numpy as np
from llvmlite import ir

from headrace_kernels.cpu.byte_products import (
    ADDS_PAIRS,
    HAS_BYTE_OPERATIONS,
    OCTETS,
    PAIR_LIMIT,
    SHORT_SUMS,
    add_quads,
    group_scale,
    look_up,
    multiply_pairs,
    store_codes,
    widen_sums,
)
from headrace_kernels.cpu.code_panels import PLACES, CodeTile
from headrace_kernels.cpu.jit import LANES, PANEL, helper
from headrace_kernels.cpu.pointers import floats
from headrace_kernels.cpu.product import I64, emit_prefetch
from headrace_kernels.cpu.vectors import (
    FLOATS,
    WORDS,
    lane_sum,
    load,
    multiply_add,
    nearest,
    settled,
    splat,
)
from headrace_kernels.formats import Format
from headrace_kernels.formats.matrix import FP4_LEVELS, ROUND

# Twice a level of FP4 is an integer, and adding this makes it unsigned.
_FP4_ZERO = 12


def has_integer_product(format: Format) -> bool:
    return format.kind == "int" or (format.kind == "fp4" and HAS_BYTE_OPERATIONS)


def needs_limited_pairs(format: Format) -> bool:
    """Without the limit, codes of more than 5 bits would fill 16 bits with the products of one or two places."""
    return ADDS_PAIRS and format.bits > 5


def rounded_words(depth: int, step: int) -> int:
    return depth // 4 + depth // ROUND + depth // step


@helper
def round_in_steps(out: int, values: int, width: int, depth: int, step: int, limits_pairs: bool) -> None:
    """Rounds a row of inputs to int8. A NaN reaches its step's sum, and through it every output."""
    x = floats(values)
    scales = floats(out + depth)
    sums = floats(out + depth + depth // ROUND * 4)
    index = 0
    for start in range(0, depth, ROUND):
        scales[start // ROUND] = scale = group_scale(x, start, ROUND, width, limits_pairs)
        total = splat(0)
        for lane in range(0, ROUND, LANES):
            codes = nearest(load(x, start + lane, width) * splat(np.float32(1) / scale))
            store_codes(out + start + lane, codes)
            total = total + codes
            if (lane + LANES) & (step - 1) == 0:
                sums[index] = lane_sum(total) * scale
                total = splat(0)
                index += 1


class IntegerTile(CodeTile):
    """A row's integer sums take two registers. Its float sums change once in a step, so they may stay in memory."""

    max_rows = 8 if LANES == 16 else 4

    def _add_round(self, index: ir.Value) -> None:
        builder = self.builder
        step = self.format.step // 4
        rounds = builder.udiv(self.depth, I64(PLACES))
        for first in range(0, PLACES, step):
            exact = self._exact_sums(index, range(first, first + step))
            sum_index = self._offset(builder.add(rounds, I64(first // step)), index, I64(PLACES // step))
            for half in range(2):
                scales, offsets = self._line(index, first, half)
                for row, pair in enumerate(self.sums):
                    x_scale = self._input(row, builder.add(self.depth, index))
                    x_sum = self._input(row, builder.add(self.depth, sum_index))
                    scaled = builder.fmul(builder.sitofp(exact[row][half], FLOATS), scales)
                    total = multiply_add(builder, x_sum, offsets, builder.load(pair[half]))
                    builder.store(multiply_add(builder, scaled, x_scale, total), pair[half])

    def _line(self, index: ir.Value, place: int, half: int) -> tuple[ir.Value, ir.Value]:
        """Returns the scales and offsets that turn the integers of `_integers` into weights."""
        builder = self.builder
        scales, zero_points, offsets = self._terms(index, place, half)
        zero = self.format.zero
        if self.format.kind == "fp4":
            scales = builder.fmul(scales, FLOATS([0.5] * LANES))
            zero = _FP4_ZERO
        if offsets is not None and zero_points is None and not zero:
            return scales, offsets
        shifts = FLOATS([float(-zero)] * LANES)
        shifts = shifts if zero_points is None else builder.fsub(shifts, zero_points)
        return scales, builder.fmul(shifts, scales) if offsets is None else multiply_add(
            builder, shifts, scales, offsets
        )

    def _integers(self, index: ir.Value, place: int, half: int) -> ir.Value:
        builder = self.builder
        octets = builder.bitcast(self._codes(index, place, half), OCTETS)
        if self.format.kind != "fp4":
            return octets
        return look_up(builder, [int(2 * level) + _FP4_ZERO for level in FP4_LEVELS], octets)

    def _exact_sums(self, index: ir.Value, places: range) -> list[list[ir.Value]]:
        """Small codes let several places add up in 16 bits, which saves nearly half of the multiplications."""
        builder = self.builder
        largest = 2 * _FP4_ZERO if self.format.kind == "fp4" else 2**self.format.bits - 1
        largest_pair = PAIR_LIMIT if needs_limited_pairs(self.format) else 2 * 127
        in_16_bits = (2**15 - 1) // (largest_pair * largest) if ADDS_PAIRS else 0
        exact = [[WORDS(None), WORDS(None)] for _ in self.sums]
        short = [[SHORT_SUMS(None), SHORT_SUMS(None)] for _ in self.sums]
        for count, place in enumerate(places, start=1):
            weights = [self._integers(index, place, half) for half in range(2)]
            for row in range(len(self.sums)):
                x = builder.bitcast(self._input(row, self._offset(I64(place), index, I64(PLACES))), OCTETS)
                for half in range(2):
                    if in_16_bits <= 1:
                        exact[row][half] = settled(builder, add_quads(builder, weights[half], x, exact[row][half]))
                        continue
                    products = multiply_pairs(builder, weights[half], x)
                    short[row][half] = settled(builder, builder.add(short[row][half], products))
                    if count % in_16_bits == 0 or count == len(places):
                        exact[row][half] = builder.add(exact[row][half], widen_sums(builder, short[row][half]))
                        short[row][half] = SHORT_SUMS(None)
        return exact


class UnpackingTile(IntegerTile):
    """Multiplies nothing, but writes the panel to `copy` with a byte for each code, and its lines in float32."""

    max_rows = 1

    def _add_round(self, index: ir.Value) -> None:
        for place, half in itertools.product(range(PLACES), range(2)):
            vectors = [self._integers(index, place, half)]
            vectors += self._line(index, place, half) if place % (self.format.step // 4) == 0 else ()
            for part, vector in enumerate(vectors):
                target = _unpacked_at(self, self.copy, index, place, half, part)
                self.builder.store(self.builder.bitcast(vector, FLOATS), target, align=4)

    def _prefetch(self, address: ir.Value) -> None:
        pass

    def _start_sums(self) -> None:
        pass

    def _store_sums(self, finish: object) -> None:
        pass


class UnpackedTile(IntegerTile):
    """Reads what `UnpackingTile` has written, and gives exactly the sums of `IntegerTile`."""

    def _prefetch(self, address: ir.Value) -> None:
        """Three or more tiles share the fetching, so a line of each stream keeps pace."""
        emit_prefetch(self.builder, address)

    def _integers(self, index: ir.Value, place: int, half: int) -> ir.Value:
        return self.builder.bitcast(self._load(index, place, half, 0), OCTETS)

    def _line(self, index: ir.Value, place: int, half: int) -> tuple[ir.Value, ir.Value]:
        return self._load(index, place, half, 1), self._load(index, place, half, 2)

    def _load(self, index: ir.Value, place: int, half: int, part: int) -> ir.Value:
        return self.builder.load(_unpacked_at(self, self.panel, index, place, half, part), align=4)


def unpacked_round_bytes(format: Format) -> int:
    return (PLACES + 2 * ROUND // format.step) * 4 * PANEL


def _unpacked_at(tile: CodeTile, panel: ir.Value, index: ir.Value, place: int, half: int, part: int) -> ir.Value:
    """Points to a place's codes, scales or offsets, which are the parts 0 to 2. A round has its codes first."""
    row = PLACES + 2 * (4 * place // tile.format.step) + part - 1 if part else place
    start = tile._offset(panel, index, I64(unpacked_round_bytes(tile.format)))
    return tile._half(tile.builder.add(start, I64(row * 4 * PANEL)), half)

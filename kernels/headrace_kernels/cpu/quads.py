"""Products of int8 weights and int8 inputs, with four multiplications to a word.

A panel's word holds one output's codes for four inputs. Two more rows follow: the outputs' scales, and their offsets. A
row of inputs holds its codes, then a scale for each group of them, then the sum of what the codes stand for.
"""

import numpy as np
import torch
from llvmlite import ir

from headrace_kernels.cpu.byte_products import ADDS_PAIRS, OCTETS, add_quads, group_scale, store_codes
from headrace_kernels.cpu.jit import LANES, PANEL, helper
from headrace_kernels.cpu.pointers import floats, ints
from headrace_kernels.cpu.product import I64, Tile
from headrace_kernels.cpu.vectors import (
    FLOATS,
    WORDS,
    fma,
    lane_sum,
    load,
    multiply_add,
    nearest,
    settled,
    splat,
)

GROUP = 16 if ADDS_PAIRS else 32
"""The number of activations that share a scale when they are rounded to int8, so that an outlier coarsens only them.

Without VNNI, the scale must also keep the sum of two neighbors within a byte. A smaller group makes up for that.
"""
_GROUP_ROWS = GROUP // 4
# The products take the weights unsigned.
_CODE_SHIFT = 128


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
        floats(out)[index] = np.float32(code) * output_scale + offset


@helper
def round_to_quads(out: int, values: int, width: int) -> None:
    """Rounds a row of inputs to int8. A NaN reaches the row's sum, and through it every output."""
    groups = num_groups(width)
    x = floats(values)
    total = splat(0)
    scales = floats(out + groups * GROUP)
    for group in range(groups):
        scales[group] = scale = group_scale(x, group * GROUP, GROUP, width, ADDS_PAIRS)
        for lane in range(0, GROUP, LANES):
            codes = nearest(load(x, group * GROUP + lane, width) * splat(np.float32(1) / scale))
            store_codes(out + group * GROUP + lane, codes)
            total = fma(codes, splat(scale), total)
    scales[groups] = lane_sum(total)


class QuadTile(Tile):
    """A tile whose round is one group of inputs. Its exact sums need registers of their own, so it is lower."""

    max_rows = 6 if LANES == 16 else 4
    round_rows = _GROUP_ROWS
    fetches_windows = True

    def _start_sums(self) -> None:
        self._clear_sums()

    def _add_round(self, index: ir.Value) -> None:
        builder = self.builder
        exact = [[WORDS(None), WORDS(None)] for _ in self.sums]
        for place in range(_GROUP_ROWS):
            k = self._offset(I64(place), index, I64(_GROUP_ROWS))
            weights = [builder.bitcast(half, OCTETS) for half in self._panel_row(k)]
            for row, pair in enumerate(exact):
                x = builder.bitcast(self._input(row, k), OCTETS)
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

"""Reads a quantized matrix from the rows of `formats/rows.py`, and widens a tile of it in registers."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from headrace_kernels import ops
from headrace_kernels.formats import Format
from headrace_kernels.formats.rows import part_starts

_DTYPES = {torch.int8: tl.int8, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


@dataclass(frozen=True)
class TablePlace:
    start: int
    span: int
    dtype: tl.dtype


@dataclass(frozen=True)
class RowLayout:
    """A kernel takes this as a constant. The start of a plane or a table is None if the format lacks it."""

    row_bytes: int
    depth: int
    bits: int
    zero: int
    is_float: bool
    step: int
    plane_of_8: int | None = None
    plane_of_4: int | None = None
    plane_of_2: int | None = None
    plane_of_1: int | None = None
    scales: TablePlace | None = None
    block_scales: TablePlace | None = None
    zero_points: TablePlace | None = None
    offsets: TablePlace | None = None
    block_offsets: TablePlace | None = None


def layout_of(weight: ops.Weight) -> RowLayout | None:
    return _layout(weight.format, weight.depth) if weight.format else None


@functools.cache
def _layout(format: Format, depth: int) -> RowLayout:
    *starts, row_bytes = part_starts(format, depth)
    parts: dict[str, Any] = {
        f"plane_of_{width}": start for (width, _), start in zip(format.planes, starts, strict=False)
    }
    for table, start in zip(format.tables, starts[len(format.planes) :], strict=True):
        parts[table.name] = TablePlace(start, table.span, _DTYPES[table.dtype])
    return RowLayout(row_bytes, depth, format.bits, format.zero, format.kind != "int", format.step, **parts)


@triton.jit
def _add_plane(
    codes: tl.tensor,
    rows: tl.tensor,
    live_rows: tl.tensor,
    start: tl.tensor,
    PLANE: tl.constexpr,
    WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Appends a plane's bits to the codes of the wider planes."""
    if PLANE is not None:
        FIELDS: tl.constexpr = 8 // WIDTH
        places = tl.multiple_of(start // FIELDS, codes.shape[1] // FIELDS) + tl.arange(0, codes.shape[1] // FIELDS)
        packed = tl.load(rows[:, None] + PLANE + places, live_rows[:, None] & (places < LAYOUT.depth // FIELDS), 0)
        fields = packed.to(tl.int32)[:, :, None] >> tl.arange(0, FIELDS) * WIDTH & (1 << WIDTH) - 1
        codes |= tl.reshape(fields, codes.shape) << (LAYOUT.bits & -2 * WIDTH)
    return codes


@triton.jit
def _entries(rows: tl.tensor, live: tl.tensor, firsts: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """Returns the entries that cover the columns `firsts`, in the shape [rows, steps, 1]."""
    table = (rows + TABLE.start).to(tl.pointer_type(TABLE.dtype))
    return tl.load(table[:, None] + firsts // TABLE.span, live, 0).to(tl.float32)[:, :, None]


@triton.jit
def _levels(codes: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """A small float's bits move to their places in a float16, which needs no support for FP8 or FP4 in the GPU."""
    if LAYOUT.is_float:
        EXPONENT_BITS: tl.constexpr = LAYOUT.bits // 2
        as_half = codes << 32 - LAYOUT.bits >> 21 - EXPONENT_BITS & (0x8000 | (1 << 10 + EXPONENT_BITS) - 1)
        levels = as_half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * (1 << 16 - (1 << EXPONENT_BITS - 1))
    else:
        # A code becomes the fraction of 2 to the 23rd, since a GPU adds faster than it converts.
        levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + LAYOUT.zero)
    return levels


@triton.jit
def load_weights(
    data: tl.tensor,
    outputs: tl.tensor,
    live_outputs: tl.tensor,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Returns float32 [outputs, DEPTH], from the column `start` on. Weights outside the matrix are zeros."""
    STEPS: tl.constexpr = DEPTH // LAYOUT.step
    rows = data + outputs * LAYOUT.row_bytes
    codes = tl.zeros([outputs.shape[0], DEPTH], tl.int32)
    codes = _add_plane(codes, rows, live_outputs, start, LAYOUT.plane_of_8, 8, LAYOUT)
    codes = _add_plane(codes, rows, live_outputs, start, LAYOUT.plane_of_4, 4, LAYOUT)
    codes = _add_plane(codes, rows, live_outputs, start, LAYOUT.plane_of_2, 2, LAYOUT)
    codes = _add_plane(codes, rows, live_outputs, start, LAYOUT.plane_of_1, 1, LAYOUT)
    weights = tl.reshape(_levels(codes, LAYOUT), [outputs.shape[0], STEPS, LAYOUT.step])

    firsts = start + tl.arange(0, STEPS) * LAYOUT.step
    live = live_outputs[:, None] & (firsts < LAYOUT.depth)
    if LAYOUT.zero_points is not None:
        weights -= _entries(rows, live, firsts, tl.constexpr(LAYOUT.zero_points))
    scales = _entries(rows, live, firsts, tl.constexpr(LAYOUT.scales))
    if LAYOUT.block_scales is not None:
        scales *= _entries(rows, live, firsts, tl.constexpr(LAYOUT.block_scales))
    weights *= scales
    if LAYOUT.offsets is not None:
        offsets = _entries(rows, live, firsts, tl.constexpr(LAYOUT.offsets))
        if LAYOUT.block_offsets is not None:
            offsets *= _entries(rows, live, firsts, tl.constexpr(LAYOUT.block_offsets))
        weights += offsets
    return tl.reshape(weights, [outputs.shape[0], DEPTH])


@triton.jit
def load_inputs(
    x_rows: tl.tensor,
    live_rows: tl.tensor,
    input_order: tl.tensor,
    columns: tl.tensor,
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Returns the inputs that these columns multiply, in the shape [rows, columns]."""
    if input_order is None:
        inputs = tl.load(x_rows[:, None] + columns, live_rows[:, None] & (columns < INPUTS), 0.0)
    else:
        sources = tl.load(input_order + columns, columns < LAYOUT.depth, -1)
        inputs = tl.load(x_rows[:, None] + sources, live_rows[:, None] & (sources >= 0), 0.0)
    return inputs

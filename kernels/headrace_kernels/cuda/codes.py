"""Reads a quantized matrix from the rows of `formats/rows.py`, and widens a tile of it in registers.

A round is 32 consecutive columns of a row. The tensors here have the shape [outputs, rounds], and tuples hold a round's
words or columns. So a thread has whole rounds, shifts by constants, and reads a table's entry once for many weights.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from headrace_kernels import ops
from headrace_kernels.formats import Format
from headrace_kernels.formats.matrix import ROUND
from headrace_kernels.formats.rows import part_starts

ROUND_COLUMNS = tl.constexpr(ROUND)
SHRUNK = tl.constexpr(2.0**-48)
"""Weights come out so much too small, which keeps every factor on the way within the range of float32."""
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
    widest_plane: int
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
    is_float = format.kind != "int"
    return RowLayout(row_bytes, depth, format.bits, format.zero, is_float, format.step, format.planes[0][0], **parts)


@triton.constexpr_function
def _log2(count: int) -> int:
    return int(count).bit_length() - 1


@triton.jit
def unstack(values: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Splits [rows, runs * COUNT] into the first value of each run, the second, and so on."""
    parts: tl.tuple = (values,)
    for _ in tl.static_range(_log2(COUNT)):
        evens: tl.tuple = ()
        odds: tl.tuple = ()
        for index in tl.static_range(len(parts)):
            even, odd = tl.split(tl.reshape(parts[index], [values.shape[0], parts[index].shape[1] // 2, 2]))
            evens += (even,)
            odds += (odd,)
        parts = evens + odds
    return parts


@triton.jit
def _stack(parts: tl.tuple) -> tl.tensor:
    """Undoes `unstack` for the columns of a round."""
    for _ in tl.static_range(_log2(ROUND_COLUMNS)):
        joined: tl.tuple = ()
        for index in tl.static_range(len(parts) // 2):
            joined += (tl.interleave(parts[index], parts[index + len(parts) // 2]),)
        parts = joined
    return parts[0]


@triton.jit
def _load_plane(
    rows: tl.tensor,
    live_rows: tl.tensor,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    PLANE: tl.constexpr,
    WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns the words of a plane, of which a round has as many as a field has bits."""
    words: tl.tuple = ()
    if PLANE is not None:
        COUNT: tl.constexpr = DEPTH // ROUND_COLUMNS * WIDTH
        places = tl.multiple_of(start // ROUND_COLUMNS * WIDTH, COUNT) + tl.arange(0, COUNT)
        plane = (rows + PLANE).to(tl.pointer_type(tl.int32))
        inside = places < LAYOUT.depth // ROUND_COLUMNS * WIDTH
        words = unstack(tl.load(plane[:, None] + places, live_rows[:, None] & inside, 0), WIDTH)
    return words


@triton.jit
def load_words(
    rows: tl.tensor, live_rows: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns the words of all planes, the widest first, for the rounds from the column `start` on."""
    words = _load_plane(rows, live_rows, start, DEPTH, LAYOUT.plane_of_8, 8, LAYOUT)
    words += _load_plane(rows, live_rows, start, DEPTH, LAYOUT.plane_of_4, 4, LAYOUT)
    words += _load_plane(rows, live_rows, start, DEPTH, LAYOUT.plane_of_2, 2, LAYOUT)
    return words + _load_plane(rows, live_rows, start, DEPTH, LAYOUT.plane_of_1, 1, LAYOUT)


@triton.jit
def _add_field(
    bits: tl.tensor,
    words: tl.tuple,
    COLUMN: tl.constexpr,
    WIDTH: tl.constexpr,
    PLACE: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Adds a plane's part of a column's code, whose lowest bit goes to `PLACE`."""
    WIDER: tl.constexpr = LAYOUT.bits & -2 * WIDTH  # This counts both the bits and the words of the wider planes.
    SHIFT: tl.constexpr = COLUMN * WIDTH % 32 - PLACE - WIDER
    word = words[WIDER + COLUMN * WIDTH // 32]
    if SHIFT > 0:
        word >>= SHIFT
    elif SHIFT < 0:
        word <<= -SHIFT
    return bits | word & ((1 << WIDTH) - 1 << PLACE + WIDER)


@triton.jit
def level_of(words: tl.tuple, COLUMN: tl.constexpr, LAYOUT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns two factors, whose product is `SHRUNK` times the level of a round's column. The second is a constant.

    The first is the code's own bits, read as a tiny float32. That takes no conversion, and no support for FP8 or FP4.
    """
    if LAYOUT.is_float:
        EXPONENT_BITS: tl.constexpr = LAYOUT.bits // 2
        MAGNITUDE: tl.constexpr = (1 << LAYOUT.bits - 1) - 1 << 24 + EXPONENT_BITS - LAYOUT.bits
        unit = tl.full([], SHRUNK * 2.0 ** (128 - (1 << EXPONENT_BITS - 1)), tl.float32)
        leading = words[COLUMN * LAYOUT.bits // 32] << 32 - LAYOUT.bits - COLUMN * LAYOUT.bits % 32
        bits = leading >> 8 - EXPONENT_BITS & MAGNITUDE - 2**31
    else:
        # The code stays where it is in its half of a word. The lowest bit of a float32 is worth 2 to the -149th.
        PLACE: tl.constexpr = COLUMN * LAYOUT.widest_plane % 16
        unit = tl.full([], SHRUNK * 2.0 ** (149 - PLACE), tl.float32)
        bits = tl.zeros_like(words[0])
        for plane in tl.static_range(4):
            if LAYOUT.bits >> plane & 1:
                bits = _add_field(bits, words, COLUMN, 1 << plane, PLACE, LAYOUT)
    return bits.to(tl.float32, bitcast=True), unit


@triton.jit
def _entries(rows: tl.tensor, live: tl.tensor, columns: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """The load is flat, so that the compiler gives an entry to the thread that has its round."""
    entries = (rows + TABLE.value.start).to(tl.pointer_type(TABLE.value.dtype))[:, None] + columns // TABLE.value.span
    flat = tl.load(tl.reshape(entries, [live.numel]), tl.reshape(live, [live.numel]), 0)
    return tl.reshape(flat, live.shape).to(tl.float32)


@triton.jit
def load_tables(
    rows: tl.tensor, live_rows: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the scales and offsets of the column `start`, and of the same column in each later round.

    A weight is its level times the scale, plus the offset. Both are zero outside the matrix.
    """
    columns = start + tl.arange(0, DEPTH // ROUND_COLUMNS) * ROUND_COLUMNS
    live = live_rows[:, None] & (columns < LAYOUT.depth)
    scales = _entries(rows, live, columns, tl.constexpr(LAYOUT.scales))
    if LAYOUT.block_scales is not None:
        scales *= _entries(rows, live, columns, tl.constexpr(LAYOUT.block_scales))
    offsets = tl.zeros_like(scales)
    if LAYOUT.offsets is not None:
        offsets = _entries(rows, live, columns, tl.constexpr(LAYOUT.offsets))
    if LAYOUT.block_offsets is not None:
        offsets *= _entries(rows, live, columns, tl.constexpr(LAYOUT.block_offsets))
    if LAYOUT.zero_points is not None:
        offsets -= scales * _entries(rows, live, columns, tl.constexpr(LAYOUT.zero_points))
    if LAYOUT.zero:
        offsets -= scales * LAYOUT.zero
    return scales, offsets


@triton.jit
def load_weights(
    data: tl.tensor,
    outputs: tl.tensor,
    live_outputs: tl.tensor,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Returns `SHRUNK` times the weights from the column `start` on, as float32 [outputs, DEPTH] padded with zeros."""
    rows = data + outputs * LAYOUT.row_bytes
    words = load_words(rows, live_outputs, start, DEPTH, LAYOUT)
    STEP: tl.constexpr = LAYOUT.step
    weights: tl.tuple = ()
    for first in tl.static_range(0, ROUND_COLUMNS, STEP):
        scales, offsets = load_tables(rows, live_outputs, start + first, DEPTH, LAYOUT)
        for column in tl.static_range(first, first + STEP):
            level, unit = level_of(words, column, LAYOUT)
            weights += (level * (scales * unit) + offsets * SHRUNK,)
    return _stack(weights)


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

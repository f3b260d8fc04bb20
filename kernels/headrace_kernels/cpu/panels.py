"""The layout that weights, keys and values share.

A panel is a matrix of `depth` rows by `PANEL` columns, row after row. In bfloat16, a 32-bit word holds columns
`i` and `i + LANES`, so a shift and a mask widen one load into two vectors. In pairs, a word holds one column's
bfloat16 values from two rows, which one instruction multiplies and adds.
"""

import numpy as np
import torch
from llvmlite import ir
from numba import types

from headrace_kernels.cpu.jit import LANES, PANEL, helper
from headrace_kernels.cpu.pointers import floats, octets, primitive, shorts
from headrace_kernels.cpu.vectors import FLOATS, I32, WORDS

FLOAT32, BFLOAT16, FLOAT16, PAIRS, INT8, QUADS, COMPACT = range(7)
ROUNDING_COMPACT = torch.uint16
"""Marks compact panels whose product may round its inputs."""
STORAGE = {
    torch.float32: FLOAT32,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.int32: PAIRS,
    torch.int8: INT8,
    torch.uint32: QUADS,
    torch.int16: COMPACT,
    ROUNDING_COMPACT: COMPACT,
}

_I16 = ir.IntType(16)
HALVES = ir.VectorType(ir.HalfType(), LANES)
BYTES = ir.VectorType(ir.IntType(8), LANES)


def padded(width: int) -> int:
    return -(-width // PANEL) * PANEL


def as_pairs(matrix: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(matrix, (0, matrix.shape[1] % 2)).contiguous().view(torch.int32)


def as_panels(matrix: torch.Tensor) -> torch.Tensor:
    """Turns [outputs, inputs] into [panels, inputs, PANEL]."""
    outputs, inputs = matrix.shape
    if outputs % PANEL:
        matrix = torch.cat([matrix, matrix.new_zeros(padded(outputs) - outputs, inputs)])
    halves = matrix.unflatten(0, (-1, 2, LANES))
    ordered = halves.permute(0, 3, 2, 1) if matrix.dtype == torch.bfloat16 else halves.permute(0, 3, 1, 2)
    return ordered.flatten(2).contiguous()


def row_bytes(storage: int) -> int:
    return PANEL * {FLOAT32: 4, PAIRS: 4, QUADS: 4, INT8: 1}.get(storage, 2)


def widen_bfloat16(builder: ir.IRBuilder, words: ir.Value) -> list[ir.Value]:
    halves = builder.shl(words, WORDS([16] * LANES)), builder.and_(words, WORDS([-0x10000] * LANES))
    return [builder.bitcast(half, FLOATS) for half in halves]


def emit_row_load(builder: ir.IRBuilder, address: ir.Value, storage: int) -> list[ir.Value]:
    """Reads one row of a panel as two vectors."""
    stored = {BFLOAT16: WORDS, FLOAT16: HALVES, INT8: BYTES}.get(storage, FLOATS)
    pointer = builder.inttoptr(address, stored.as_pointer())
    if storage == BFLOAT16:
        return widen_bfloat16(builder, builder.load(pointer, align=4))
    loaded = [builder.load(builder.gep(pointer, [I32(half)]), align=1) for half in range(2)]
    if storage == INT8:
        return [builder.sitofp(half, FLOATS) for half in loaded]
    return [builder.fpext(half, FLOATS) for half in loaded] if storage == FLOAT16 else loaded


@primitive(types.float32, types.uint16)
def from_bfloat16(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(builder.zext(bits, I32), I32(16)), ir.FloatType())


@primitive(types.uint16, types.float32)
def _to_bfloat16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    bits = builder.bitcast(value, I32)
    to_even = builder.add(I32(0x7FFF), builder.and_(builder.lshr(bits, I32(16)), I32(1)))
    rounded = builder.trunc(builder.lshr(builder.add(bits, to_even), I32(16)), _I16)
    return builder.select(builder.fcmp_unordered("uno", value, value), _I16(0x7FC0), rounded)


@primitive(types.float32, types.uint16)
def from_float16(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return builder.fpext(builder.bitcast(bits, ir.HalfType()), ir.FloatType())


@primitive(types.uint16, types.float32)
def _to_float16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return builder.bitcast(builder.fptrunc(value, ir.HalfType()), _I16)


@helper
def _element(storage: int, depth: int, row: int, column: int) -> int:
    lane = column & (PANEL - 1)
    if storage == BFLOAT16:
        lane = (lane & (LANES - 1)) * 2 + (lane >= LANES)
    return (column & -PANEL) * depth + row * PANEL + lane


@helper
def read_column(out: int, panels: int, storage: int, depth: int, column: int, accumulate: bool) -> None:
    """Widens one column of consecutive panels into `depth` floats."""
    first = _element(storage, (depth + 1) // 2 if storage == PAIRS else depth, 0, column)
    result = floats(out)
    for row in range(depth):
        index = first + row * PANEL
        if storage == FLOAT32:
            value = floats(panels)[index]
        elif storage == BFLOAT16:
            value = from_bfloat16(shorts(panels)[index])
        elif storage == PAIRS:
            value = from_bfloat16(shorts(panels)[(first + row // 2 * PANEL) * 2 + row % 2])
        else:
            value = from_float16(shorts(panels)[index])
        result[row] = result[row] + value if accumulate else value


@helper
def write_value(panels: int, storage: int, index: int, value: float) -> None:
    if storage == FLOAT32:
        floats(panels)[index] = value
    elif storage == BFLOAT16:
        shorts(panels)[index] = _to_bfloat16(value)
    elif storage == INT8:
        octets(panels)[index] = np.int8(np.floor(value + np.float32(0.5)))
    else:
        shorts(panels)[index] = _to_float16(value)


@helper
def round_to_pairs(out: int, values: int, width: int) -> None:
    for column in range(width):
        shorts(out)[column] = _to_bfloat16(floats(values)[column])


@helper
def write_column(panels: int, storage: int, depth: int, column: int, values: int) -> None:
    first = _element(storage, depth, 0, column)
    for row in range(depth):
        write_value(panels, storage, first + row * PANEL, floats(values)[row])


@helper
def write_row(panels: int, storage: int, depth: int, row: int, values: int, width: int) -> None:
    for column in range(width):
        write_value(panels, storage, _element(storage, depth, row, column), floats(values)[column])

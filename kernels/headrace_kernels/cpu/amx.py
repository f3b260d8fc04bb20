"""The instructions of Intel's matrix unit, AMX. Each of its eight registers holds up to 16 rows of 64 bytes.

Registers 0 to 3 hold the sums of up to 32 rows by a panel's columns, 4 and 5 those rows' inputs, and 6 and 7 the
weights. Inputs and weights are pairs. A row's sums depend on no other row.
"""

from collections.abc import Iterator

import torch
from llvmlite import ir
from numba import types

from headrace_kernels.cpu.pointers import primitive
from headrace_kernels.cpu.product import I64
from headrace_kernels.cpu.vectors import llvm

MAX_ROWS = 32
STEP_PAIRS = 16
"""The depth that one `add_step` covers."""
ROW_BYTES = 128
"""The bytes in a row of a panel of pairs, and in a row of its sums."""

_HALF = 16
_REGISTER_ROW_BYTES = 64
_INPUTS = 4
_WEIGHTS = 6
_I8 = ir.IntType(8)


def _shape(rows: int) -> list[int]:
    """Builds a tile configuration: a palette number, then 16 widths of two bytes each from byte 16, then 16 heights."""
    upper = min(rows, _HALF)
    lower = max(rows - _HALF, 0)
    heights = [upper, upper, lower, lower, upper, lower, STEP_PAIRS, STEP_PAIRS, *[0] * 8]
    return [1, *[0] * 15, *(byte for height in heights for byte in (_REGISTER_ROW_BYTES * bool(height), 0)), *heights]


SHAPES = torch.tensor([_shape(rows) for rows in range(MAX_ROWS + 1)], dtype=torch.uint8)
"""The tile configuration that `configure` takes, for each number of rows."""


def _emit(builder: ir.IRBuilder, name: str, *registers: int) -> None:
    llvm(builder, f"x86.{name}", ir.VoidType(), *map(_I8, registers))


def _move(builder: ir.IRBuilder, name: str, register: int, base: ir.Value, offset: ir.Value, stride: ir.Value) -> None:
    pointer = builder.inttoptr(builder.add(base, offset), _I8.as_pointer())
    llvm(builder, f"x86.{name}", ir.VoidType(), _I8(register), pointer, stride)


def _halves(builder: ir.IRBuilder, rows: ir.Value) -> Iterator[int]:
    """The lower half's instructions are skipped where it has no rows, since they would fault."""
    yield 0
    with builder.if_then(builder.icmp_signed(">", rows, I64(_HALF))):
        yield 1


@primitive(types.void, types.int64)
def configure(builder: ir.IRBuilder, shape: ir.Value) -> None:
    llvm(builder, "x86.ldtilecfg", ir.VoidType(), builder.inttoptr(shape, _I8.as_pointer()))


@primitive(types.void, types.int64)
def clear_sums(builder: ir.IRBuilder, rows: ir.Value) -> None:
    for half in _halves(builder, rows):
        for side in range(2):
            _emit(builder, "tilezero", 2 * half + side)


@primitive(types.void, types.int64, types.int64, types.int64, types.int64)
def add_step(builder: ir.IRBuilder, rows: ir.Value, x: ir.Value, x_stride: ir.Value, weights: ir.Value) -> None:
    """Each load comes just before its use. The inputs stream past, so that the weights stay in the L1 cache."""
    for half in _halves(builder, rows):
        _move(builder, "tileloaddt164", _INPUTS + half, x, builder.mul(x_stride, I64(half * _HALF)), x_stride)
        for side in range(2):
            if half == 0:
                _move(builder, "tileloadd64", _WEIGHTS + side, weights, I64(side * _REGISTER_ROW_BYTES), I64(ROW_BYTES))
            _emit(builder, "tdpbf16ps", 2 * half + side, _INPUTS + half, _WEIGHTS + side)


@primitive(types.void, types.int64, types.int64)
def store_sums(builder: ir.IRBuilder, rows: ir.Value, sums: ir.Value) -> None:
    for half in _halves(builder, rows):
        for side in range(2):
            offset = I64(half * _HALF * ROW_BYTES + side * _REGISTER_ROW_BYTES)
            _move(builder, "tilestored64", 2 * half + side, sums, offset, I64(ROW_BYTES))

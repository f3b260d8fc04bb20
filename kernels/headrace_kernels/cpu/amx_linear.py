"""Products of bfloat16 inputs and compact weights on AMX.

A task unpacks its panel to pairs while its first rows use it. One row takes this path too, though the vector kernel
would be a little faster, since the batch must not change a result.
"""

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from headrace_kernels import ops
from headrace_kernels.cpu import amx
from headrace_kernels.cpu.amx import MAX_ROWS, ROW_BYTES, STEP_PAIRS
from headrace_kernels.cpu.calls import Argument, Call, record_call
from headrace_kernels.cpu.compact import ROUND_ROWS, emit_round_load, first_round
from headrace_kernels.cpu.jit import HAS_AMX, L2_BYTES, LANES, PANEL, helper
from headrace_kernels.cpu.panels import ROUNDING_COMPACT, padded
from headrace_kernels.cpu.pointers import Record, floats, longs, primitive, row_address
from headrace_kernels.cpu.product import CACHE_LINE, STREAMS, prefetch
from headrace_kernels.cpu.vectors import I32, WORDS, load, store

_ROUND_PAIRS = ROUND_ROWS // 2
_STEP_ROUNDS = STEP_PAIRS // _ROUND_PAIRS
_SUMS_BYTES = MAX_ROWS * ROW_BYTES


@primitive(types.int64, types.int64, types.int64, types.int64, types.int64)
def _unpack_round(builder: ir.IRBuilder, out: ir.Value, panel: ir.Value, index: ir.Value, stored: ir.Value) -> ir.Value:
    """Unpacks one round of a compact panel into pairs, and returns the next round's address."""
    cursor = cgutils.alloca_once_value(builder, stored)
    rows = emit_round_load(builder, panel, index, cursor)
    target = builder.inttoptr(out, WORDS.as_pointer())
    shift, low, high = (WORDS([value] * LANES) for value in (16, 0xFFFF, -0x10000))
    for place in range(0, ROUND_ROWS, 2):
        even, odd = rows[place : place + 2]
        left = builder.or_(builder.and_(even, low), builder.shl(odd, shift))
        right = builder.or_(builder.lshr(even, shift), builder.and_(odd, high))
        for side, pairs in enumerate((left, right)):
            builder.store(pairs, builder.gep(target, [I32(place + side)]))
    return builder.load(cursor)


@helper
def _fetch(address: int, stream_bytes: int) -> None:
    for stream in range(STREAMS):
        prefetch(address + stream * stream_bytes)


@helper
def _unpack_step(pairs: int, panel: int, step: int, stored: int, ahead: int, stream_bytes: int, pace: int) -> int:
    for index in range(step * _STEP_ROUNDS, (step + 1) * _STEP_ROUNDS):
        _fetch(ahead + index * pace, stream_bytes)
        stored = _unpack_round(pairs + index * _ROUND_PAIRS * ROW_BYTES, panel, index, stored)
    return stored


@helper
def _finish(args: Record, first: int, end: int, offset: int, sums: int) -> None:
    for row in range(first, end):
        out = floats(row_address(args.out, row) + offset)
        own = floats(sums + (row - first) * ROW_BYTES)
        for lane in range(0, PANEL, LANES):
            total = load(own, lane, PANEL)
            if args.bias:
                total = total + load(floats(args.bias + offset), lane, PANEL)
            if args.accumulate:
                total = total + load(out, lane, PANEL)
            store(out, lane, PANEL, total)


def _linear(args: Record, first: int, end: int, panel: int, scratch: int) -> None:
    """Unpacking runs a step ahead. The outputs are fetched meanwhile, and the next panel at an even `pace` a round."""
    own = args.panels + longs(args.panels)[panel]
    ahead = args.panels + longs(args.panels)[panel + 1]
    pairs = scratch + _SUMS_BYTES
    steps = args.depth // STEP_PAIRS
    offset = panel * ROW_BYTES
    stream_bytes = (ahead - own) // STREAMS
    rounds = steps * _STEP_ROUNDS
    pace = stream_bytes // ((end - first + MAX_ROWS - 1) // MAX_ROWS * rounds) + 1
    fetched = due = pace * rounds
    stored = _unpack_step(pairs, own, np.int64(0), first_round(own, 2 * args.depth), ahead, stream_bytes, pace)
    for row in range(first, end, MAX_ROWS):
        rows = min(MAX_ROWS, end - row)
        x = row_address(args.x, row)
        # Each task configures the tiles anew, since torch may use this thread's registers too.
        if row == first or rows < MAX_ROWS:
            amx.configure(row_address(args.shapes, rows))
        amx.clear_sums(rows)
        for step in range(steps):
            if row > first:
                due = min(due + pace * _STEP_ROUNDS, stream_bytes)
                while fetched < due:
                    _fetch(ahead + fetched, stream_bytes)
                    fetched += CACHE_LINE
            elif step + 1 < steps:
                stored = _unpack_step(pairs, own, step + 1, stored, ahead, stream_bytes, pace)
            for line in range(4 * step, min(4 * step + 4, 2 * rows)):
                prefetch(row_address(args.out, row + line // 2) + offset + line % 2 * CACHE_LINE)
            amx.add_step(rows, x + step * STEP_PAIRS * 4, args.x[1], pairs + step * STEP_PAIRS * ROW_BYTES)
        amx.store_sums(rows, scratch)
        _finish(args, row, row + rows, offset, scratch)


def takes(weight: ops.Weight) -> bool:
    return HAS_AMX and weight.data.dtype == ROUNDING_COMPACT and weight.inputs % (2 * STEP_PAIRS) == 0


def record_product(op: ops.Linear, pairs: torch.Tensor) -> Call:
    """Records a product on AMX. `pairs` holds the rounded inputs."""
    depth = op.weight.inputs // 2
    arguments: dict[str, Argument] = {
        "x": pairs,
        "out": op.out,
        "panels": op.weight.data,
        "depth": depth,
        "bias": op.bias,
        "accumulate": op.accumulate,
        "shapes": amx.SHAPES,
    }
    # The inputs of so many rows stay in the L2 cache.
    rows = MAX_ROWS * max(2, L2_BYTES // 2 // (4 * depth * MAX_ROWS))
    columns = padded(op.weight.outputs) // PANEL
    return record_call(_linear, arguments, op.rows, rows, columns, _SUMS_BYTES + depth * ROW_BYTES)

"""Low-rank adapters. A task is one slot for a block of rows, and multiplies all of that slot's rows in tiles."""

import numpy as np

from headrace_kernels import ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.calls import Argument, Call, record_call
from headrace_kernels.cpu.jit import PANEL, TILE_ROWS, helper
from headrace_kernels.cpu.panels import STORAGE, padded, row_bytes
from headrace_kernels.cpu.pointers import Pointer, Record, call, ints, row_address
from headrace_kernels.cpu.product import ADD, REPLACE, Tile, product_for
from headrace_kernels.cpu.rowwise import add_into, scale_into

_TASK_ROWS = 8 * TILE_ROWS
_MEMBERS_BYTES = 64
_SUMS_STRIDE = 4 * PANEL
# A panel of `up` is too short to hide the wait for the next one, so memory is fetched this far ahead.
_AHEAD_BYTES = 4096
_MAX_PARTS = 3


@helper
def _adapt_tile(args: Record, members: Pointer, count: int, weights: int, rank: int, scratch: int) -> None:
    one = np.float32(1)
    sums = scratch + _MEMBERS_BYTES
    lows = sums + TILE_ROWS * _SUMS_STRIDE
    is_run = members[count - 1] - members[0] == count - 1
    x = row_address(args.x, members[0])
    x_stride = args.x[1]
    if not is_run:
        x = lows + TILE_ROWS * args.low_stride
        for index in range(count):
            scale_into(x + index * x_stride, row_address(args.x, members[index]), args.inputs, one)

    for column in range(0, args.parts * rank, PANEL):
        following = weights + args.inputs * args.panel_row_bytes
        low = lows + column * 4
        call(args.product, (low, args.low_stride, x, x_stride, count, weights, args.inputs, 0, REPLACE, following, 0))
        weights = following

    start = 0
    for part in range(args.parts):
        width = args.widths[part]
        low = lows + part * rank * 4
        for column in range(0, width, PANEL):
            in_place = is_run and column + PANEL <= width
            offset = (start + column) * 4
            out, stride = (
                (row_address(args.out, members[0]) + offset, args.out[1]) if in_place else (sums, _SUMS_STRIDE)
            )
            mode = ADD if in_place else REPLACE
            ahead = weights + _AHEAD_BYTES
            call(args.product, (out, stride, low, args.low_stride, count, weights, rank, 0, mode, ahead, 0))
            for index in range(0 if in_place else count):
                target = row_address(args.out, members[index]) + offset
                add_into(target, sums + index * _SUMS_STRIDE, min(PANEL, width - column), one)
            weights += rank * args.panel_row_bytes
        start += width


def _adapt(args: Record, first: int, end: int, slot: int, scratch: int) -> None:
    entry = ints(row_address(args.directory, slot))
    members = ints(scratch)
    count = 0
    weights = row_address(args.values, slot) + entry[0] * args.itemsize
    rank = np.int64(entry[1])
    for row in range(first, end if rank else first):
        token = ints(args.output_tokens)[row] if args.output_tokens else row
        if ints(args.adapter_slots)[ints(args.token_rows)[token]] == slot + 1:
            members[count] = row
            count += 1
        if count == TILE_ROWS or (count and row == end - 1):
            _adapt_tile(args, members, count, weights, rank, scratch)
            count = 0


def record_adapt(op: ops.Adapt, batch: Batch) -> Call:
    values = op.slots.values
    storage = STORAGE[op.slots.values.dtype]
    low_stride = 4 * padded(len(op.widths) * op.slots.max_rank)
    arguments: dict[str, Argument] = {
        "x": op.x,
        "out": op.out,
        "inputs": op.x.shape[1],
        "parts": len(op.widths),
        "widths": (*op.widths, *[0] * (_MAX_PARTS - len(op.widths))),
        "values": values,
        "itemsize": values.itemsize,
        "directory": op.slots.directory[:, op.site],
        "adapter_slots": batch.adapter_slots,
        "token_rows": batch.token_rows,
        "output_tokens": batch.output_tokens if op.rows is ops.Rows.OUTPUTS else None,
        "low_stride": low_stride,
        "panel_row_bytes": row_bytes(storage),
        "product": product_for(storage, Tile).address,
    }
    scratch_bytes = _MEMBERS_BYTES + TILE_ROWS * (_SUMS_STRIDE + low_stride + 4 * op.x.stride(0))
    return record_call(_adapt, arguments, op.rows, _TASK_ROWS, len(values), scratch_bytes)

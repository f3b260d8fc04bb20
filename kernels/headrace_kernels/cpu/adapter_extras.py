"""The parts of adapters that are kept as plain rows: matrices by head, DoRA's factors and saved LM heads."""

import numpy as np

from headrace_kernels import ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.calls import Argument, Call, record_call
from headrace_kernels.cpu.jit import LANES, helper
from headrace_kernels.cpu.panels import STORAGE
from headrace_kernels.cpu.plain_rows import widen
from headrace_kernels.cpu.pointers import Record, floats, head_address, ints, row_address
from headrace_kernels.cpu.rowwise import TASK_ROWS, add_into, dot
from headrace_kernels.cpu.vectors import fma, lane_max, load, soft_cap, splat, store

_TASK_COLUMNS = 256
_SHARING_ROWS = 64
"""A task takes so many tokens, so that an adapter's row is converted to float32 once for all of them."""


def _slot_arguments(batch: Batch, rows: ops.Rows) -> dict[str, Argument]:
    return {
        "adapter_slots": batch.adapter_slots,
        "token_rows": batch.token_rows,
        "output_tokens": batch.output_tokens if rows is ops.Rows.OUTPUTS else None,
    }


@helper
def _slot_of(args: Record, row: int) -> int:
    """Returns the index of the row's slot, or -1 if it has no adapter."""
    token = ints(args.output_tokens)[row] if args.output_tokens else row
    return ints(args.adapter_slots)[ints(args.token_rows)[token]] - 1


@helper
def _is_used(args: Record, first: int, end: int, slot: int) -> bool:
    count = 0
    for row in range(first, end):
        count += _slot_of(args, row) == slot
    return count > 0


def _adapt_heads(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    slot, head = divmod(column, args.num_heads)
    entry = ints(row_address(args.directory, slot))
    up = scratch + 4 * args.inputs
    for rank in range(entry[1] if _is_used(args, first, end, slot) else 0):
        row = row_address(args.values, slot) + (entry[0] + rank * args.row_width) * args.values[2]
        down_column = args.x_columns[0] + head * args.x_columns[1]
        up_column = args.out_columns[0] + head * args.out_columns[1]
        widen(scratch, row + down_column * args.values[2], args.storage, args.inputs, np.float32(1))
        widen(up, row + up_column * args.values[2], args.storage, args.outputs, np.float32(1))
        for token in range(first, end):
            if _slot_of(args, token) == slot:
                low = dot(head_address(args.x, token, head), scratch, args.inputs)
                add_into(head_address(args.out, token, head), up, args.outputs, low)


def record_adapt_heads(op: ops.AdaptHeads, batch: Batch) -> Call:
    _, num_heads, inputs = op.x.shape
    outputs = op.out.shape[2]
    arguments: dict[str, Argument] = {
        **_slot_arguments(batch, ops.Rows.TOKENS),
        "x": op.x,
        "out": op.out,
        "values": op.slots.values,
        "storage": STORAGE[op.slots.values.dtype],
        "directory": op.slots.directory[:, op.site],
        "num_heads": num_heads,
        "inputs": inputs,
        "outputs": outputs,
        "row_width": op.row_width,
        "x_columns": op.x_columns,
        "out_columns": op.out_columns,
    }
    columns = len(op.slots.values) * num_heads
    return record_call(_adapt_heads, arguments, ops.Rows.TOKENS, _SHARING_ROWS, columns, 4 * (inputs + outputs))


def _rescale(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    width = args.width
    for row in range(first, end):
        slot = _slot_of(args, row)
        for head in range(args.num_heads):
            out = floats(head_address(args.out, row, head))
            for index in range(0, width, LANES):
                values = load(floats(head_address(args.x, row, head)), index, width)
                if slot >= 0:
                    unbiased = values - load(floats(args.bias), index, width) if args.bias else values
                    values = fma(load(floats(head_address(args.gains, slot, head)), index, width), unbiased, values)
                store(out, index, width, load(out, index, width) + values if args.accumulate else values)


def record_rescale(op: ops.Rescale, batch: Batch) -> Call:
    _, num_heads, width = op.x.shape
    arguments: dict[str, Argument] = {
        **_slot_arguments(batch, op.rows),
        "x": op.x,
        "out": op.out,
        "gains": op.gains,
        "bias": op.bias,
        "accumulate": op.accumulate,
        "num_heads": num_heads,
        "width": width,
    }
    return record_call(_rescale, arguments, op.rows, TASK_ROWS)


def _saved_head(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    slot, part = divmod(column, args.num_parts)
    num_rows = ints(args.num_rows)[slot] if _is_used(args, first, end, slot) else 0
    for token_id in range(part * _TASK_COLUMNS, min((part + 1) * _TASK_COLUMNS, args.vocabulary) if num_rows else 0):
        if token_id < num_rows:
            widen(scratch, head_address(args.tables, slot, token_id), args.storage, args.width, np.float32(1))
        for row in range(first, end):
            if _slot_of(args, row) == slot:
                logit = np.float32(-np.inf)
                if token_id < num_rows:
                    logit = dot(row_address(args.x, row), scratch, args.width)
                    logit = lane_max(soft_cap(splat(logit), args.cap)) if args.cap else logit
                floats(row_address(args.out, row))[token_id] = logit


def record_saved_head(op: ops.SavedHead, batch: Batch) -> Call:
    num_slots, _, width = op.tables.values.shape
    num_parts = -(-op.out.shape[1] // _TASK_COLUMNS)
    arguments: dict[str, Argument] = {
        **_slot_arguments(batch, op.rows),
        "x": op.x,
        "out": op.out,
        "tables": op.tables.values,
        "num_rows": op.tables.num_rows,
        "storage": STORAGE[op.tables.values.dtype],
        "width": width,
        "vocabulary": op.out.shape[1],
        "num_parts": num_parts,
        "cap": float(op.cap),
    }
    return record_call(_saved_head, arguments, op.rows, _SHARING_ROWS, num_slots * num_parts, 4 * width)

"""Looks tokens up in packed tables, in the tables of adapters, and by the hashes of their n-grams."""

import numpy as np

from headrace_kernels import EMBEDDED_BIT, ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.calls import Argument, Call, optional_matrix, record_call
from headrace_kernels.cpu.code_linear import lookup_arguments, read_code_column
from headrace_kernels.cpu.compact import read_compact_column
from headrace_kernels.cpu.jit import helper
from headrace_kernels.cpu.panels import COMPACT, QUADS, STORAGE, read_column
from headrace_kernels.cpu.plain_rows import widen
from headrace_kernels.cpu.pointers import Record, head_address, ints, longs, row_address
from headrace_kernels.cpu.quads import read_quad_column
from headrace_kernels.cpu.rowwise import TASK_ROWS, scale_into


@helper
def _look_up(out: int, table: int, storage: int, width: int, index: int, accumulate: bool) -> None:
    # A table of positions or of token types is never in int8.
    if storage == QUADS:
        read_quad_column(out, table, width, index)
    elif storage == COMPACT:
        read_compact_column(out, table, width, index, accumulate)
    else:
        read_column(out, table, storage, width, index, accumulate)


def _embed(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    for token in range(first, end):
        position = np.int64(ints(args.positions)[token]) + args.shift
        token_id = np.int64(ints(row_address(args.tokens, ints(args.token_rows)[token]))[position])
        out = row_address(args.out, token)
        place = np.int64(ints(args.rope_positions)[token])
        token_type, plain_id = divmod(token_id, args.vocabulary)
        slot = ints(args.adapter_slots)[ints(args.token_rows)[token]] - 1 if args.saved[0] else -1
        if slot >= 0 and token_id < ints(args.saved_rows)[slot]:
            widen(out, head_address(args.saved, slot, token_id), args.saved_storage, args.width, args.scale)
        elif args.type_table or not token_type:
            if args.widen:
                read_code_column(args, out, plain_id, scratch)
            else:
                _look_up(out, args.table, args.storage, args.width, plain_id, False)
            scale_into(out, out, args.width, args.scale)
        if args.type_table:
            _look_up(out, args.type_table, args.type_storage, args.width, token_type, True)
        if args.position_table:
            _look_up(out, args.position_table, args.position_storage, args.width, place, True)


def record_embed(op: ops.Embed, batch: Batch) -> Call:
    """Reads the packed table, so that a tied output head shares it."""
    arguments: dict[str, Argument] = {
        "out": op.out,
        "tokens": batch.tokens,
        "token_rows": batch.token_rows,
        "positions": batch.positions,
        "rope_positions": batch.rope_positions,
        "width": op.table.inputs,
        "vocabulary": op.table.outputs,
        "scale": float(op.scale),
        "shift": op.shift,
        "adapter_slots": batch.adapter_slots,
        "saved": optional_matrix(op.saved.values if op.saved else None, ndim=3),
        "saved_rows": op.saved.num_rows if op.saved else None,
        "saved_storage": STORAGE[op.saved.values.dtype] if op.saved else None,
    }
    for prefix, table in (("", op.table), ("position_", op.position_table), ("type_", op.type_table)):
        arguments[f"{prefix}table"] = table.data.flatten() if table else None
        arguments[f"{prefix}storage"] = STORAGE[table.data.dtype] if table and not table.format else None
    code_arguments, scratch_bytes = lookup_arguments(op.table)
    return record_call(_embed, arguments | code_arguments, ops.Rows.TOKENS, TASK_ROWS, scratch_bytes=scratch_bytes)


def _embed_ngrams(args: Record, first: int, end: int, head: int, scratch: int) -> None:
    multipliers = longs(row_address(args.multipliers, head))
    for token in range(first, end):
        history = ints(row_address(args.tokens, ints(args.token_rows)[token]))
        position = ints(args.positions)[token]
        hashed = history[position] % EMBEDDED_BIT * multipliers[0]
        has_ended = False
        for back in range(1, args.length):
            has_ended = has_ended or position < back or history[position - back] == args.boundary_id
            hashed ^= (args.boundary_id if has_ended else history[position - back] % EMBEDDED_BIT) * multipliers[back]
        row = row_address(args.table, hashed % longs(args.sizes)[head] + longs(args.offsets)[head])
        widen(row_address(args.out, token) + head * args.dim * 4, row, args.storage, args.dim, np.float32(1))


def record_embed_ngrams(op: ops.EmbedNgrams, batch: Batch) -> Call:
    num_heads, length = op.multipliers.shape
    arguments: dict[str, Argument] = {
        "table": op.table,
        "storage": STORAGE[op.table.dtype],
        "dim": op.table.shape[1],
        "out": op.out,
        "multipliers": op.multipliers,
        "length": length,
        "sizes": op.sizes,
        "offsets": op.offsets,
        "boundary_id": op.boundary_id,
        "tokens": batch.tokens,
        "token_rows": batch.token_rows,
        "positions": batch.positions,
    }
    return record_call(_embed_ngrams, arguments, ops.Rows.TOKENS, TASK_ROWS, num_heads)

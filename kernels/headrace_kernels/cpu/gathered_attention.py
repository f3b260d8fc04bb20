"""Attention over entries that are gathered from the pool. A task is one span, and some query heads of one KV head.

The tokens of a span share each gathered tile if they all attend to everything before them. Otherwise each token takes
its own list of positions. Sums follow the order of that list, so both ways give the same result.
"""

import numpy as np

from headrace_kernels import ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.attention import exponentiate, score_stride
from headrace_kernels.cpu.calls import Call, optional_matrix, record_call
from headrace_kernels.cpu.jit import PANEL, helper
from headrace_kernels.cpu.paged_rows import (
    TILE_ENTRIES,
    cache_argument,
    gather,
    score_tile,
    scoring_arguments,
    scoring_bytes,
    visible_positions,
    write_query,
)
from headrace_kernels.cpu.panels import padded
from headrace_kernels.cpu.pointers import Pointer, Record, call, floats, head_address, ints, row_address
from headrace_kernels.cpu.product import CONTINUE, REPLACE
from headrace_kernels.cpu.rowwise import scale_into

_MAX_TASK_HEADS = 32
_PANEL_BYTES = 4 * PANEL * TILE_ENTRIES


@helper
def _write_queries(args: Record, first_token: int, rows: int, first_head: int, panels: int) -> None:
    for row in range(rows):
        token = first_token + row // args.task_heads
        head = first_head + row % args.task_heads
        factor = args.scale
        if args.query_scales:
            factor *= floats(args.query_scales)[ints(args.rope_positions)[token]]
        query = head_address(args.queries, token, head)
        write_query(panels, args.depth, row, np.int64(0), query, args.key_dim, factor)
        if args.latent_queries[0]:
            query = head_address(args.latent_queries, token, head)
            write_query(panels, args.depth, row, args.key_dim, query, args.value_dim, factor)


@helper
def _score(
    args: Record, table: Pointer, head: int, entries: Pointer, count: int, rows: int, scores: int, scratch: int
) -> None:
    tile = scratch + args.tile_offset
    by_entry = scratch + args.scores_offset
    for start in range(0, count, TILE_ENTRIES):
        num_entries = min(TILE_ENTRIES, count - start)
        for index in range(num_entries):
            gathered = tile + index * args.tile_stride
            gather(gathered, np.int64(4 * PANEL), args.keys, table, entries[start + index], head)
            if args.latent_queries[0]:
                gather(
                    gathered + 4 * args.key_dim, np.int64(4 * PANEL), args.values, table, entries[start + index], head
                )
        score_tile(args, scratch, rows, tile, num_entries, by_entry)
        for row in range(rows):
            own = floats(scores + row * score_stride(count))
            for index in range(num_entries):
                own[start + index] = floats(by_entry + index * args.scores_stride)[row]


@helper
def _mix_values(
    args: Record, table: Pointer, head: int, entries: Pointer, count: int, rows: int, weights: int, sums: int
) -> None:
    panels = sums + rows * args.sums_stride
    stride = score_stride(count)
    for start in range(0, count, TILE_ENTRIES):
        depth = min(TILE_ENTRIES, count - start)
        for index in range(depth):
            gather(panels + index * 4 * PANEL, np.int64(_PANEL_BYTES), args.values, table, entries[start + index], head)
        x = weights + 4 * start
        mode = CONTINUE if start else REPLACE
        for column in range(0, args.value_dim, PANEL):
            panel = panels + column // PANEL * _PANEL_BYTES
            call(args.product, (sums + 4 * column, args.sums_stride, x, stride, rows, panel, depth, 0, mode, panel, 0))


@helper
def _attend(args: Record, first_token: int, end_token: int, first_head: int, scratch: int) -> None:
    """Several tokens must each see what the one before sees, and themselves."""
    table = ints(row_address(args.block_table, ints(args.token_rows)[first_token]))
    rows = (end_token - first_token) * args.task_heads
    kv_head = first_head // args.group
    sums = scratch + args.free_offset
    totals = floats(scratch + args.totals_offset)
    scores = scratch + args.weights_offset
    if args.selection[0]:
        count = int(ints(row_address(args.selection, end_token - 1))[0])
        entries = ints(row_address(args.selection, end_token - 1) + 4)
    else:
        entries = ints(scratch + args.entries_offset)
        count = visible_positions(args, end_token - 1, entries)

    _write_queries(args, first_token, rows, first_head, scratch)
    _score(args, table, kv_head, entries, count, rows, scores, scratch)
    for row in range(rows):
        visible = count - (rows - 1 - row) // args.task_heads
        totals[row] = exponentiate(floats(scores + row * score_stride(count)), visible, count, np.float32(-np.inf))
    _mix_values(args, table, kv_head, entries, count, rows, scores, sums)
    for row in range(rows):
        out = head_address(args.out, first_token + row // args.task_heads, first_head + row % args.task_heads)
        scale_into(out, sums + row * args.sums_stride, args.value_dim, np.float32(1) / totals[row])


def _gathered_attention(args: Record, span: int, end: int, column: int, scratch: int) -> None:
    first_token = np.int64(ints(args.span_starts)[span])
    end_token = np.int64(ints(args.span_starts)[span + 1])
    step = end_token - first_token
    for token in range(first_token, end_token):
        is_sparse = args.selection[0] and ints(row_address(args.selection, token))[0] <= ints(args.positions)[token]
        if is_sparse or ints(args.tree_mask)[token]:
            step = np.int64(1)
    for token in range(first_token, end_token, step):
        _attend(args, token, token + step, column * args.task_heads, scratch)


def record_gathered_attention(op: ops.GatheredAttention, batch: Batch) -> Call:
    task_heads = max(heads for heads in range(1, _MAX_TASK_HEADS + 1) if op.group % heads == 0)
    max_rows = batch.span_tokens * task_heads
    depth = op.keys.dim + (0 if op.latent_queries is None else op.values.dim)
    sums_stride = 4 * (padded(op.values.dim) + 16)
    totals_offset = scoring_bytes(depth, max_rows) + (max_rows + TILE_ENTRIES) * sums_stride
    entries_offset = totals_offset + 4 * padded(max_rows)
    weights_offset = entries_offset + 4 * padded(batch.limits.length)
    arguments = scoring_arguments(op.keys, batch, depth, max_rows) | {
        "queries": op.queries,
        "latent_queries": optional_matrix(op.latent_queries, ndim=3),
        "out": op.out,
        "keys": cache_argument(op.keys),
        "values": cache_argument(op.values),
        "key_dim": op.keys.dim,
        "value_dim": op.values.dim,
        "selection": optional_matrix(op.selection),
        "scale": float(op.scale),
        "query_scales": op.query_scales,
        "rope_positions": batch.rope_positions,
        "span_starts": batch.span_starts,
        "group": op.group,
        "task_heads": task_heads,
        "sums_stride": sums_stride,
        "totals_offset": totals_offset,
        "entries_offset": entries_offset,
        "weights_offset": weights_offset,
    }
    scratch_bytes = weights_offset + max_rows * score_stride.py_func(batch.limits.length)
    columns = op.queries.shape[1] // task_heads
    return record_call(_gathered_attention, arguments, ops.Rows.SPANS, 1, columns, scratch_bytes)

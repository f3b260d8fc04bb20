"""Paged attention that reads blocks in place. A task is one span and one KV head.

The query heads of the group, for all the span's tokens, are the rows of two products that share each load.
Sums run over logical positions, and a masked position adds an exact zero, so where a span starts and ends
changes nothing.
"""

import numpy as np

from headrace_kernels import BLOCK_TOKENS, MOST_TREE_NODES, ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.calls import Call, record_call
from headrace_kernels.cpu.jit import LANES, PANEL, helper
from headrace_kernels.cpu.panels import STORAGE, padded, row_bytes
from headrace_kernels.cpu.pointers import Pointer, Record, call, floats, ints, row_address
from headrace_kernels.cpu.product import CONTINUE, REPLACE, product_for
from headrace_kernels.cpu.rowwise import paged_arguments
from headrace_kernels.cpu.vectors import exp, lane_max, lane_sum, load, load_or, maximum, splat, store


@helper
def _scale_into(out: int, source: int, width: int, factor: float) -> None:
    for index in range(0, width, LANES):
        store(floats(out), index, width, load(floats(source), index, width) * splat(factor))


@helper
def _exponentiate(scores: Pointer, visible: int, context: int) -> float:
    """Turns a row of scores into softmax weights that are not yet normalised, and returns their sum."""
    highest = splat(-np.inf)
    for index in range(0, visible, LANES):
        highest = maximum(highest, load_or(scores, index, visible, -np.inf))
    highest, total = splat(lane_max(highest)), splat(0)
    for index in range(0, context, LANES):
        weights = exp(load_or(scores, index, visible, -np.inf) - highest)
        store(scores, index, context, weights)
        total = total + weights
    return lane_sum(total)


@helper
def _exponentiate_path(scores: Pointer, visible: int, context: int, skips: int) -> float:
    """The same for a node of a draft tree. Its ancestors close up first, so that they are summed as a chain's are."""
    first = length = max(visible - 1 - MOST_TREE_NODES, 0)
    for position in range(first, visible):
        scores[length] = scores[position]
        length += 1 - (skips << 1 >> (visible - 1 - position) & 1)
    total = _exponentiate(scores, length, context)
    for position in range(visible - 1, first - 1, -1):
        if skips << 1 >> (visible - 1 - position) & 1:
            scores[position] = 0
        else:
            length -= 1
            scores[position] = scores[length]
    return total


@helper
def _stored_head(args: Record, table: Pointer, position: int, head: int) -> int:
    return row_address(args.blocks, table[position // BLOCK_TOKENS]) + head * args.stored_head_bytes


@helper
def _score(args: Record, table: Pointer, head: int, context: int, rows: int, queries: int, scores: int) -> None:
    panel_bytes, stride = args.head_dim * args.panel_row_bytes, _score_stride(context)
    keys = _stored_head(args, table, np.int64(0), head)
    for position in range(0, context, PANEL):
        following = position + PANEL
        if following < context:
            ahead = _stored_head(args, table, following, head) + following % BLOCK_TOKENS // PANEL * panel_bytes
        else:
            ahead = _stored_head(args, table, np.int64(0), args.kv_heads + head)
        out = scores + position * 4
        call(args.product, (out, stride, queries, args.row_bytes, rows, keys, args.head_dim, 0, 0, ahead))
        keys = ahead


@helper
def _mix_values(args: Record, table: Pointer, head: int, context: int, rows: int, weights: int, sums: int) -> None:
    panel_bytes, stride = BLOCK_TOKENS * args.panel_row_bytes, _score_stride(context)
    for position in range(0, context, BLOCK_TOKENS):
        # Slots past the context may hold anything, NaN included, so they are left out rather than weighted by 0.
        depth, x, accumulate = (
            min(BLOCK_TOKENS, context - position),
            weights + position * 4,
            CONTINUE if position else REPLACE,
        )
        values = _stored_head(args, table, position, args.kv_heads + head)
        ahead = _stored_head(args, table, min(position + BLOCK_TOKENS, context - 1), args.kv_heads + head)
        for column in range(0, args.head_dim, PANEL):
            call(
                args.product, (sums + column * 4, args.row_bytes, x, stride, rows, values, depth, 0, accumulate, ahead)
            )
            values += panel_bytes
            ahead += panel_bytes


@helper
def _score_stride(context: int) -> int:
    # An odd number of cache lines spreads the rows over the cache's sets.
    return ((context + BLOCK_TOKENS - 1) // BLOCK_TOKENS * BLOCK_TOKENS + 16) * 4


def _attention(args: Record, span: int, end: int, head: int, scratch: int) -> None:
    first_token = ints(args.span_starts)[span]
    num_tokens = ints(args.span_starts)[span + 1] - first_token
    first_position = ints(args.positions)[first_token]
    table = ints(row_address(args.block_table, ints(args.token_rows)[first_token]))
    group, dim = args.query_heads // args.kv_heads, args.head_dim
    rows, context = num_tokens * group, first_position + num_tokens

    vectors = scratch  # holds the queries, and later the weighted sums
    totals = vectors + rows * args.row_bytes
    scores = totals + (rows + 15) // 16 * 64
    for row in range(rows):
        query = row_address(args.qkv, first_token + row // group) + (head * group + row % group) * dim * 4
        _scale_into(vectors + row * args.row_bytes, query, dim, args.scale)
    _score(args, table, head, context, rows, vectors, scores)
    for row in range(rows):
        visible = first_position + row // group + 1
        own, skips = (
            floats(scores + row * _score_stride(context)),
            np.int64(ints(args.skips)[first_token + row // group]),
        )
        floats(totals)[row] = (
            _exponentiate_path(own, visible, context, skips) if skips else _exponentiate(own, visible, context)
        )
    _mix_values(args, table, head, context, rows, scores, vectors)
    for row in range(rows):
        out = row_address(args.out, first_token + row // group) + (head * group + row % group) * dim * 4
        _scale_into(out, vectors + row * args.row_bytes, dim, np.float32(1) / floats(totals)[row])


def record_attention(op: ops.Attention, batch: Batch) -> Call:
    storage, vector_bytes = STORAGE[op.kv.blocks.dtype], padded(op.kv.head_dim) * 4
    arguments = paged_arguments(op.kv, batch) | {
        "qkv": op.qkv,
        "out": op.out,
        "skips": batch.skips,
        "span_starts": batch.span_starts,
        "scale": float(op.scale),
        "row_bytes": vector_bytes,
        "panel_row_bytes": row_bytes(storage),
        "product": product_for(storage).address,
    }
    bytes_per_row = vector_bytes + 64 + _score_stride.py_func(batch.limits.length)
    scratch_bytes = batch.span_tokens * op.kv.group * bytes_per_row
    return record_call(_attention, arguments, ops.Rows.SPANS, 1, op.kv.kv_heads, scratch_bytes)

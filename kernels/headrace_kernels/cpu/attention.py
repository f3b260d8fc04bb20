"""Paged attention that reads blocks in place. A task is one span and one KV head.

The query heads of the group, for all the span's tokens, are the rows of two products that share each load.
Sums run over logical positions, and a masked position adds an exact zero, so where a span starts and ends
changes nothing. With a window, the blocks between the sinks and the latest tokens are left out whole, which keeps
every position in its lane.
"""

import numpy as np

from headrace_kernels import BLOCK_TOKENS, MAX_TREE_NODES, ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.calls import Call, record_call
from headrace_kernels.cpu.jit import LANES, PANEL, helper
from headrace_kernels.cpu.kv_write import paged_arguments, rotate
from headrace_kernels.cpu.panels import STORAGE, padded, row_bytes
from headrace_kernels.cpu.pointers import Pointer, Record, call, floats, ints, row_address
from headrace_kernels.cpu.product import CONTINUE, REPLACE, Tile, product_for
from headrace_kernels.cpu.rowwise import add_into, scale_into
from headrace_kernels.cpu.vectors import (
    RUN_LANES,
    exp,
    exp_run,
    lane_max,
    lane_sum,
    load,
    load_or,
    maximum,
    soft_cap,
    splat,
    store,
)


@helper
def exponentiate(scores: Pointer, visible: int, context: int, sink_logit: float) -> float:
    """Turns a row of scores into softmax weights that are not yet normalized, and returns their sum."""
    highest = splat(sink_logit)
    runs_end = visible // RUN_LANES * RUN_LANES
    for start in range(0, runs_end, RUN_LANES):
        own = splat(-np.inf)
        for lane in range(0, RUN_LANES, LANES):
            own = maximum(own, load(scores, start + lane, start + RUN_LANES))
        highest = maximum(highest, own)
    for index in range(runs_end, visible, LANES):
        highest = maximum(highest, load_or(scores, index, visible, -np.inf))
    highest = splat(lane_max(highest))
    total = splat(0)
    for start in range(0, runs_end, RUN_LANES):
        total = exp_run(scores, start, highest, total)
    for index in range(runs_end, context, LANES):
        weights = exp(load_or(scores, index, visible, -np.inf) - highest)
        store(scores, index, context, weights)
        total = total + weights
    return lane_sum(total) + lane_max(exp(splat(sink_logit) - highest))


@helper
def _exponentiate_path(scores: Pointer, visible: int, context: int, sink_logit: float, tree_mask: int) -> float:
    """Does what `exponentiate` does, for a node of a draft tree.

    The scores of its ancestors first move together, so that they are summed in the same order as those of a chain.
    """
    first = length = max(visible - 1 - MAX_TREE_NODES, 0)
    for position in range(first, visible):
        scores[length] = scores[position]
        length += 1 - (tree_mask << 1 >> (visible - 1 - position) & 1)
    total = exponentiate(scores, length, context, sink_logit)
    for position in range(visible - 1, first - 1, -1):
        if tree_mask << 1 >> (visible - 1 - position) & 1:
            scores[position] = 0
        else:
            length -= 1
            scores[position] = scores[length]
    return total


@helper
def _stored_head(args: Record, table: Pointer, position: int, head: int) -> int:
    return row_address(args.blocks, table[position // BLOCK_TOKENS]) + head * args.stored_head_bytes


@helper
def _apply_scales(args: Record, table: Pointer, head: int, context: int, rows: int, scores: int) -> None:
    for position in range(0, context if args.scales_offset else 0, LANES):
        stored = floats(_stored_head(args, table, position, head) + args.scales_offset)
        scales = load(stored, position % BLOCK_TOKENS, BLOCK_TOKENS)
        for row in range(rows):
            own = floats(scores + row * score_stride(context))
            store(own, position, context, load(own, position, context) * scales)


@helper
def _score(args: Record, table: Pointer, head: int, context: int, rows: int, queries: int, scores: int) -> None:
    panel_bytes = args.head_dim * args.panel_row_bytes
    stride = score_stride(context)
    keys = _stored_head(args, table, np.int64(0), head)
    for position in range(0, context, PANEL):
        following = position + PANEL
        if following < context:
            ahead = _stored_head(args, table, following, head) + following % BLOCK_TOKENS // PANEL * panel_bytes
        else:
            ahead = _stored_head(args, table, np.int64(0), args.num_kv_heads + head)
        out = scores + position * 4
        call(args.product, (out, stride, queries, args.row_bytes, rows, keys, args.head_dim, 0, 0, ahead, 0))
        keys = ahead
    _apply_scales(args, table, head, context, rows, scores)


@helper
def _mix_values(args: Record, table: Pointer, head: int, context: int, rows: int, weights: int, sums: int) -> None:
    panel_bytes = BLOCK_TOKENS * args.panel_row_bytes
    stride = score_stride(context)
    _apply_scales(args, table, args.num_kv_heads + head, context, rows, weights)
    for position in range(0, context, BLOCK_TOKENS):
        # Slots past the context may hold anything, NaN included, so they are left out rather than weighted by 0.
        depth = min(BLOCK_TOKENS, context - position)
        x = weights + position * 4
        accumulate = CONTINUE if position else REPLACE
        values = _stored_head(args, table, position, args.num_kv_heads + head)
        if position + BLOCK_TOKENS < context:
            ahead = _stored_head(args, table, position + BLOCK_TOKENS, args.num_kv_heads + head)
        else:
            # The thread's next task most likely starts here.
            ahead = _stored_head(args, table, np.int64(0), min(head + 1, args.num_kv_heads - 1))
        for column in range(0, args.head_dim, PANEL):
            call(
                args.product,
                (sums + column * 4, args.row_bytes, x, stride, rows, values, depth, 0, accumulate, ahead, 0),
            )
            values += panel_bytes
            ahead += panel_bytes


@helper
def score_stride(context: int) -> int:
    # An odd number of cache lines spreads the rows over the cache's sets.
    return ((context + BLOCK_TOKENS - 1) // BLOCK_TOKENS * BLOCK_TOKENS + 16) * 4


@helper
def _window_start(args: Record, position: int) -> int:
    """Returns the first position that a token sees besides the sinks. It may be negative."""
    start = position + 1 - args.recent
    return max(start, position // args.chunk * args.chunk) if args.chunk else start


@helper
def _visible_end(args: Record, token: int) -> int:
    """Returns the position after the last one that a token sees."""
    position: int = ints(args.positions)[token]
    if args.lengths:
        length: int = ints(args.lengths)[ints(args.token_rows)[token]]
        return min(length, position + args.recent) if args.recent else length
    return position + 1 + (ints(args.lookahead)[token] if args.lookahead else 0)


@helper
def _close_up(args: Record, table: Pointer, first_token: int, end_token: int, closed: Pointer) -> int:
    """Lists the blocks that a span's windows reach, and returns how many positions that leaves out."""
    earliest = ints(args.rope_positions)[first_token]
    for token in range(first_token, end_token):
        earliest = min(earliest, ints(args.rope_positions)[token])
    sink_blocks = (args.sinks + BLOCK_TOKENS - 1) // BLOCK_TOKENS
    left_out = max(_window_start(args, earliest) // BLOCK_TOKENS - sink_blocks, 0)
    for index in range((_visible_end(args, end_token - 1) - 1) // BLOCK_TOKENS + 1 - left_out):
        closed[index] = table[index if index < sink_blocks else index + left_out]
    return left_out * BLOCK_TOKENS


@helper
def _score_sinks(
    args: Record, table: Pointer, head: int, first_token: int, rows: int, queries: int, scores: int, stride: int
) -> None:
    """Scores the sinks again for the rows whose window has moved on. This overwrites the queries."""
    group = args.num_heads // args.num_kv_heads
    size = args.sinks + args.recent
    factor = np.float32(1) / floats(args.rotation)[0]
    again = scores + rows * stride
    for row in range(rows):
        between = max(ints(args.rope_positions)[first_token + row // group] + 1 - size, 0)
        angles = args.rotation + between * args.rotary_dim * 4
        rotate(queries + row * args.row_bytes, args.rotary_dim, angles, factor, -factor)
    _score(args, table, head, args.sinks, rows, queries, again)
    for row in range(rows):
        if ints(args.rope_positions)[first_token + row // group] >= size:
            scale_into(scores + row * stride, again + row * score_stride(args.sinks), args.sinks, np.float32(1))


def _attention(args: Record, span: int, end: int, head: int, scratch: int) -> None:
    first_token = np.int64(ints(args.span_starts)[span])
    end_token = np.int64(ints(args.span_starts)[span + 1])
    table = ints(row_address(args.block_table, ints(args.token_rows)[first_token]))
    left_out = 0
    if args.recent:
        left_out = _close_up(args, table, first_token, end_token, ints(scratch))
        table = ints(scratch)
    group = args.num_heads // args.num_kv_heads
    dim = args.head_dim
    first_position = ints(args.positions)[first_token] - left_out
    rows = (end_token - first_token) * group
    context = _visible_end(args, end_token - 1) - left_out

    # This memory holds the queries, and later the weighted sums.
    vectors = scratch + args.table_bytes
    totals = vectors + rows * args.row_bytes
    scores = totals + (rows + 15) // 16 * 64
    stride = score_stride(context)
    for row in range(rows):
        query = row_address(args.qkv, first_token + row // group) + (head * group + row % group) * dim * 4
        scale_into(vectors + row * args.row_bytes, query, dim, args.scale)
    _score(args, table, head, context, rows, vectors, scores)
    if args.rotation and context + left_out > args.sinks + args.recent:
        _score_sinks(args, table, head, first_token, rows, vectors, scores, stride)
    for row in range(rows):
        token = first_token + row // group
        own = floats(scores + row * stride)
        for position in range(0, context if args.cap else 0, LANES):
            store(own, position, context, soft_cap(load(own, position, context), args.cap))
        if args.bias:
            centre = args.bias + ((head * group + row % group) * (2 * args.bias_reach + 1) + args.bias_reach) * 4
            add_into(scores + row * stride, centre - (first_position + row // group) * 4, context, np.float32(1))
        window_start = _window_start(args, ints(args.rope_positions)[token]) - left_out if args.recent else 0
        for position in range(args.sinks, window_start):
            own[position] = -np.inf
        visible = _visible_end(args, token) - left_out
        tree_mask = np.int64(0 if args.lengths else ints(args.tree_mask)[token])
        sink_logit = floats(args.sink_logits)[head * group + row % group] if args.sink_logits else np.float32(-np.inf)
        if tree_mask:
            floats(totals)[row] = _exponentiate_path(own, visible, context, sink_logit, tree_mask)
        else:
            floats(totals)[row] = exponentiate(own, visible, context, sink_logit)
    _mix_values(args, table, head, context, rows, scores, vectors)
    for row in range(rows):
        out = row_address(args.out, first_token + row // group) + (head * group + row % group) * dim * 4
        scale_into(out, vectors + row * args.row_bytes, dim, np.float32(1) / floats(totals)[row])


def record_attention(op: ops.Attention, batch: Batch) -> Call:
    storage = STORAGE[op.kv.blocks.dtype]
    vector_bytes = padded(op.kv.head_dim) * 4
    window = op.window or ops.Window(0)
    length = op.kv.block_table.shape[1] * BLOCK_TOKENS
    table_bytes = (length // BLOCK_TOKENS // 16 + 1) * 64
    arguments = paged_arguments(op.kv, batch) | {
        "qkv": op.qkv,
        "out": op.out,
        "tree_mask": batch.tree_mask,
        "span_starts": batch.span_starts,
        "scale": float(op.scale),
        "lengths": batch.lengths if op.whole else None,
        "lookahead": batch.lookahead if op.looks_ahead else None,
        "bias": None if op.bias is None else op.bias.view(-1),
        "bias_reach": None if op.bias is None else op.bias.shape[1] // 2,
        "cap": float(op.cap),
        "sinks": window.sinks,
        "recent": window.recent,
        "chunk": window.chunk,
        "sink_logits": op.sink_logits,
        "rotary_dim": window.rotary_dim,
        "rotation": None if window.rotation is None else window.rotation.view(-1),
        "table_bytes": table_bytes,
        "row_bytes": vector_bytes,
        "panel_row_bytes": row_bytes(storage),
        "product": product_for(storage, Tile).address,
    }
    bytes_per_row = vector_bytes + 64 + score_stride.py_func(length) + score_stride.py_func(window.sinks)
    scratch_bytes = table_bytes + batch.span_tokens * op.kv.group * bytes_per_row
    return record_call(_attention, arguments, ops.Rows.SPANS, 1, op.kv.num_kv_heads, scratch_bytes)

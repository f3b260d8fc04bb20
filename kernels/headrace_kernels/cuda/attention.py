"""Paged attention for any mix of prefill and decode.

A program takes one item of the batch's work lists and one KV head, with all the group's query heads as rows of one
tile, so keys and values are read once. Where a context is split, the program that ends last merges the results.
"""

import math

import triton
import triton.language as tl

from headrace_kernels.cuda.batch import WORK_FIELDS
from headrace_kernels.cuda.kv_write import scales_of
from headrace_kernels.cuda.launch import await_inputs
from headrace_kernels.cuda.paged_rows import is_hidden
from headrace_kernels.cuda.rowwise import soft_cap

_WORK_FIELDS = tl.constexpr(len(WORK_FIELDS))
_LOG2_E = tl.constexpr(math.log2(math.e))
# This factor keeps a weight times an int8 value's scale clear of float16's denormals.
HEADROOM = tl.constexpr(128.0)


@triton.jit
def _attend(
    queries: tl.tensor,
    stored_heads: tl.tensor,
    slots: tl.tensor,
    present: tl.tensor,
    visible: tl.tensor,
    needs_mask: tl.tensor,
    bias: tl.tensor,
    highest: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    VALUES_OFFSET: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    SCALED: tl.constexpr,
    SCALE_LOG2: tl.constexpr,
    CAP_LOG2: tl.constexpr,
    DIMS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a tile of keys to a running softmax."""
    dims = tl.arange(0, DIMS)[None, :]
    stored = (stored_heads + slots * HEAD_DIM)[:, None] + dims
    written = present[:, None] & (dims < HEAD_DIM)
    keys = tl.load(stored, written, 0.0).to(queries.dtype)
    values = tl.load(stored + VALUES_OFFSET, written, 0.0).to(queries.dtype)

    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE_LOG2
    if SCALED:
        scores *= tl.load(scales_of(stored_heads, HEAD_DIM, BLOCK_TOKENS) + slots, present, 0.0)[None, :]
    if CAP_LOG2 > 0:
        scores = soft_cap(scores, CAP_LOG2)
    if bias is not None:
        scores += bias * _LOG2_E
    if needs_mask:
        scores = tl.where(visible, scores, -float("inf"))
    raised = tl.maximum(highest, tl.max(scores, 1))
    weights = tl.exp2(scores - raised[:, None])
    decay = tl.exp2(highest - raised)
    total = total * decay + tl.sum(weights, 1)
    if SCALED:
        scales = tl.load(scales_of(stored_heads + VALUES_OFFSET, HEAD_DIM, BLOCK_TOKENS) + slots, present, 0.0)
        weights *= scales[None, :] * HEADROOM
    return raised, total, tl.dot(weights.to(values.dtype), values, sums * decay[:, None], input_precision="ieee")


@triton.jit
def _turned_back(
    query_heads: tl.tensor,
    rotation: tl.tensor,
    turns: tl.tensor,
    live: tl.tensor,
    ROTARY_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tensor:
    HALF: tl.constexpr = ROTARY_DIM // 2
    dims = tl.arange(0, DIMS)[None, :]
    own = tl.load(query_heads + dims, live, 0.0)
    partner = tl.load(query_heads + (dims + HALF) % ROTARY_DIM, live, 0.0)
    angles = rotation + turns[:, None] * ROTARY_DIM + dims % HALF
    cos = tl.load(angles, live, 0.0)
    sin = tl.load(angles + HALF, live, 0.0)
    turned = (own * cos + partner * tl.where(dims < HALF, sin, -sin)) / tl.load(rotation)
    return tl.where(dims < ROTARY_DIM, turned.to(own.dtype), own)


@triton.jit
def _blocks_of(
    table: tl.tensor, start: tl.tensor, end: tl.tensor, BLOCK_TOKENS: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    """Returns the block of each key of a tile, with one load for each block."""
    blocks = tl.load(table + start // BLOCK_TOKENS) + tl.zeros([KEYS], tl.int32)
    for offset in tl.static_range(BLOCK_TOKENS, KEYS, BLOCK_TOKENS):
        block = tl.load(table + (start + offset) // BLOCK_TOKENS, start + offset < end, 0)
        blocks = tl.where(tl.arange(0, KEYS) >= offset, block, blocks)
    return blocks.to(tl.int64)


@triton.jit
def merge_splits(
    partial_sums: tl.tensor,
    partial_logs: tl.tensor,
    first_slot: tl.tensor,
    num_splits: tl.tensor,
    num_rows: tl.tensor,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """Weighs each split's result by its share of the softmax. Other processors wrote them, so loads bypass L1."""
    highest = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, DIMS], tl.float32)
    for first in tl.range(0, num_splits, UNROLL, num_stages=1):
        for offset in tl.static_range(UNROLL):
            rows = (first_slot + first + offset) * ROWS + tl.arange(0, ROWS)
            live = tl.arange(0, ROWS) < tl.where(first + offset < num_splits, num_rows, 0)
            logs = tl.load(partial_logs + rows, live, -1e30, cache_modifier=".cg")
            sources = partial_sums + rows[:, None] * DIMS + tl.arange(0, DIMS)[None, :]
            results = tl.load(sources, live[:, None], 0.0, cache_modifier=".cg")
            raised = tl.maximum(highest, logs)
            weights = tl.exp2(logs - raised)
            decay = tl.exp2(highest - raised)
            total = total * decay + weights
            sums = sums * decay[:, None] + results * weights[:, None]
            highest = raised
    return sums / total[:, None]


@triton.jit(do_not_specialize=["skipped_row"])
def paged_attention(
    out: tl.tensor,
    partial_sums: tl.tensor,
    partial_logs: tl.tensor,
    arrivals: tl.tensor,
    work: tl.tensor,
    qkv: tl.tensor,
    blocks: tl.tensor,
    block_table: tl.tensor,
    tree_mask: tl.tensor,
    rope_positions: tl.tensor,
    rotation: tl.tensor,
    lengths: tl.tensor,
    lookahead: tl.tensor,
    biases: tl.tensor,
    sink_logits: tl.tensor,
    skipped_row: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    BIAS_REACH: tl.constexpr,
    CAP_LOG2: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    SCALED: tl.constexpr,
    SINKS: tl.constexpr,
    RECENT: tl.constexpr,
    CHUNK: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    SCALE_LOG2: tl.constexpr,
    SPLIT_ITEMS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    SKIPS_MASKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = QUERY_HEADS // KV_HEADS
    await_inputs(PDL)
    num_items = tl.load(work)
    # Where a tile holds less than a span, the grid's second axis chooses its tokens.
    portion = tl.program_id(1)
    kv_head = tl.program_id(0) % KV_HEADS
    for item in tl.range(tl.program_id(0) // KV_HEADS, num_items, tl.num_programs(0) // KV_HEADS, disable_licm=True):
        fields = work + (1 + item) * _WORK_FIELDS
        row = tl.load(fields + 2)
        num_tokens = tl.minimum(tl.load(fields + 1) - portion * TILE_TOKENS, TILE_TOKENS)
        num_tokens = tl.where(row == skipped_row, 0, tl.maximum(num_tokens, 0))
        shift = tl.where(num_tokens > 0, portion * TILE_TOKENS, 0)
        first_token = tl.load(fields) + shift
        first_position = tl.load(fields + 3) + shift
        split = tl.load(fields + 4)
        num_splits = tl.load(fields + 5)
        table = block_table + row * TABLE_STRIDE
        context = first_position + num_tokens if lengths is None else tl.load(lengths + row)
        if lookahead is not None:
            context += tl.load(lookahead + first_token + tl.maximum(num_tokens - 1, 0))
        if lengths is not None and RECENT:
            context = tl.minimum(context, first_position + num_tokens + RECENT - 1)
        context = tl.where(num_tokens > 0, context, 0)
        seen_by_all = first_position + 1 if lengths is None else context

        offsets = tl.arange(0, ROWS) // GROUP
        heads = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
        tokens = (first_token + offsets).to(tl.int64)
        dims = tl.arange(0, DIMS)[None, :]
        live_rows = offsets < num_tokens
        live = live_rows[:, None] & (dims < HEAD_DIM)
        query_heads = qkv + (tokens * QKV_STRIDE + heads * HEAD_DIM)[:, None]
        own_heads = blocks + kv_head * HEAD_STRIDE
        last = (first_position + offsets)[:, None]
        last_visible = last if lookahead is None else last + tl.load(lookahead + tokens, live_rows, 0)[:, None]
        hidden = None if tree_mask is None else tl.load(tree_mask + tokens, live_rows, 0)[:, None]

        highest = tl.full([ROWS], -1e30, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        sums = tl.zeros([ROWS, DIMS], tl.float32)
        if sink_logits is not None:
            # The first split starts as if it had seen one key of this score, whose value is zero.
            highest = tl.where(split == 0, tl.load(sink_logits + heads) * _LOG2_E, highest)
            total = tl.where(split == 0, 1.0, total)
        earliest = 0
        if RECENT:
            query_positions = tl.load(rope_positions + tl.where(live_rows, tokens, first_token))
            oldest = tl.maximum(query_positions + 1 - RECENT, SINKS)
            if CHUNK:
                oldest = tl.maximum(oldest, query_positions // CHUNK * CHUNK)
            earliest = tl.min(oldest)
        # Tiles start at fixed positions, so that a token's sums do not depend on the span that it is in.
        aligned = earliest // KEYS * KEYS
        for part in tl.static_range(0 if SINKS else 1, 2):
            if part:
                share = tl.cdiv(tl.maximum(context - aligned, 0), KEYS * num_splits) * KEYS
                begin = aligned + split * share
                end = tl.minimum(context, begin + share)
            else:
                begin = split * SINKS  # The first split takes all the sinks.
                end = tl.minimum(context, SINKS)
            if part or rotation is None:
                queries = tl.load(query_heads + dims, live, 0.0)
            else:
                queries = _turned_back(query_heads, rotation, oldest - SINKS, live, ROTARY_DIM, DIMS)
            for start in range(begin, end, KEYS):
                keys = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
                present = keys < end
                visible = keys[None, :] <= last_visible if lengths is None else present[None, :]
                bias = None
                if biases is not None:
                    centres = biases + (heads * (2 * BIAS_REACH + 1) + BIAS_REACH)[:, None]
                    bias = tl.load(centres + (keys[None, :] - last), live_rows[:, None] & present, 0.0)
                if not part:
                    visible &= keys[None, :] < SINKS
                elif RECENT:
                    present &= keys >= earliest
                    visible &= keys[None, :] >= oldest[:, None]
                    if lengths is not None:
                        visible &= keys[None, :] < last + RECENT
                if hidden is not None:
                    visible &= ~is_hidden(hidden, last, keys[None, :])
                needs_mask = start + KEYS > seen_by_all if SKIPS_MASKS else True
                block = _blocks_of(table, start, end, BLOCK_TOKENS, KEYS)
                highest, total, sums = _attend(
                    queries, own_heads + block * BLOCK_STRIDE, keys % BLOCK_TOKENS, present, visible, needs_mask, bias,
                    highest, total, sums,
                    KV_HEADS * HEAD_STRIDE, HEAD_DIM, BLOCK_TOKENS, SCALED, SCALE_LOG2, CAP_LOG2, DIMS,
                )  # fmt: skip

        if SCALED:
            sums /= HEADROOM
        total = tl.where(total == 0, 1.0, total)  # A split that shows a row no key gets no weight in the merge.
        results = sums / total[:, None]
        targets = out + (tokens * QUERY_HEADS + heads)[:, None] * HEAD_DIM + dims
        if num_splits == 1:
            tl.store(targets, results, live)
        elif SPLIT_ITEMS > 1:
            first_slot = (portion * KV_HEADS + kv_head) * SPLIT_ITEMS + item - split
            slot_rows = (first_slot + split) * ROWS + tl.arange(0, ROWS)
            tl.store(partial_sums + slot_rows[:, None] * DIMS + dims, results, live_rows[:, None])
            tl.store(partial_logs + slot_rows, highest + tl.log2(total), live_rows)
            tl.debug_barrier()
            if tl.atomic_add(arrivals + first_slot, 1, sem="acq_rel") == num_splits - 1:
                tl.store(arrivals + first_slot, 0)
                UNROLL: tl.constexpr = 4 if ROWS * DIMS <= 2048 else 1
                merged = merge_splits(
                    partial_sums, partial_logs, first_slot, num_splits, num_tokens * GROUP, ROWS, DIMS, UNROLL
                )
                tl.store(targets, merged, live)

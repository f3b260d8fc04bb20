"""Paged attention for any mix of prefill and decode.

A program takes one span and one KV head, with all the group's query heads as rows of one tile, so keys and
values are read once. A decode step too small to fill the GPU also splits each context, and merges afterwards.
A deterministic program takes every step as a prefill, so one compiled kernel computes all tokens alike.
"""

import math

import torch
import triton
import triton.language as tl

from headrace_kernels import ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.launch import Launch, Workspace
from headrace_kernels.cuda.rowwise import paged_constants, scales_of, soft_cap

_SMALLEST_TILE = 16  # what tl.dot accepts
_LARGE_TILE = 64 * 128
_MOST_SPLITS = 16
_PROGRAMS_PER_PROCESSOR = 4
_KEY_TILE_BYTES = 16 * 1024
_LOG2_E = tl.constexpr(math.log2(math.e))
_HEADROOM = tl.constexpr(128.0)  # keeps a weight times an int8 value's scale clear of float16's denormals


@triton.jit
def _attend(
    queries: tl.tensor,
    stored_heads: tl.tensor,
    slots: tl.tensor,
    present: tl.tensor,
    visible: tl.tensor,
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
    stored, written = (stored_heads + slots * HEAD_DIM)[:, None] + dims, present[:, None] & (dims < HEAD_DIM)
    keys = tl.load(stored, written, 0.0).to(queries.dtype)
    values = tl.load(stored + VALUES_OFFSET, written, 0.0).to(queries.dtype)

    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE_LOG2
    if SCALED:
        scores *= tl.load(scales_of(stored_heads, HEAD_DIM, BLOCK_TOKENS) + slots, present, 0.0)[None, :]
    if CAP_LOG2 > 0:
        scores = soft_cap(scores, CAP_LOG2)
    if bias is not None:
        scores += bias * _LOG2_E
    scores = tl.where(visible, scores, -float("inf"))
    raised = tl.maximum(highest, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - raised[:, None]), tl.exp2(highest - raised)
    total = total * decay + tl.sum(weights, 1)
    if SCALED:
        scales = tl.load(scales_of(stored_heads + VALUES_OFFSET, HEAD_DIM, BLOCK_TOKENS) + slots, present, 0.0)
        weights *= scales[None, :] * _HEADROOM
    return raised, total, tl.dot(weights.to(values.dtype), values, sums * decay[:, None], input_precision="ieee")


@triton.jit
def _turned_back(
    query_heads: tl.tensor,
    rotation: tl.tensor,
    turns: tl.tensor,
    live: tl.tensor,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tensor:
    HALF: tl.constexpr = HEAD_DIM // 2
    dims = tl.arange(0, DIMS)[None, :]
    own, partner = tl.load(query_heads + dims, live, 0.0), tl.load(query_heads + (dims + HALF) % HEAD_DIM, live, 0.0)
    angles = rotation + turns[:, None] * HEAD_DIM + dims % HALF
    cos, sin = tl.load(angles, live, 0.0), tl.load(angles + HALF, live, 0.0)
    return ((own * cos + partner * tl.where(dims < HALF, sin, -sin)) / tl.load(rotation)).to(own.dtype)


@triton.jit
def _attention(
    out: tl.tensor,
    partial_sums: tl.tensor,
    partial_logs: tl.tensor,
    qkv: tl.tensor,
    blocks: tl.tensor,
    block_table: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    span_starts: tl.tensor,
    skips: tl.tensor,
    places: tl.tensor,
    rotation: tl.tensor,
    lengths: tl.tensor,
    biases: tl.tensor,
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
    SCALE_LOG2: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = QUERY_HEADS // KV_HEADS
    span, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_token = tl.load(span_starts + span)
    num_tokens = tl.load(span_starts + span + 1) - first_token
    first_position = tl.load(positions + first_token)
    row = tl.load(token_rows + first_token)
    table = block_table + row * TABLE_STRIDE
    context = first_position + num_tokens if lengths is None else tl.load(lengths + row)

    offsets, heads = tl.arange(0, ROWS) // GROUP, kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    tokens, dims = (first_token + offsets).to(tl.int64), tl.arange(0, DIMS)[None, :]
    live = (offsets < num_tokens)[:, None] & (dims < HEAD_DIM)
    query_heads = qkv + (tokens * QKV_STRIDE + heads * HEAD_DIM)[:, None]
    own_heads, last = blocks + kv_head * HEAD_STRIDE, (first_position + offsets)[:, None]
    hidden = None if skips is None else tl.load(skips + tokens, offsets < num_tokens, 0)[:, None]

    highest = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, DIMS], tl.float32)
    earliest = 0
    if RECENT:
        own_places = tl.load(places + tl.where(offsets < num_tokens, tokens, first_token))
        oldest = tl.maximum(own_places + 1 - RECENT, SINKS)
        earliest = tl.min(oldest)
    # Tiles start at fixed positions, so that a token's sums do not depend on the span that it is in.
    aligned = earliest // KEYS * KEYS
    for part in tl.static_range(0 if SINKS else 1, 2):
        if part:
            share = tl.cdiv(tl.maximum(context - aligned, 0), KEYS * splits) * KEYS
            begin, end = aligned + split * share, tl.minimum(context, aligned + (split + 1) * share)
        else:
            begin, end = split * SINKS, tl.minimum(context, SINKS)  # the first split takes all the sinks
        if part or rotation is None:
            queries = tl.load(query_heads + dims, live, 0.0)
        else:
            queries = _turned_back(query_heads, rotation, oldest - SINKS, live, HEAD_DIM, DIMS)
        for start in range(begin, end, KEYS):
            keys = start + tl.arange(0, KEYS)
            present, bias = keys < end, None
            visible = keys[None, :] <= last if lengths is None else present[None, :]
            if biases is not None:
                centres = biases + (heads * (2 * BIAS_REACH + 1) + BIAS_REACH)[:, None]
                bias = tl.load(centres + (keys[None, :] - last), (offsets < num_tokens)[:, None] & present, 0.0)
            if not part:
                visible &= keys[None, :] < SINKS
            elif RECENT:
                present &= keys >= earliest
                visible &= keys[None, :] >= oldest[:, None]
            if hidden is not None:
                back = last - 1 - keys[None, :]
                visible &= (back < 0) | ((hidden >> tl.minimum(tl.maximum(back, 0), 31)) & 1 == 0)
            block = tl.load(table + keys // BLOCK_TOKENS, present, 0).to(tl.int64)
            highest, total, sums = _attend(
                queries, own_heads + block * BLOCK_STRIDE, keys % BLOCK_TOKENS, present, visible, bias,
                highest, total, sums,
                KV_HEADS * HEAD_STRIDE, HEAD_DIM, BLOCK_TOKENS, SCALED, SCALE_LOG2, CAP_LOG2, DIMS,
            )  # fmt: skip

    if SCALED:
        sums /= _HEADROOM
    total = tl.where(total == 0, 1.0, total)  # a split past the context's end; its weight in the merge is 0
    outputs = tokens * QUERY_HEADS + heads
    if partial_sums is None:
        tl.store(out + outputs[:, None] * HEAD_DIM + dims, sums / total[:, None], live)
    else:
        parts = outputs * splits + split
        tl.store(partial_sums + parts[:, None] * HEAD_DIM + dims, sums / total[:, None], live)
        tl.store(partial_logs + parts, highest + tl.log2(total), offsets < num_tokens)


@triton.jit
def _merge(
    out: tl.tensor,
    partial_sums: tl.tensor,
    partial_logs: tl.tensor,
    SPLITS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    output = tl.program_id(0)
    parts, dims = output * SPLITS + tl.arange(0, SPLITS), tl.arange(0, DIMS)
    logs = tl.load(partial_logs + parts)
    weights = tl.exp2(logs - tl.max(logs))
    sums = tl.load(partial_sums + parts[:, None] * HEAD_DIM + dims[None, :], dims[None, :] < HEAD_DIM, 0.0)
    tl.store(out + output * HEAD_DIM + dims, tl.sum(sums * weights[:, None], 0) / tl.sum(weights), dims < HEAD_DIM)


def plan_attention(op: ops.Attention, shape: StepShape, workspace: Workspace) -> list[Launch]:
    kv, batch = op.kv, workspace.batch
    decoding = shape.spans == shape.tokens and not workspace.deterministic
    programs = workspace.processors * _PROGRAMS_PER_PROCESSOR
    room = min(_MOST_SPLITS, programs // (shape.spans * kv.kv_heads)) if decoding else 1
    splits = 1 << (max(room, 1).bit_length() - 1)
    partials: tuple[torch.Tensor | None, ...] = (None, None)
    if splits > 1:
        partials = (
            workspace.scratch("partial sums", (programs * kv.group, kv.head_dim), torch.float32),
            workspace.scratch("partial logs", (programs * kv.group,), torch.float32),
        )

    dims = _tile(kv.head_dim)
    # Without tensor cores, a float32 product keeps its operands in registers.
    keys = _SMALLEST_TILE if op.qkv.itemsize == 4 else min(64, _tile(_KEY_TILE_BYTES // (2 * dims)))
    rows = _tile(kv.group if decoding else kv.group * batch.span_tokens)
    if workspace.capability < 90 and rows * dims >= _LARGE_TILE:
        keys = _tile(keys // 2)  # before Hopper, keys and values pass through registers too
    window = op.window or ops.Window(0)
    sizes = {"SCALE_LOG2": op.scale / math.log(2), "ROWS": rows, "KEYS": keys, "DIMS": dims}
    sizes |= {"SINKS": window.sinks, "RECENT": window.recent}
    sizes |= {"QKV_STRIDE": op.qkv.stride(0), "CAP_LOG2": op.cap / math.log(2)}
    sizes["BIAS_REACH"] = 0 if op.bias is None else op.bias.shape[1] // 2
    skips = batch.skips if batch.limits.trees and not op.whole else None  # the mask costs registers
    state = batch.token_rows, batch.positions, batch.span_starts, skips, batch.places
    inputs = op.qkv, kv.codes, kv.block_table, *state, window.rotation, batch.lengths if op.whole else None, op.bias
    options = {"num_warps": 8 if op.qkv.itemsize == 4 or rows * dims > _LARGE_TILE else 4, "num_stages": 3}
    if (kv.is_scaled or op.bias is not None) and not decoding:
        options["num_warps"] = 8  # a tile of biases takes registers, as widened keys and values do
    grid = shape.spans, kv.kv_heads, splits
    launches = [Launch(_attention, grid, (op.out, *partials, *inputs), paged_constants(kv) | sizes, options)]
    if splits > 1:
        constants = {"SPLITS": splits, "HEAD_DIM": kv.head_dim, "DIMS": dims}
        launches.append(Launch(_merge, (shape.tokens * kv.query_heads,), (op.out, *partials), constants))
    return launches


def _tile(size: int) -> int:
    return max(_SMALLEST_TILE, triton.next_power_of_2(size))

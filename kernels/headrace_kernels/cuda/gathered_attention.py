"""Attention over entries that are gathered from the pool.

A program takes one token, and as the rows of its tile some query heads of one KV head. In a step of few tokens, each
context is split among several programs, and the one that ends last merges their results.
"""

import math

import torch
import triton
import triton.language as tl

from headrace_kernels import BLOCK_TOKENS, ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.attention import HEADROOM, merge_splits
from headrace_kernels.cuda.attention_plans import tile_size
from headrace_kernels.cuda.kv_write import scales_of
from headrace_kernels.cuda.launch import Launch, Workspace, await_inputs, head_strides
from headrace_kernels.cuda.paged_rows import gather_rows, is_hidden

_BLOCK_TOKENS = tl.constexpr(BLOCK_TOKENS)
_MIN_SPLIT_KEYS = tl.constexpr(128)
_MAX_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 2


@triton.jit
def _gathered_attention(
    out: tl.tensor,
    partial_sums: tl.tensor,
    partial_logs: tl.tensor,
    arrivals: tl.tensor,
    queries: tl.tensor,
    latent_queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_table: tl.tensor,
    selection: tl.tensor,
    query_scales: tl.tensor,
    tree_mask: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    rope_positions: tl.tensor,
    OUT_ROW: tl.constexpr,
    OUT_HEAD: tl.constexpr,
    QUERIES_ROW: tl.constexpr,
    QUERIES_HEAD: tl.constexpr,
    LATENT_ROW: tl.constexpr,
    LATENT_HEAD: tl.constexpr,
    KEYS_ROW: tl.constexpr,
    KEYS_HEAD: tl.constexpr,
    VALUES_ROW: tl.constexpr,
    VALUES_HEAD: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    SELECTION_STRIDE: tl.constexpr,
    SCALED: tl.constexpr,
    SCALE_LOG2: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    GROUP_TILES: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1) // GROUP_TILES
    split = tl.program_id(2)
    last = tl.load(positions + token)
    count = last + 1 if selection is None else tl.load(selection + token * SELECTION_STRIDE)
    share = tl.maximum(tl.cdiv(count, tl.num_programs(2) * ENTRIES) * ENTRIES, _MIN_SPLIT_KEYS)
    num_splits = tl.cdiv(count, share)
    if split < num_splits:
        first_member = tl.program_id(1) % GROUP_TILES * ROWS
        live_rows = first_member + tl.arange(0, ROWS) < GROUP
        heads = kv_head * GROUP + first_member + tl.arange(0, ROWS)
        own_queries = gather_rows(queries + token * QUERIES_ROW + heads * QUERIES_HEAD, 0, live_rows, KEY_DIM, KEY_DIMS)
        if latent_queries is not None:
            latent_heads = latent_queries + token * LATENT_ROW + heads * LATENT_HEAD
            own_latents = gather_rows(latent_heads, 0, live_rows, VALUE_DIM, VALUE_DIMS)
        factor = SCALE_LOG2
        if query_scales is not None:
            factor = SCALE_LOG2 * tl.load(query_scales + tl.load(rope_positions + token))
        table = block_table + tl.load(token_rows + token) * TABLE_STRIDE

        highest = tl.full([ROWS], -1e30, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        sums = tl.zeros([ROWS, VALUE_DIMS], tl.float32)
        end = tl.minimum(count, (split + 1) * share)
        for start in range(split * share, end, ENTRIES):
            entries = start + tl.arange(0, ENTRIES)
            present = entries < end
            if selection is not None:
                entries = tl.load(selection + token * SELECTION_STRIDE + 1 + entries, present, 0)
            elif tree_mask is not None:
                present &= ~is_hidden(tl.load(tree_mask + token), last, entries)
            blocks = tl.load(table + entries // _BLOCK_TOKENS, present, 0).to(tl.int64)
            slots = entries % _BLOCK_TOKENS
            key_heads = keys + blocks * KEYS_ROW + kv_head * KEYS_HEAD
            value_heads = values + blocks * VALUES_ROW + kv_head * VALUES_HEAD
            key_tile = gather_rows(key_heads, slots, present, KEY_DIM, KEY_DIMS).to(own_queries.dtype)
            value_tile = gather_rows(value_heads, slots, present, VALUE_DIM, VALUE_DIMS).to(own_queries.dtype)

            scores = tl.dot(own_queries, tl.trans(key_tile), input_precision="ieee")
            value_scales = 1.0
            if SCALED:
                scores *= tl.load(scales_of(key_heads, KEY_DIM, _BLOCK_TOKENS) + slots, present, 0.0)[None, :]
                value_scales = tl.load(scales_of(value_heads, VALUE_DIM, _BLOCK_TOKENS) + slots, present, 0.0)[None, :]
            if latent_queries is not None:
                scores += tl.dot(own_latents, tl.trans(value_tile), input_precision="ieee") * value_scales
            scores = tl.where(present[None, :], scores * factor, -float("inf"))
            raised = tl.maximum(highest, tl.max(scores, 1))
            weights = tl.exp2(scores - raised[:, None])
            decay = tl.exp2(highest - raised)
            total = total * decay + tl.sum(weights, 1)
            if SCALED:
                weights *= value_scales * HEADROOM
            sums = tl.dot(weights.to(value_tile.dtype), value_tile, sums * decay[:, None], input_precision="ieee")
            highest = raised

        if SCALED:
            sums /= HEADROOM
        total = tl.where(total == 0, 1.0, total)  # A split whose entries are all hidden gets no weight in the merge.
        results = sums / total[:, None]
        dims = tl.arange(0, VALUE_DIMS)[None, :]
        targets = out + token * OUT_ROW + heads[:, None] * OUT_HEAD + dims
        live = live_rows[:, None] & (dims < VALUE_DIM)
        if num_splits == 1:
            tl.store(targets, results, live)
        else:
            first_slot = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(2)
            slot_rows = (first_slot + split) * ROWS + tl.arange(0, ROWS)
            tl.store(partial_sums + slot_rows[:, None] * VALUE_DIMS + dims, results)
            tl.store(partial_logs + slot_rows, highest + tl.log2(total))
            tl.debug_barrier()
            if tl.atomic_add(arrivals + first_slot, 1, sem="acq_rel") == num_splits - 1:
                tl.store(arrivals + first_slot, 0)
                merged = merge_splits(partial_sums, partial_logs, first_slot, num_splits, ROWS, ROWS, VALUE_DIMS, 1)
                tl.store(targets, merged, live)


def plan_gathered_attention(op: ops.GatheredAttention, shape: StepShape, workspace: Workspace) -> list[Launch]:
    batch = workspace.batch
    is_narrow = op.queries.itemsize == 2
    rows = min(tile_size(op.group), 32 if is_narrow and workspace.gpu.has_large_shared_memory else 16)
    value_dims = tile_size(op.values.dim)
    num_tiles = op.keys.num_heads * triton.cdiv(op.group, rows)
    max_programs = _PROGRAMS_PER_PROCESSOR * workspace.gpu.processors
    num_splits = 1 if workspace.deterministic else min(max(max_programs // (shape.tokens * num_tiles), 1), _MAX_SPLITS)
    arguments = (
        op.out,
        workspace.scratch("partial sums", (max_programs, rows, value_dims), torch.float32),
        workspace.scratch("partial logs", (max_programs, rows), torch.float32),
        workspace.scratch("arrivals", (max_programs,), torch.int32),
        op.queries,
        op.latent_queries,
        op.keys.codes,
        op.values.codes,
        op.keys.block_table,
        op.selection,
        op.query_scales,
        batch.tree_mask if batch.limits.trees else None,
        batch.token_rows,
        batch.positions,
        batch.rope_positions,
    )
    strides = head_strides(
        out=op.out, queries=op.queries, latent=op.latent_queries, keys=op.keys.blocks, values=op.values.blocks
    )
    constants = strides | {
        "TABLE_STRIDE": op.keys.block_table.stride(0),
        "SELECTION_STRIDE": 0 if op.selection is None else op.selection.stride(0),
        "SCALED": op.keys.is_scaled,
        "SCALE_LOG2": op.scale / math.log(2),
        "GROUP": op.group,
        "KEY_DIM": op.keys.dim,
        "VALUE_DIM": op.values.dim,
        "KEY_DIMS": tile_size(op.keys.dim),
        "VALUE_DIMS": value_dims,
        "ROWS": rows,
        "ENTRIES": 32 if is_narrow else 16,
    }
    options = {"num_warps": 8, "num_stages": 3 if is_narrow else 1}
    return [Launch(_gathered_attention, (shape.tokens, num_tiles, num_splits), arguments, constants, options)]

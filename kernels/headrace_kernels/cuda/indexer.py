"""Chooses the positions that each token of a sparse attention attends to.

One kernel gives each entry a rank, which is an integer in the order of its score. A second finds the lowest rank that
is taken, four bits at a time, and lists the positions. They take a step in chunks, which bounds the memory for ranks.
"""

import torch
import triton
import triton.language as tl

from headrace_kernels import ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.attention_plans import tile_size
from headrace_kernels.cuda.launch import Launch, Workspace, await_inputs, head_strides
from headrace_kernels.cuda.paged_rows import gather_rows, is_hidden

_HIDDEN_RANK = tl.constexpr(-(2**31))
_RANKS = tl.constexpr(512)
_MAX_SPLITS = 64
_PROGRAMS_PER_PROCESSOR = 4


@triton.jit(do_not_specialize=["first_token"])
def _rank_entries(
    ranks: tl.tensor,
    queries: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    block_table: tl.tensor,
    tree_mask: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    first_token: tl.tensor,
    QUERIES_ROW: tl.constexpr,
    QUERIES_HEAD: tl.constexpr,
    WEIGHTS_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    ENTRIES: tl.constexpr,
    RANKS_STRIDE: tl.constexpr,
    ENTRY_TOKENS: tl.constexpr,
    BUDGET: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = (first_token + tl.program_id(0)).to(tl.int64)
    last = tl.load(positions + token)
    count = (last + 1) // ENTRY_TOKENS
    hidden = tl.load(tree_mask + token)
    if (count > BUDGET) | (hidden != 0):
        heads = tl.arange(0, HEADS)
        own_queries = gather_rows(queries + token * QUERIES_ROW + heads * QUERIES_HEAD, 0, heads < NUM_HEADS, DIM, DIMS)
        own_weights = 1.0
        if weights is not None:
            own_weights = tl.load(weights + token * WEIGHTS_STRIDE + heads, heads < NUM_HEADS, 0.0).to(tl.float32)
        table = block_table + tl.load(token_rows + token) * TABLE_STRIDE
        for start in range(tl.program_id(1) * ENTRIES, count, tl.num_programs(1) * ENTRIES):
            entries = start + tl.arange(0, ENTRIES)
            present = entries < count
            blocks = tl.load(table + entries // BLOCK_ENTRIES, present, 0).to(tl.int64)
            tile = gather_rows(keys + blocks * BLOCK_STRIDE, entries % BLOCK_ENTRIES, present, DIM, DIMS)
            scores = tl.dot(tile, tl.trans(own_queries), input_precision="ieee")
            merits = tl.sum(tl.maximum(scores, 0.0) * own_weights, 1)
            bits = tl.where(merits == 0, 0, merits.to(tl.int32, bitcast=True))
            own_ranks = tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _HIDDEN_RANK + 1)
            own_ranks = tl.where(is_hidden(hidden, last, entries), _HIDDEN_RANK, own_ranks)
            tl.store(ranks + tl.program_id(0).to(tl.int64) * RANKS_STRIDE + entries, own_ranks, present)


@triton.jit
def _find_threshold(ranks: tl.tensor, count: tl.tensor, BUDGET: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the lowest rank that is taken, and how many entries of just that rank are."""
    digits = tl.arange(0, 16)
    threshold = tl.full([], _HIDDEN_RANK, tl.int64)
    num_higher = tl.zeros([], tl.int32)
    for place in range(8):
        shift = 28 - 4 * place
        bounds = (threshold + (digits.to(tl.int64) << shift)).to(tl.int32)
        found = tl.zeros([16, _RANKS], tl.int32)
        for start in range(0, count, _RANKS):
            entries = start + tl.arange(0, _RANKS)
            found += (tl.load(ranks + entries, entries < count, _HIDDEN_RANK)[None, :] >= bounds[:, None]).to(tl.int32)
        counts = tl.sum(found, 1)
        digit = tl.max(tl.where(counts >= BUDGET, digits, 0))
        num_higher = tl.maximum(num_higher, tl.sum(tl.where(digits == digit + 1, counts, 0)))
        threshold += digit.to(tl.int64) << shift
    return threshold.to(tl.int32), BUDGET - num_higher


@triton.jit(do_not_specialize=["first_token"])
def _list_positions(
    out: tl.tensor,
    ranks: tl.tensor,
    tree_mask: tl.tensor,
    positions: tl.tensor,
    first_token: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    RANKS_STRIDE: tl.constexpr,
    ENTRY_TOKENS: tl.constexpr,
    BUDGET: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = (first_token + tl.program_id(0)).to(tl.int64)
    own_ranks = ranks + tl.program_id(0).to(tl.int64) * RANKS_STRIDE
    listed = out + token * OUT_STRIDE + 1
    num_visible = tl.load(positions + token) + 1
    count = num_visible // ENTRY_TOKENS
    num_listed = tl.zeros([], tl.int32)
    first_of_the_rest = tl.zeros([], tl.int32)
    if (count > BUDGET) | (tl.load(tree_mask + token) != 0):
        threshold, num_ties = _find_threshold(own_ranks, count, BUDGET)
        for start in range(0, count, _RANKS):
            entries = start + tl.arange(0, _RANKS)
            tile = tl.load(own_ranks + entries, entries < count, _HIDDEN_RANK)
            ties = ((tile == threshold) & (tile != _HIDDEN_RANK)).to(tl.int32)
            is_taken = (tile > threshold) | ((ties == 1) & (tl.cumsum(ties, 0) <= num_ties))
            places = num_listed + (tl.cumsum(is_taken.to(tl.int32), 0) - 1) * ENTRY_TOKENS
            for offset in tl.static_range(ENTRY_TOKENS):
                tl.store(listed + places + offset, entries * ENTRY_TOKENS + offset, is_taken)
            num_ties -= tl.sum(ties)
            num_listed += tl.sum(is_taken.to(tl.int32)) * ENTRY_TOKENS
        first_of_the_rest = count * ENTRY_TOKENS
    for start in range(first_of_the_rest, num_visible, _RANKS):
        rest = start + tl.arange(0, _RANKS)
        tl.store(listed + num_listed + (rest - first_of_the_rest), rest, rest < num_visible)
    tl.store(listed - 1, num_listed + num_visible - first_of_the_rest)


def plan_index(op: ops.Index, shape: StepShape, workspace: Workspace) -> list[Launch]:
    batch = workspace.batch
    keys = op.keys
    _, num_heads, dim = op.queries.shape
    chunk_tokens = min(ops.INDEXED_TOKENS, batch.limits.tokens)
    ranks = workspace.scratch("ranks", (chunk_tokens, max(batch.limits.length // keys.entry_tokens, 1)), torch.int32)
    shared = {"RANKS_STRIDE": ranks.stride(0), "ENTRY_TOKENS": keys.entry_tokens, "BUDGET": op.budget}
    sizes = head_strides(queries=op.queries) | {
        "WEIGHTS_STRIDE": 0 if op.weights is None else op.weights.stride(0),
        "BLOCK_STRIDE": keys.blocks.stride(0),
        "TABLE_STRIDE": keys.block_table.stride(0),
        "BLOCK_ENTRIES": keys.block_entries,
        "NUM_HEADS": num_heads,
        "DIM": dim,
        "HEADS": tile_size(num_heads),
        "DIMS": tile_size(dim),
        "ENTRIES": 64 if op.queries.itemsize == 2 else 16,
    }
    inputs = op.queries, op.weights, keys.blocks, keys.block_table, batch.tree_mask, batch.token_rows, batch.positions
    launches = []
    for first_token in range(0, shape.tokens, chunk_tokens):
        num_tokens = min(chunk_tokens, shape.tokens - first_token)
        num_splits = min(max(_PROGRAMS_PER_PROCESSOR * workspace.gpu.processors // num_tokens, 1), _MAX_SPLITS)
        listing = op.out, ranks, batch.tree_mask, batch.positions, first_token
        launches += [
            Launch(_rank_entries, (num_tokens, num_splits), (ranks, *inputs, first_token), sizes | shared),
            Launch(_list_positions, (num_tokens,), listing, shared | {"OUT_STRIDE": op.out.stride(0)}),
        ]
    return launches

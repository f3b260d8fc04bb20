"""Chooses the positions that each token of a sparse attention attends to. A task is one token."""

import numpy as np

from headrace_kernels import ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.calls import Call, optional_matrix, record_call
from headrace_kernels.cpu.jit import LANES, PANEL, helper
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
from headrace_kernels.cpu.pointers import Pointer, Record, floats, head_address, ints, row_address
from headrace_kernels.cpu.vectors import fma, lane_sum, load, maximum, splat


@helper
def _score_entries(args: Record, token: int, visible: Pointer, count: int, merits: int, scratch: int) -> None:
    table = ints(row_address(args.block_table, ints(args.token_rows)[token]))
    tile = scratch + args.tile_offset
    scores = scratch + args.scores_offset
    weights = floats(row_address(args.weights, token))
    for head in range(args.num_heads):
        query = head_address(args.queries, token, head)
        write_query(scratch, args.depth, head, np.int64(0), query, args.depth, np.float32(1))
    for start in range(0, count, TILE_ENTRIES):
        num_entries = min(TILE_ENTRIES, count - start)
        for index in range(num_entries):
            entry = visible[(start + index) * args.entry_tokens] // args.entry_tokens
            gather(tile + index * args.tile_stride, np.int64(4 * PANEL), args.keys, table, entry, np.int64(0))
        score_tile(args, scratch, args.num_heads, tile, num_entries, scores)
        for index in range(num_entries):
            total = splat(0)
            for head in range(0, args.num_heads, LANES):
                score = maximum(splat(0), load(floats(scores + index * args.scores_stride), head, args.num_heads))
                total = fma(score, load(weights, head, args.num_heads) if args.weights[0] else splat(1), total)
            floats(merits)[start + index] = lane_sum(total)


@helper
def _count_at_least(ranks: Pointer, count: int, threshold: int) -> int:
    bound = np.int32(threshold)
    found = np.int32(0)
    for index in range(count):
        found = np.int32(found + (ranks[index] >= bound))
    return int(found)


@helper
def _find_threshold(ranks: Pointer, count: int, budget: int) -> tuple[int, int]:
    """Returns the lowest rank that is taken, and how many entries of just that rank are."""
    threshold = -(2**31)
    for bit in range(31, -1, -1):
        if _count_at_least(ranks, count, threshold + (1 << bit)) >= budget:
            threshold += 1 << bit
    num_higher = _count_at_least(ranks, count, threshold + 1) if threshold < 2**31 - 1 else 0
    return threshold, budget - num_higher


def _index(args: Record, token: int, end: int, column: int, scratch: int) -> None:
    visible = ints(scratch + args.free_offset)
    num_visible = visible_positions(args, token, visible)
    num_entries = num_visible // args.entry_tokens
    out = ints(row_address(args.out, token))
    count = 0
    first_of_the_rest = 0
    if num_entries > args.budget:
        merits = scratch + args.free_offset + 4 * num_visible
        _score_entries(args, token, visible, num_entries, merits, scratch)
        # The bits of each merit become an integer of the same order.
        ranks = ints(merits)
        for entry in range(num_entries):
            ranks[entry] ^= ranks[entry] >> 31 & 0x7FFFFFFF
        threshold, num_ties = _find_threshold(ranks, num_entries, args.budget)
        for entry in range(num_entries):
            num_ties -= ranks[entry] == threshold
            if ranks[entry] > threshold or (ranks[entry] == threshold and num_ties >= 0):
                for place in range(args.entry_tokens):
                    count += 1
                    out[count] = visible[entry * args.entry_tokens + place]
        first_of_the_rest = num_entries * args.entry_tokens
    for index in range(first_of_the_rest, num_visible):
        count += 1
        out[count] = visible[index]
    out[0] = count


def record_index(op: ops.Index, batch: Batch) -> Call:
    _, num_heads, dim = op.queries.shape
    arguments = scoring_arguments(op.keys, batch, dim, num_heads) | {
        "queries": op.queries,
        "weights": optional_matrix(op.weights),
        "keys": cache_argument(op.keys),
        "out": op.out,
        "num_heads": num_heads,
        "entry_tokens": op.keys.entry_tokens,
        "budget": op.budget,
    }
    scratch_bytes = scoring_bytes(dim, num_heads) + 8 * batch.limits.length
    return record_call(_index, arguments, ops.Rows.TOKENS, 1, scratch_bytes=scratch_bytes)

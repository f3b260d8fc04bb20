"""Stores entries in the pool as plain rows, and gathers them for products with queries.

A tile of entries is widened into scratch memory. Its rows then multiply panels that have a column for each query.
"""

import numpy as np

from headrace_kernels import MAX_TREE_NODES, ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.calls import Argument, Call, record_call
from headrace_kernels.cpu.jit import PANEL, helper
from headrace_kernels.cpu.kv_write import fit_in_bytes
from headrace_kernels.cpu.panels import FLOAT32, INT8, STORAGE, padded, write_value
from headrace_kernels.cpu.plain_rows import widen_into_panels
from headrace_kernels.cpu.pointers import Matrix, Pointer, Record, call, floats, head_address, ints, row_address
from headrace_kernels.cpu.product import REPLACE, Tile, product_for
from headrace_kernels.cpu.rowwise import TASK_ROWS, scale_into

TILE_ENTRIES = 24
_ENTRIES, _DIM, _ITEMSIZE, _STORAGE = range(3, 7)


def cache_argument(cache: ops.PagedRows) -> Argument:
    """Describes a cache as a `Matrix` of blocks and heads, which is followed by its other sizes."""
    blocks = cache.blocks
    strides = (blocks.stride(axis) * blocks.itemsize for axis in range(2))
    return blocks.data_ptr(), *strides, cache.block_entries, cache.dim, blocks.itemsize, STORAGE[blocks.dtype]


@helper
def _locate(cache: Matrix, table: Pointer, entry: int, head: int) -> tuple[int, int]:
    """Returns the address of an entry's row, and that of its scale if it is in 8 bits."""
    block, slot = divmod(np.uint32(entry), np.uint32(cache[_ENTRIES]))
    stored = head_address(cache, table[block], head)
    return stored + slot * cache[_DIM] * cache[_ITEMSIZE], stored + cache[_ENTRIES] * cache[_DIM] + 4 * slot


@helper
def gather(out: int, panel_bytes: int, cache: Matrix, table: Pointer, entry: int, head: int) -> None:
    """Widens an entry into a row of panels. With `panel_bytes` of one such row, the result is a plain row."""
    row, scale = _locate(cache, table, entry, head)
    factor = floats(scale)[0] if cache[_STORAGE] == INT8 else np.float32(1)
    widen_into_panels(out, panel_bytes, row, cache[_STORAGE], cache[_DIM], factor)


def _store(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    dim = args.cache[_DIM]
    storage = args.cache[_STORAGE]
    for token in range(first, end):
        entry, place = divmod(ints(args.positions)[token], args.entry_tokens)
        table = ints(row_address(args.block_table, ints(args.token_rows)[token]))
        for head in range(args.num_heads if place == args.entry_tokens - 1 else 0):
            row, scale = _locate(args.cache, table, entry, head)
            scale_into(scratch, head_address(args.x, token, head), dim, np.float32(1))
            if storage == INT8:
                floats(scale)[0] = fit_in_bytes(scratch, dim)
            for index in range(dim):
                write_value(row, storage, index, floats(scratch)[index])


def record_store(op: ops.Store, batch: Batch) -> Call:
    arguments: dict[str, Argument] = {
        "x": op.x,
        "cache": cache_argument(op.cache),
        "block_table": op.cache.block_table,
        "num_heads": op.cache.num_heads,
        "entry_tokens": op.cache.entry_tokens,
        "token_rows": batch.token_rows,
        "positions": batch.positions,
    }
    return record_call(_store, arguments, ops.Rows.TOKENS, TASK_ROWS, scratch_bytes=4 * op.cache.dim)


@helper
def write_query(panels: int, depth: int, column: int, first: int, query: int, dim: int, factor: float) -> None:
    """Writes a query into a column of float32 panels, from the row `first` on."""
    target = floats(panels + ((column & -PANEL) * depth + first * PANEL + (column & (PANEL - 1))) * 4)
    for index in range(dim):
        target[index * PANEL] = floats(query)[index] * factor


@helper
def score_tile(args: Record, panels: int, num_queries: int, tile: int, count: int, scores: int) -> None:
    """Multiplies `count` gathered rows by the queries. A row of `scores` has those of one entry."""
    for column in range(0, num_queries, PANEL):
        panel = panels + column * args.depth * 4
        out = scores + column * 4
        call(
            args.product,
            (out, args.scores_stride, tile, args.tile_stride, count, panel, args.depth, 0, REPLACE, panel, 0),
        )


def scoring_arguments(cache: ops.PagedRows, batch: Batch, depth: int, max_queries: int) -> dict[str, Argument]:
    """Returns what `score_tile` and `visible_positions` need, and where a task's tile and scores lie in its scratch."""
    tile_stride = 4 * (padded(depth) + 16)
    tile_offset = 4 * padded(max_queries) * depth
    return {
        "block_table": cache.block_table,
        "token_rows": batch.token_rows,
        "positions": batch.positions,
        "tree_mask": batch.tree_mask,
        "product": product_for(FLOAT32, Tile).address,
        "depth": depth,
        "tile_stride": tile_stride,
        "scores_stride": 4 * padded(max_queries),
        "tile_offset": tile_offset,
        "scores_offset": tile_offset + TILE_ENTRIES * tile_stride,
        "free_offset": scoring_bytes(depth, max_queries),
    }


def scoring_bytes(depth: int, max_queries: int) -> int:
    """Returns the scratch memory of the queries' panels, a tile and its scores."""
    return 4 * (padded(max_queries) * (depth + TILE_ENTRIES) + TILE_ENTRIES * (padded(depth) + 16))


@helper
def visible_positions(args: Record, token: int, out: Pointer) -> int:
    """Lists the positions that a token can see, and returns their number."""
    last = int(ints(args.positions)[token])
    hidden = np.int64(ints(args.tree_mask)[token]) << 1
    count = max(last - MAX_TREE_NODES, 0)
    for position in range(count):
        out[position] = position
    for position in range(count, last + 1):
        out[count] = position
        count += 1 - int(hidden >> (last - position) & 1)
    return count

"""RoPE, and storing keys and values. In int8, a block's head holds its 32 scales after its values."""

import numpy as np

from headrace_kernels import BLOCK_TOKENS, SMALLEST_PEAK, ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.calls import Argument, Call, record_call
from headrace_kernels.cpu.jit import LANES, helper
from headrace_kernels.cpu.panels import STORAGE, padded, write_column, write_row
from headrace_kernels.cpu.pointers import Record, floats, ints, row_address
from headrace_kernels.cpu.rowwise import TASK_ROWS, normalize
from headrace_kernels.cpu.vectors import lane_max, load, maximum, splat, store


@helper
def rotate(head: int, dim: int, rotation: int, cos_factor: float, sin_factor: float) -> None:
    x = floats(head)
    angles = floats(rotation)
    half = dim // 2
    for index in range(0, half, LANES):
        low = load(x, index, half)
        high = load(x, half + index, dim)
        cos = load(angles, index, half) * splat(cos_factor)
        sin = load(angles, half + index, dim) * splat(sin_factor)
        store(x, index, half, low * cos - high * sin)
        store(x, half + index, dim, high * cos + low * sin)


@helper
def _fit_in_bytes(head: int, dim: int) -> float:
    """Divides a head by its scale, and returns the scale."""
    x = floats(head)
    peak = splat(SMALLEST_PEAK)
    for index in range(0, dim, LANES):
        values = load(x, index, dim)
        peak = maximum(maximum(peak, values), splat(0) - values)
    scale = lane_max(peak) / np.float32(127)
    for index in range(0, dim, LANES):
        store(x, index, dim, load(x, index, dim) / splat(scale))
    return scale


def _rope_write(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    dim = args.head_dim
    head_bytes = args.head_dim * 4
    one = np.float32(1)
    for token in range(first, end):
        position = ints(args.positions)[token]
        heads = row_address(args.qkv, token)
        for index in range(args.num_heads + args.num_kv_heads):
            head = heads + index * head_bytes
            if args.head_scales:
                scale = args.head_scales + (index >= args.num_heads) * head_bytes
                normalize(head, head, dim, scale, np.int64(0), args.eps)
            if args.rotation:
                rotate(head, dim, args.rotation + ints(args.rope_positions)[token] * head_bytes, one, one)

        table = ints(row_address(args.block_table, ints(args.token_rows)[token]))
        block = row_address(args.blocks, table[position // BLOCK_TOKENS])
        slot = position % BLOCK_TOKENS
        for index in range(2 * args.num_kv_heads):
            head = heads + (args.num_heads + index) * head_bytes
            stored = block + index * args.stored_head_bytes
            if args.scales_offset:
                floats(stored + args.scales_offset)[slot] = _fit_in_bytes(head, dim)
            if index < args.num_kv_heads:
                # Keys are stored transposed, so that both products of attention run across a panel's columns.
                write_column(stored, args.storage, dim, slot, head)
            else:
                write_row(stored, args.storage, BLOCK_TOKENS, slot, head, dim)


def paged_arguments(kv: ops.PagedKV, batch: Batch) -> dict[str, Argument]:
    """Returns the arguments that a kernel needs to find a token's keys and values."""
    return {
        "token_rows": batch.token_rows,
        "positions": batch.positions,
        "rope_positions": batch.rope_positions,
        "blocks": kv.blocks,
        "block_table": kv.block_table,
        "stored_head_bytes": kv.blocks.stride(2) * kv.blocks.itemsize,
        "scales_offset": kv.is_scaled * BLOCK_TOKENS * padded(kv.head_dim),
        "num_heads": kv.num_heads,
        "num_kv_heads": kv.num_kv_heads,
        "head_dim": kv.head_dim,
    }


def record_rope_write(op: ops.RopeWrite, batch: Batch) -> Call:
    arguments = paged_arguments(op.kv, batch) | {
        "qkv": op.qkv,
        "storage": STORAGE[op.kv.blocks.dtype],
        "rotation": None if op.rotation is None else op.rotation.view(-1),
        "head_scales": None if op.head_scales is None else op.head_scales.view(-1),
        "eps": float(op.eps),
    }
    return record_call(_rope_write, arguments, ops.Rows.TOKENS, TASK_ROWS)

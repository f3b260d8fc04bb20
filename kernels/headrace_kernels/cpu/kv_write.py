"""RoPE, and storing keys and values. In int8, a block's head holds its 32 scales after its values."""

import math

import numpy as np

from headrace_kernels import BLOCK_TOKENS, SMALLEST_PEAK, ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.calls import Argument, Call, record_call
from headrace_kernels.cpu.jit import LANES, helper
from headrace_kernels.cpu.panels import STORAGE, padded, write_column, write_row
from headrace_kernels.cpu.pointers import Record, floats, head_address, ints, row_address
from headrace_kernels.cpu.rowwise import TASK_ROWS, dot, normalize, scale_into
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
def _separate_pairs(head: int, dim: int, scratch: int) -> None:
    """Moves the values at even places into the first half, and the others into the second."""
    scale_into(scratch, head, dim, np.float32(1))
    for index in range(dim // 2):
        floats(head)[index] = floats(scratch)[2 * index]
        floats(head)[dim // 2 + index] = floats(scratch)[2 * index + 1]


@helper
def _normalize_head(args: Record, head: int, token: int, index: int) -> None:
    dim = args.head_dim
    is_key = np.int64(index >= args.num_heads)
    if not args.mean_squares:
        normalize(head, head, dim, args.head_scales + is_key * dim * 4, np.int64(0), args.eps)
        return
    factor = splat(1 / math.sqrt(floats(args.mean_squares + token * args.mean_squares_stride)[is_key] + args.eps))
    scales = floats(args.head_scales + index * dim * 4)
    for place in range(0, dim, LANES):
        store(floats(head), place, dim, load(floats(head), place, dim) * factor * load(scales, place, dim))


@helper
def fit_in_bytes(head: int, dim: int) -> float:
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
        rope_position = ints(args.rope_positions)[token]
        rope_row = np.int64(rope_position) + ints(args.rope_offsets)[token]
        heads = row_address(args.qkv, token)
        for index in range(args.num_heads + args.num_kv_heads):
            head = heads + index * head_bytes
            if args.head_scales:
                _normalize_head(args, head, token, index)
            if args.is_interleaved:
                _separate_pairs(head, args.rotary_dim, scratch)
            if args.rotation:
                rotate(head, args.rotary_dim, args.rotation + rope_row * args.rotary_dim * 4, one, one)
        if args.query_scales:
            scale_into(heads, heads, args.num_heads * dim, floats(args.query_scales)[rope_position])

        table = ints(row_address(args.block_table, ints(args.token_rows)[token]))
        block = row_address(args.blocks, table[position // BLOCK_TOKENS])
        slot = position % BLOCK_TOKENS
        for index in range(2 * args.num_kv_heads):
            head = heads + (args.num_heads + index) * head_bytes
            stored = block + index * args.stored_head_bytes
            if args.scales_offset:
                floats(stored + args.scales_offset)[slot] = fit_in_bytes(head, dim)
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
        "rope_offsets": batch.rope_offsets,
        "storage": STORAGE[op.kv.blocks.dtype],
        "rotation": None if op.rotation is None else op.rotation.view(-1),
        "head_scales": None if op.head_scales is None else op.head_scales.view(-1),
        "eps": float(op.eps),
        "rotary_dim": op.rotary_dim,
        "is_interleaved": op.is_interleaved,
        "query_scales": op.query_scales,
        "mean_squares": None if op.mean_squares is None else op.mean_squares[0],
        "mean_squares_stride": None if op.mean_squares is None else op.mean_squares.stride(0) * 4,
    }
    return record_call(_rope_write, arguments, ops.Rows.TOKENS, TASK_ROWS, scratch_bytes=4 * op.rotary_dim)


def _norm_rope(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    one = np.float32(1)
    for row in range(first, end):
        for index in range(args.num_heads):
            source = head_address(args.x, row, index)
            head = head_address(args.out, row, index)
            if args.scales:
                normalize(head, source, args.dim, args.scales + index * args.scales_stride, np.int64(0), args.eps)
            else:
                scale_into(head, source, args.dim, one)
            if args.is_interleaved:
                _separate_pairs(head, args.rotary_dim, scratch)
            if args.rotation:
                rope_row = np.int64(ints(args.rope_positions)[row]) + ints(args.rope_offsets)[row]
                angles = args.rotation + rope_row * args.rotary_dim * 4
                rotate(head, args.rotary_dim, angles, one, one)


def record_norm_rope(op: ops.NormRope, batch: Batch) -> Call:
    _, num_heads, dim = op.x.shape
    arguments: dict[str, Argument] = {
        "x": op.x,
        "out": op.out,
        "num_heads": num_heads,
        "dim": dim,
        "scales": None if op.scales is None else op.scales[0],
        "scales_stride": 4 * dim if op.scales is not None and len(op.scales) > 1 else 0,
        "eps": float(op.eps),
        "rotation": None if op.rotation is None else op.rotation.view(-1),
        "rotary_dim": op.rotary_dim,
        "is_interleaved": op.is_interleaved,
        "rope_positions": batch.rope_positions,
        "rope_offsets": batch.rope_offsets,
    }
    return record_call(_norm_rope, arguments, op.rows, TASK_ROWS, scratch_bytes=4 * op.rotary_dim)


def _mean_squares(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    for token in range(first, end):
        queries = row_address(args.qkv, token)
        out = floats(row_address(args.out, token))
        out[0] = dot(queries, queries, args.query_width) / args.query_width * args.factor
        keys = queries + args.query_width * 4
        out[1] = dot(keys, keys, args.key_width) / args.key_width * args.factor


def record_mean_squares(op: ops.MeanSquares, batch: Batch) -> Call:
    arguments: dict[str, Argument] = {
        "qkv": op.qkv,
        "out": op.out,
        "query_width": op.query_width,
        "key_width": op.key_width,
        "factor": float(op.factor),
    }
    return record_call(_mean_squares, arguments, ops.Rows.TOKENS, TASK_ROWS)

"""Kernels that treat each token by itself: embedding, norms, activations, and RoPE with the KV write."""

import math

import numpy as np

from headrace_kernels import BLOCK_TOKENS, ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.calls import Argument, Call, record_call
from headrace_kernels.cpu.jit import LANES, helper
from headrace_kernels.cpu.panels import STORAGE, read_column, write_column, write_row
from headrace_kernels.cpu.pointers import Record, floats, ints, row_address
from headrace_kernels.cpu.vectors import exp, fma, lane_sum, load, load_or, splat, store

_TASK_ROWS = 8


def _embed(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    for token in range(first, end):
        position = np.int64(ints(args.positions)[token])
        token_id = np.int64(ints(row_address(args.tokens, ints(args.token_rows)[token]))[position])
        out = row_address(args.out, token)
        read_column(out, args.table, args.storage, args.width, token_id, False)
        if args.position_table:
            read_column(
                out, args.position_table, args.position_storage, args.width, np.int64(ints(args.places)[token]), True
            )


def record_embed(op: ops.Embed, batch: Batch) -> Call:
    """Reads the packed table, so that a tied output head shares it."""
    position_table = op.position_table.data if op.position_table else None
    arguments: dict[str, Argument] = {
        "out": op.out,
        "tokens": batch.tokens,
        "token_rows": batch.token_rows,
        "positions": batch.positions,
        "places": batch.places,
        "width": op.table.inputs,
        "table": op.table.data.flatten(),
        "storage": STORAGE[op.table.data.dtype],
        "position_table": None if position_table is None else position_table.flatten(),
        "position_storage": None if position_table is None else STORAGE[position_table.dtype],
    }
    return record_call(_embed, arguments, ops.Rows.TOKENS, _TASK_ROWS)


@helper
def _normalise(out: int, source: int, width: int, scale: int, bias: int, eps: float) -> None:
    x, mean = floats(source), np.float32(0)
    if bias:
        total = splat(0)
        for index in range(0, width, LANES):
            total = total + load(x, index, width)
        mean = lane_sum(total) / np.float32(width)
    squares = splat(0)
    for index in range(0, width, LANES):
        centred = load_or(x, index, width, mean) - splat(mean)
        squares = fma(centred, centred, squares)
    factor = splat(1 / math.sqrt(lane_sum(squares) / width + eps))
    for index in range(0, width, LANES):
        result = (load(x, index, width) - splat(mean)) * factor * load(floats(scale), index, width)
        if bias:
            result = result + load(floats(bias), index, width)
        store(floats(out), index, width, result)


def _norm(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    for row in range(first, end):
        source = ints(args.sources)[row] if args.sources else row
        _normalise(row_address(args.out, row), row_address(args.x, source), args.width, args.scale, args.bias, args.eps)


def record_norm(op: ops.Norm, batch: Batch) -> Call:
    arguments: dict[str, Argument] = {
        "x": op.x,
        "out": op.out,
        "sources": batch.output_tokens if op.rows is ops.Rows.OUTPUTS else None,
        "width": op.x.shape[1],
        "scale": op.scale,
        "bias": op.bias,
        "eps": float(op.eps),
    }
    return record_call(_norm, arguments, op.rows, _TASK_ROWS)


def _activation(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    width, one, linear, cubic = args.width, splat(1), splat(-args.linear), splat(-args.cubic)
    for row in range(first, end):
        x, out = floats(row_address(args.x, row)), floats(row_address(args.out, row))
        for index in range(0, width, LANES):
            value = load(x, index, width)
            result = value / (one + exp(value * fma(value * value, cubic, linear)))
            if args.gated:
                result = result * load(x, width + index, 2 * width)
            store(out, index, width, result)


def record_activation(op: ops.Activation, batch: Batch) -> Call:
    linear, cubic = ops.SIGMOID_CURVES[op.function]
    arguments: dict[str, Argument] = {
        "x": op.x,
        "out": op.out,
        "width": op.out.shape[1],
        "linear": linear,
        "cubic": cubic,
        "gated": op.gated,
    }
    return record_call(_activation, arguments, ops.Rows.TOKENS, _TASK_ROWS)


@helper
def _rotate(head: int, dim: int, rotation: int) -> None:
    x, angles, half = floats(head), floats(rotation), dim // 2
    for index in range(0, half, LANES):
        low, high = load(x, index, half), load(x, half + index, dim)
        cos, sin = load(angles, index, half), load(angles, half + index, dim)
        store(x, index, half, low * cos - high * sin)
        store(x, half + index, dim, high * cos + low * sin)


def _rope_write(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    dim, head_bytes = args.head_dim, args.head_dim * 4
    for token in range(first, end):
        position, heads = ints(args.positions)[token], row_address(args.qkv, token)
        for index in range(args.query_heads + args.kv_heads):
            head = heads + index * head_bytes
            if args.head_scales:
                scale = args.head_scales + (index >= args.query_heads) * head_bytes
                _normalise(head, head, dim, scale, np.int64(0), args.eps)
            if args.rotation:
                _rotate(head, dim, args.rotation + ints(args.places)[token] * head_bytes)

        table = ints(row_address(args.block_table, ints(args.token_rows)[token]))
        block, slot = row_address(args.blocks, table[position // BLOCK_TOKENS]), position % BLOCK_TOKENS
        for index in range(args.kv_heads):
            # Keys are stored transposed, so that both products of attention run across a panel's columns.
            key = heads + (args.query_heads + index) * head_bytes
            write_column(block + index * args.stored_head_bytes, args.storage, dim, slot, key)
            values = block + (args.kv_heads + index) * args.stored_head_bytes
            write_row(values, args.storage, BLOCK_TOKENS, slot, key + args.kv_heads * head_bytes, dim)


def paged_arguments(kv: ops.PagedKV, batch: Batch) -> dict[str, Argument]:
    """What a kernel needs to find a token's keys and values."""
    return {
        "token_rows": batch.token_rows,
        "positions": batch.positions,
        "blocks": kv.blocks,
        "block_table": kv.block_table,
        "stored_head_bytes": kv.blocks.stride(2) * kv.blocks.itemsize,
        "query_heads": kv.query_heads,
        "kv_heads": kv.kv_heads,
        "head_dim": kv.head_dim,
    }


def record_rope_write(op: ops.RopeWrite, batch: Batch) -> Call:
    arguments = paged_arguments(op.kv, batch) | {
        "qkv": op.qkv,
        "places": batch.places,
        "storage": STORAGE[op.kv.blocks.dtype],
        "rotation": None if op.rotation is None else op.rotation.view(-1),
        "head_scales": None if op.head_scales is None else op.head_scales.view(-1),
        "eps": float(op.eps),
    }
    return record_call(_rope_write, arguments, ops.Rows.TOKENS, _TASK_ROWS)

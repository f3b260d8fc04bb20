"""Kernels that treat each token by itself: embedding, norms and activations."""

import math

import numpy as np

from headrace_kernels import ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.calls import Argument, Call, record_call
from headrace_kernels.cpu.compact import read_compact_column
from headrace_kernels.cpu.jit import LANES, helper
from headrace_kernels.cpu.panels import COMPACT, QUADS, STORAGE, read_column
from headrace_kernels.cpu.pointers import Record, floats, ints, row_address
from headrace_kernels.cpu.quads import read_quad_column
from headrace_kernels.cpu.vectors import exp, fma, lane_sum, load, load_or, splat, store

TASK_ROWS = 8


@helper
def _look_up(out: int, table: int, storage: int, width: int, index: int, accumulate: bool) -> None:
    if storage == QUADS:  # never a table of positions
        read_quad_column(out, table, width, index)
    elif storage == COMPACT:
        read_compact_column(out, table, width, index, accumulate)
    else:
        read_column(out, table, storage, width, index, accumulate)


def _embed(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    for token in range(first, end):
        position = np.int64(ints(args.positions)[token])
        token_id = np.int64(ints(row_address(args.tokens, ints(args.token_rows)[token]))[position])
        out, place = row_address(args.out, token), np.int64(ints(args.places)[token])
        _look_up(out, args.table, args.storage, args.width, token_id, False)
        if args.position_table:
            _look_up(out, args.position_table, args.position_storage, args.width, place, True)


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
    return record_call(_embed, arguments, ops.Rows.TOKENS, TASK_ROWS)


def _gather(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    for row in range(first, end):
        x, out = floats(row_address(args.x, ints(args.sources)[row])), floats(row_address(args.out, row))
        for index in range(0, args.width, LANES):
            store(out, index, args.width, load(x, index, args.width))


def record_gather(op: ops.Gather, batch: Batch) -> Call:
    arguments: dict[str, Argument] = {"x": op.x, "out": op.out, "sources": batch.output_tokens, "width": op.x.shape[1]}
    return record_call(_gather, arguments, op.rows, TASK_ROWS)


@helper
def normalise(out: int, source: int, width: int, scale: int, bias: int, eps: float) -> None:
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
        normalise(row_address(args.out, row), row_address(args.x, row), args.width, args.scale, args.bias, args.eps)


def record_norm(op: ops.Norm, batch: Batch) -> Call:
    arguments: dict[str, Argument] = {
        "x": op.x,
        "out": op.out,
        "width": op.x.shape[1],
        "scale": op.scale,
        "bias": op.bias,
        "eps": float(op.eps),
    }
    return record_call(_norm, arguments, op.rows, TASK_ROWS)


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
    return record_call(_activation, arguments, op.rows, TASK_ROWS)

"""Kernels that treat each row by itself: pooling, norms and activations."""

import math

import numpy as np

from headrace_kernels import ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.calls import Argument, Call, record_call
from headrace_kernels.cpu.jit import LANES, helper
from headrace_kernels.cpu.pointers import Record, floats, ints, row_address
from headrace_kernels.cpu.vectors import (
    Vector,
    exp,
    fma,
    lane_sum,
    load,
    load_or,
    maximum,
    soft_cap,
    splat,
    store,
    where_less,
)

TASK_ROWS = 8
_LAST, _MAX, _MEAN, _WEIGHTED = map(ops.POOLINGS.index, ("lasttoken", "max", "mean", "weightedmean"))
_GELU, _RELU, _RELU2, _TANH, _CLAMPED_SWIGLU = map(
    ops.ACTIVATIONS.index, ("gelu", "relu", "relu2", "tanh", "clamped_swiglu")
)
# erfc(z) is this polynomial in 1 / (1 + p * z), times exp(-z * z), to 1.5e-7: Abramowitz and Stegun, 7.1.26.
_ERFC_P = 0.3275911
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


@helper
def scale_into(out: int, source: int, width: int, factor: float) -> None:
    for index in range(0, width, LANES):
        store(floats(out), index, width, load(floats(source), index, width) * splat(factor))


@helper
def add_into(out: int, source: int, width: int, factor: float) -> None:
    for index in range(0, width, LANES):
        total = fma(load(floats(source), index, width), splat(factor), load(floats(out), index, width))
        store(floats(out), index, width, total)


@helper
def dot(left: int, right: int, width: int) -> float:
    total = splat(0)
    for index in range(0, width, LANES):
        total = fma(load(floats(left), index, width), load(floats(right), index, width), total)
    return lane_sum(total)


def _gather(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    for row in range(first, end):
        x = floats(row_address(args.x, ints(args.sources)[row]))
        out = floats(row_address(args.out, row))
        for index in range(0, args.width, LANES):
            store(out, index, args.width, load(x, index, args.width))


def record_gather(op: ops.Gather, batch: Batch) -> Call:
    sources = batch.output_tokens if op.sources is None else op.sources
    arguments: dict[str, Argument] = {"x": op.x, "out": op.out, "sources": sources, "width": op.x.shape[1]}
    return record_call(_gather, arguments, op.rows, TASK_ROWS)


def _pool(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    for output in range(first, end):
        last = ints(args.output_tokens)[output]
        count = ints(args.positions)[last] + 1
        out = row_address(args.out, output)
        start = last + 1 - count
        is_mean = args.mode >= _MEAN
        total = count * (count + 1) / 2 if args.mode == _WEIGHTED else count if args.mode == _MEAN else math.sqrt(count)
        scale_into(out, row_address(args.x, last if args.mode == _LAST else start), args.width, np.float32(1))
        for rank in range(1, count if args.mode >= _MAX else 0):
            x = row_address(args.x, start + rank)
            if is_mean:
                add_into(out, x, args.width, np.float32(rank + 1 if args.mode == _WEIGHTED else 1))
            else:
                for index in range(0, args.width, LANES):
                    larger = maximum(load(floats(out), index, args.width), load(floats(x), index, args.width))
                    store(floats(out), index, args.width, larger)
        if is_mean:
            scale_into(out, out, args.width, np.float32(1 / total))


def record_pool(op: ops.Pool, batch: Batch) -> Call:
    arguments: dict[str, Argument] = {"x": op.x, "out": op.out, "width": op.x.shape[1]}
    arguments |= {"output_tokens": batch.output_tokens, "positions": batch.positions}
    return record_call(_pool, arguments | {"mode": ops.POOLINGS.index(op.mode)}, op.rows, 1)


@helper
def normalize(out: int, source: int, width: int, scale: int, bias: int, eps: float) -> None:
    x = floats(source)
    mean = np.float32(0)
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
        out = row_address(args.out, row)
        target = scratch if args.accumulate else out
        normalize(target, row_address(args.x, row), args.width, args.scale, args.bias, args.eps)
        if args.accumulate:
            add_into(out, scratch, args.width, np.float32(1))


def record_norm(op: ops.Norm, batch: Batch) -> Call:
    arguments: dict[str, Argument] = {
        "x": op.x,
        "out": op.out,
        "width": op.x.shape[1],
        "scale": op.scale,
        "bias": op.bias,
        "eps": float(op.eps),
        "accumulate": op.accumulate,
    }
    return record_call(_norm, arguments, op.rows, TASK_ROWS, scratch_bytes=4 * op.x.shape[1])


@helper
def _gelu(x: Vector) -> Vector:
    size = maximum(x, splat(0) - x)
    base = splat(1) / fma(size, splat(_ERFC_P / math.sqrt(2)), splat(1))
    series = splat(0)
    for term in _ERFC_TERMS:
        series = fma(series, base, splat(term / 2))
    return maximum(x, splat(0)) - size * base * series * exp(x * x * splat(-0.5))


def _activation(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    width = args.width
    one = splat(1)
    linear = splat(-args.linear)
    cubic = splat(-args.cubic)
    limit = splat(args.limit)
    for row in range(first, end):
        x = floats(row_address(args.x, row))
        out = floats(row_address(args.out, row))
        for index in range(0, width, LANES):
            value = load(x, index, width)
            if args.function == _CLAMPED_SWIGLU:
                value = where_less(limit, value, limit, value)
            if args.function == _GELU:
                result = _gelu(value)
            elif args.function == _RELU:
                result = maximum(value, splat(0))
            elif args.function == _RELU2:
                result = maximum(value, splat(0)) * value
            elif args.function == _TANH:
                result = soft_cap(value, args.limit)
            else:
                result = value / (one + exp(value * fma(value * value, cubic, linear)))
            if args.gated:
                up = load(x, width + index, 2 * width)
                if args.function == _CLAMPED_SWIGLU:
                    up = maximum(where_less(limit, up, limit, up), splat(-args.limit)) + one
                result = result * up
            store(out, index, width, result)


def record_activation(op: ops.Activation, batch: Batch) -> Call:
    linear, cubic = op.sigmoid_curve
    arguments: dict[str, Argument] = {
        "x": op.x,
        "out": op.out,
        "width": op.out.shape[1],
        "linear": float(linear),
        "cubic": cubic,
        "gated": op.gated,
        "function": ops.ACTIVATIONS.index(op.function),
        "limit": float(op.limit),
    }
    return record_call(_activation, arguments, op.rows, TASK_ROWS)

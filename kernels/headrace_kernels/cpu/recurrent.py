"""Layers that carry a state from token to token. A task is one sequence's run, and some channels or one head."""

import math

import numpy as np

from headrace_kernels import ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.calls import Argument, Call, optional_matrix, record_call
from headrace_kernels.cpu.jit import LANES, helper
from headrace_kernels.cpu.pointers import Pointer, Record, floats, ints, row_address
from headrace_kernels.cpu.vectors import Vector, exp, fma, lane_sum, load, sigmoid, splat, store

_TASK_CHANNELS = 512
_STRIP = 4 * LANES
"""A head's matrix is updated in strips of so many columns, which stay in the L1 cache for a whole run."""
_L2_NORM_EPS = ops.L2_NORM_EPS


def _run_arguments(batch: Batch) -> dict[str, Argument]:
    return {
        "run_starts": batch.run_starts,
        "run_lengths": batch.run_lengths,
        "run_kept": batch.run_kept,
        "token_rows": batch.token_rows,
        "positions": batch.positions,
    }


@helper
def _clear(address: int, start: int, stop: int) -> None:
    for index in range(start, stop, LANES):
        store(floats(address), index, stop, splat(0))


@helper
def _conv_input(args: Record, state: int, first_token: int, offset: int, index: int, stop: int) -> Vector:
    """Returns the input of the token at this offset in the run. A negative offset reaches into the state."""
    if offset < 0:
        return load(floats(state + (args.taps - 1 + offset) * args.width * 4), index, stop)
    values = load(floats(row_address(args.x, first_token + offset)), index, stop)
    if args.input_gate[0]:
        values = values * load(floats(row_address(args.input_gate, first_token + offset)), index, stop)
    return values


def _causal_conv(args: Record, run: int, end: int, column: int, scratch: int) -> None:
    length = np.int64(ints(args.run_lengths)[run])
    if not length:
        return
    first_token = np.int64(ints(args.run_starts)[run])
    state = row_address(args.state, ints(args.token_rows)[first_token])
    start = column * _TASK_CHANNELS
    stop = min(start + _TASK_CHANNELS, args.width)
    history = args.taps - 1
    for tap in range(history if ints(args.positions)[first_token] == 0 else 0):
        _clear(state + tap * args.width * 4, start, stop)

    for offset in range(length):
        for index in range(start, stop, LANES):
            total = load(floats(args.bias), index, stop) if args.bias else splat(0)
            for tap in range(args.taps):
                values = _conv_input(args, state, first_token, offset - history + tap, index, stop)
                total = fma(values, load(floats(row_address(args.weight, tap)), index, stop), total)
            if args.uses_silu:
                total = total * sigmoid(total)
            if args.output_gate[0]:
                total = total * load(floats(row_address(args.output_gate, first_token + offset)), index, stop)
            store(floats(row_address(args.out, first_token + offset)), index, stop, total)

    # An entry only ever takes the place of an older one, so the state can be shifted in place.
    for tap in range(history):
        offset = ints(args.run_kept)[run] - history + tap
        for index in range(start, stop, LANES):
            values = _conv_input(args, state, first_token, offset, index, stop)
            store(floats(state + tap * args.width * 4), index, stop, values)


def record_causal_conv(op: ops.CausalConv, batch: Batch) -> Call:
    taps, width = op.weight.shape
    arguments = _run_arguments(batch) | {
        "x": op.x,
        "out": op.out,
        "state": op.state,
        "weight": op.weight,
        "bias": op.bias,
        "uses_silu": op.uses_silu,
        "input_gate": optional_matrix(op.input_gate),
        "output_gate": optional_matrix(op.output_gate),
        "taps": taps,
        "width": width,
    }
    return record_call(_causal_conv, arguments, ops.Rows.SPANS, 1, -(-width // _TASK_CHANNELS))


@helper
def _inverse_length(head: Pointer, dim: int) -> float:
    squares = splat(0)
    for index in range(0, dim, LANES):
        values = load(head, index, dim)
        squares = fma(values, values, squares)
    return 1 / math.sqrt(lane_sum(squares) + _L2_NORM_EPS)


@helper
def _load_strip(address: int, width: int) -> tuple[Vector, Vector, Vector, Vector]:
    row = floats(address)
    return load(row, 0, width), load(row, LANES, width), load(row, 2 * LANES, width), load(row, 3 * LANES, width)


@helper
def _store_strip(address: int, width: int, a: Vector, b: Vector, c: Vector, d: Vector) -> None:
    row = floats(address)
    store(row, 0, width, a)
    store(row, LANES, width, b)
    store(row, 2 * LANES, width, c)
    store(row, 3 * LANES, width, d)


@helper
def _advance_strip(args: Record, token: int, head: int, column: int, source: int, target: int) -> None:
    """Takes one token into a strip of a head's matrix, which it reads from `source` and writes to `target`.

    The four vectors of a strip's row are called a to d. They give the processor four sums to work on at once.
    """
    key_dim = args.key_dim
    width = min(args.value_dim - column, _STRIP)
    row_bytes = width * 4
    key_offset = head // args.heads_per_key * key_dim * 4
    queries = floats(row_address(args.queries, token) + key_offset)
    keys = floats(row_address(args.keys, token) + key_offset)
    value_offset = (head * args.value_dim + column) * 4
    value_a, value_b, value_c, value_d = _load_strip(row_address(args.values, token) + value_offset, width)
    raw_step = float(floats(row_address(args.steps, token))[head] + floats(args.step_bias)[head])
    step = max(raw_step, 0.0) + math.log1p(math.exp(-abs(raw_step)))
    step = min(max(step, args.min_step), args.max_step)
    decay = exp(splat(step * floats(args.decay_rates)[head]))

    gain = splat(step)
    query_scale = splat(1)
    recall = a = b = c = d = splat(0)
    if args.betas[0]:
        for index in range(key_dim):
            key = splat(keys[index])
            old_a, old_b, old_c, old_d = _load_strip(source + index * row_bytes, width)
            a, b, c, d = fma(key, old_a, a), fma(key, old_b, b), fma(key, old_c, c), fma(key, old_d, d)
        key_scale = splat(_inverse_length(keys, key_dim))
        recall = key_scale * decay
        gain = key_scale * sigmoid(splat(floats(row_address(args.betas, token))[head]))
        query_scale = splat(_inverse_length(queries, key_dim) / math.sqrt(key_dim))
    change_a = (value_a - a * recall) * gain
    change_b = (value_b - b * recall) * gain
    change_c = (value_c - c * recall) * gain
    change_d = (value_d - d * recall) * gain

    a = b = c = d = splat(0)
    for index in range(key_dim):
        key = splat(keys[index])
        query = splat(queries[index])
        old_a, old_b, old_c, old_d = _load_strip(source + index * row_bytes, width)
        new_a = fma(old_a, decay, key * change_a)
        new_b = fma(old_b, decay, key * change_b)
        new_c = fma(old_c, decay, key * change_c)
        new_d = fma(old_d, decay, key * change_d)
        _store_strip(target + index * row_bytes, width, new_a, new_b, new_c, new_d)
        a, b, c, d = fma(query, new_a, a), fma(query, new_b, b), fma(query, new_c, c), fma(query, new_d, d)

    skip = splat(floats(args.skip)[head]) if args.skip else splat(0)
    _store_strip(
        row_address(args.out, token) + value_offset,
        width,
        fma(value_a, skip, a * query_scale),
        fma(value_b, skip, b * query_scale),
        fma(value_c, skip, c * query_scale),
        fma(value_d, skip, d * query_scale),
    )


def _recurrence(args: Record, run: int, end: int, head: int, scratch: int) -> None:
    """A head's matrix is stored strip by strip. A draft goes on from a copy of the strip in `scratch`."""
    length = np.int64(ints(args.run_lengths)[run])
    if not length:
        return
    first_token = np.int64(ints(args.run_starts)[run])
    matrix = row_address(args.state, ints(args.token_rows)[first_token]) + head * args.key_dim * args.value_dim * 4
    if ints(args.positions)[first_token] == 0:
        _clear(matrix, np.int64(0), args.key_dim * args.value_dim)
    for column in range(0, args.value_dim, _STRIP):
        source = strip = matrix + column * args.key_dim * 4
        for offset in range(length):
            target = strip if offset < ints(args.run_kept)[run] else scratch
            _advance_strip(args, first_token + offset, head, column, source, target)
            source = target


def record_recurrence(op: ops.Recurrence, batch: Batch) -> Call:
    min_step, max_step = op.step_limits
    arguments = _run_arguments(batch) | {
        "queries": op.queries,
        "keys": op.keys,
        "values": op.values,
        "steps": op.steps,
        "betas": optional_matrix(op.betas),
        "out": op.out,
        "state": op.state,
        "decay_rates": op.decay_rates,
        "step_bias": op.step_bias,
        "skip": op.skip,
        "min_step": float(min_step),
        "max_step": float(max_step),
        "key_dim": op.key_dim,
        "value_dim": op.value_dim,
        "heads_per_key": op.heads_per_key,
    }
    return record_call(_recurrence, arguments, ops.Rows.SPANS, 1, op.num_heads, scratch_bytes=4 * _STRIP * op.key_dim)

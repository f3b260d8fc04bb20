"""Gates on a mixer's result, and the copy that separates them from a fused projection."""

import math

import numpy as np

from headrace_kernels import ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.calls import Argument, Call, optional_matrix, record_call
from headrace_kernels.cpu.jit import LANES, helper
from headrace_kernels.cpu.pointers import Record, floats, head_address, ints, row_address
from headrace_kernels.cpu.rowwise import TASK_ROWS, dot
from headrace_kernels.cpu.vectors import Vector, fma, lane_sum, load, sigmoid, splat, store

_SMALLEST_MATCH = ops.SMALLEST_MATCH


def _select(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    columns = ints(args.columns)
    for token in range(first, end):
        x = floats(row_address(args.x, token))
        out = floats(row_address(args.out, token))
        for index in range(args.width):
            out[index] = x[columns[index]]


def record_select(op: ops.Select, batch: Batch) -> Call:
    arguments: dict[str, Argument] = {"x": op.x, "out": op.out, "columns": op.columns, "width": len(op.columns)}
    return record_call(_select, arguments, op.rows, TASK_ROWS)


@helper
def _gated(args: Record, row: int, group: int, index: int) -> Vector:
    values = load(floats(head_address(args.x, row, group)), index, args.width) * splat(args.factor)
    if not args.gate[0]:
        return values
    gates = floats(head_address(args.gate, row, group))
    gate = load(gates, index, args.width) if args.gate[3] else splat(gates[0])
    return values * (sigmoid(gate) if args.uses_sigmoid else gate)


def _multiply(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    for row in range(first, end):
        for group in range(args.out_groups):
            out = floats(head_address(args.out, row, group))
            for index in range(0, args.width, LANES):
                total = _gated(args, row, group, index)
                for summed in range(args.out_groups, args.groups):
                    total = total + _gated(args, row, summed, index)
                if args.accumulate:
                    total = total + load(out, index, args.width)
                store(out, index, args.width, total)


def record_multiply(op: ops.Multiply, batch: Batch) -> Call:
    arguments: dict[str, Argument] = {
        "x": op.x,
        "out": op.out,
        "gate": optional_matrix(op.gate, ndim=3),
        "groups": op.x.shape[1],
        "out_groups": op.out.shape[1],
        "width": op.x.shape[2],
        "uses_sigmoid": op.uses_sigmoid,
        "factor": float(op.factor),
        "accumulate": op.accumulate,
    }
    return record_call(_multiply, arguments, op.rows, TASK_ROWS)


def _match(args: Record, first: int, end: int, group: int, scratch: int) -> None:
    for token in range(first, end):
        product = dot(head_address(args.x, token, group), head_address(args.other, token, group), args.width)
        root = math.sqrt(max(abs(product * args.factor), _SMALLEST_MATCH))
        floats(row_address(args.out, token))[group] = root * np.sign(product)


def record_match(op: ops.Match, batch: Batch) -> Call:
    _, num_groups, width = op.x.shape
    arguments: dict[str, Argument] = {"x": op.x, "other": op.other, "out": op.out, "width": width}
    return record_call(_match, arguments | {"factor": float(op.factor)}, ops.Rows.TOKENS, TASK_ROWS, num_groups)


def _gated_norm(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    for token in range(first, end):
        x = floats(row_address(args.x, token))
        gates = floats(row_address(args.gate, token))
        out = floats(row_address(args.out, token))
        for start in range(0, args.width, args.group_size):
            stop = start + args.group_size
            squares = splat(0)
            for index in range(start, stop, LANES):
                values = load(x, index, stop)
                gate = load(gates, index, stop)
                gated = (values if args.uses_sigmoid else values * gate) * sigmoid(gate)
                store(out, index, stop, gated)
                measured = gated if args.gates_first else values
                squares = fma(measured, measured, squares)
            factor = splat(1 / math.sqrt(lane_sum(squares) / args.group_size + args.eps))
            for index in range(start, stop, LANES):
                store(out, index, stop, load(out, index, stop) * factor * load(floats(args.scale), index, stop))


def record_gated_norm(op: ops.GatedNorm, batch: Batch) -> Call:
    arguments: dict[str, Argument] = {
        "x": op.x,
        "gate": op.gate,
        "out": op.out,
        "scale": op.scale,
        "width": op.x.shape[1],
        "group_size": op.group_size,
        "eps": float(op.eps),
        "gates_first": op.gates_first,
        "uses_sigmoid": op.uses_sigmoid,
    }
    return record_call(_gated_norm, arguments, ops.Rows.TOKENS, TASK_ROWS)

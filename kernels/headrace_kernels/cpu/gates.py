"""Gates on a mixer's result, and the copy that separates them from a fused projection."""

import math

from headrace_kernels import ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.calls import Argument, Call, record_call
from headrace_kernels.cpu.jit import LANES
from headrace_kernels.cpu.pointers import Record, floats, ints, row_address
from headrace_kernels.cpu.rowwise import TASK_ROWS, scale_into
from headrace_kernels.cpu.vectors import fma, lane_max, lane_sum, load, sigmoid, splat, store


def _select(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    columns = ints(args.columns)
    for token in range(first, end):
        x = floats(row_address(args.x, token))
        out = floats(row_address(args.out, token))
        for index in range(args.width):
            out[index] = x[columns[index]]


def record_select(op: ops.Select, batch: Batch) -> Call:
    arguments: dict[str, Argument] = {"x": op.x, "out": op.out, "columns": op.columns, "width": len(op.columns)}
    return record_call(_select, arguments, ops.Rows.TOKENS, TASK_ROWS)


def _sigmoid_gate(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    width = args.num_gates
    for token in range(first, end):
        gates = floats(row_address(args.gate, token))
        out = row_address(args.out, token)
        if args.run_length == 1:
            for index in range(0, width, LANES):
                store(floats(out), index, width, load(floats(out), index, width) * sigmoid(load(gates, index, width)))
        else:
            for index in range(width):
                run = out + index * args.run_length * 4
                scale_into(run, run, args.run_length, lane_max(sigmoid(splat(gates[index]))))


def record_sigmoid_gate(op: ops.SigmoidGate, batch: Batch) -> Call:
    num_gates = op.gate.shape[1]
    arguments: dict[str, Argument] = {"gate": op.gate, "out": op.out, "num_gates": num_gates}
    return record_call(
        _sigmoid_gate, arguments | {"run_length": op.out.shape[1] // num_gates}, ops.Rows.TOKENS, TASK_ROWS
    )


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
                gated = values * gate * sigmoid(gate)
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
    }
    return record_call(_gated_norm, arguments, ops.Rows.TOKENS, TASK_ROWS)

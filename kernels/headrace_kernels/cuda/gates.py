"""Gates on a mixer's result, and the copy that separates them from a fused projection."""

import triton
import triton.language as tl

from headrace_kernels import ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.launch import Launch, Workspace, await_inputs
from headrace_kernels.cuda.rowwise import sigmoid

_COLUMNS = tl.constexpr(1024)


@triton.jit
def _select(
    out: tl.tensor, x: tl.tensor, sources: tl.tensor, X_STRIDE: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    inside = columns < WIDTH
    values = tl.load(x + token * X_STRIDE + tl.load(sources + columns, inside, 0), inside)
    tl.store(out + token * WIDTH + columns, values, inside)


def plan_select(op: ops.Select, shape: StepShape, workspace: Workspace) -> list[Launch]:
    width = len(op.columns)
    grid = shape.tokens, triton.cdiv(width, _COLUMNS.value)
    return [Launch(_select, grid, (op.out, op.x, op.columns), {"X_STRIDE": op.x.stride(0), "WIDTH": width})]


@triton.jit
def _sigmoid_gate(
    out: tl.tensor,
    gate: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    RUN_LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    inside = columns < WIDTH
    gates = tl.load(gate + token * GATE_STRIDE + columns // RUN_LENGTH, inside, 0.0).to(tl.float32)
    values = tl.load(out + token * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, values * sigmoid(gates), inside)


def plan_sigmoid_gate(op: ops.SigmoidGate, shape: StepShape, workspace: Workspace) -> list[Launch]:
    width = op.out.shape[1]
    constants = {"GATE_STRIDE": op.gate.stride(0), "RUN_LENGTH": width // op.gate.shape[1], "WIDTH": width}
    return [Launch(_sigmoid_gate, (shape.tokens, triton.cdiv(width, _COLUMNS.value)), (op.out, op.gate), constants)]


@triton.jit
def _gated_norm(
    out: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    GATES_FIRST: tl.constexpr,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    inside = tl.arange(0, COLUMNS) < GROUP_SIZE
    columns = tl.program_id(1) * GROUP_SIZE + tl.arange(0, COLUMNS)
    values = tl.load(x + token * WIDTH + columns, inside, 0.0).to(tl.float32)
    gates = tl.load(gate + token * GATE_STRIDE + columns, inside, 0.0).to(tl.float32)
    gated = values * gates * sigmoid(gates)
    measured = gated if GATES_FIRST else values
    factor = tl.rsqrt(tl.sum(measured * measured) / GROUP_SIZE + EPS)
    tl.store(out + token * WIDTH + columns, gated * factor * tl.load(scale + columns, inside).to(tl.float32), inside)


def plan_gated_norm(op: ops.GatedNorm, shape: StepShape, workspace: Workspace) -> list[Launch]:
    width = op.x.shape[1]
    columns = triton.next_power_of_2(op.group_size)
    constants = {
        "GATE_STRIDE": op.gate.stride(0),
        "GATES_FIRST": op.gates_first,
        "EPS": op.eps,
        "WIDTH": width,
        "GROUP_SIZE": op.group_size,
        "COLUMNS": columns,
    }
    options = {"num_warps": min(max(columns // 256, 1), 8)}
    grid = shape.tokens, width // op.group_size
    return [Launch(_gated_norm, grid, (op.out, op.x, op.gate, op.scale), constants, options)]

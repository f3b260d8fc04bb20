"""Gates on a mixer's result, and the copy that separates them from a fused projection."""

import triton
import triton.language as tl

from headrace_kernels import ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.launch import Launch, Workspace, await_inputs, head_strides
from headrace_kernels.cuda.rowwise import sigmoid

_COLUMNS = tl.constexpr(1024)
_SMALLEST_MATCH = tl.constexpr(ops.SMALLEST_MATCH)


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
    grid = shape[op.rows], triton.cdiv(width, _COLUMNS.value)
    return [Launch(_select, grid, (op.out, op.x, op.columns), {"X_STRIDE": op.x.stride(0), "WIDTH": width})]


@triton.jit
def _multiply(
    out: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    OUT_ROW: tl.constexpr,
    OUT_HEAD: tl.constexpr,
    X_ROW: tl.constexpr,
    X_HEAD: tl.constexpr,
    GATE_ROW: tl.constexpr,
    GATE_HEAD: tl.constexpr,
    GATE_STEP: tl.constexpr,
    SUMMED: tl.constexpr,
    USES_SIGMOID: tl.constexpr,
    FACTOR: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    OUT_GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    places = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    inside = places < OUT_GROUPS * WIDTH
    groups = places // WIDTH
    columns = places % WIDTH
    total = tl.zeros([_COLUMNS], tl.float32)
    for summed in tl.static_range(SUMMED):
        values = tl.load(x + row * X_ROW + (groups + summed) * X_HEAD + columns, inside, 0.0).to(tl.float32) * FACTOR
        if gate is not None:
            sources = gate + row * GATE_ROW + (groups + summed) * GATE_HEAD + columns * GATE_STEP
            gates = tl.load(sources, inside, 0.0).to(tl.float32)
            values *= sigmoid(gates) if USES_SIGMOID else gates
        total += values
    targets = out + row * OUT_ROW + groups * OUT_HEAD + columns
    if ACCUMULATE:
        total += tl.load(targets, inside, 0.0).to(tl.float32)
    tl.store(targets, total, inside)


def plan_multiply(op: ops.Multiply, shape: StepShape, workspace: Workspace) -> list[Launch]:
    _, out_groups, width = op.out.shape
    constants = head_strides(out=op.out, x=op.x, gate=op.gate) | {
        "GATE_STEP": 0 if op.gate is None else op.gate.stride(2),
        "SUMMED": op.x.shape[1] // out_groups,
        "USES_SIGMOID": op.uses_sigmoid,
        "FACTOR": float(op.factor),
        "ACCUMULATE": op.accumulate,
        "OUT_GROUPS": out_groups,
        "WIDTH": width,
    }
    grid = shape[op.rows], triton.cdiv(out_groups * width, _COLUMNS.value)
    return [Launch(_multiply, grid, (op.out, op.x, op.gate), constants)]


@triton.jit
def _match(
    out: tl.tensor,
    x: tl.tensor,
    other: tl.tensor,
    X_ROW: tl.constexpr,
    X_HEAD: tl.constexpr,
    OTHER_ROW: tl.constexpr,
    OTHER_HEAD: tl.constexpr,
    FACTOR: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1)
    products = tl.zeros([_COLUMNS], tl.float32)
    for start in range(0, WIDTH, _COLUMNS):
        columns = start + tl.arange(0, _COLUMNS)
        left = tl.load(x + token * X_ROW + group * X_HEAD + columns, columns < WIDTH, 0.0)
        right = tl.load(other + token * OTHER_ROW + group * OTHER_HEAD + columns, columns < WIDTH, 0.0)
        products += left.to(tl.float32) * right.to(tl.float32)
    product = tl.sum(products) * FACTOR
    root = tl.sqrt(tl.maximum(tl.abs(product), _SMALLEST_MATCH))
    tl.store(
        out + token * tl.num_programs(1) + group, tl.where(product > 0, root, tl.where(product < 0, -root, product))
    )


def plan_match(op: ops.Match, shape: StepShape, workspace: Workspace) -> list[Launch]:
    _, num_groups, width = op.x.shape
    constants = head_strides(x=op.x, other=op.other) | {"FACTOR": float(op.factor), "WIDTH": width}
    return [Launch(_match, (shape.tokens, num_groups), (op.out, op.x, op.other), constants)]


@triton.jit
def _gated_norm(
    out: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    GATES_FIRST: tl.constexpr,
    USES_SIGMOID: tl.constexpr,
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
    gated = (values if USES_SIGMOID else values * gates) * sigmoid(gates)
    measured = gated if GATES_FIRST else values
    factor = tl.rsqrt(tl.sum(measured * measured) / GROUP_SIZE + EPS)
    tl.store(out + token * WIDTH + columns, gated * factor * tl.load(scale + columns, inside).to(tl.float32), inside)


def plan_gated_norm(op: ops.GatedNorm, shape: StepShape, workspace: Workspace) -> list[Launch]:
    width = op.x.shape[1]
    columns = triton.next_power_of_2(op.group_size)
    constants = {
        "GATE_STRIDE": op.gate.stride(0),
        "GATES_FIRST": op.gates_first,
        "USES_SIGMOID": op.uses_sigmoid,
        "EPS": op.eps,
        "WIDTH": width,
        "GROUP_SIZE": op.group_size,
        "COLUMNS": columns,
    }
    options = {"num_warps": min(max(columns // 256, 1), 8)}
    grid = shape.tokens, width // op.group_size
    return [Launch(_gated_norm, grid, (op.out, op.x, op.gate, op.scale), constants, options)]

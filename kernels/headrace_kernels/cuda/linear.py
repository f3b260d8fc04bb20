"""Products with weights: cuBLAS for plain ones, and one kernel for 8-bit weights and for deterministic programs.

cuBLAS picks its order of summing by the batch's size. The kernel sums down the inputs in fixed steps, and its tiles
are never so low that they would take another tensor-core instruction.
"""

import functools

import torch
import triton
import triton.language as tl

from headrace_kernels import ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.fp8 import as_fp8, fp8_step
from headrace_kernels.cuda.launch import Action, Launch, Workspace
from headrace_kernels.quantisation import FP8

_FEW_ROWS = 64
_ROUNDED_COLUMNS = 2048


@triton.jit
def _round_to_fp8(codes: tl.tensor, steps: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    peaks = tl.zeros([COLUMNS], tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        values = tl.load(x + row * WIDTH + start + columns, start + columns < WIDTH, 0.0).to(tl.float32)
        peaks = tl.maximum(peaks, tl.abs(values))
    step = fp8_step(tl.max(peaks))
    tl.store(steps + row, step)
    for start in range(0, WIDTH, COLUMNS):
        values = tl.load(x + row * WIDTH + start + columns, start + columns < WIDTH, 0.0).to(tl.float32)
        tl.store(codes + row * WIDTH + start + columns, as_fp8(values, step), start + columns < WIDTH)


@triton.jit
def multiply_tile(
    out: tl.tensor,
    x: tl.tensor,
    x_steps: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    out_rows: tl.tensor,
    live_rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The grid's second axis chooses the columns."""
    HAS_OFFSETS: tl.constexpr = weight.dtype.element_ty == tl.int8
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    live_columns, depths = columns < OUTPUTS, tl.arange(0, DEPTH)
    own_x, own_weights = x + rows[:, None] * INPUTS + depths, weight + columns[:, None] * INPUTS + depths
    sums, x_sums = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inside = depths < INPUTS - start
        factors = tl.load(own_x + start, live_rows[:, None] & inside, 0.0)
        weights = tl.load(own_weights + start, live_columns[:, None] & inside, 0.0).to(factors.dtype)
        # Hopper sums FP8 products in fewer bits than float32, so each step's sum is added apart.
        sums = tl.dot(factors, tl.trans(weights), sums, input_precision="ieee", max_num_imprecise_acc=DEPTH)
        if HAS_OFFSETS:
            x_sums += tl.sum(factors.to(tl.float32), 1)
    if scales is not None:
        sums *= tl.load(scales + columns, live_columns)
    if HAS_OFFSETS:
        sums += x_sums[:, None] * tl.load(scales + OUTPUTS + columns, live_columns)
    if x_steps is not None:
        sums *= tl.load(x_steps + rows, live_rows)[:, None]
    if bias is not None:
        sums += tl.load(bias + columns, live_columns).to(tl.float32)
    targets, live = out + out_rows[:, None] * OUTPUTS + columns, live_rows[:, None] & live_columns
    if ACCUMULATE:
        sums += tl.load(targets, live).to(tl.float32)
    tl.store(targets, sums, live)


@triton.jit(do_not_specialize=["num_rows"])
def _product(
    out: tl.tensor,
    x: tl.tensor,
    x_steps: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    num_rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    multiply_tile(
        out, x, x_steps, weight, scales, bias, rows, rows, rows < num_rows,
        OUTPUTS, INPUTS, ACCUMULATE, ROWS, COLUMNS, DEPTH,
    )  # fmt: skip


def _cublas(op: ops.Linear, rows: int) -> None:
    x, out, weight = op.x[:rows], op.out[:rows], op.weight.data.T
    if out.dtype != x.dtype:
        out.copy_(torch.nn.functional.linear(x, op.weight.data, op.bias))
    elif op.accumulate:
        out.addmm_(x, weight)
        if op.bias is not None:
            out.add_(op.bias)
    elif op.bias is None:
        torch.mm(x, weight, out=out)
    else:
        torch.addmm(op.bias, x, weight, out=out)


def plan_linear(op: ops.Linear, shape: StepShape, workspace: Workspace) -> list[Action]:
    rows, weight = shape[op.rows], op.weight
    if weight.scales is None and not workspace.deterministic:
        return [functools.partial(_cublas, op, rows)]
    x, x_steps, launches = inputs_for(weight, op.x, rows, workspace)
    tile, options = tile_for(weight, x.itemsize, rows, workspace)
    constants = {"OUTPUTS": weight.outputs, "INPUTS": weight.inputs, "ACCUMULATE": op.accumulate} | tile
    grid = triton.cdiv(rows, tile["ROWS"]), triton.cdiv(weight.outputs, tile["COLUMNS"])
    arguments = op.out, x, x_steps, weight.data, weight.scales, op.bias, rows
    return [*launches, Launch(_product, grid, arguments, constants, options)]


def plan_fetch(op: ops.Fetch, shape: StepShape, workspace: Workspace) -> list[Action]:
    def copy() -> None:
        op.out.copy_(op.source, non_blocking=True)

    return [copy]


def inputs_for(
    weight: ops.Weight, x: torch.Tensor, rows: int, workspace: Workspace
) -> tuple[torch.Tensor, torch.Tensor | None, list[Action]]:
    """What multiplies the weight, its rows' steps if it is rounded, and the launches that make them."""
    if weight.data.dtype != FP8:
        return x, None, []
    codes = workspace.scratch("codes", tuple(x.shape), torch.int8).view(FP8)
    steps = workspace.scratch("steps", (len(x),), torch.float32)
    sizes = {"WIDTH": weight.inputs, "COLUMNS": min(triton.next_power_of_2(weight.inputs), _ROUNDED_COLUMNS)}
    return codes, steps, [Launch(_round_to_fp8, (rows,), (codes, steps, x), sizes)]


def tile_for(
    weight: ops.Weight, itemsize: int, rows: int, workspace: Workspace
) -> tuple[dict[str, int], dict[str, int]]:
    """Few rows get narrow tiles, so that every processor reads weights."""
    if itemsize == 4:
        return {"ROWS": 32, "COLUMNS": 32, "DEPTH": 16}, {"num_warps": 4, "num_stages": 3}
    depth = 128 // itemsize
    # The order in which a row's inputs are summed for int8's offsets follows the tile.
    if rows <= _FEW_ROWS or (workspace.deterministic and weight.data.dtype == torch.int8):
        return {"ROWS": _FEW_ROWS, "COLUMNS": 32, "DEPTH": depth}, {"num_warps": 4, "num_stages": 6}
    if workspace.capability < 90:
        depth //= 2  # before Hopper, both factors pass through registers
    return {"ROWS": 128, "COLUMNS": 128, "DEPTH": depth}, {"num_warps": 8, "num_stages": 3}

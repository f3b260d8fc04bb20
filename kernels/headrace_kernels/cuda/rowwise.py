"""Kernels that treat each token by itself: embedding, pooling, norms and activations."""

import torch
import triton
import triton.language as tl

from headrace_kernels import ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.codes import SHRUNK, layout_of, load_weights
from headrace_kernels.cuda.fp8 import Rounded, store_rounded_row
from headrace_kernels.cuda.launch import Launch, Workspace, await_inputs

_COLUMNS = 1024
_POOLED_COLUMNS = 128


@triton.jit
def _embed(
    out: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    position_table: tl.tensor,
    type_table: tl.tensor,
    saved: tl.tensor,
    saved_rows: tl.tensor,
    adapter_slots: tl.tensor,
    tokens: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    rope_positions: tl.tensor,
    HISTORY: tl.constexpr,
    VOCABULARY: tl.constexpr,
    SAVED_ROWS: tl.constexpr,
    SHIFT: tl.constexpr,
    SCALE: tl.constexpr,
    LAYOUT: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    position = tl.load(positions + token).to(tl.int64) + SHIFT
    token_id = tl.load(tokens + tl.load(token_rows + token).to(tl.int64) * HISTORY + position).to(tl.int64)
    token_type = token_id // VOCABULARY
    plain_id = token_id % VOCABULARY
    if LAYOUT is None:
        result = tl.load(table + plain_id * WIDTH + columns, inside).to(tl.float32)
    else:
        row = plain_id + tl.zeros([1], tl.int64)
        weights = load_weights(table, row, row >= 0, tl.program_id(1) * COLUMNS, COLUMNS, LAYOUT)
        result = tl.reshape(weights, [COLUMNS]) * (1 / SHRUNK)
    if scales is not None:
        result = result * tl.load(scales + plain_id) + tl.load(scales + VOCABULARY + plain_id)
    result *= SCALE
    if type_table is not None:
        result += tl.load(type_table + token_type * WIDTH + columns, inside).to(tl.float32)
    elif token_type > 0:
        result = tl.load(out + token * WIDTH + columns, inside).to(tl.float32)
        tl.debug_barrier()
    if saved is not None:
        slot = tl.load(adapter_slots + tl.load(token_rows + token)).to(tl.int64) - 1
        if token_id < tl.load(saved_rows + slot, slot >= 0, 0):
            result = tl.load(saved + (slot * SAVED_ROWS + token_id) * WIDTH + columns, inside).to(tl.float32) * SCALE
    if position_table is not None:
        result += tl.load(position_table + tl.load(rope_positions + token).to(tl.int64) * WIDTH + columns, inside).to(
            tl.float32
        )
    tl.store(out + token * WIDTH + columns, result, inside)


def plan_embed(op: ops.Embed, shape: StepShape, workspace: Workspace) -> list[Launch]:
    batch = workspace.batch
    width = op.table.inputs
    tables = (table.data if table else None for table in (op.position_table, op.type_table))
    saved = (op.saved.values, op.saved.num_rows) if op.saved else (None, None)
    state = batch.adapter_slots, batch.tokens, batch.token_rows, batch.positions, batch.rope_positions
    tensors = op.out, op.table.data, op.table.scales, *tables, *saved, *state
    constants = {"HISTORY": batch.tokens.stride(0), "VOCABULARY": op.table.outputs, "WIDTH": width, "COLUMNS": _COLUMNS}
    constants["SAVED_ROWS"] = op.saved.values.shape[1] if op.saved else 0
    others = {"SHIFT": op.shift, "SCALE": op.scale, "LAYOUT": layout_of(op.table)}
    return [Launch(_embed, (shape.tokens, triton.cdiv(width, _COLUMNS)), tensors, {**constants, **others})]


@triton.jit
def _gather(
    out: tl.tensor,
    x: tl.tensor,
    sources: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    values = tl.load(x + tl.load(sources + row).to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(out + row * WIDTH + columns, values, columns < WIDTH)


def plan_gather(op: ops.Gather, shape: StepShape, workspace: Workspace) -> list[Launch]:
    width = op.x.shape[1]
    tensors = (op.out, op.x, workspace.batch.output_tokens if op.sources is None else op.sources)
    return [
        Launch(_gather, (shape[op.rows], triton.cdiv(width, _COLUMNS)), tensors, {"WIDTH": width, "COLUMNS": _COLUMNS})
    ]


@triton.jit
def _pool(
    out: tl.tensor,
    x: tl.tensor,
    output_tokens: tl.tensor,
    positions: tl.tensor,
    MODE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    output = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    last = tl.load(output_tokens + output).to(tl.int64)
    count = tl.load(positions + last) + 1
    x += (last + 1 - count) * WIDTH
    result = tl.load(x + (count - 1) * (MODE == "lasttoken") * WIDTH + columns, columns < WIDTH).to(tl.float32)
    if MODE != "cls" and MODE != "lasttoken":
        for start in range(1, count, ROWS):
            ranks = start + tl.arange(0, ROWS)[:, None]
            values = tl.load(x + ranks * WIDTH + columns, (ranks < count) & (columns < WIDTH), 0.0).to(tl.float32)
            if MODE == "max":
                result = tl.maximum(result, tl.max(tl.where(ranks < count, values, -float("inf")), 0))
            else:
                result += tl.sum(values * (1 + ranks * (MODE == "weightedmean")), 0)
    size = count.to(tl.float32)
    if MODE == "mean":
        result /= size
    elif MODE == "mean_sqrt_len_tokens":
        result *= tl.rsqrt(size)
    elif MODE == "weightedmean":
        result /= size * (size + 1) / 2
    tl.store(out + output * OUT_STRIDE + columns, result, columns < WIDTH)


def plan_pool(op: ops.Pool, shape: StepShape, workspace: Workspace) -> list[Launch]:
    width = op.x.shape[1]
    tensors = (op.out, op.x, workspace.batch.output_tokens, workspace.batch.positions)
    constants = {
        "MODE": op.mode,
        "OUT_STRIDE": op.out.stride(0),
        "WIDTH": width,
        "ROWS": 32,
        "COLUMNS": _POOLED_COLUMNS,
    }
    return [Launch(_pool, (shape.outputs, triton.cdiv(width, _POOLED_COLUMNS)), tensors, constants)]


@triton.jit
def _norm(
    out: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    codes: tl.tensor,
    row_scales: tl.tensor,
    EPS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    values = tl.load(x + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + EPS)
    values *= tl.load(scale + columns, inside).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, inside).to(tl.float32)
    if ACCUMULATE:
        values += tl.load(out + row * WIDTH + columns, inside).to(tl.float32)
        # In a narrow row, two threads may hold the same element, and both must read it first.
        tl.debug_barrier()
    tl.store(out + row * WIDTH + columns, values, inside)
    if codes is not None:
        store_rounded_row(codes + row * WIDTH + columns, row_scales + row, values.to(out.dtype.element_ty), inside)


def plan_norm(op: ops.Norm, shape: StepShape, workspace: Workspace, rounded: Rounded | None = None) -> list[Launch]:
    """Plans a norm. With `rounded`, the result is also stored there in FP8."""
    width = op.x.shape[1]
    constants = {"EPS": op.eps, "ACCUMULATE": op.accumulate, "WIDTH": width, "COLUMNS": triton.next_power_of_2(width)}
    options = {"num_warps": 4 if width <= 2048 else 8}
    tensors = op.out, op.x, op.scale, op.bias, *(rounded or (None, None))
    return [Launch(_norm, (shape[op.rows],), tensors, constants, options)]


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-x, 80.0, tl.PropagateNan.ALL)))


@triton.jit
def soft_cap(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return LIMIT * (1 - 2 / (tl.exp(tl.minimum(x * (2 / LIMIT), 80.0, tl.PropagateNan.ALL)) + 1))


@triton.jit
def _activation(
    out: tl.tensor,
    x: tl.tensor,
    input_factors: tl.tensor,
    codes: tl.tensor,
    row_scales: tl.tensor,
    FUNCTION: tl.constexpr,
    LIMIT: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    x += token * (WIDTH * (1 + GATED))
    factor = 1.0 if input_factors is None else tl.load(input_factors + token)
    values = tl.load(x + columns, inside, 0.0).to(tl.float32) * factor
    if FUNCTION == "clamped_swiglu":
        values = tl.where(values > LIMIT, LIMIT, values)
    if FUNCTION == "gelu":
        result = values * (0.5 + 0.5 * tl.erf(values * 0.5**0.5))
    elif FUNCTION == "relu":
        result = tl.where(values < 0, 0.0, values)
    elif FUNCTION == "relu2":
        result = tl.where(values < 0, 0.0, values * values)
    elif FUNCTION == "tanh":
        result = soft_cap(values, LIMIT)
    else:
        result = values / (1 + tl.exp(tl.minimum(-values * (LINEAR + CUBIC * values * values), 80.0)))
    if GATED:
        up = tl.load(x + WIDTH + columns, inside, 0.0).to(tl.float32) * factor
        if FUNCTION == "clamped_swiglu":
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        result *= up
    if out is not None:
        tl.store(out + token * WIDTH + columns, result, inside)
    if codes is not None:
        store_rounded_row(codes + token * WIDTH + columns, row_scales + token, result.to(x.dtype.element_ty), inside)


def plan_activation(
    op: ops.Activation,
    shape: StepShape,
    workspace: Workspace,
    rounded: Rounded | None = None,
    keeps_out: bool = True,
    input_factors: torch.Tensor | None = None,
) -> list[Launch]:
    """Plans an activation. With `rounded`, the result is also stored there, or without `keeps_out`, only there.

    `input_factors` has a factor for each row of the input.
    """
    width = op.out.shape[1]
    linear, cubic = op.sigmoid_curve
    curve = {"FUNCTION": op.function, "LIMIT": float(op.limit), "LINEAR": float(linear), "CUBIC": cubic}
    # A row's scale depends on all its values, so a program that rounds takes a whole row.
    columns = triton.next_power_of_2(width) if rounded else _COLUMNS
    constants = curve | {"GATED": int(op.gated), "WIDTH": width, "COLUMNS": columns}
    tensors = op.out if keeps_out else None, op.x, input_factors, *(rounded or (None, None))
    grid = shape[op.rows], triton.cdiv(width, columns)
    return [Launch(_activation, grid, tensors, constants, {"num_warps": min(max(columns // 512, 4), 32)})]

"""The parts of adapters that are kept as plain rows: matrices by head, DoRA's factors and saved LM heads."""

import triton
import triton.language as tl

from headrace_kernels import ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.adapters import ROWS, slot_members
from headrace_kernels.cuda.launch import Launch, Workspace, await_inputs, head_strides
from headrace_kernels.cuda.rowwise import soft_cap

_RANKS = tl.constexpr(8)
_SCALED_COLUMNS = tl.constexpr(1024)
_HEAD_COLUMNS = tl.constexpr(64)


@triton.jit(do_not_specialize=["site"])
def _adapt_heads(
    out: tl.tensor,
    x: tl.tensor,
    values: tl.tensor,
    directory: tl.tensor,
    adapter_slots: tl.tensor,
    token_rows: tl.tensor,
    site: tl.tensor,
    OUT_ROW: tl.constexpr,
    OUT_HEAD: tl.constexpr,
    X_ROW: tl.constexpr,
    X_HEAD: tl.constexpr,
    ROOM: tl.constexpr,
    SITES: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    X_FIRST: tl.constexpr,
    X_STEP: tl.constexpr,
    OUT_FIRST: tl.constexpr,
    OUT_STEP: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUT_DIMS: tl.constexpr,
    OUTPUT_DIMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    slot = tl.load(adapter_slots + tl.load(token_rows + token)).to(tl.int64) - 1
    entry = directory + (slot * SITES + site) * 2
    rank = tl.load(entry + 1, slot >= 0, 0)
    if rank > 0:
        inputs = tl.arange(0, INPUT_DIMS)
        outputs = tl.arange(0, OUTPUT_DIMS)
        own = tl.load(x + token * X_ROW + head * X_HEAD + inputs, inputs < INPUTS, 0.0).to(tl.float32)
        targets = out + token * OUT_ROW + head * OUT_HEAD + outputs
        total = tl.load(targets, outputs < OUTPUTS, 0.0).to(tl.float32)
        for start in range(0, rank, _RANKS):
            rows = values + slot * ROOM + tl.load(entry) + (start + tl.arange(0, _RANKS))[:, None] * ROW_WIDTH
            down = tl.load(rows + X_FIRST + head * X_STEP + inputs, (inputs < INPUTS)[None, :], 0.0)
            up = tl.load(rows + OUT_FIRST + head * OUT_STEP + outputs, (outputs < OUTPUTS)[None, :], 0.0)
            total += tl.sum(tl.sum(down.to(tl.float32) * own, 1)[:, None] * up.to(tl.float32), 0)
        tl.debug_barrier()  # In a narrow head, two threads may hold the same element, and both must read it first.
        tl.store(targets, total, outputs < OUTPUTS)


def plan_adapt_heads(op: ops.AdaptHeads, shape: StepShape, workspace: Workspace) -> list[Launch]:
    batch = workspace.batch
    slots = op.slots
    _, num_heads, inputs = op.x.shape
    outputs = op.out.shape[2]
    constants = head_strides(out=op.out, x=op.x) | {
        "ROOM": slots.values.stride(0),
        "SITES": slots.directory.shape[1],
        "ROW_WIDTH": op.row_width,
        "X_FIRST": op.x_columns[0],
        "X_STEP": op.x_columns[1],
        "OUT_FIRST": op.out_columns[0],
        "OUT_STEP": op.out_columns[1],
        "INPUTS": inputs,
        "OUTPUTS": outputs,
        "INPUT_DIMS": triton.next_power_of_2(inputs),
        "OUTPUT_DIMS": triton.next_power_of_2(outputs),
    }
    arguments = op.out, op.x, slots.values, slots.directory, batch.adapter_slots, batch.token_rows, op.site
    return [Launch(_adapt_heads, (shape.tokens, num_heads), arguments, constants)]


@triton.jit
def _rescale(
    out: tl.tensor,
    x: tl.tensor,
    gains: tl.tensor,
    bias: tl.tensor,
    adapter_slots: tl.tensor,
    token_rows: tl.tensor,
    output_tokens: tl.tensor,
    OUT_ROW: tl.constexpr,
    OUT_HEAD: tl.constexpr,
    X_ROW: tl.constexpr,
    X_HEAD: tl.constexpr,
    GAINS_ROW: tl.constexpr,
    GAINS_HEAD: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    token = row if output_tokens is None else tl.load(output_tokens + row)
    slot = tl.load(adapter_slots + tl.load(token_rows + token)).to(tl.int64) - 1
    places = tl.program_id(1) * _SCALED_COLUMNS + tl.arange(0, _SCALED_COLUMNS)
    inside = places < NUM_HEADS * WIDTH
    heads = places // WIDTH
    columns = places % WIDTH
    values = tl.load(x + row * X_ROW + heads * X_HEAD + columns, inside, 0.0).to(tl.float32)
    unbiased = values if bias is None else values - tl.load(bias + columns, inside, 0.0).to(tl.float32)
    has_gain = tl.where(inside, slot, -1) >= 0
    values += tl.load(gains + slot * GAINS_ROW + heads * GAINS_HEAD + columns, has_gain, 0.0) * unbiased
    targets = out + row * OUT_ROW + heads * OUT_HEAD + columns
    if ACCUMULATE:
        values += tl.load(targets, inside, 0.0).to(tl.float32)
    tl.store(targets, values, inside)


def plan_rescale(op: ops.Rescale, shape: StepShape, workspace: Workspace) -> list[Launch]:
    batch = workspace.batch
    _, num_heads, width = op.x.shape
    outputs = batch.output_tokens if op.rows is ops.Rows.OUTPUTS else None
    tensors = op.out, op.x, op.gains, op.bias, batch.adapter_slots, batch.token_rows, outputs
    sizes = {"ACCUMULATE": op.accumulate, "NUM_HEADS": num_heads, "WIDTH": width}
    grid = shape[op.rows], triton.cdiv(num_heads * width, _SCALED_COLUMNS.value)
    return [Launch(_rescale, grid, tensors, head_strides(out=op.out, x=op.x, gains=op.gains) | sizes)]


@triton.jit(do_not_specialize=["num_outputs"])
def _saved_head(
    out: tl.tensor,
    x: tl.tensor,
    tables: tl.tensor,
    table_rows: tl.tensor,
    adapter_slots: tl.tensor,
    token_rows: tl.tensor,
    output_tokens: tl.tensor,
    num_outputs: tl.tensor,
    MAX_ROWS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    CAP: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    rows, is_member = slot_members(adapter_slots, token_rows, output_tokens, num_outputs)
    slot = tl.program_id(1).to(tl.int64)
    num_rows = tl.load(table_rows + slot, tl.max(is_member.to(tl.int32)) > 0, 0)
    if num_rows > 0:
        ids = tl.program_id(2) * _HEAD_COLUMNS + tl.arange(0, _HEAD_COLUMNS)
        own_weights = tables + (slot * MAX_ROWS + ids[:, None]) * WIDTH
        sums = tl.zeros([ROWS, _HEAD_COLUMNS], tl.float32)
        for start in range(0, WIDTH, DEPTH):
            depths = (start + tl.arange(0, DEPTH))[None, :]
            factors = tl.load(x + rows[:, None] * WIDTH + depths, is_member[:, None] & (depths < WIDTH), 0.0)
            weights = tl.load(own_weights + depths, (ids[:, None] < num_rows) & (depths < WIDTH), 0.0)
            sums = tl.dot(factors, tl.trans(weights), sums, input_precision="ieee")
        if CAP > 0:
            sums = soft_cap(sums, CAP)
        logits = tl.where(ids[None, :] < num_rows, sums, -float("inf"))
        tl.store(out + rows[:, None] * VOCABULARY + ids, logits, is_member[:, None] & (ids < VOCABULARY))


def plan_saved_head(op: ops.SavedHead, shape: StepShape, workspace: Workspace) -> list[Launch]:
    batch = workspace.batch
    num_slots, max_rows, width = op.tables.values.shape
    vocabulary = op.out.shape[1]
    state = batch.adapter_slots, batch.token_rows, batch.output_tokens, shape.outputs
    constants = {
        "MAX_ROWS": max_rows,
        "VOCABULARY": vocabulary,
        "WIDTH": width,
        "CAP": float(op.cap),
        "DEPTH": 16 if op.x.itemsize == 4 else 64,
    }
    grid = triton.cdiv(shape.outputs, ROWS.value), num_slots, triton.cdiv(vocabulary, _HEAD_COLUMNS.value)
    return [Launch(_saved_head, grid, (op.out, op.x, op.tables.values, op.tables.num_rows, *state), constants)]

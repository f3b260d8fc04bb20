"""Layers that carry a state from token to token. A program takes one sequence's run, and some of its channels."""

import torch
import triton
import triton.language as tl

from headrace_kernels import ops
from headrace_kernels.batch import Batch, StepShape
from headrace_kernels.cuda.launch import Launch, Workspace, await_inputs
from headrace_kernels.cuda.rowwise import sigmoid

_CONV_TOKENS = tl.constexpr(16)
_CONV_CHANNELS = tl.constexpr(64)
_STATE_TILE = 4096
"""A program keeps at most so many values of a head's matrix in its registers."""
_L2_NORM_EPS = tl.constexpr(ops.L2_NORM_EPS)
_LARGEST_STEP = 1e30


def _run_tensors(batch: Batch) -> tuple[torch.Tensor, ...]:
    return batch.run_starts, batch.run_lengths, batch.run_kept, batch.token_rows, batch.positions


def _max_runs(shape: StepShape, batch: Batch) -> int:
    return min(shape.tokens, batch.limits.rows)


@triton.jit
def _conv_inputs(
    x: tl.tensor,
    gate: tl.tensor,
    state: tl.tensor,
    offsets: tl.tensor,
    live: tl.tensor,
    first_position: tl.tensor,
    X_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Returns the inputs of the tokens at these offsets in the run. A negative offset reaches into the state."""
    values = tl.load(x + offsets * X_STRIDE, live & (offsets >= 0), 0.0).to(tl.float32)
    if gate is not None:
        values *= tl.load(gate + offsets * X_STRIDE, live & (offsets >= 0), 0.0).to(tl.float32)
    return values + tl.load(
        state + (TAPS - 1 + offsets) * WIDTH, live & (offsets < 0) & (offsets >= -first_position), 0.0
    )


@triton.jit
def _causal_conv(
    out: tl.tensor,
    state: tl.tensor,
    x: tl.tensor,
    input_gate: tl.tensor,
    output_gate: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    run_starts: tl.tensor,
    run_lengths: tl.tensor,
    run_kept: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    X_STRIDE: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    HISTORY: tl.constexpr,
    USES_SILU: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    run = tl.program_id(0)
    length = tl.load(run_lengths + run)
    if length > 0:
        first_token = tl.load(run_starts + run).to(tl.int64)
        channels = (tl.program_id(1) * _CONV_CHANNELS + tl.arange(0, _CONV_CHANNELS))[None, :]
        inside = channels < WIDTH
        first_position = tl.load(positions + first_token)
        own_state = state + tl.load(token_rows + first_token).to(tl.int64) * STATE_STRIDE + channels
        own_x = x + first_token * X_STRIDE + channels
        own_gate = None if input_gate is None else input_gate + first_token * X_STRIDE + channels
        for start in range(0, length, _CONV_TOKENS):
            offsets = (start + tl.arange(0, _CONV_TOKENS))[:, None]
            live = inside & (offsets < length)
            total = tl.zeros([_CONV_TOKENS, _CONV_CHANNELS], tl.float32)
            if bias is not None:
                total += tl.load(bias + channels, inside, 0.0).to(tl.float32)
            for tap in tl.static_range(TAPS):
                earlier = offsets - (TAPS - 1 - tap)
                values = _conv_inputs(own_x, own_gate, own_state, earlier, live, first_position, X_STRIDE, WIDTH, TAPS)
                total += values * tl.load(weight + tap * WIDTH + channels, inside, 0.0).to(tl.float32)
            if USES_SILU:
                total *= sigmoid(total)
            if output_gate is not None:
                total *= tl.load(output_gate + (first_token + offsets) * X_STRIDE + channels, live, 0.0).to(tl.float32)
            tl.store(out + (first_token + offsets) * WIDTH + channels, total, live)

        entries = tl.arange(0, HISTORY)[:, None]
        is_entry = inside & (entries < TAPS - 1)
        latest = tl.load(run_kept + run) - (TAPS - 1) + entries
        history = _conv_inputs(own_x, own_gate, own_state, latest, is_entry, first_position, X_STRIDE, WIDTH, TAPS)
        tl.debug_barrier()  # Other threads must have read the entries that this one replaces.
        tl.store(own_state + entries * WIDTH, history, is_entry)


def plan_causal_conv(op: ops.CausalConv, shape: StepShape, workspace: Workspace) -> list[Launch]:
    """The gates must be columns of the same buffer as the input."""
    taps, width = op.weight.shape
    tensors = op.out, op.state, op.x, op.input_gate, op.output_gate, op.weight, op.bias, *_run_tensors(workspace.batch)
    constants = {
        "X_STRIDE": op.x.stride(0),
        "STATE_STRIDE": op.state.stride(0),
        "WIDTH": width,
        "TAPS": taps,
        "HISTORY": triton.next_power_of_2(taps - 1),
        "USES_SILU": op.uses_silu,
    }
    grid = _max_runs(shape, workspace.batch), triton.cdiv(width, _CONV_CHANNELS.value)
    return [Launch(_causal_conv, grid, tensors, constants)]


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Where `exp(-|x|)` is tiny, a logarithm near 1 would lose it, so two terms of its series stand in."""
    small = tl.exp(-tl.abs(x))
    return tl.where(x < 0, 0.0, x) + tl.where(small < 0.004, small - 0.5 * small * small, tl.log(1 + small))


@triton.jit
def _recurrence(
    out: tl.tensor,
    state: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    steps: tl.tensor,
    betas: tl.tensor,
    decay_rates: tl.tensor,
    step_bias: tl.tensor,
    skip: tl.tensor,
    run_starts: tl.tensor,
    run_lengths: tl.tensor,
    run_kept: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    STEPS_STRIDE: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEADS_PER_KEY: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    MIN_STEP: tl.constexpr,
    MAX_STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    run = tl.program_id(0)
    length = tl.load(run_lengths + run)
    if length > 0:
        head = tl.program_id(1)
        first_token = tl.load(run_starts + run).to(tl.int64)
        num_kept = tl.load(run_kept + run)
        rows = tl.arange(0, ROWS)
        columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
        key_places = head // HEADS_PER_KEY * KEY_DIM + rows
        value_places = head * VALUE_DIM + columns
        # A head's matrix is stored transposed, so that a program's tile is one run of memory.
        own_state = state + tl.load(token_rows + first_token).to(tl.int64) * STATE_STRIDE
        own_state += value_places[:, None] * KEY_DIM + rows[None, :]
        inside = (columns < VALUE_DIM)[:, None] & (rows < KEY_DIM)[None, :]
        matrix = tl.where(tl.load(positions + first_token) > 0, tl.load(own_state, inside, 0.0), 0.0)
        decay_rate = tl.load(decay_rates + head)
        bias = tl.load(step_bias + head)
        for offset in range(length):
            token = first_token + offset
            query = tl.load(queries + token * QKV_STRIDE + key_places, rows < KEY_DIM, 0.0).to(tl.float32)
            key = tl.load(keys + token * QKV_STRIDE + key_places, rows < KEY_DIM, 0.0).to(tl.float32)
            value = tl.load(values + token * QKV_STRIDE + value_places, columns < VALUE_DIM, 0.0).to(tl.float32)
            step = _softplus(tl.load(steps + token * STEPS_STRIDE + head).to(tl.float32) + bias)
            step = tl.where(step < MIN_STEP, MIN_STEP, tl.where(step > MAX_STEP, MAX_STEP, step))
            matrix *= tl.exp(step * decay_rate)
            if betas is None:
                change = value * step
            else:
                query *= tl.rsqrt((tl.sum(query * query) + _L2_NORM_EPS) * KEY_DIM)
                key *= tl.rsqrt(tl.sum(key * key) + _L2_NORM_EPS)
                beta = sigmoid(tl.load(betas + token * STEPS_STRIDE + head).to(tl.float32))
                change = (value - tl.sum(matrix * key[None, :], 1)) * beta
            matrix += change[:, None] * key[None, :]
            result = tl.sum(matrix * query[None, :], 1)
            if skip is not None:
                result += value * tl.load(skip + head)
            tl.store(out + token * (HEADS * VALUE_DIM) + value_places, result, columns < VALUE_DIM)
            if offset + 1 == num_kept:
                # In a small tile, two threads may hold the same element, and both must read it first.
                tl.debug_barrier()
                tl.store(own_state, matrix, inside)


def plan_recurrence(op: ops.Recurrence, shape: StepShape, workspace: Workspace) -> list[Launch]:
    """Queries, keys and values must be columns of one buffer, and so must steps and betas."""
    rows = triton.next_power_of_2(op.key_dim)
    columns = min(triton.next_power_of_2(op.value_dim), max(_STATE_TILE // rows, 1))
    min_step, max_step = op.step_limits
    inputs = op.queries, op.keys, op.values, op.steps, op.betas, op.decay_rates, op.step_bias, op.skip
    constants = {
        "QKV_STRIDE": op.keys.stride(0),
        "STEPS_STRIDE": op.steps.stride(0),
        "STATE_STRIDE": op.state.stride(0),
        "HEADS": op.num_heads,
        "HEADS_PER_KEY": op.heads_per_key,
        "KEY_DIM": op.key_dim,
        "VALUE_DIM": op.value_dim,
        "MIN_STEP": float(min_step),
        "MAX_STEP": float(min(max_step, _LARGEST_STEP)),
        "ROWS": rows,
        "COLUMNS": columns,
    }
    grid = _max_runs(shape, workspace.batch), op.num_heads, triton.cdiv(op.value_dim, columns)
    return [Launch(_recurrence, grid, (op.out, op.state, *inputs, *_run_tensors(workspace.batch)), constants)]

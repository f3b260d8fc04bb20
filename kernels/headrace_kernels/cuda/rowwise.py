"""Kernels that treat each token by itself: embedding, norms, activations, and RoPE with the KV write."""

import triton
import triton.language as tl

from headrace_kernels import BLOCK_TOKENS, SMALLEST_PEAK, ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.fp8 import Rounded, as_fp8, fp8_scale, store_rounded_row
from headrace_kernels.cuda.launch import Launch, Workspace, await_inputs

_COLUMNS = 1024
_POOLED_COLUMNS = 128
_HEADS_AT_ONCE = 8
_SMALLEST_PEAK = tl.constexpr(SMALLEST_PEAK)


@triton.jit
def _embed(
    out: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    position_table: tl.tensor,
    type_table: tl.tensor,
    tokens: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    rope_positions: tl.tensor,
    HISTORY: tl.constexpr,
    VOCABULARY: tl.constexpr,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    position = tl.load(positions + token).to(tl.int64)
    token_id = tl.load(tokens + tl.load(token_rows + token).to(tl.int64) * HISTORY + position).to(tl.int64)
    token_type = token_id // VOCABULARY
    plain_id = token_id % VOCABULARY
    result = tl.load(table + plain_id * WIDTH + columns, inside).to(tl.float32)
    if scales is not None:
        result = result * tl.load(scales + plain_id) + tl.load(scales + VOCABULARY + plain_id)
    result *= SCALE
    if type_table is not None:
        result += tl.load(type_table + token_type * WIDTH + columns, inside).to(tl.float32)
    elif token_type > 0:
        result = tl.load(out + token * WIDTH + columns, inside).to(tl.float32)
        tl.debug_barrier()
    if position_table is not None:
        result += tl.load(position_table + tl.load(rope_positions + token).to(tl.int64) * WIDTH + columns, inside).to(
            tl.float32
        )
    tl.store(out + token * WIDTH + columns, result, inside)


def plan_embed(op: ops.Embed, shape: StepShape, workspace: Workspace) -> list[Launch]:
    batch = workspace.batch
    width = op.table.inputs
    tables = (table.data if table else None for table in (op.position_table, op.type_table))
    state = batch.tokens, batch.token_rows, batch.positions, batch.rope_positions
    tensors = op.out, op.table.data, op.table.scales, *tables, *state
    constants = {"HISTORY": batch.tokens.stride(0), "VOCABULARY": op.table.outputs, "WIDTH": width, "COLUMNS": _COLUMNS}
    return [Launch(_embed, (shape.tokens, triton.cdiv(width, _COLUMNS)), tensors, constants | {"SCALE": op.scale})]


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
    tensors = (op.out, op.x, workspace.batch.output_tokens)
    return [
        Launch(_gather, (shape.outputs, triton.cdiv(width, _COLUMNS)), tensors, {"WIDTH": width, "COLUMNS": _COLUMNS})
    ]


@triton.jit
def _pool(
    out: tl.tensor,
    x: tl.tensor,
    output_tokens: tl.tensor,
    positions: tl.tensor,
    MODE: tl.constexpr,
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
    tl.store(out + output * WIDTH + columns, result, columns < WIDTH)


def plan_pool(op: ops.Pool, shape: StepShape, workspace: Workspace) -> list[Launch]:
    width = op.x.shape[1]
    tensors = (op.out, op.x, workspace.batch.output_tokens, workspace.batch.positions)
    constants = {"MODE": op.mode, "WIDTH": width, "ROWS": 32, "COLUMNS": _POOLED_COLUMNS}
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
def soft_cap(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return LIMIT * (1 - 2 / (tl.exp(tl.minimum(x * (2 / LIMIT), 80.0, tl.PropagateNan.ALL)) + 1))


@triton.jit
def _activation(
    out: tl.tensor,
    x: tl.tensor,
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
    values = tl.load(x + columns, inside, 0.0).to(tl.float32)
    if FUNCTION == "gelu":
        result = values * (0.5 + 0.5 * tl.erf(values * 0.5**0.5))
    elif FUNCTION == "relu":
        result = tl.where(values < 0, 0.0, values)
    elif FUNCTION == "tanh":
        result = soft_cap(values, LIMIT)
    else:
        result = values / (1 + tl.exp(tl.minimum(-values * (LINEAR + CUBIC * values * values), 80.0)))
    if GATED:
        result *= tl.load(x + WIDTH + columns, inside, 0.0).to(tl.float32)
    if out is not None:
        tl.store(out + token * WIDTH + columns, result, inside)
    if codes is not None:
        store_rounded_row(codes + token * WIDTH + columns, row_scales + token, result.to(x.dtype.element_ty), inside)


def plan_activation(
    op: ops.Activation, shape: StepShape, workspace: Workspace, rounded: Rounded | None = None, keeps_out: bool = True
) -> list[Launch]:
    """Plans an activation. With `rounded`, the result is also stored there, or without `keeps_out`, only there."""
    width = op.out.shape[1]
    (linear, cubic) = ops.SIGMOID_CURVES.get(op.function, (0.0, 0.0))
    curve = {"FUNCTION": op.function, "LIMIT": op.limit, "LINEAR": linear, "CUBIC": cubic}
    # A row's scale depends on all its values, so a program that rounds takes a whole row.
    columns = triton.next_power_of_2(width) if rounded else _COLUMNS
    constants = curve | {"GATED": int(op.gated), "WIDTH": width, "COLUMNS": columns}
    tensors = op.out if keeps_out else None, op.x, *(rounded or (None, None))
    grid = shape[op.rows], triton.cdiv(width, columns)
    return [Launch(_activation, grid, tensors, constants, {"num_warps": min(max(columns // 512, 4), 32)})]


@triton.jit
def scales_of(stored_heads: tl.tensor, HEAD_DIM: tl.constexpr, BLOCK_TOKENS: tl.constexpr) -> tl.tensor:
    """Points to the scales of 8-bit heads. In a block, a head holds its scales after its values."""
    return (stored_heads + BLOCK_TOKENS * HEAD_DIM).to(tl.pointer_type(tl.float32))


@triton.jit
def _rope_write(
    qkv: tl.tensor,
    rotation: tl.tensor,
    head_scales: tl.tensor,
    blocks: tl.tensor,
    block_table: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    rope_positions: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    SCALED: tl.constexpr,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    HALF: tl.constexpr = HEAD_DIM // 2
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    pairs = tl.arange(0, PAIRS)[None, :]
    inside = (heads < QUERY_HEADS + 2 * KV_HEADS) & (pairs < HALF)
    is_query = heads < QUERY_HEADS
    is_value = heads >= QUERY_HEADS + KV_HEADS
    position = tl.load(positions + token)

    source = qkv + token * ((QUERY_HEADS + 2 * KV_HEADS) * HEAD_DIM) + heads * HEAD_DIM + pairs
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    if head_scales is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / HEAD_DIM + EPS)[:, None]
        gains = head_scales + tl.where(is_query, 0, HEAD_DIM) + pairs
        low *= tl.where(is_value, 1.0, factor * tl.load(gains, inside, 0.0).to(tl.float32))
        high *= tl.where(is_value, 1.0, factor * tl.load(gains + HALF, inside, 0.0).to(tl.float32))
    if rotation is not None:
        angles = rotation + tl.load(rope_positions + token) * HEAD_DIM + pairs
        cos = tl.where(is_value, 1.0, tl.load(angles, pairs < HALF, 0.0))
        sin = tl.where(is_value, 0.0, tl.load(angles + HALF, pairs < HALF, 0.0))
        low, high = low * cos - high * sin, high * cos + low * sin

    block = tl.load(block_table + tl.load(token_rows + token) * TABLE_STRIDE + position // BLOCK_TOKENS)
    stored_heads = blocks + block.to(tl.int64) * BLOCK_STRIDE + (heads - QUERY_HEADS) * HEAD_STRIDE
    stored = stored_heads + position % BLOCK_TOKENS * HEAD_DIM + pairs
    kept_low = low
    kept_high = high
    if SCALED:
        peaks = tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1)[:, None]
        if blocks.dtype.element_ty.is_fp8():
            scales = fp8_scale(peaks)
            kept_low = as_fp8(low, scales)
            kept_high = as_fp8(high, scales)
        else:
            scales = tl.div_rn(tl.maximum(peaks, _SMALLEST_PEAK), 127.0)
            kept_low = tl.floor(tl.div_rn(low, scales) + 0.5)
            kept_high = tl.floor(tl.div_rn(high, scales) + 0.5)
        is_kept = (heads >= QUERY_HEADS) & (heads < QUERY_HEADS + 2 * KV_HEADS)
        tl.store(scales_of(stored_heads, HEAD_DIM, BLOCK_TOKENS) + position % BLOCK_TOKENS, scales, is_kept)
    tl.store(stored, kept_low, inside & (heads >= QUERY_HEADS))
    tl.store(stored + HALF, kept_high, inside & (heads >= QUERY_HEADS))
    # With small heads, two threads may hold the same element, and both must read it first.
    tl.debug_barrier()
    tl.store(source, low, inside & is_query)
    tl.store(source + HALF, high, inside & is_query)


def paged_constants(kv: ops.PagedKV) -> dict[str, float]:
    """Returns the constants that a kernel needs to find a token's keys and values."""
    return {
        "QUERY_HEADS": kv.num_heads,
        "KV_HEADS": kv.num_kv_heads,
        "HEAD_DIM": kv.head_dim,
        "BLOCK_TOKENS": BLOCK_TOKENS,
        "BLOCK_STRIDE": kv.blocks.stride(0),
        "HEAD_STRIDE": kv.blocks.stride(2),
        "TABLE_STRIDE": kv.block_table.stride(0),
        "SCALED": kv.is_scaled,
    }


def plan_rope_write(op: ops.RopeWrite, shape: StepShape, workspace: Workspace) -> list[Launch]:
    kv = op.kv
    batch = workspace.batch
    grid = shape.tokens, triton.cdiv(kv.num_heads + 2 * kv.num_kv_heads, _HEADS_AT_ONCE)
    state = kv.codes, kv.block_table, batch.token_rows, batch.positions, batch.rope_positions
    tensors = op.qkv, op.rotation, op.head_scales, *state
    sizes = {"EPS": op.eps, "HEADS": _HEADS_AT_ONCE, "PAIRS": triton.next_power_of_2(kv.head_dim // 2)}
    return [Launch(_rope_write, grid, tensors, paged_constants(kv) | sizes, {"num_warps": 2})]

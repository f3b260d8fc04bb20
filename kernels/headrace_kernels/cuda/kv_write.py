"""The norms and RoPE of queries and keys, and storing keys and values."""

import triton
import triton.language as tl

from headrace_kernels import BLOCK_TOKENS, SMALLEST_PEAK, ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.fp8 import as_fp8, fp8_scale
from headrace_kernels.cuda.launch import Launch, Workspace, await_inputs

_HEADS_AT_ONCE = 8
_COLUMNS = tl.constexpr(1024)
_SMALLEST_PEAK = tl.constexpr(SMALLEST_PEAK)


@triton.jit
def _mean_squares(
    out: tl.tensor,
    qkv: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    QUERY_WIDTH: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    FACTOR: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    is_key = tl.program_id(1)
    width = tl.where(is_key == 1, KEY_WIDTH, QUERY_WIDTH)
    own = qkv + token * QKV_STRIDE + is_key * QUERY_WIDTH
    squares = tl.zeros([_COLUMNS], tl.float32)
    for start in range(0, width, _COLUMNS):
        columns = start + tl.arange(0, _COLUMNS)
        values = tl.load(own + columns, columns < width, 0.0).to(tl.float32)
        squares += values * values
    tl.store(out + 2 * token + is_key, tl.sum(squares) / width * FACTOR)


def plan_mean_squares(op: ops.MeanSquares, shape: StepShape, workspace: Workspace) -> list[Launch]:
    sizes = {"QKV_STRIDE": op.qkv.stride(0), "QUERY_WIDTH": op.query_width, "KEY_WIDTH": op.key_width}
    return [Launch(_mean_squares, (shape.tokens, 2), (op.out, op.qkv), sizes | {"FACTOR": op.factor})]


@triton.jit
def scales_of(stored_heads: tl.tensor, HEAD_DIM: tl.constexpr, BLOCK_TOKENS: tl.constexpr) -> tl.tensor:
    """Points to the scales of 8-bit heads. In a block, a head holds its scales after its values."""
    return (stored_heads + BLOCK_TOKENS * HEAD_DIM).to(tl.pointer_type(tl.float32))


@triton.jit
def codes_and_scales(values: tl.tensor, peaks: tl.tensor, IS_FP8: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Rounds heads to 8 bits, given the largest magnitude in each."""
    if IS_FP8:
        scales = fp8_scale(peaks)
        codes = as_fp8(values, scales)
    else:
        scales = tl.div_rn(tl.maximum(peaks, _SMALLEST_PEAK), 127.0)
        codes = tl.floor(tl.div_rn(values, scales) + 0.5)
    return codes, scales


@triton.jit
def _rope_write(
    qkv: tl.tensor,
    rotation: tl.tensor,
    head_scales: tl.tensor,
    mean_squares: tl.tensor,
    query_scales: tl.tensor,
    blocks: tl.tensor,
    block_table: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    rope_positions: tl.tensor,
    rope_offsets: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    SCALED: tl.constexpr,
    EPS: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    HALF: tl.constexpr = HEAD_DIM // 2
    ROTARY_HALF: tl.constexpr = ROTARY_DIM // 2
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    pairs = tl.arange(0, PAIRS)[None, :]
    inside = (heads < QUERY_HEADS + 2 * KV_HEADS) & (pairs < HALF)
    is_query = heads < QUERY_HEADS
    is_value = heads >= QUERY_HEADS + KV_HEADS
    position = tl.load(positions + token)

    # The first pairs are those that RoPE rotates. The others only carry the rest of the head.
    lows = pairs
    highs = pairs + HALF
    if ROTARY_DIM > 0 and ROTARY_DIM < HEAD_DIM:
        lows = tl.where(pairs < ROTARY_HALF, pairs, pairs + ROTARY_HALF)
        highs = tl.where(pairs < ROTARY_HALF, pairs + ROTARY_HALF, pairs + HALF)
    low_sources = lows
    high_sources = highs
    if INTERLEAVED:
        is_moved = (pairs < ROTARY_HALF) & (heads < QUERY_HEADS + KV_HEADS)
        low_sources = tl.where(is_moved, 2 * pairs, lows)
        high_sources = tl.where(is_moved, 2 * pairs + 1, highs)

    own_heads = qkv + token * ((QUERY_HEADS + 2 * KV_HEADS) * HEAD_DIM) + heads * HEAD_DIM
    low = tl.load(own_heads + low_sources, inside, 0.0).to(tl.float32)
    high = tl.load(own_heads + high_sources, inside, 0.0).to(tl.float32)
    if head_scales is not None:
        if mean_squares is None:
            mean_square = tl.sum(low * low + high * high, 1)[:, None] / HEAD_DIM
            gains = head_scales + tl.where(is_query, 0, HEAD_DIM)
        else:
            mean_square = tl.load(mean_squares + 2 * token + tl.where(is_query, 0, 1))
            gains = head_scales + tl.where(is_value, 0, heads * HEAD_DIM)
        factor = tl.rsqrt(mean_square + EPS)
        low *= tl.where(is_value, 1.0, factor * tl.load(gains + low_sources, inside, 0.0).to(tl.float32))
        high *= tl.where(is_value, 1.0, factor * tl.load(gains + high_sources, inside, 0.0).to(tl.float32))
    if rotation is not None:
        angles = rotation + (tl.load(rope_positions + token) + tl.load(rope_offsets + token)) * ROTARY_DIM + pairs
        cos = tl.where(is_value, 1.0, tl.load(angles, pairs < ROTARY_HALF, 1.0))
        sin = tl.where(is_value, 0.0, tl.load(angles + ROTARY_HALF, pairs < ROTARY_HALF, 0.0))
        low, high = low * cos - high * sin, high * cos + low * sin
    if query_scales is not None:
        query_scale = tl.where(is_query, tl.load(query_scales + tl.load(rope_positions + token)), 1.0)
        low *= query_scale
        high *= query_scale

    block = tl.load(block_table + tl.load(token_rows + token) * TABLE_STRIDE + position // BLOCK_TOKENS)
    stored_heads = blocks + block.to(tl.int64) * BLOCK_STRIDE + (heads - QUERY_HEADS) * HEAD_STRIDE
    stored = stored_heads + position % BLOCK_TOKENS * HEAD_DIM
    kept_low = low
    kept_high = high
    if SCALED:
        peaks = tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1)[:, None]
        kept_low, scales = codes_and_scales(low, peaks, blocks.dtype.element_ty.is_fp8())
        kept_high, _ = codes_and_scales(high, peaks, blocks.dtype.element_ty.is_fp8())
        is_kept = (heads >= QUERY_HEADS) & (heads < QUERY_HEADS + 2 * KV_HEADS)
        tl.store(scales_of(stored_heads, HEAD_DIM, BLOCK_TOKENS) + position % BLOCK_TOKENS, scales, is_kept)
    tl.store(stored + lows, kept_low, inside & (heads >= QUERY_HEADS))
    tl.store(stored + highs, kept_high, inside & (heads >= QUERY_HEADS))
    # Another thread may read the place that this one writes, if heads are small or their values move.
    tl.debug_barrier()
    tl.store(own_heads + lows, low, inside & is_query)
    tl.store(own_heads + highs, high, inside & is_query)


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
    state = kv.codes, kv.block_table, batch.token_rows, batch.positions, batch.rope_positions, batch.rope_offsets
    tensors = op.qkv, op.rotation, op.head_scales, op.mean_squares, op.query_scales, *state
    sizes = {"EPS": op.eps, "HEADS": _HEADS_AT_ONCE, "PAIRS": triton.next_power_of_2(kv.head_dim // 2)}
    rope = {"ROTARY_DIM": op.rotary_dim, "INTERLEAVED": op.is_interleaved}
    return [Launch(_rope_write, grid, tensors, paged_constants(kv) | sizes | rope, {"num_warps": 2})]

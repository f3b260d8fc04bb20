"""Kernels that treat each head by itself: its norm and RoPE, a matrix of its own, and its row of an n-gram table."""

import triton
import triton.language as tl

from headrace_kernels import EMBEDDED_BIT, ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.launch import Launch, Workspace, await_inputs, head_strides

_TILE_VALUES = 2048
_ID_BITS = tl.constexpr(EMBEDDED_BIT - 1)
_PRODUCT_ROWS = tl.constexpr(32)
_PRODUCT_COLUMNS = tl.constexpr(64)


@triton.jit
def _norm_rope(
    out: tl.tensor,
    x: tl.tensor,
    scales: tl.tensor,
    rotation: tl.tensor,
    rope_positions: tl.tensor,
    rope_offsets: tl.tensor,
    OUT_ROW: tl.constexpr,
    OUT_HEAD: tl.constexpr,
    X_ROW: tl.constexpr,
    X_HEAD: tl.constexpr,
    SCALES_HEAD: tl.constexpr,
    EPS: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    HALF: tl.constexpr = ROTARY_DIM // 2
    row = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    dims = tl.arange(0, DIMS)[None, :]
    inside = (heads < NUM_HEADS) & (dims < DIM)
    own_heads = x + row * X_ROW + heads * X_HEAD

    # Each result of RoPE needs its own value and that of its partner.
    sources = dims
    partners = dims
    if rotation is not None:
        if INTERLEAVED:
            sources = tl.where(dims < ROTARY_DIM, dims % HALF * 2 + dims // HALF, dims)
            partners = sources ^ 1
        else:
            partners = (dims + HALF) % ROTARY_DIM
    is_rotated = inside & (dims < ROTARY_DIM)
    values = tl.load(own_heads + sources, inside, 0.0).to(tl.float32)
    factor = 1.0
    if scales is not None:
        factor = tl.rsqrt(tl.sum(values * values, 1)[:, None] / DIM + EPS)
        values *= factor * tl.load(scales + heads * SCALES_HEAD + sources, inside, 0.0).to(tl.float32)
    if rotation is not None:
        others = tl.load(own_heads + partners, is_rotated, 0.0).to(tl.float32)
        if scales is not None:
            others *= factor * tl.load(scales + heads * SCALES_HEAD + partners, is_rotated, 0.0).to(tl.float32)
        angles = rotation + (tl.load(rope_positions + row) + tl.load(rope_offsets + row)) * ROTARY_DIM + dims % HALF
        cos = tl.load(angles, dims < ROTARY_DIM, 1.0)
        sin = tl.load(angles + HALF, dims < ROTARY_DIM, 0.0)
        values = values * cos + others * tl.where(dims < HALF, -sin, sin)
    tl.debug_barrier()  # The call may be in place, and other threads read the values that this one replaces.
    tl.store(out + row * OUT_ROW + heads * OUT_HEAD + dims, values, inside)


def plan_norm_rope(op: ops.NormRope, shape: StepShape, workspace: Workspace) -> list[Launch]:
    _, num_heads, dim = op.x.shape
    dims = triton.next_power_of_2(dim)
    heads = min(max(_TILE_VALUES // dims, 1), triton.next_power_of_2(num_heads))
    constants = head_strides(out=op.out, x=op.x) | {
        "SCALES_HEAD": dim if op.scales is not None and len(op.scales) > 1 else 0,
        "EPS": op.eps,
        "ROTARY_DIM": op.rotary_dim,
        "INTERLEAVED": op.is_interleaved,
        "NUM_HEADS": num_heads,
        "DIM": dim,
        "HEADS": heads,
        "DIMS": dims,
    }
    tensors = op.out, op.x, op.scales, op.rotation, workspace.batch.rope_positions, workspace.batch.rope_offsets
    grid = shape[op.rows], triton.cdiv(num_heads, heads)
    return [Launch(_norm_rope, grid, tensors, constants, {"num_warps": 4 if dims <= _TILE_VALUES else 8})]


@triton.jit(do_not_specialize=["num_tokens"])
def _head_linear(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    num_tokens: tl.tensor,
    OUT_ROW: tl.constexpr,
    OUT_HEAD: tl.constexpr,
    X_ROW: tl.constexpr,
    X_HEAD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    tokens = (tl.program_id(0).to(tl.int64) * _PRODUCT_ROWS + tl.arange(0, _PRODUCT_ROWS))[:, None]
    columns = tl.program_id(1) * _PRODUCT_COLUMNS + tl.arange(0, _PRODUCT_COLUMNS)
    head = tl.program_id(2)
    own_weights = weights + (head * OUTPUTS + columns[:, None]) * INPUTS
    sums = tl.zeros([_PRODUCT_ROWS, _PRODUCT_COLUMNS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        depths = (start + tl.arange(0, DEPTH))[None, :]
        factors = tl.load(x + tokens * X_ROW + head * X_HEAD + depths, (tokens < num_tokens) & (depths < INPUTS), 0.0)
        tile = tl.load(own_weights + depths, (columns[:, None] < OUTPUTS) & (depths < INPUTS), 0.0)
        sums = tl.dot(factors, tl.trans(tile), sums, input_precision="ieee")
    tl.store(out + tokens * OUT_ROW + head * OUT_HEAD + columns, sums, (tokens < num_tokens) & (columns < OUTPUTS))


def plan_head_linear(op: ops.HeadLinear, shape: StepShape, workspace: Workspace) -> list[Launch]:
    num_heads, outputs, inputs = op.weights.shape
    sizes = {"OUTPUTS": outputs, "INPUTS": inputs, "DEPTH": 16 if op.x.itemsize == 4 else 64}
    grid = triton.cdiv(shape.tokens, _PRODUCT_ROWS.value), triton.cdiv(outputs, _PRODUCT_COLUMNS.value), num_heads
    return [
        Launch(_head_linear, grid, (op.out, op.x, op.weights, shape.tokens), head_strides(out=op.out, x=op.x) | sizes)
    ]


@triton.jit
def _embed_ngrams(
    out: tl.tensor,
    table: tl.tensor,
    multipliers: tl.tensor,
    sizes: tl.tensor,
    offsets: tl.tensor,
    tokens: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    HISTORY: tl.constexpr,
    BOUNDARY_ID: tl.constexpr,
    LENGTH: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    position = tl.load(positions + token)
    latest = tokens + tl.load(token_rows + token).to(tl.int64) * HISTORY + position
    hashed = (tl.load(latest) & _ID_BITS).to(tl.int64) * tl.load(multipliers + head * LENGTH)
    has_ended = position < 0
    for back in tl.static_range(1, LENGTH):
        token_id = tl.load(latest - back, (position >= back) & ~has_ended, BOUNDARY_ID) & _ID_BITS
        has_ended = token_id == BOUNDARY_ID
        hashed ^= token_id.to(tl.int64) * tl.load(multipliers + head * LENGTH + back)
    size = tl.load(sizes + head)
    row = (hashed % size + size) % size + tl.load(offsets + head)
    dims = tl.arange(0, DIMS)
    values = tl.load(table + row * DIM + dims, dims < DIM)
    tl.store(out + (token * tl.num_programs(1) + head) * DIM + dims, values, dims < DIM)


def plan_embed_ngrams(op: ops.EmbedNgrams, shape: StepShape, workspace: Workspace) -> list[Launch]:
    batch = workspace.batch
    num_heads, length = op.multipliers.shape
    dim = op.table.shape[1]
    tensors = op.out, op.table, op.multipliers, op.sizes, op.offsets, batch.tokens, batch.token_rows, batch.positions
    constants = {
        "HISTORY": batch.tokens.stride(0),
        "BOUNDARY_ID": op.boundary_id,
        "LENGTH": length,
        "DIM": dim,
        "DIMS": triton.next_power_of_2(dim),
    }
    return [Launch(_embed_ngrams, (shape.tokens, num_heads), tensors, constants, {"num_warps": 1})]

"""Stores entries in the pool as plain rows, and gathers them."""

import triton
import triton.language as tl

from headrace_kernels import BLOCK_TOKENS, ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.kv_write import codes_and_scales, scales_of
from headrace_kernels.cuda.launch import Launch, Workspace, await_inputs, head_strides

_BLOCK_TOKENS = tl.constexpr(BLOCK_TOKENS)


@triton.jit
def gather_rows(
    stored_heads: tl.tensor, slots: tl.tensor, present: tl.tensor, DIM: tl.constexpr, DIMS: tl.constexpr
) -> tl.tensor:
    dims = tl.arange(0, DIMS)[None, :]
    return tl.load((stored_heads + slots * DIM)[:, None] + dims, present[:, None] & (dims < DIM), 0.0)


@triton.jit
def is_hidden(tree_mask: tl.tensor, last: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """Whether the draft tree's node at the position `last` cannot see these positions."""
    back = last - 1 - positions
    return (back >= 0) & ((tree_mask >> tl.minimum(tl.maximum(back, 0), 31)) & 1 == 1)


@triton.jit
def _store(
    blocks: tl.tensor,
    x: tl.tensor,
    block_table: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    BLOCKS_ROW: tl.constexpr,
    BLOCKS_HEAD: tl.constexpr,
    X_ROW: tl.constexpr,
    X_HEAD: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    ENTRY_TOKENS: tl.constexpr,
    SCALED: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    position = tl.load(positions + token)
    if position % ENTRY_TOKENS == ENTRY_TOKENS - 1:
        dims = tl.arange(0, DIMS)
        values = tl.load(x + token * X_ROW + head * X_HEAD + dims, dims < DIM, 0.0).to(tl.float32)
        block = tl.load(block_table + tl.load(token_rows + token) * TABLE_STRIDE + position // _BLOCK_TOKENS)
        stored_head = blocks + block.to(tl.int64) * BLOCKS_ROW + head * BLOCKS_HEAD
        slot = position % _BLOCK_TOKENS // ENTRY_TOKENS
        if SCALED:
            codes, scale = codes_and_scales(values, tl.max(tl.abs(values)), blocks.dtype.element_ty.is_fp8())
            tl.store(scales_of(stored_head, DIM, _BLOCK_TOKENS // ENTRY_TOKENS) + slot, scale)
            tl.store(stored_head + slot * DIM + dims, codes, dims < DIM)
        else:
            tl.store(stored_head + slot * DIM + dims, values, dims < DIM)


def plan_store(op: ops.Store, shape: StepShape, workspace: Workspace) -> list[Launch]:
    cache = op.cache
    batch = workspace.batch
    constants = head_strides(blocks=cache.blocks, x=op.x) | {
        "TABLE_STRIDE": cache.block_table.stride(0),
        "ENTRY_TOKENS": cache.entry_tokens,
        "SCALED": cache.is_scaled,
        "DIM": cache.dim,
        "DIMS": triton.next_power_of_2(cache.dim),
    }
    tensors = cache.codes, op.x, cache.block_table, batch.token_rows, batch.positions
    return [Launch(_store, (shape.tokens, cache.num_heads), tensors, constants, {"num_warps": 1})]

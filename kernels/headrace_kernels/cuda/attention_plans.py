"""Plans attention's launches. The first tile of each kind is the default, and warming up times the others."""

import functools
import math
from typing import NamedTuple

import torch
import triton

from headrace_kernels import BLOCK_TOKENS, ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.attention import paged_attention
from headrace_kernels.cuda.batch import SMALLEST_TILE, LongPrompt, WorkList
from headrace_kernels.cuda.kv_write import paged_constants
from headrace_kernels.cuda.launch import Action, Launch, Workspace

_LARGE_TILE = 64 * 128
_KEY_TILE_BYTES = 16 * 1024
_NO_ROW = -1
_PREFETCHING_STAGES = 5
"""The block table takes a stage of the pipeline. With fewer stages, the loop would wait for each tile that it loads."""


class Tile(NamedTuple):
    tokens: int
    keys: int
    num_warps: int
    num_stages: int
    skips_masks: bool = False
    """Whether keys that every row sees are left unmasked. A low tile has too little masking to save."""


def plan_attention(op: ops.Attention, shape: StepShape, workspace: Workspace) -> list[Action]:
    batch = workspace.batch
    choices = workspace.choices
    actions: list[Action] = []
    if not batch.is_decode_only(shape):
        tile = choices.pick(tuning_key("prefill", op, workspace), prefill_tiles(op, workspace))
        long_prompt = batch.long_prompt if workspace.uses_flash and prefers_flash(op, workspace) else None
        actions += plan_prefills(op, shape, workspace, tile, long_prompt)
    if not workspace.deterministic:
        tile = choices.pick(tuning_key("decode", op, workspace), decode_tiles(op, workspace))
        actions += plan_decodes(op, shape, workspace, tile)
    return actions


def plan_decodes(op: ops.Attention, shape: StepShape, workspace: Workspace, tile: Tile) -> list[Action]:
    batch = workspace.batch
    return [_launch(op, workspace, batch.decodes, min(shape.spans, batch.limits.rows), tile, 1, _NO_ROW)]


def plan_prefills(
    op: ops.Attention, shape: StepShape, workspace: Workspace, tile: Tile, long_prompt: LongPrompt | None = None
) -> list[Action]:
    """If `long_prompt` is given, torch's flash attention takes its tokens."""
    batch = workspace.batch
    # The number of items is only estimated. Where there are more, programs take several.
    usual_spans = triton.cdiv(shape.tokens, batch.span_tokens)
    if workspace.deterministic:
        usual_spans += min(shape.spans, batch.limits.rows)
    portions = triton.cdiv(batch.span_tokens, tile.tokens)
    if long_prompt is None:
        return [_launch(op, workspace, batch.prefills, usual_spans, tile, portions, _NO_ROW)]
    others = _launch(op, workspace, batch.prefills, usual_spans, tile, portions, long_prompt.row)
    return [others, functools.partial(_flash_attention, op, long_prompt)]


def _launch(
    op: ops.Attention, workspace: Workspace, work: WorkList, spans: int, tile: Tile, portions: int, skipped_row: int
) -> Launch:
    kv = op.kv
    batch = workspace.batch
    rows = tile_size(tile.tokens * kv.group)
    dims = tile_size(kv.head_dim)
    window = op.window or ops.Window(0)
    tree_mask = batch.tree_mask if _has_trees(op, workspace) else None  # The mask of a tree costs registers.
    slots = portions * kv.num_kv_heads * work.max_split_items
    arguments = (
        op.out,
        workspace.scratch("partial sums", (slots, rows, dims), torch.float32),
        workspace.scratch("partial logs", (slots, rows), torch.float32),
        workspace.scratch("arrivals", (slots,), torch.int32),
        work.items,
        op.qkv,
        kv.codes,
        kv.block_table,
        tree_mask,
        batch.rope_positions,
        window.rotation,
        batch.lengths if op.whole else None,
        batch.lookahead if op.looks_ahead else None,
        op.bias,
        op.sink_logits,
        skipped_row,
    )
    constants = paged_constants(kv) | {
        "QKV_STRIDE": op.qkv.stride(0),
        "BIAS_REACH": 0 if op.bias is None else op.bias.shape[1] // 2,
        "CAP_LOG2": op.cap / math.log(2),
        "SINKS": window.sinks,
        "RECENT": window.recent,
        "CHUNK": window.chunk,
        "ROTARY_DIM": window.rotary_dim,
        "SCALE_LOG2": op.scale / math.log(2),
        "SPLIT_ITEMS": work.max_split_items,
        "TILE_TOKENS": tile.tokens,
        "ROWS": rows,
        "KEYS": tile.keys,
        "DIMS": dims,
        "SKIPS_MASKS": tile.skips_masks and op.window is None and tree_mask is None,
    }
    grid = (spans + work.max_split_items) * kv.num_kv_heads, portions
    options = {"num_warps": tile.num_warps, "num_stages": tile.num_stages}
    return Launch(paged_attention, grid, arguments, constants, options)


def _flash_attention(op: ops.Attention, prompt: LongPrompt) -> None:
    """The public function could choose cuDNN, which compiles anew for each length."""
    kv = op.kv
    tokens = slice(prompt.first_token, prompt.first_token + prompt.num_tokens)
    blocks = kv.blocks.index_select(0, kv.block_table[prompt.row, : triton.cdiv(prompt.num_tokens, BLOCK_TOKENS)])
    keys, values = blocks.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None, :, : prompt.num_tokens]
    queries = op.qkv[None, tokens, : kv.num_heads * kv.head_dim].unflatten(2, (kv.num_heads, -1)).transpose(1, 2)
    results = torch._scaled_dot_product_flash_attention(queries, keys, values, is_causal=True, scale=op.scale)[0]
    op.out[tokens].unflatten(1, (kv.num_heads, -1)).copy_(results[0].transpose(0, 1))


def tuning_key(kind: str, op: ops.Attention, workspace: Workspace) -> str:
    kv = op.kv
    traits = {
        "window": op.window is not None,
        "cap": op.cap > 0,
        "no mask": op.whole,
        "lookahead": op.looks_ahead,
        "rare masks": _has_rare_masks(op, workspace),
    }
    sizes = f"{kv.num_heads} on {kv.num_kv_heads} heads of {kv.head_dim}, {op.qkv.dtype} on {kv.codes.dtype}"
    return ", ".join([f"{kind} attention", sizes, *(trait for trait, holds in traits.items() if holds)])


def can_use_flash(op: ops.Attention, workspace: Workspace) -> bool:
    is_plain = not (op.window or op.cap or op.whole or op.looks_ahead or op.kv.is_scaled)
    is_plain &= not _has_rare_masks(op, workspace)
    return is_plain and op.sink_logits is None and op.qkv.itemsize == 2 and not workspace.deterministic


def prefers_flash(op: ops.Attention, workspace: Workspace) -> bool:
    return workspace.choices.pick(tuning_key("long prompt", op, workspace), {"paged": False, "flash": True})


def decode_tiles(op: ops.Attention, workspace: Workspace) -> dict[str, Tile]:
    tokens = workspace.batch.decode_tokens
    if op.qkv.itemsize == 4:
        return _by_name([Tile(tokens, SMALLEST_TILE, 8, 3)])
    keys = _keys(op, tile_size(op.kv.group), workspace)
    tiles = [Tile(tokens, keys, 4, _PREFETCHING_STAGES)]
    if not _has_rare_masks(op, workspace):
        # Smaller tiles and shallower pipelines let more programs share a processor.
        tiles += [Tile(tokens, tile_size(keys // 2), 4, _PREFETCHING_STAGES + 2), Tile(tokens, keys, 4, 3)]
    return _by_name(tiles)


def prefill_tiles(op: ops.Attention, workspace: Workspace) -> dict[str, Tile]:
    span_tokens = workspace.batch.span_tokens
    if op.qkv.itemsize == 4:
        # Without tensor cores, a float32 product keeps its operands in registers.
        return _by_name([Tile(span_tokens, SMALLEST_TILE, 8, 3)])
    half = max(min(span_tokens // 2, 2 * _LARGE_TILE // tile_size(op.kv.head_dim) // op.kv.group), 1)
    rows = tile_size(op.kv.group * half)
    size = rows * tile_size(op.kv.head_dim)
    keys = _keys(op, rows, workspace)
    # A tile of biases takes registers, as widened keys and values do.
    needs_registers = op.kv.is_scaled or op.bias is not None or size > _LARGE_TILE
    low = Tile(half, keys, 8 if needs_registers else 4, _PREFETCHING_STAGES, skips_masks=True)
    if _has_rare_masks(op, workspace):
        return _by_name([low])
    tiles = [low, low._replace(num_stages=3)]
    if size <= _LARGE_TILE:
        # A deterministic step has its decodes in this list too, and they would leave a high tile almost empty.
        is_default = workspace.gpu.has_large_shared_memory and not workspace.deterministic
        tiles.insert(0 if is_default else 1, low._replace(tokens=span_tokens, num_warps=8))
    return _by_name(tiles)


def _by_name(tiles: list[Tile]) -> dict[str, Tile]:
    return {f"{tile.tokens} tokens, {tile.keys} keys, {tile.num_stages} stages": tile for tile in tiles}


def _has_trees(op: ops.Attention, workspace: Workspace) -> bool:
    return workspace.batch.limits.trees and not op.whole


def _has_rare_masks(op: ops.Attention, workspace: Workspace) -> bool:
    """Whether it has sinks, biases or draft trees. They leave no registers for other tiles than the default."""
    return bool(op.window and op.window.sinks) or op.bias is not None or _has_trees(op, workspace)


def _keys(op: ops.Attention, rows: int, workspace: Workspace) -> int:
    dims = tile_size(op.kv.head_dim)
    keys = min(64, tile_size(_KEY_TILE_BYTES // (2 * dims)))
    if not workspace.gpu.has_large_shared_memory and rows * dims >= _LARGE_TILE:
        # On these GPUs, keys and values pass through registers too.
        return tile_size(keys // 2)
    return keys


def tile_size(size: int) -> int:
    """Returns the smallest side of a tile that holds so many values."""
    return max(SMALLEST_TILE, triton.next_power_of_2(size))

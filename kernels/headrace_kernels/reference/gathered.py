"""Attention over single entries of the pool, token by token. In 8 bits, each row here ends with its own scale."""

import torch

from headrace_kernels import BLOCK_TOKENS, ops
from headrace_kernels.batch import Batch, StepShape
from headrace_kernels.reference.attention import as_stored, widened


def store(op: ops.Store, batch: Batch, shape: StepShape) -> None:
    cache = op.cache
    (tokens,) = ((batch.positions[: shape.tokens] + 1) % cache.entry_tokens == 0).nonzero().T
    positions = batch.positions[tokens]
    blocks = cache.block_table[batch.token_rows[tokens], positions // BLOCK_TOKENS]
    cache.blocks[blocks, :, positions % BLOCK_TOKENS // cache.entry_tokens] = as_stored(op.x[tokens], cache)


def _gathered(cache: ops.PagedRows, row: torch.Tensor, entries: torch.Tensor) -> torch.Tensor:
    blocks = cache.block_table[row, entries // cache.block_entries]
    return widened(cache.blocks[blocks, :, entries % cache.block_entries], cache)


def _visible_positions(batch: Batch, token: int) -> torch.Tensor:
    positions = torch.arange(int(batch.positions[token]) + 1, device=batch.device)
    back = len(positions) - 2 - positions
    return positions[(back < 0) | (batch.tree_mask[token] >> back.clamp(0, 31) & 1 == 0)]


def index(op: ops.Index, batch: Batch, shape: StepShape) -> None:
    size = op.keys.entry_tokens
    for token in range(shape.tokens):
        visible = _visible_positions(batch, token)
        complete, tail = visible.tensor_split([len(visible) // size * size])
        keys = _gathered(op.keys, batch.token_rows[token], complete[::size] // size)[:, 0]
        scores = (keys @ op.queries[token].T).relu()
        if op.weights is not None:
            scores *= op.weights[token]
        best = scores.sum(1).argsort(descending=True, stable=True)[: op.budget].sort().values
        chosen = torch.cat([complete.view(-1, size)[best].flatten(), tail])
        op.out[token, 0] = len(chosen)
        op.out[token, 1 : 1 + len(chosen)] = chosen


def gathered_attention(op: ops.GatheredAttention, batch: Batch, shape: StepShape) -> None:
    for token in range(shape.tokens):
        if op.selection is None:
            positions = _visible_positions(batch, token)
        else:
            positions = op.selection[token, 1 : 1 + int(op.selection[token, 0])]
        keys, values = (_gathered(cache, batch.token_rows[token], positions) for cache in (op.keys, op.values))
        groups = (op.keys.num_heads, op.group)
        scores = torch.einsum("hgd,khd->hgk", op.queries[token].unflatten(0, groups), keys)
        if op.latent_queries is not None:
            scores += torch.einsum("hgd,khd->hgk", op.latent_queries[token].unflatten(0, groups), values)
        if op.query_scales is not None:
            scores *= op.query_scales[batch.rope_positions[token]]
        op.out[token] = torch.einsum("hgk,khd->hgd", (scores * op.scale).softmax(-1), values).flatten(0, 1)

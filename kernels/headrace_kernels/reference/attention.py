"""Attention over whole blocks and what prepares its inputs, computed in float32."""

from itertools import pairwise

import torch
from torch.nn import functional

from headrace_kernels import BLOCK_TOKENS, SMALLEST_PEAK, ops
from headrace_kernels.batch import Batch, StepShape
from headrace_kernels.quantization import FP8, to_fp8


def mean_squares(op: ops.MeanSquares, batch: Batch, shape: StepShape) -> None:
    parts = op.qkv[: shape.tokens, : op.query_width + op.key_width].split([op.query_width, op.key_width], dim=1)
    op.out[: shape.tokens] = torch.stack([part.square().mean(1) for part in parts], dim=1) * op.factor


def rope_write(op: ops.RopeWrite, batch: Batch, shape: StepShape) -> None:
    kv = op.kv
    positions = batch.positions[: shape.tokens]
    rope_positions = batch.rope_positions[: shape.tokens]
    heads = op.qkv[: shape.tokens].unflatten(1, (-1, kv.head_dim))
    queries, keys, values = heads.split([kv.num_heads, kv.num_kv_heads, kv.num_kv_heads], dim=1)
    for index, part in enumerate((queries, keys)):
        if op.head_scales is not None and op.mean_squares is not None:
            part *= (op.mean_squares[: shape.tokens, index, None, None] + op.eps).rsqrt()
            part *= op.head_scales.split([kv.num_heads, kv.num_kv_heads])[index]
        elif op.head_scales is not None:
            part.copy_(functional.rms_norm(part, (kv.head_dim,), op.head_scales[index], op.eps))
        if op.is_interleaved:
            _separate_pairs(part[..., : op.rotary_dim])
        if op.rotation is not None:
            part.copy_(_rotated(part, *op.rotation[_rope_rows(batch, shape.tokens), None].chunk(2, dim=-1)))
    if op.query_scales is not None:
        queries *= op.query_scales[rope_positions, None, None]
    blocks = kv.block_table[batch.token_rows[: shape.tokens], positions // BLOCK_TOKENS]
    kv.blocks[blocks, 0, :, positions % BLOCK_TOKENS] = as_stored(keys, kv)
    kv.blocks[blocks, 1, :, positions % BLOCK_TOKENS] = as_stored(values, kv)


def norm_rope(op: ops.NormRope, batch: Batch, shape: StepShape) -> None:
    heads = op.x[: shape[op.rows]].clone()
    if op.scales is not None:
        heads = functional.rms_norm(heads, heads.shape[2:], eps=op.eps) * op.scales
    if op.is_interleaved:
        _separate_pairs(heads[..., : op.rotary_dim])
    if op.rotation is not None:
        heads = _rotated(heads, *op.rotation[_rope_rows(batch, len(heads)), None].chunk(2, dim=-1))
    op.out[: len(heads)] = heads


def _rope_rows(batch: Batch, num_tokens: int) -> torch.Tensor:
    return batch.rope_positions[:num_tokens] + batch.rope_offsets[:num_tokens]


def _separate_pairs(heads: torch.Tensor) -> None:
    heads.copy_(torch.cat([heads[..., ::2], heads[..., 1::2]], dim=-1))


def _rotated(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    half = cos.shape[-1]
    low, high, unchanged = heads.tensor_split([half, 2 * half], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, unchanged], dim=-1)


def as_stored(heads: torch.Tensor, kv: ops.PagedKV | ops.PagedRows) -> torch.Tensor:
    if not kv.is_scaled:
        return heads.to(kv.blocks.dtype)
    if kv.fp8:
        return torch.cat([part.view(torch.int8) for part in to_fp8(heads)[:2]], dim=-1)
    scales = heads.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_PEAK) / 127
    return torch.cat([(heads / scales + 0.5).floor().to(torch.int8), scales.view(torch.int8)], dim=-1)


def widened(stored: torch.Tensor, kv: ops.PagedKV | ops.PagedRows) -> torch.Tensor:
    if not kv.is_scaled:
        return stored.float()
    codes = stored[..., :-4].view(FP8 if kv.fp8 else torch.int8)
    return codes.float() * stored[..., -4:].contiguous().view(torch.float32)


def attention(op: ops.Attention, batch: Batch, shape: StepShape) -> None:
    kv = op.kv
    window = op.window or ops.Window(max(batch.limits.length, batch.limits.max_encoder_len))
    for start, end in pairwise(batch.span_starts[: shape.spans + 1].tolist()):
        positions = batch.positions[start:end]
        rope_positions = batch.rope_positions[start:end]
        row = batch.token_rows[start]
        last_visible = positions + batch.lookahead[start:end] if op.looks_ahead else positions
        if op.whole:
            last_visible = torch.minimum(positions + window.recent, batch.lengths[row]) - 1
        context = torch.arange(int(last_visible[-1]) + 1, device=positions.device)
        context = context[(context < window.sinks) | (context > rope_positions.min() - window.recent)]
        blocks = kv.block_table[row, context // BLOCK_TOKENS]
        stored = widened(kv.blocks[blocks, :, :, context % BLOCK_TOKENS], kv)
        keys, values = stored.repeat_interleave(kv.group, dim=2).unbind(1)
        queries = op.qkv[start:end].unflatten(1, (-1, kv.head_dim))[:, : kv.num_heads]
        scores = torch.einsum("qhd,khd->hqk", queries, keys)
        if window.rotation is not None:
            turns = window.rotation[(rope_positions + 1 - window.size).clamp(min=0), None] / window.rotation[0, 0]
            cos, sin = turns.chunk(2, dim=-1)
            scores[..., : window.sinks] = torch.einsum(
                "qhd,khd->hqk", _rotated(queries, cos, -sin), keys[: window.sinks]
            )
        back = positions[:, None] - 1 - context
        skipped = (back >= 0) & (batch.tree_mask[start:end, None] >> back.clamp(0, 31) & 1).bool()
        outside = (context >= window.sinks) & (context <= rope_positions[:, None] - window.recent)
        if window.chunk:
            outside |= context < (rope_positions // window.chunk * window.chunk)[:, None]
        scores = (scores * op.scale / op.cap).tanh() * op.cap if op.cap else scores * op.scale
        if op.bias is not None:
            scores += op.bias[:, op.bias.shape[1] // 2 - 1 - back]
        hidden = context > last_visible[:, None]
        if op.window is not None:
            hidden |= outside
        if not op.whole:
            hidden |= skipped
        scores = scores.masked_fill(hidden, -torch.inf)
        if op.sink_logits is not None:
            scores = torch.cat([scores, op.sink_logits[:, None, None].expand(-1, len(queries), 1)], dim=-1)
        weights = scores.softmax(-1)[..., : len(context)]
        op.out[start:end] = torch.einsum("hqk,khd->qhd", weights, values).flatten(1)

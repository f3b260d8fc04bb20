"""The layers of a decoder, computed in float32."""

from itertools import pairwise

import torch
from torch.nn import functional

from headrace_kernels import BLOCK_TOKENS, SMALLEST_PEAK, ops
from headrace_kernels.batch import Batch, StepShape
from headrace_kernels.quantisation import FP8, to_fp8


def _values(weight: ops.Weight, outputs: torch.Tensor | slice) -> torch.Tensor:
    values = weight.data[outputs].float()
    return (
        values if weight.scales is None else values * weight.scales[0, outputs, None] + weight.scales[1, outputs, None]
    )


def embed(op: ops.Embed, batch: Batch, shape: StepShape) -> None:
    positions = batch.positions[: shape.tokens]
    result = _values(op.table, batch.tokens[batch.token_rows[: shape.tokens], positions])
    if op.position_table is not None:
        result += op.position_table.data[batch.places[: shape.tokens]]
    op.out[: shape.tokens] = result


def gather(op: ops.Gather, batch: Batch, shape: StepShape) -> None:
    op.out[: shape.outputs] = op.x[batch.output_tokens[: shape.outputs]]


def norm(op: ops.Norm, batch: Batch, shape: StepShape) -> None:
    x = op.x[: shape[op.rows]]
    if op.bias is None:
        op.out[: len(x)] = functional.rms_norm(x, x.shape[1:], op.scale, op.eps)
    else:
        op.out[: len(x)] = functional.layer_norm(x, x.shape[1:], op.scale, op.bias, op.eps)


def linear(op: ops.Linear, batch: Batch, shape: StepShape) -> None:
    count = shape[op.rows]
    x = op.x[:count]
    if op.weight.data.dtype == FP8:
        codes, steps, _ = to_fp8(x)
        x = codes.float() * steps
    product = functional.linear(x, _values(op.weight, slice(None)), op.bias)
    op.out[:count] = op.out[:count] + product if op.accumulate else product


def activation(op: ops.Activation, batch: Batch, shape: StepShape) -> None:
    x, width = op.x[: shape[op.rows]], op.out.shape[1]
    gate = x[:, :width]
    result = functional.silu(gate) if op.function == "silu" else functional.gelu(gate, approximate="tanh")
    op.out[: len(x)] = result * x[:, width:] if op.gated else result


def rope_write(op: ops.RopeWrite, batch: Batch, shape: StepShape) -> None:
    kv, positions = op.kv, batch.positions[: shape.tokens]
    heads = op.qkv[: shape.tokens].unflatten(1, (-1, kv.head_dim))
    queries, keys, values = heads.split([kv.query_heads, kv.kv_heads, kv.kv_heads], dim=1)
    for index, part in enumerate((queries, keys)):
        if op.head_scales is not None:
            part.copy_(functional.rms_norm(part, (kv.head_dim,), op.head_scales[index], op.eps))
        if op.rotation is not None:
            part.copy_(_rotated(part, *op.rotation[batch.places[: shape.tokens], None].chunk(2, dim=-1)))
    blocks = kv.block_table[batch.token_rows[: shape.tokens], positions // BLOCK_TOKENS]
    kv.blocks[blocks, 0, :, positions % BLOCK_TOKENS] = _as_stored(keys, kv)
    kv.blocks[blocks, 1, :, positions % BLOCK_TOKENS] = _as_stored(values, kv)


def _rotated(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _as_stored(heads: torch.Tensor, kv: ops.PagedKV) -> torch.Tensor:
    if not kv.is_scaled:
        return heads.to(kv.blocks.dtype)
    if kv.fp8:
        return torch.cat([part.view(torch.int8) for part in to_fp8(heads)[:2]], dim=-1)
    scales = heads.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_PEAK) / 127
    return torch.cat([(heads / scales + 0.5).floor().to(torch.int8), scales.view(torch.int8)], dim=-1)


def _widened(stored: torch.Tensor, kv: ops.PagedKV) -> torch.Tensor:
    if not kv.is_scaled:
        return stored.float()
    codes = stored[..., : kv.head_dim].view(FP8 if kv.fp8 else torch.int8)
    return codes.float() * stored[..., kv.head_dim :].contiguous().view(torch.float32)


def attention(op: ops.Attention, batch: Batch, shape: StepShape) -> None:
    kv, window = op.kv, op.window or ops.Window(batch.limits.length)
    for start, end in pairwise(batch.span_starts[: shape.spans + 1].tolist()):
        positions, places = batch.positions[start:end], batch.places[start:end]
        context = torch.arange(int(positions[-1]) + 1, device=positions.device)
        context = context[(context < window.sinks) | (context > places.min() - window.recent)]
        blocks = kv.block_table[batch.token_rows[start], context // BLOCK_TOKENS]
        stored = _widened(kv.blocks[blocks, :, :, context % BLOCK_TOKENS], kv)
        keys, values = stored.repeat_interleave(kv.group, dim=2).unbind(1)
        queries = op.qkv[start:end].unflatten(1, (-1, kv.head_dim))[:, : kv.query_heads]
        scores = torch.einsum("qhd,khd->hqk", queries, keys)
        if window.rotation is not None:
            turns = window.rotation[(places + 1 - window.size).clamp(min=0), None] / window.rotation[0, 0]
            cos, sin = turns.chunk(2, dim=-1)
            scores[..., : window.sinks] = torch.einsum(
                "qhd,khd->hqk", _rotated(queries, cos, -sin), keys[: window.sinks]
            )
        back = positions[:, None] - 1 - context
        skipped = (back >= 0) & (batch.skips[start:end, None] >> back.clamp(0, 31) & 1).bool()
        outside = (context >= window.sinks) & (context <= places[:, None] - window.recent)
        weights = (scores * op.scale).masked_fill((back < -1) | skipped | outside, -torch.inf).softmax(-1)
        op.out[start:end] = torch.einsum("hqk,khd->qhd", weights, values).flatten(1)

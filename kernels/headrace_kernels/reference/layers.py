"""The layers of a decoder, computed in float32."""

from itertools import pairwise

import torch
from torch.nn import functional

from headrace_kernels import BLOCK_TOKENS, ops
from headrace_kernels.batch import Batch, StepShape


def embed(op: ops.Embed, batch: Batch, shape: StepShape) -> None:
    positions = batch.positions[: shape.tokens]
    result = op.table.data[batch.tokens[batch.token_rows[: shape.tokens], positions]].float()
    if op.position_table is not None:
        result += op.position_table.data[batch.places[: shape.tokens]]
    op.out[: shape.tokens] = result


def norm(op: ops.Norm, batch: Batch, shape: StepShape) -> None:
    x = op.x[batch.output_tokens[: shape.outputs]] if op.rows is ops.Rows.OUTPUTS else op.x[: shape.tokens]
    if op.bias is None:
        op.out[: len(x)] = functional.rms_norm(x, x.shape[1:], op.scale, op.eps)
    else:
        op.out[: len(x)] = functional.layer_norm(x, x.shape[1:], op.scale, op.bias, op.eps)


def linear(op: ops.Linear, batch: Batch, shape: StepShape) -> None:
    count = shape[op.rows]
    product = functional.linear(op.x[:count], op.weight.data.float(), op.bias)
    op.out[:count] = op.out[:count] + product if op.accumulate else product


def activation(op: ops.Activation, batch: Batch, shape: StepShape) -> None:
    x, width = op.x[: shape.tokens], op.out.shape[1]
    gate = x[:, :width]
    result = functional.silu(gate) if op.function == "silu" else functional.gelu(gate, approximate="tanh")
    op.out[: shape.tokens] = result * x[:, width:] if op.gated else result


def rope_write(op: ops.RopeWrite, batch: Batch, shape: StepShape) -> None:
    kv, positions = op.kv, batch.positions[: shape.tokens]
    heads = op.qkv[: shape.tokens].unflatten(1, (-1, kv.head_dim))
    queries, keys, values = heads.split([kv.query_heads, kv.kv_heads, kv.kv_heads], dim=1)
    for index, part in enumerate((queries, keys)):
        if op.head_scales is not None:
            part.copy_(functional.rms_norm(part, (kv.head_dim,), op.head_scales[index], op.eps))
        if op.rotation is not None:
            cos, sin = op.rotation[batch.places[: shape.tokens], None].chunk(2, dim=-1)
            low, high = part.chunk(2, dim=-1)
            part.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))
    blocks = kv.block_table[batch.token_rows[: shape.tokens], positions // BLOCK_TOKENS]
    kv.blocks[blocks, 0, :, positions % BLOCK_TOKENS] = keys.to(kv.blocks.dtype)
    kv.blocks[blocks, 1, :, positions % BLOCK_TOKENS] = values.to(kv.blocks.dtype)


def attention(op: ops.Attention, batch: Batch, shape: StepShape) -> None:
    kv = op.kv
    for start, end in pairwise(batch.span_starts[: shape.spans + 1].tolist()):
        positions = batch.positions[start:end]
        context = torch.arange(int(positions[-1]) + 1, device=positions.device)
        blocks = kv.block_table[batch.token_rows[start], context // BLOCK_TOKENS]
        stored = kv.blocks[blocks, :, :, context % BLOCK_TOKENS].float()
        keys, values = stored.repeat_interleave(kv.group, dim=2).unbind(1)
        queries = op.qkv[start:end].unflatten(1, (-1, kv.head_dim))[:, : kv.query_heads]
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * op.scale
        back = positions[:, None] - 1 - context
        skipped = (back >= 0) & (batch.skips[start:end, None] >> back.clamp(0, 31) & 1).bool()
        weights = scores.masked_fill((back < -1) | skipped, -torch.inf).softmax(-1)
        op.out[start:end] = torch.einsum("hqk,khd->qhd", weights, values).flatten(1)

"""The layers of a decoder, computed in float32."""

from itertools import pairwise

import torch
from torch.nn import functional

from headrace_kernels import BLOCK_TOKENS, SMALLEST_PEAK, ops
from headrace_kernels.batch import Batch, StepShape
from headrace_kernels.quantization import FP8, to_fp8


def _values(weight: ops.Weight, outputs: torch.Tensor | slice = slice(None)) -> torch.Tensor:
    values = weight.data[outputs].float()
    return (
        values if weight.scales is None else values * weight.scales[0, outputs, None] + weight.scales[1, outputs, None]
    )


def embed(op: ops.Embed, batch: Batch, shape: StepShape) -> None:
    ids = batch.tokens[batch.token_rows[: shape.tokens], batch.positions[: shape.tokens]]
    result = _values(op.table, ids % op.table.outputs) * op.scale
    if op.type_table is not None:
        result += op.type_table.data[ids // op.table.outputs]
    else:
        result = torch.where(ids[:, None] < op.table.outputs, result, op.out[: shape.tokens])
    if op.position_table is not None:
        result += op.position_table.data[batch.rope_positions[: shape.tokens]]
    op.out[: shape.tokens] = result


def pool(op: ops.Pool, batch: Batch, shape: StepShape) -> None:
    for output, last in enumerate(batch.output_tokens[: shape.outputs].tolist()):
        x = op.x[last - int(batch.positions[last]) : last + 1]
        ranks = torch.arange(1.0, len(x) + 1, device=x.device)
        pooled = x[0], x[-1], x.amax(0), x.mean(0), x.sum(0) / len(x) ** 0.5, ranks @ x / ranks.sum()
        op.out[output] = pooled[ops.POOLINGS.index(op.mode)]


def fetch(op: ops.Fetch, batch: Batch, shape: StepShape) -> None:
    op.out.copy_(op.source)


def gather(op: ops.Gather, batch: Batch, shape: StepShape) -> None:
    op.out[: shape.outputs] = op.x[batch.output_tokens[: shape.outputs]]


def norm(op: ops.Norm, batch: Batch, shape: StepShape) -> None:
    x = op.x[: shape[op.rows]]
    if op.bias is None:
        result = functional.rms_norm(x, x.shape[1:], op.scale, op.eps)
    else:
        result = functional.layer_norm(x, x.shape[1:], op.scale, op.bias, op.eps)
    op.out[: len(x)] = op.out[: len(x)] + result if op.accumulate else result


def multiplied(x: torch.Tensor, weight: ops.Weight, bias: torch.Tensor | None = None) -> torch.Tensor:
    if weight.data.dtype == FP8:
        codes, scales, _ = to_fp8(x)
        x = codes.float() * scales
    return functional.linear(x, _values(weight), bias)


def linear(op: ops.Linear, batch: Batch, shape: StepShape) -> None:
    count = shape[op.rows]
    product = multiplied(op.x[:count], op.weight, op.bias)
    op.out[:count] = op.out[:count] + product if op.accumulate else product


def activated(x: torch.Tensor, op: ops.Activation) -> torch.Tensor:
    gate, *factor = x.chunk(1 + op.gated, dim=1)
    match op.function:
        case "clamped_swiglu":
            gate = gate.clamp(max=op.limit)
            return gate * (op.slope * gate).sigmoid() * (factor[0].clamp(-op.limit, op.limit) + 1)
        case "tanh":
            result = (gate / op.limit).tanh() * op.limit
        case "relu2":
            result = gate.relu().square()
        case "gelu_tanh":
            result = functional.gelu(gate, approximate="tanh")
        case name:
            result = getattr(functional, name)(gate)
    return result * factor[0] if op.gated else result


def activation(op: ops.Activation, batch: Batch, shape: StepShape) -> None:
    count = shape[op.rows]
    op.out[:count] = activated(op.x[:count], op)


def select(op: ops.Select, batch: Batch, shape: StepShape) -> None:
    op.out[: shape.tokens] = op.x[: shape.tokens, op.columns]


def sigmoid_gate(op: ops.SigmoidGate, batch: Batch, shape: StepShape) -> None:
    run_length = op.out.shape[1] // op.gate.shape[1]
    op.out[: shape.tokens] *= op.gate[: shape.tokens].sigmoid().repeat_interleave(run_length, dim=1)


def gated_norm(op: ops.GatedNorm, batch: Batch, shape: StepShape) -> None:
    gate = functional.silu(op.gate[: shape.tokens])
    x = op.x[: shape.tokens] * gate if op.gates_first else op.x[: shape.tokens]
    groups = functional.rms_norm(x.unflatten(1, (-1, op.group_size)), (op.group_size,), eps=op.eps)
    result = groups.flatten(1) * op.scale
    op.out[: shape.tokens] = result if op.gates_first else result * gate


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
            rotary = part[..., : op.rotary_dim]
            rotary.copy_(torch.cat([rotary[..., ::2], rotary[..., 1::2]], dim=-1))
        if op.rotation is not None:
            part.copy_(_rotated(part, *op.rotation[rope_positions, None].chunk(2, dim=-1)))
    if op.query_scales is not None:
        queries *= op.query_scales[rope_positions, None, None]
    blocks = kv.block_table[batch.token_rows[: shape.tokens], positions // BLOCK_TOKENS]
    kv.blocks[blocks, 0, :, positions % BLOCK_TOKENS] = _as_stored(keys, kv)
    kv.blocks[blocks, 1, :, positions % BLOCK_TOKENS] = _as_stored(values, kv)


def _rotated(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    half = cos.shape[-1]
    low, high, unchanged = heads.tensor_split([half, 2 * half], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, unchanged], dim=-1)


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
    kv = op.kv
    window = op.window or ops.Window(batch.limits.length)
    for start, end in pairwise(batch.span_starts[: shape.spans + 1].tolist()):
        positions = batch.positions[start:end]
        rope_positions = batch.rope_positions[start:end]
        row = batch.token_rows[start]
        context = torch.arange(int(batch.lengths[row] if op.whole else positions[-1] + 1), device=positions.device)
        context = context[(context < window.sinks) | (context > rope_positions.min() - window.recent)]
        blocks = kv.block_table[row, context // BLOCK_TOKENS]
        stored = _widened(kv.blocks[blocks, :, :, context % BLOCK_TOKENS], kv)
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
        if not op.whole:
            scores = scores.masked_fill((back < -1) | skipped | outside, -torch.inf)
        if op.sink_logits is not None:
            scores = torch.cat([scores, op.sink_logits[:, None, None].expand(-1, len(queries), 1)], dim=-1)
        weights = scores.softmax(-1)[..., : len(context)]
        op.out[start:end] = torch.einsum("hqk,khd->qhd", weights, values).flatten(1)

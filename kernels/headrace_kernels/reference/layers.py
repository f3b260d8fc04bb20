"""Embeddings, norms, products and gates, computed in float32."""

import torch
from torch.nn import functional

from headrace_kernels import EMBEDDED_BIT, ops
from headrace_kernels.batch import Batch, StepShape
from headrace_kernels.formats.rows import from_rows
from headrace_kernels.quantization import FP8, to_fp8


def _values(weight: ops.Weight, outputs: torch.Tensor | slice = slice(None)) -> torch.Tensor:
    if weight.format:
        matrix = from_rows(weight.data[outputs], weight.format, weight.depth, weight.input_order)
        return matrix.dequantize()[:, : weight.inputs]
    values = weight.data[outputs].float()
    return (
        values if weight.scales is None else values * weight.scales[0, outputs, None] + weight.scales[1, outputs, None]
    )


def embed(op: ops.Embed, batch: Batch, shape: StepShape) -> None:
    ids = batch.tokens[batch.token_rows[: shape.tokens], batch.positions[: shape.tokens] + op.shift]
    result = _values(op.table, ids % op.table.outputs) * op.scale
    if op.type_table is not None:
        result += op.type_table.data[ids // op.table.outputs]
    else:
        result = torch.where(ids[:, None] < op.table.outputs, result, op.out[: shape.tokens])
    if op.saved is not None:
        slots = batch.adapter_slots[batch.token_rows[: shape.tokens]] - 1
        is_saved = (slots >= 0) & (ids < op.saved.num_rows[slots])
        result[is_saved] = op.saved.values[slots[is_saved], ids[is_saved]].float() * op.scale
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
    sources = batch.output_tokens if op.sources is None else op.sources
    op.out[: shape[op.rows]] = op.x[sources[: shape[op.rows]]]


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
    op.out[: shape[op.rows]] = op.x[: shape[op.rows], op.columns]


def multiply(op: ops.Multiply, batch: Batch, shape: StepShape) -> None:
    count = shape[op.rows]
    result = op.x[:count] * op.factor
    if op.gate is not None:
        result *= op.gate[:count].sigmoid() if op.uses_sigmoid else op.gate[:count]
    if op.out.shape[1] == 1:
        result = result.sum(1, keepdim=True)
    op.out[:count] = op.out[:count] + result if op.accumulate else result


def match(op: ops.Match, batch: Batch, shape: StepShape) -> None:
    products = (op.x[: shape.tokens] * op.other[: shape.tokens]).sum(2) * op.factor
    op.out[: shape.tokens] = products.abs().clamp(min=ops.SMALLEST_MATCH).sqrt() * products.sign()


def embed_ngrams(op: ops.EmbedNgrams, batch: Batch, shape: StepShape) -> None:
    rows = batch.token_rows[: shape.tokens]
    positions = batch.positions[: shape.tokens]
    hashes = batch.tokens[rows, positions, None] % EMBEDDED_BIT * op.multipliers[:, 0]
    has_ended = torch.zeros_like(positions, dtype=torch.bool)
    for back in range(1, op.multipliers.shape[1]):
        ids = batch.tokens[rows, (positions - back).clamp(min=0)] % EMBEDDED_BIT
        has_ended |= (positions < back) | (ids == op.boundary_id)
        hashes ^= ids.masked_fill(has_ended, op.boundary_id)[:, None] * op.multipliers[:, back]
    op.out[: shape.tokens] = op.table[hashes % op.sizes + op.offsets].flatten(1)


def head_linear(op: ops.HeadLinear, batch: Batch, shape: StepShape) -> None:
    op.out[: shape.tokens] = torch.einsum("thi,hoi->tho", op.x[: shape.tokens], op.weights.float())


def gated_norm(op: ops.GatedNorm, batch: Batch, shape: StepShape) -> None:
    gate = op.gate[: shape.tokens].sigmoid() if op.uses_sigmoid else functional.silu(op.gate[: shape.tokens])
    x = op.x[: shape.tokens] * gate if op.gates_first else op.x[: shape.tokens]
    groups = functional.rms_norm(x.unflatten(1, (-1, op.group_size)), (op.group_size,), eps=op.eps)
    result = groups.flatten(1) * op.scale
    op.out[: shape.tokens] = result if op.gates_first else result * gate

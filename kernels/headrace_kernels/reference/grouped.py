"""Layers whose weights differ from token to token: adapters and experts."""

import torch

from headrace_kernels import ops
from headrace_kernels.batch import Batch, StepShape
from headrace_kernels.reference.layers import activated, multiplied


def adapt(op: ops.Adapt, batch: Batch, shape: StepShape) -> None:
    count = shape[op.rows]
    parts = len(op.widths)
    inputs = op.x.shape[1]
    tokens = batch.output_tokens[:count] if op.rows is ops.Rows.OUTPUTS else slice(count)
    slots = batch.adapter_slots[batch.token_rows[tokens]]
    for slot in set(slots.tolist()) - {0}:
        start, rank = op.slots.directory[slot - 1, op.site].tolist()
        if rank:
            sizes = [rank * width for width in (parts * inputs, *op.widths)]
            down, *ups = op.slots.values[slot - 1, start : start + sum(sizes)].float().split(sizes)
            members = (slots == slot).nonzero()[:, 0]
            lows = (op.x[members] @ down.view(-1, inputs).T).chunk(parts, dim=1)
            op.out[members] += torch.cat([low @ up.view(-1, rank).T for low, up in zip(lows, ups, strict=True)], dim=1)


def route(op: ops.Route, batch: Batch, shape: StepShape) -> None:
    logits = op.logits[: shape.tokens]
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : op.chosen.shape[1]]
    shares = logits.softmax(1).gather(1, chosen)
    op.chosen[: shape.tokens] = chosen
    op.shares[: shape.tokens] = shares / shares.sum(1, keepdim=True) if op.normalize else shares
    counted = chosen[batch.token_rows[: shape.tokens] != batch.limits.rows - 1]
    op.load.add_(counted.flatten().bincount(minlength=len(op.load)))


def experts(op: ops.Experts, batch: Batch, shape: StepShape) -> None:
    if not op.accumulate:
        op.out[: shape.tokens] = 0
    for expert, (up, down) in enumerate(zip(op.ups, op.downs, strict=True), op.first):
        tokens, choices = (op.route.chosen[: shape.tokens] == expert).nonzero().T
        if len(tokens):
            result = multiplied(activated(multiplied(op.x[tokens], up), op.function, gated=True), down)
            op.out[tokens] += result * op.route.shares[tokens, choices, None]

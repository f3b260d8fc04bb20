"""Layers whose weights differ from token to token: adapters and experts."""

from collections.abc import Iterator

import torch

from headrace_kernels import ops
from headrace_kernels.batch import Batch, StepShape
from headrace_kernels.reference.layers import activated, multiplied


def _rows_by_slot(batch: Batch, rows: ops.Rows, shape: StepShape) -> Iterator[tuple[int, torch.Tensor]]:
    """Yields the index of each slot that the step uses, and the rows that use it."""
    tokens = batch.output_tokens[: shape.outputs] if rows is ops.Rows.OUTPUTS else slice(shape[rows])
    slots = batch.adapter_slots[batch.token_rows[tokens]]
    for slot in set(slots.tolist()) - {0}:
        yield slot - 1, (slots == slot).nonzero()[:, 0]


def adapt(op: ops.Adapt, batch: Batch, shape: StepShape) -> None:
    parts = len(op.widths)
    inputs = op.x.shape[1]
    for slot, members in _rows_by_slot(batch, op.rows, shape):
        start, rank = op.slots.directory[slot, op.site].tolist()
        if rank:
            sizes = [rank * width for width in (parts * inputs, *op.widths)]
            down, *ups = op.slots.values[slot, start : start + sum(sizes)].float().split(sizes)
            lows = (op.x[members] @ down.view(-1, inputs).T).chunk(parts, dim=1)
            op.out[members] += torch.cat([low @ up.view(-1, rank).T for low, up in zip(lows, ups, strict=True)], dim=1)


def adapt_heads(op: ops.AdaptHeads, batch: Batch, shape: StepShape) -> None:
    heads = torch.arange(op.x.shape[1], device=batch.device)[:, None]
    for slot, members in _rows_by_slot(batch, ops.Rows.TOKENS, shape):
        start, rank = op.slots.directory[slot, op.site].tolist()
        matrix = op.slots.values[slot, start : start + rank * op.row_width].float().view(rank, op.row_width)
        down, up = (
            matrix[:, first + heads * step + torch.arange(view.shape[2], device=batch.device)]
            for view, (first, step) in ((op.x, op.x_columns), (op.out, op.out_columns))
        )
        op.out[members] += torch.einsum("thr,rho->tho", torch.einsum("thi,rhi->thr", op.x[members], down), up)


def rescale(op: ops.Rescale, batch: Batch, shape: StepShape) -> None:
    result = op.x[: shape[op.rows]].clone()
    for slot, members in _rows_by_slot(batch, op.rows, shape):
        result[members] += op.gains[slot] * (result[members] - (0 if op.bias is None else op.bias))
    op.out[: len(result)] = op.out[: len(result)] + result if op.accumulate else result


def saved_head(op: ops.SavedHead, batch: Batch, shape: StepShape) -> None:
    for slot, members in _rows_by_slot(batch, op.rows, shape):
        if num_rows := int(op.tables.num_rows[slot]):
            logits = op.x[members] @ op.tables.values[slot, :num_rows].float().T
            op.out[members] = -torch.inf
            op.out[members, :num_rows] = (logits / op.cap).tanh() * op.cap if op.cap else logits


def route(op: ops.Route, batch: Batch, shape: StepShape) -> None:
    logits = op.logits[: shape.tokens]
    scores = logits.sigmoid() if op.uses_sigmoid else logits.softmax(1)
    merits = logits if op.bias is None else scores + op.bias
    if op.num_chosen_groups < op.num_groups:
        groups = merits.unflatten(1, (op.num_groups, -1))
        group_merits = groups.topk(1 if op.ranks_groups_by_best else 2).values.sum(2)
        ranked_groups = group_merits.argsort(dim=1, descending=True, stable=True)
        is_dropped = ranked_groups.argsort(dim=1) >= op.num_chosen_groups
        merits = groups.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)
    chosen = merits.argsort(dim=1, descending=True, stable=True)[:, : op.chosen.shape[1]]
    shares = scores.gather(1, chosen)
    if op.normalize:
        shares /= shares.sum(1, keepdim=True) + ops.SMALLEST_TOTAL_SHARE
    if op.expert_factors is not None:
        shares *= op.expert_factors[chosen]
    op.chosen[: shape.tokens] = chosen
    op.shares[: shape.tokens] = shares * op.factor
    counted = chosen[batch.token_rows[: shape.tokens] != batch.limits.rows - 1]
    op.load.add_(counted.flatten().bincount(minlength=len(op.load)))


def experts(op: ops.Experts, batch: Batch, shape: StepShape) -> None:
    if not op.accumulate:
        op.out[: shape.tokens] = 0
    for index, (up, down) in enumerate(zip(op.ups, op.downs, strict=True)):
        tokens, choices = (op.route.chosen[: shape.tokens] == op.first + index).nonzero().T
        if not len(tokens):
            continue
        up_bias, down_bias = (None if biases is None else biases[index] for biases in (op.up_biases, op.down_biases))
        shares = op.route.shares[tokens, choices, None]
        x = op.x[tokens] * shares if op.weighs_inputs else op.x[tokens]
        result = multiplied(activated(multiplied(x, up, up_bias), op.activation), down, down_bias)
        op.out[tokens] += result if op.weighs_inputs else result * shares

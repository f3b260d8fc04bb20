"""The checks of the kernels that differ by the adapter of a row."""

import torch

from headrace_kernels import ops
from headrace_kernels.trial import LIMITS, Check, Trial


def _adapt(trial: Trial, widths: tuple[int, ...], rows: ops.Rows) -> list[ops.Op]:
    """Checks three adapter slots: two of different ranks, and one that leaves the site unchanged."""
    kernels = trial.kernels
    hidden = trial.sizes.hidden
    start = 64
    slots = kernels.adapter_slots(3, start + kernels.adapter_size(hidden, widths, 24), 2, 24)
    for slot, rank in enumerate((8, 24)):
        down = trial.random(len(widths) * rank, hidden, scale=hidden**-0.5)
        packed = kernels.pack_adapter(down, [trial.random(width, rank, scale=rank**-0.5) for width in widths])
        slots.values[slot, start : start + len(packed)] = packed
        slots.directory[slot, 1] = torch.tensor([start, rank])
    return [ops.Adapt(trial.buffer(hidden), trial.buffer(sum(widths)), slots, 1, widths, rows)]


def _adapt_heads(trial: Trial) -> list[ops.Op]:
    row_width = 40 + 3 * 30
    slots = trial.kernels.adapter_slots(3, 64 + 16 * row_width, 2, 16)
    slots.values.copy_(trial.random(*slots.values.shape, scale=0.2))
    slots.directory[:2, 1] = torch.tensor([[64, 16], [8, 8]])
    return [ops.AdaptHeads(trial.heads(3, 20), trial.heads(3, 40), slots, 1, row_width, (50, 30), (0, 0))]


def _rescale(trial: Trial, num_heads: int, rows: ops.Rows) -> list[ops.Op]:
    gains = trial.random(3, num_heads, 80).float().to(trial.kernels.device)[..., 5:]
    bias = trial.vector(75) if num_heads == 1 else None
    return [ops.Rescale(trial.heads(num_heads, 75), trial.heads(num_heads, 75), gains, bias, num_heads == 1, rows)]


def _tables(trial: Trial, num_rows: list[int]) -> ops.SavedTables:
    hidden = trial.sizes.hidden
    tables = trial.kernels.saved_tables(3, max(num_rows), hidden)
    tables.values.copy_(trial.random(*tables.values.shape, scale=hidden**-0.5))
    tables.num_rows.copy_(torch.tensor(num_rows))
    return tables


def _saved_embeddings(trial: Trial) -> list[ops.Op]:
    hidden = trial.sizes.hidden
    tables = trial.weight(60, hidden), trial.weight(LIMITS.length, hidden)
    out = trial.buffer(hidden)
    return [ops.Embed(tables[0], out, tables[1], 1.5, saved=_tables(trial, [80, 0, 40]))]


def _saved_heads(trial: Trial) -> list[ops.Op]:
    logits = trial.buffer(300, dtype=torch.float32)
    return [ops.SavedHead(trial.buffer(trial.sizes.hidden), logits, _tables(trial, [300, 0, 70]), cap=1.5)]


CHECKS: dict[str, Check] = {
    "adapters": lambda trial: _adapt(trial, (150, 40, 64), ops.Rows.TOKENS),
    "adapters of outputs": lambda trial: _adapt(trial, (104,), ops.Rows.OUTPUTS),
    "adapters of latent products": _adapt_heads,
    "adapters that rescale": lambda trial: _rescale(trial, 1, ops.Rows.OUTPUTS),
    "adapters that rescale latent products": lambda trial: _rescale(trial, 3, ops.Rows.TOKENS),
    "adapters with an embedding": _saved_embeddings,
    "adapters with an LM head": _saved_heads,
}

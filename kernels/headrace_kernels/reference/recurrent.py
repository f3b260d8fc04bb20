"""Layers that carry a state from token to token."""

from collections.abc import Iterator

import torch
from torch.nn import functional

from headrace_kernels import ops
from headrace_kernels.batch import Batch, StepShape


def _runs(states: torch.Tensor, batch: Batch, shape: StepShape) -> Iterator[tuple[slice, int, torch.Tensor]]:
    """Yields each sequence's tokens, how many of them are kept, and its state."""
    for run in batch.read_runs(shape):
        state = states[run.row]
        if run.first_position == 0:
            state.zero_()
        yield slice(run.first_token, run.first_token + run.length), run.num_kept, state


def causal_conv(op: ops.CausalConv, batch: Batch, shape: StepShape) -> None:
    num_taps, width = op.weight.shape
    for tokens, num_kept, state in _runs(op.state, batch, shape):
        x = op.x[tokens] if op.input_gate is None else op.x[tokens] * op.input_gate[tokens]
        inputs = torch.cat([state.view(-1, width), x])
        state.copy_(inputs[num_kept : num_kept + num_taps - 1].flatten())
        result = (inputs.unfold(0, num_taps, 1) * op.weight.T).sum(2)
        if op.bias is not None:
            result += op.bias
        if op.uses_silu:
            result = functional.silu(result)
        op.out[tokens] = result if op.output_gate is None else result * op.output_gate[tokens]


def recurrence(op: ops.Recurrence, batch: Batch, shape: StepShape) -> None:
    queries, keys = (
        heads[: shape.tokens].unflatten(1, (-1, op.key_dim)).repeat_interleave(op.heads_per_key, dim=1)
        for heads in (op.queries, op.keys)
    )
    if op.betas is not None:
        queries = _unit(queries) * op.key_dim**-0.5
        keys = _unit(keys)
    values = op.values[: shape.tokens].unflatten(1, (op.num_heads, -1))
    steps = functional.softplus(op.steps[: shape.tokens] + op.step_bias).clamp(*op.step_limits)
    for tokens, num_kept, state in _runs(op.state, batch, shape):
        matrices = state.view(op.num_heads, op.key_dim, -1)
        for token in range(tokens.start, tokens.stop):
            matrices = matrices * (steps[token] * op.decay_rates).exp()[:, None, None]
            if op.betas is None:
                change = values[token] * steps[token, :, None]
            else:
                recalled = torch.einsum("hk,hkv->hv", keys[token], matrices)
                change = (values[token] - recalled) * op.betas[token, :, None].sigmoid()
            matrices = matrices + keys[token, :, :, None] * change[:, None]
            result = torch.einsum("hk,hkv->hv", queries[token], matrices)
            if op.skip is not None:
                result += values[token] * op.skip[:, None]
            op.out[token] = result.flatten()
            if token + 1 == tokens.start + num_kept:
                state.copy_(matrices.flatten())


def _unit(heads: torch.Tensor) -> torch.Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + ops.L2_NORM_EPS).rsqrt()

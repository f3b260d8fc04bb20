"""Runs the experts of a transformers module on packed matrices."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from headrace.models.transformers_backend.packed_weights import PackedMatrix

ExpertMatrices = Mapping[str, Sequence[PackedMatrix]]
"""For each of a module's `stack_names`, this has the matrix of each expert."""


def stack_names(part: Any) -> tuple[str, ...]:
    """Names the parameters that hold a module's experts. A module of another kind has none."""
    # transformers gives these attributes to experts whose arithmetic it can replace.
    if not (hasattr(part, "has_gate") and hasattr(part, "is_transposed")):
        return ()
    return "gate_up_proj" if part.has_gate else "up_proj", "down_proj"


def installed_experts(part: Any) -> ExpertMatrices:
    return getattr(part, "packed_matrices", {})


def install_experts(part: Any, matrices: ExpertMatrices) -> None:
    """Replaces the module's parameters, or the matrices that were installed before."""
    if not installed_experts(part):
        for name in matrices:
            delattr(part, name)
    part.packed_matrices = matrices
    ups, downs = (matrices[name] for name in stack_names(part))
    part.forward = functools.partial(_run_experts, part, ups, downs)


def _run_experts(
    experts: Any,
    ups: Sequence[PackedMatrix],
    downs: Sequence[PackedMatrix],
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    """Sorts the tokens by expert, so that each expert's matrices are read once."""
    choices = top_k_index.flatten()
    order = choices.argsort(stable=True)
    tokens = order // top_k_index.shape[-1]
    chosen, counts = (values.tolist() for values in choices[order].unique_consecutive(return_counts=True))

    def apply(matrices: Sequence[PackedMatrix], name: str, x: torch.Tensor) -> torch.Tensor:
        result = torch.cat([matrices[expert](rows) for expert, rows in zip(chosen, x.split(counts), strict=True)])
        return result + getattr(experts, f"{name}_bias")[choices[order]] if experts.has_bias else result

    if experts.has_gate:
        activated = experts._apply_gate(apply(ups, "gate_up_proj", hidden_states[tokens]))
    else:
        activated = experts.act_fn(apply(ups, "up_proj", hidden_states[tokens]))
    results = apply(downs, "down_proj", activated)
    if getattr(experts, "has_post_expert_norm", False):
        results = experts._apply_post_expert_norm(results, choices[order])
    weighted = (results * top_k_weights.flatten()[order, None]).to(hidden_states.dtype)
    return torch.zeros_like(hidden_states).index_add_(0, tokens, weighted)

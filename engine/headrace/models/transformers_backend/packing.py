"""Moves the linear layers and the experts of a transformers module onto Headrace's kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from headrace.models.layers.loader import WeightLoader
from headrace.models.layers.packer import Matrix
from headrace.models.transformers_backend.packed_weights import PackedMatrix, PackedWeight, Products
from headrace.models.transformers_backend.stored_codes import codes_of
from headrace_kernels import ops

_ROUTER_NAMES = ("gate", "router", "wg")


def pack_module(module: Any, loader: WeightLoader) -> list[ops.Weight]:
    """Replaces the matrices in place, and returns them. Embeddings and any other parameters stay as they are."""
    kernels = loader.kernels
    products = Products(kernels)
    packed = []

    def pack(matrix: Matrix, may_quantize: bool = True) -> PackedMatrix:
        packed.append(
            kernels.pack(matrix)
            if isinstance(matrix, torch.Tensor) and not may_quantize
            else loader.packer.pack(matrix)
        )
        return PackedMatrix(packed[-1], products)

    for name, part in module.named_modules():
        if isinstance(part, torch.nn.Linear) and part.weight.ndim == 2 and part.weight.numel():
            matrix = pack(
                codes_of(part) or part.weight.data, may_quantize=set(name.split(".")[-2:]).isdisjoint(_ROUTER_NAMES)
            )
            del part.weight
            part.weight = PackedWeight(matrix, kernels)
            if type(part).forward is torch.nn.Linear.forward:
                _replace_forward(part, functools.partial(matrix, bias=part.bias))
        elif isinstance(part, Conv1D):
            _replace_forward(part, functools.partial(pack(part.weight.data.T), bias=part.bias))
            del part.weight
        elif hasattr(part, "has_gate") and hasattr(part, "is_transposed"):
            # transformers gives these attributes to experts whose arithmetic it can replace.
            names = "gate_up_proj" if part.has_gate else "up_proj", "down_proj"
            ups, downs = (
                [pack(matrix.T if part.is_transposed else matrix) for matrix in getattr(part, name).data]
                for name in names
            )
            _replace_forward(part, functools.partial(_run_experts, part, ups, downs))
            for name in names:
                delattr(part, name)
    return packed


def _replace_forward(part: Any, forward: Callable[..., torch.Tensor]) -> None:
    """The module stays in its place, so its hooks and its other attributes go on working."""
    part.forward = forward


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

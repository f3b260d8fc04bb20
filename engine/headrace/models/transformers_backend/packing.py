"""Moves the linear layers and the experts of a transformers module onto Headrace's kernels."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from headrace.models.layers.loader import WeightLoader
from headrace.models.layers.packer import Matrix
from headrace.models.transformers_backend.packed_experts import install_experts, installed_experts, stack_names
from headrace.models.transformers_backend.packed_weights import PackedMatrix, PackedWeight, Products
from headrace.models.transformers_backend.stored_codes import as_codes, codes_of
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
        elif names := stack_names(part):
            install_experts(part, {name: list(map(pack, _expert_matrices(part, name))) for name in names})
    return packed


def _expert_matrices(part: Any, name: str) -> Iterator[Matrix]:
    if installed := installed_experts(part):
        return map(as_codes, installed[name])
    return (matrix.T if part.is_transposed else matrix for matrix in getattr(part, name).data)


def _replace_forward(part: Any, forward: Callable[..., torch.Tensor]) -> None:
    """The module stays in its place, so its hooks and its other attributes go on working."""
    part.forward = forward

"""Matrices that Headrace's kernels have packed, in a form that transformers' modules can hold as their weights."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from headrace_kernels import BLOCK_TOKENS, ops
from headrace_kernels.batch import BatchLimits, StepShape
from headrace_kernels.interface import Kernels, Program

_MAX_ROWS = 512
_MAX_PROGRAMS = 4096


class Products:
    """Multiplies tensors by packed matrices, through buffers that all matrices of one width share."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self._batch = kernels.batch(BatchLimits(1, _MAX_ROWS, BLOCK_TOKENS), group=1)
        self._buffers: Callable[[str, int], torch.Tensor] = functools.cache(
            lambda _, width: kernels.buffer(_MAX_ROWS, width)
        )
        # Each program maps some memory, and a large mixture of experts has more matrices than a process may have maps.
        self._program = functools.lru_cache(_MAX_PROGRAMS)(self._build)

    def _build(self, matrix: "PackedMatrix") -> tuple[Program, torch.Tensor, torch.Tensor]:
        x = self._buffers("x", matrix.weight.inputs)
        out = self._buffers("out", matrix.weight.outputs)
        return self.kernels.build([ops.Linear(x, out, matrix.weight)], self._batch), x, out

    def multiply(self, x: torch.Tensor, matrix: "PackedMatrix") -> torch.Tensor:
        """Takes and returns a tensor with two dimensions."""
        count = len(x)
        if count > _MAX_ROWS:
            return torch.cat([self.multiply(part, matrix) for part in x.split(_MAX_ROWS)])
        program, inputs, out = self._program(matrix)
        inputs[:count] = x
        program.run(StepShape(count, 0, 0))
        return out[:count].clone(memory_format=torch.contiguous_format)


class PackedMatrix:
    def __init__(self, weight: ops.Weight, products: Products) -> None:
        self.weight = weight
        self._multiply = products.multiply
        self._eye = functools.partial(torch.eye, device=products.kernels.device)

    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """Computes what `torch.nn.functional.linear` would."""
        result = self._multiply(x.reshape(-1, self.weight.inputs), self).view(*x.shape[:-1], self.weight.outputs)
        if result.dtype != x.dtype:
            result = result.to(x.dtype)
        return result if bias is None else result.add_(bias)

    @functools.cached_property
    def unpacked(self) -> torch.Tensor:
        """The matrix as a plain tensor [outputs, inputs]."""
        return self._multiply(self._eye(self.weight.inputs), self).T.contiguous()


class PackedWeight(torch.Tensor):
    """Stands for a module's weight, so that code which asks for its dtype or its shape goes on working.

    A linear function of it runs on the packed matrix. Any other use unpacks the matrix, once and for good.
    """

    matrix: PackedMatrix

    def __new__(cls, matrix: PackedMatrix, kernels: Kernels) -> "PackedWeight":
        shape = matrix.weight.outputs, matrix.weight.inputs
        weight = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=kernels.activation_dtype, device=kernels.device)
        weight.matrix = matrix
        return weight

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and not kwargs and isinstance(args[1], cls):
            return args[1].matrix(args[0], *args[2:])
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda weight: weight.matrix.unpacked, (args, kwargs or {}))
        return function(*args, **kwargs)

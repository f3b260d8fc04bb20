"""How a kernel call is recorded for compiled code to replay.

A kernel is `function(arguments, first_row, end_row, column, scratch)`. It does one task of a grid: some rows of
the step, and one column, such as a panel or a KV head. `scratch` is the running thread's own memory.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import from_dtype, types
from numpy.typing import NDArray
from torch import Tensor

from headrace_kernels.cpu.jit import by_address
from headrace_kernels.ops import Rows

KernelFunction = Callable[[Any, int, int, int, int], None]
Argument = Tensor | float | int | tuple[int, ...] | None


@dataclass(frozen=True)
class Call:
    function: int
    arguments: NDArray[np.void]
    rows: Rows
    task_rows: int
    columns: int
    scratch_bytes: int


def record_call(
    function: KernelFunction,
    arguments: dict[str, Argument],
    rows: Rows,
    task_rows: int,
    columns: int = 1,
    scratch_bytes: int = 0,
) -> Call:
    """The kernel sees a tensor of two or more dimensions as a `Matrix`, a vector as its address, and None as 0."""
    fields = {name: _as_field(value) for name, value in arguments.items()}
    dtype = np.dtype([(name, value.dtype, value.shape) for name, value in fields.items()], align=True)
    record = np.array([tuple(fields.values())], dtype)
    return Call(_compile(function, dtype).address, record, rows, task_rows, columns, scratch_bytes)


def _as_field(value: Argument) -> NDArray[Any]:
    if isinstance(value, Tensor):
        address = value.data_ptr()
        strides = [stride * value.itemsize for stride in value.stride()]
        return np.array([address, *strides] if value.ndim > 1 else address, np.int64)
    return np.array(value, np.float32) if isinstance(value, float) else np.array(value or 0, np.int64)


@functools.cache
def _compile(function: KernelFunction, dtype: np.dtype) -> Any:
    return by_address(function, from_dtype(dtype), *[types.int64] * 4)


def optional_matrix(matrix: Tensor | None, ndim: int = 2) -> Argument:
    """Lets a kernel see a missing matrix as a `Matrix` at the address 0."""
    return (0,) * (1 + ndim) if matrix is None else matrix

"""Makes the Triton language's interpreter compute as a GPU does, and faster than it otherwise would.

Left to itself, the interpreter multiplies bfloat16 values as if their bits were integers, truncates where a GPU rounds
to nearest, and divides exactly where a GPU multiplies by a reciprocal.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from headrace_kernels.quantization import FP8, FP8_PEAK


@functools.cache
def prepare_interpreter() -> None:
    _round_like_a_gpu()
    _multiply_like_a_gpu()
    _index_with_any_numpy()
    _hasten()


def _is_narrow(dtype: Any) -> bool:
    """Whether NumPy lacks this type, so that the interpreter keeps its bits in an integer."""
    return bool(dtype.name in ("bf16", "fp8e4nv"))


@functools.cache
def _fp8_values() -> np.ndarray:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(FP8).float().numpy()


def _widened(handle: Any) -> np.ndarray:
    """Returns a handle's values in a type that NumPy can compute with."""
    values: np.ndarray = handle.data
    match handle.dtype.scalar.name:
        case "bf16":
            return (values.astype(np.uint32) << 16).view(np.float32)
        case "fp8e4nv":
            return _fp8_values().take(values)
    return values


def _narrowed(values: np.ndarray, dtype: Any) -> Any:
    """Rounds to bfloat16 or FP8, to the nearest value and with ties to even. A GPU's FP8 saturates."""
    wide = torch.from_numpy(np.array(values, np.float32))
    if dtype == tl.bfloat16:
        return TensorHandle(wide.bfloat16().view(torch.uint16).numpy(), dtype)
    return TensorHandle(wide.clamp(-FP8_PEAK, FP8_PEAK).to(FP8).view(torch.uint8).numpy(), dtype)


def _round_like_a_gpu() -> None:
    builder = interpreter.interpreter_builder
    plain_binary_op = builder.binary_op

    def cast(source: Any, target: Any, *_: Any) -> Any:
        if _is_narrow(target.scalar):
            return _narrowed(_widened(source), target.scalar)
        return TensorHandle(_widened(source).astype(interpreter._get_np_dtype(target)), target.scalar)

    def binary_op(left: Any, right: Any, function: Callable[..., np.ndarray]) -> Any:
        if not _is_narrow(left.dtype.scalar):
            return plain_binary_op(left, right, function)
        result = function(_widened(left), _widened(right))
        return TensorHandle(result, tl.int1) if result.dtype == np.bool_ else _narrowed(result, left.dtype.scalar)

    def divide(left: Any, right: Any) -> Any:
        """This is the operator `/`. `tl.div_rn` stays exact."""
        return binary_op(left, right, lambda dividend, divisor: dividend * np.reciprocal(divisor))

    builder.cast_impl = cast
    builder.create_fp_to_fp = cast
    builder.binary_op = binary_op
    builder.create_fdiv = divide
    builder.get_bf16 = lambda value: _narrowed(np.array([value]), tl.bfloat16)


def _multiply_like_a_gpu() -> None:
    """A GPU sums every row of a product in the same order. BLAS, which the interpreter uses, does not on all CPUs."""

    def dot(left: Any, right: Any, sums: Any, *_: Any) -> Any:
        factors = (np.ascontiguousarray(_widened(one), sums.data.dtype) for one in (left, right))
        return TensorHandle(np.einsum("ik,kj->ij", *factors) + sums.data, sums.dtype.scalar)

    interpreter.interpreter_builder.create_dot = dot


def _index_with_any_numpy() -> None:
    """Release 3.6 turns a loop's bounds into integers in a way that NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def _hasten() -> None:
    """Spares the interpreter work that changes no result, and that is about half of its time."""
    if not triton.__version__.startswith("3.9."):  # what follows replaces private parts of that release
        return
    # It computes each integer result again to check for overflow, and then, outside debug mode, drops the check.
    builder, function = interpreter.interpreter_builder, interpreter.InterpretedFunction
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    interpreter._get_np_dtype = _by_element(interpreter._get_np_dtype)
    launch, call, patched_modules = function.run, function.__call__, set[str]()

    def run(self: Any, *arguments: Any, **keywords: Any) -> Any:
        patched_modules.clear()
        return launch(self, *arguments, **keywords)

    def call_inside_a_kernel(self: Any, *arguments: Any, **keywords: Any) -> Any:
        """It would patch the whole language anew for each call. Once a launch does for a module."""
        if self.fn.__module__ in patched_modules:
            return self.rewrite()(*arguments, **keywords)
        patched_modules.add(self.fn.__module__)
        return call(self, *arguments, **keywords)

    function.run, function.__call__ = run, call_inside_a_kernel


def _by_element(numpy_dtype: Callable[[Any], Any]) -> Callable[[Any], Any]:
    cached = functools.cache(numpy_dtype)
    return lambda dtype: numpy_dtype(dtype) if dtype.scalar.is_ptr() else cached(dtype.scalar)

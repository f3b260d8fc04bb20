"""Makes the Triton language's interpreter a faster and closer stand-in for a GPU."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter


def prepare_interpreter() -> None:
    _treat_rows_alike()
    _hasten()


def _treat_rows_alike() -> None:
    """A GPU sums every row of a product in the same order. BLAS, which the interpreter uses, does not on all CPUs."""
    builder = interpreter.interpreter_builder
    blas_dot = builder.create_dot

    def dot(left: Any, right: Any, sums: Any, *options: Any) -> Any:
        if left.dtype.scalar not in (tl.float16, tl.float32):
            return blas_dot(left, right, sums, *options)
        factors = (np.ascontiguousarray(one.data, sums.data.dtype) for one in (left, right))
        return interpreter.TensorHandle(np.einsum("ik,kj->ij", *factors) + sums.data, sums.dtype.scalar)

    builder.create_dot = dot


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

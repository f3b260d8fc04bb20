"""Spares the Triton language's interpreter work that changes no result, and that is about half of its time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import triton
from triton.runtime import interpreter


def hasten() -> None:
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

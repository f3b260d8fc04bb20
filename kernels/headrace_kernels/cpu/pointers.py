"""Raw memory for compiled code: pointers, atomics and indirect calls, none of which Numba offers."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.extending import intrinsic

from headrace_kernels.cpu.jit import helper

Pointer: TypeAlias = Any
"""It is indexed like a C pointer."""
Record: TypeAlias = Any
"""A NumPy record, whose fields compiled code reads as attributes."""
Matrix: TypeAlias = Any
"""A record field of integers: an address, and then the stride of each dimension in bytes."""


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *values)` callable from compiled code. A parameter of None takes any type."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def typer(_: Any, *given: Any) -> Any:
            packed = types.StarArgTuple.from_types([want or got for want, got in zip(parameters, given, strict=True)])

            def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
                value = emit(builder, *(builder.extract_value(values[0], index) for index in range(len(parameters))))
                return context.get_dummy_value() if result is types.void else value

            return result(packed), lower

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return decorate


def _caster(numba_type: Any, element: ir.Type) -> Any:
    @primitive(numba_type, types.int64)
    def cast(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        return builder.inttoptr(address, element.as_pointer())

    return cast


floats = _caster(types.CPointer(types.float32), ir.FloatType())
octets = _caster(types.CPointer(types.int8), ir.IntType(8))
shorts = _caster(types.CPointer(types.uint16), ir.IntType(16))
longs = _caster(types.CPointer(types.int64), ir.IntType(64))
ints = _caster(types.CPointer(types.int32), ir.IntType(32))


def record_reader(dtype: np.dtype) -> Any:
    """Gives a compiled function from an address to the record of `dtype` that lies there."""
    return _caster(from_dtype(dtype), ir.ArrayType(ir.IntType(8), dtype.itemsize))


@helper
def row_address(matrix: Matrix, row: int) -> int:
    return matrix[0] + row * matrix[1]


@helper
def head_address(matrix: Matrix, row: int, head: int) -> int:
    return matrix[0] + row * matrix[1] + head * matrix[2]


def _word(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, ir.IntType(64).as_pointer())


@primitive(types.int64, types.int64, types.int64)
def atomic_add(builder: ir.IRBuilder, address: ir.Value, amount: ir.Value) -> ir.Value:
    """Adds to an integer atomically, and returns its value from before."""
    return builder.atomic_rmw("add", _word(builder, address), amount, "seq_cst")


@primitive(types.int64, types.int64)
def atomic_load(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load_atomic(_word(builder, address), "seq_cst", 8, typ=ir.IntType(64))


@primitive(types.void, types.int64, None)
def call(builder: ir.IRBuilder, address: ir.Value, arguments: ir.Value) -> None:
    """Calls a `by_address` function with a tuple of integers and records."""
    values = [builder.extract_value(arguments, index) for index in range(len(arguments.type))]
    function_type = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    builder.call(builder.inttoptr(address, function_type.as_pointer()), values)

"""A vector of `LANES` float32 values as a Numba type, with arithmetic operators.

Nothing here lets LLVM reorder a sum, so a kernel adds in the order that its source says.
"""

import math
import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from headrace_kernels.cpu.jit import FEATURES, LANES, helper
from headrace_kernels.cpu.pointers import Pointer, primitive

Vector: TypeAlias = Any

I32 = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(I32, LANES)
_RUN_VECTORS = 4
RUN_LANES = _RUN_VECTORS * LANES


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


VECTOR = _VectorType()


def llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}"), arguments)


def broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, WORDS([0] * LANES))


def multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return llvm(builder, f"fmuladd.v{a.type.count}f32", a.type, a, b, c)


def _first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), broadcast(builder, builder.trunc(count, I32)))


def _needs_no_mask(builder: ir.IRBuilder, index: ir.Value, end: ir.Value) -> ir.Value:
    """Masks cost little with AVX-512. With AVX2, a masked store takes AMD's processors over ten cycles."""
    if LANES == 16:
        return cgutils.false_bit
    return builder.icmp_signed("<=", builder.add(index, index.type(LANES)), end)


def settled(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Returns the vector, and makes LLVM compute it at this point.

    Left alone, LLVM starts all the integer products of a tile at once, and runs out of registers.
    """
    if "+avx2" not in FEATURES:
        return vector
    return builder.asm(ir.FunctionType(vector.type, [vector.type]), "", "=v,0,~{memory}", [vector], side_effect=True)


def _vector_at(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
    return builder.bitcast(builder.gep(pointer, [index], source_etype=ir.FloatType()), FLOATS.as_pointer())


splat = primitive(VECTOR, types.float32)(broadcast)
fma = primitive(VECTOR, VECTOR, VECTOR, VECTOR)(multiply_add)


@primitive(VECTOR, None, types.int64, types.int64, types.float32)
def load_or(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, end: ir.Value, fill: ir.Value) -> ir.Value:
    """Reads `pointer[index:]`, with `fill` in the lanes from `end` on."""
    source = _vector_at(builder, pointer, index)
    result = cgutils.alloca_once(builder, FLOATS)
    with builder.if_else(_needs_no_mask(builder, index, end), likely=True) as (whole, partial):
        with whole:
            builder.store(builder.load(source, align=4), result)
        with partial:
            arguments = source, I32(4), _first_lanes(builder, builder.sub(end, index)), broadcast(builder, fill)
            builder.store(llvm(builder, f"masked.load.v{LANES}f32.p0", FLOATS, *arguments), result)
    return builder.load(result)


@helper
def load(pointer: Pointer, index: int, end: int) -> Vector:
    return load_or(pointer, index, end, 0.0)


@primitive(types.void, None, types.int64, types.int64, VECTOR)
def store(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, end: ir.Value, value: ir.Value) -> None:
    """Writes `pointer[index:]`, but nothing from `end` on."""
    target = _vector_at(builder, pointer, index)
    with builder.if_else(_needs_no_mask(builder, index, end), likely=True) as (whole, partial):
        with whole:
            builder.store(value, target, align=4)
        with partial:
            arguments = target, I32(4), _first_lanes(builder, builder.sub(end, index))
            llvm(builder, f"masked.store.v{LANES}f32.p0", ir.VoidType(), value, *arguments)


@primitive(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def where_less(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@helper
def maximum(a: Vector, b: Vector) -> Vector:
    """Returns the larger value of each lane. A NaN in `b` is passed over."""
    return where_less(a, b, b, a)


@primitive(VECTOR, VECTOR)
def nearest(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return llvm(builder, f"rint.v{LANES}f32", FLOATS, x)


def _reduction(combine: Any) -> Any:
    @primitive(types.float32, VECTOR)
    def reduce(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        distance = LANES // 2
        while distance:
            partners = WORDS([lane ^ distance for lane in range(LANES)])
            value = combine(builder, value, builder.shuffle_vector(value, value, partners))
            distance //= 2
        return builder.extract_element(value, I32(0))

    return reduce


lane_sum = _reduction(ir.IRBuilder.fadd)
lane_max = _reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))


def _define_operator(python_operator: Any, emit: Any) -> None:
    apply = primitive(VECTOR, VECTOR, VECTOR)(emit)

    @overload(python_operator, jit_options={"no_cpython_wrapper": True})
    def choose(a: Any, b: Any) -> Any:
        def implementation(a: Any, b: Any) -> Any:
            return apply(a, b)

        return implementation if a == b == VECTOR else None


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)

# This limit keeps later products clear of denormals, which are a hundred times slower.
_EXP_LIMIT = 70.0
# Adding this number leaves the nearest integer in the low bits.
_ROUNDER = 1.5 * 2**23
# This has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512


def _emit_exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Is exact to two units in the last place. It gives 0 below -70, saturates above 70, and keeps a NaN."""
    width = x.type.count
    words = ir.VectorType(I32, width)

    def constant(value: float) -> ir.Value:
        return x.type([value] * width)

    vanishes = builder.fcmp_ordered("<", x, constant(-_EXP_LIMIT))
    x = builder.select(vanishes, constant(0.0), x)
    x = builder.select(builder.fcmp_ordered(">", x, constant(_EXP_LIMIT)), constant(_EXP_LIMIT), x)
    rounded = multiply_add(builder, x, constant(1 / math.log(2)), constant(_ROUNDER))
    exponent = builder.fsub(rounded, constant(_ROUNDER))
    rest = multiply_add(builder, exponent, constant(-_LN2_HIGH), x)
    rest = multiply_add(builder, exponent, constant(_LN2_HIGH - math.log(2)), rest)
    series = constant(1 / math.factorial(7))
    for degree in reversed(range(7)):
        series = multiply_add(builder, series, rest, constant(1 / math.factorial(degree)))
    power = builder.shl(builder.add(builder.bitcast(rounded, words), words([127] * width)), words([23] * width))
    return builder.select(vanishes, constant(0.0), builder.fmul(series, builder.bitcast(power, x.type)))


exp = primitive(VECTOR, VECTOR)(_emit_exp)


@primitive(VECTOR, None, types.int64, VECTOR, VECTOR)
def exp_run(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, offset: ir.Value, total: ir.Value) -> ir.Value:
    """Replaces `RUN_LANES` values by `exp(value - offset)`, and adds them to `total` a vector at a time.

    One exponential is a long chain of instructions, so the processor keeps busy only with several side by side.
    """
    run_type = ir.VectorType(ir.FloatType(), RUN_LANES)
    run = builder.bitcast(_vector_at(builder, pointer, index), run_type.as_pointer())
    offsets = builder.shuffle_vector(offset, offset, ir.VectorType(I32, RUN_LANES)([*range(LANES)] * _RUN_VECTORS))
    results = _emit_exp(builder, builder.fsub(builder.load(run, align=4), offsets))
    builder.store(results, run, align=4)
    for first in range(0, RUN_LANES, LANES):
        total = builder.fadd(total, builder.shuffle_vector(results, results, WORDS([*range(first, first + LANES)])))
    return total


@helper
def soft_cap(x: Vector, limit: float) -> Vector:
    """Computes `limit * tanh(x / limit)`."""
    growth = exp(x * splat(2 / limit))
    return splat(limit) * (splat(1) - splat(2) / (growth + splat(1)))


@helper
def sigmoid(x: Vector) -> Vector:
    return splat(1) / (splat(1) + exp(splat(0) - x))

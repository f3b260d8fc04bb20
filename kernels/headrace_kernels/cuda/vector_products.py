"""Products of a single row, which use no tensor cores."""

from typing import NamedTuple

import triton
import triton.language as tl

from headrace_kernels import ops
from headrace_kernels.cuda.codes import (
    ROUND_COLUMNS,
    SHRUNK,
    layout_of,
    level_of,
    load_inputs,
    load_tables,
    load_words,
    unstack,
)
from headrace_kernels.cuda.fp8 import Rounded
from headrace_kernels.cuda.launch import Action, Launch, Workspace, await_inputs
from headrace_kernels.cuda.tile_products import product_arguments, scale_sums, store_product

_LOADED_INPUTS = tl.constexpr(8)
"""A thread reads its round's inputs in runs of so many, which is the most that one instruction loads."""


class VectorTile(NamedTuple):
    columns: int
    max_depth: int
    num_warps: int


@triton.jit
def _vector_product(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The product of one row, which lasts as long as reading the weights.

    The first weights are requested before the input is ready, so memory stays busy through the small kernels between
    two products.
    """
    HAS_OFFSETS: tl.constexpr = weight.dtype.element_ty == tl.int8
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    live_columns = (columns < OUTPUTS)[:, None]
    depths = tl.arange(0, DEPTH)[None, :]
    own_weights = weight + columns[:, None] * INPUTS + depths
    upcoming = tl.load(own_weights, live_columns & (depths < INPUTS), 0.0, eviction_policy="evict_first")
    await_inputs(PDL)
    sums = tl.zeros([COLUMNS, DEPTH], tl.float32)
    x_sums = tl.zeros([1, DEPTH], tl.float32)
    for start in tl.static_range(0, INPUTS, DEPTH):
        weights = upcoming
        if start + DEPTH < INPUTS:
            inside = live_columns & (depths < INPUTS - start - DEPTH)
            upcoming = tl.load(own_weights + start + DEPTH, inside, 0.0, eviction_policy="evict_first")
        factors = tl.load(x + start + depths, depths < INPUTS - start, 0.0).to(tl.float32)
        sums += weights.to(tl.float32) * factors
        x_sums += factors
    row = tl.zeros([1], tl.int64)
    result = tl.sum(sums, 1)[None, :]
    result = scale_sums(result, tl.sum(x_sums, 1), x_scales, scales, row, row == 0, columns, OUTPUTS, HAS_OFFSETS)
    store_product(out, result, bias, row, row == 0, columns, OUTPUTS, ACCUMULATE)


@triton.jit
def _code_vector_product(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    input_order: tl.tensor,
    bias: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The product of one row and a `QuantizedMatrix`."""
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    live_columns = columns < OUTPUTS
    STEP: tl.constexpr = LAYOUT.step
    own_weights = weight + columns * LAYOUT.row_bytes
    row = tl.zeros([1], tl.int64)
    sums = tl.zeros([COLUMNS, DEPTH // ROUND_COLUMNS], tl.float32)
    places = tl.arange(0, DEPTH // ROUND_COLUMNS * _LOADED_INPUTS)
    runs = places // _LOADED_INPUTS * ROUND_COLUMNS + places % _LOADED_INPUTS
    upcoming = load_words(own_weights, live_columns, tl.zeros([], tl.int32), DEPTH, LAYOUT)
    await_inputs(PDL)
    for start in range(0, LAYOUT.depth, DEPTH):
        words = upcoming
        if LAYOUT.depth > DEPTH:
            upcoming = load_words(own_weights, live_columns, start + DEPTH, DEPTH, LAYOUT)
        factors: tl.tuple = ()
        for first in tl.static_range(0, ROUND_COLUMNS, _LOADED_INPUTS):
            inputs = load_inputs(x + row, row == 0, input_order, start + first + runs, INPUTS, LAYOUT)
            factors += unstack(inputs, _LOADED_INPUTS)
        for first in tl.static_range(0, ROUND_COLUMNS, STEP):
            scales, offsets = load_tables(own_weights, live_columns, start + first, DEPTH, LAYOUT)
            level_sums = tl.zeros_like(sums)
            x_sums = tl.zeros(factors[0].shape, tl.float32)
            for column in tl.static_range(first, first + STEP):
                factor = factors[column].to(tl.float32)
                level, unit = level_of(words, column, LAYOUT)
                level_sums += level * (factor * unit)
                x_sums += factor
            sums += level_sums * (1 / SHRUNK) * scales + x_sums * offsets
    store_product(out, tl.sum(sums, 1)[None, :], bias, row, row == 0, columns, OUTPUTS, ACCUMULATE)


def plan_vector(
    tile: VectorTile, op: ops.Linear, rows: int, workspace: Workspace, rounded: Rounded | None
) -> list[Action]:
    weight = op.weight
    tensors, sizes = product_arguments(op, rounded)
    depth = min(triton.next_power_of_2(weight.depth if weight.format else weight.inputs), tile.max_depth)
    constants = sizes | {"COLUMNS": tile.columns, "DEPTH": depth}
    grid = (triton.cdiv(weight.outputs, tile.columns),)
    options = {"num_warps": tile.num_warps}
    if not weight.format:
        return [Launch(_vector_product, grid, tensors, constants, options)]
    tensors = op.out, op.x, weight.data, weight.input_order, op.bias
    return [Launch(_code_vector_product, grid, tensors, {**constants, "LAYOUT": layout_of(weight)}, options)]


def vector_tiles(weight: ops.Weight) -> list[VectorTile]:
    if weight.format:
        return [VectorTile(4, 4096, 4), VectorTile(2, 2048, 2)]
    return [VectorTile(4, 2048, 8), VectorTile(2, 2048, 4)]

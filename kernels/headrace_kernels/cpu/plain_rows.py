"""Reads rows whose values lie in their plain order, in any of the storage types of the KV pool."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from headrace_kernels.cpu.jit import LANES, PANEL, helper
from headrace_kernels.cpu.panels import BFLOAT16, BYTES, FLOAT16, FLOAT32, HALVES, from_bfloat16, from_float16
from headrace_kernels.cpu.pointers import floats, octets, primitive, shorts
from headrace_kernels.cpu.vectors import FLOATS, VECTOR, WORDS, Vector, load, splat, store

_SHORTS = ir.VectorType(ir.IntType(16), LANES)


def _emit_load(builder: ir.IRBuilder, address: ir.Value, vector: ir.VectorType) -> ir.Value:
    return builder.load(builder.inttoptr(address, vector.as_pointer()), align=1)


@primitive(VECTOR, types.int64)
def _load_bfloat16(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    words = builder.zext(_emit_load(builder, address, _SHORTS), WORDS)
    return builder.bitcast(builder.shl(words, WORDS([16] * LANES)), FLOATS)


@primitive(VECTOR, types.int64)
def _load_float16(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.fpext(_emit_load(builder, address, HALVES), FLOATS)


@primitive(VECTOR, types.int64)
def _load_int8(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.sitofp(_emit_load(builder, address, BYTES), FLOATS)


@helper
def _read_vector(row: int, storage: int, index: int) -> Vector:
    if storage == BFLOAT16:
        return _load_bfloat16(row + 2 * index)
    if storage == FLOAT32:
        return load(floats(row), index, index + LANES)
    return _load_float16(row + 2 * index) if storage == FLOAT16 else _load_int8(row + index)


@helper
def _read_value(row: int, storage: int, index: int) -> Any:
    if storage == BFLOAT16:
        return from_bfloat16(shorts(row)[index])
    if storage == FLOAT32:
        return floats(row)[index]
    return from_float16(shorts(row)[index]) if storage == FLOAT16 else np.float32(octets(row)[index])


@helper
def widen_into_panels(out: int, panel_bytes: int, row: int, storage: int, width: int, factor: float) -> None:
    """Writes the row times `factor` as one row of float32 panels, which lie `panel_bytes` apart."""
    whole = width & -LANES
    for index in range(0, whole, LANES):
        target = floats(out + index // PANEL * panel_bytes + (index & (PANEL - 1)) * 4)
        store(target, 0, LANES, _read_vector(row, storage, index) * splat(factor))
    for index in range(whole, width):
        floats(out + index // PANEL * panel_bytes)[index & (PANEL - 1)] = _read_value(row, storage, index) * factor


@helper
def widen(out: int, row: int, storage: int, width: int, factor: float) -> None:
    widen_into_panels(out, np.int64(4 * PANEL), row, storage, width, factor)

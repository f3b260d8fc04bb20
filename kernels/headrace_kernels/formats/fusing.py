"""Brings quantized matrices to one format without changing a weight, so that they can be fused or stacked.

A GGUF file often stores a layer's values in more bits than its queries and keys.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from headrace_kernels.formats.matrix import NEUTRAL, WHOLE_ROW, QuantizedMatrix, Table


def fuse(matrices: Sequence[QuantizedMatrix]) -> QuantizedMatrix | None:
    """Joins the outputs of matrices with the same inputs. Returns None if no format holds them all."""
    if len(matrices) == 1:
        return matrices[0]
    alike = in_one_format(matrices)
    if alike is None:
        return None
    first = alike[0]
    if not all(torch.equal(matrix.columns_of_inputs, first.columns_of_inputs) for matrix in alike):
        return None
    tables = {
        name: Table(torch.cat([matrix.tables[name].values for matrix in alike]), table.span)
        for name, table in first.tables.items()
    }
    return replace(first, codes=torch.cat([matrix.codes for matrix in alike]), tables=tables)


def in_one_format(matrices: Sequence[QuantizedMatrix]) -> Sequence[QuantizedMatrix] | None:
    """Returns the matrices in the smallest format that holds each of them, or None if there is none."""
    if len({(matrix.kind, matrix.codes.shape[1], matrix.input_order is None) for matrix in matrices}) > 1:
        return None
    if len({matrix.format for matrix in matrices}) == 1:
        return matrices
    if any("offsets" in matrix.tables for matrix in matrices):
        matrices = [_zero_as_offsets(matrix) for matrix in matrices]
    zero = max(matrix.zero for matrix in matrices)
    bits = max(2**matrix.bits - 1 + zero - matrix.zero for matrix in matrices).bit_length()
    if bits > 8:
        return None
    names = [name for name in NEUTRAL if any(name in matrix.tables for matrix in matrices)]
    tables = {name: _in_one_layout(name, matrices) for name in names}
    return [
        replace(
            matrix,
            codes=matrix.codes + (zero - matrix.zero),
            bits=bits,
            zero=zero,
            tables={name: tables[name][index] for name in names},
        )
        for index, matrix in enumerate(matrices)
    ]


def _zero_as_offsets(matrix: QuantizedMatrix) -> QuantizedMatrix:
    """A zero is a power of two, so its product with a scale is exact unless it overflows."""
    if not matrix.zero or "offsets" in matrix.tables:
        return matrix
    tables = dict(matrix.tables)
    factor, product = ("block_scales", "block_offsets") if "block_scales" in tables else ("scales", "offsets")
    tables["offsets"] = tables["scales"]
    tables[product] = Table(tables[factor].values * -matrix.zero, tables[factor].span)
    return replace(matrix, zero=0, tables=tables) if tables[product].values.isfinite().all() else matrix


def _in_one_layout(name: str, matrices: Sequence[QuantizedMatrix]) -> list[Table]:
    """Returns each matrix's table of this name, all with the shortest span and the widest dtype among them."""
    present = [matrix.tables[name] for matrix in matrices if name in matrix.tables]
    span = math.gcd(*(table.span for table in present if table.span != WHOLE_ROW)) or WHOLE_ROW
    dtype = functools.reduce(torch.promote_types, (table.values.dtype for table in present))
    starts = torch.arange(0, matrices[0].codes.shape[1], span)
    tables = []
    for matrix in matrices:
        values, own_span = matrix.tables.get(name, (torch.full((len(matrix), 1), NEUTRAL[name]), WHOLE_ROW))
        tables.append(Table(values.to(dtype)[:, starts // own_span], span))
    return tables

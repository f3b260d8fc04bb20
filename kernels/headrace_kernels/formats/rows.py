"""The layout of a quantized matrix on a GPU and in the reference: one row of bytes for each output.

A row has the planes of its codes and then its tables, each aligned to 16 bytes. A byte of a plane holds consecutive
columns, from its low bits up.
"""

import itertools

import torch
from torch import Tensor

from headrace_kernels.formats.matrix import Format, QuantizedMatrix, Table

_ALIGNMENT = 16


def part_starts(format: Format, depth: int) -> list[int]:
    """Returns the byte at which each plane and each table starts in a row, and then the row's length."""
    sizes = [depth * width // 8 for width, _ in format.planes]
    sizes += [table.num_entries(depth) * table.dtype.itemsize for table in format.tables]
    return [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]


def pack_fields(fields: Tensor, width: int, dim: int = -1) -> Tensor:
    """Packs the entries along one axis, which each take `width` bits of a uint8, from the low bits up."""
    first, *others = fields.unbind(dim)
    packed = first.clone(memory_format=torch.contiguous_format)
    for index, field in enumerate(others, start=1):
        packed |= field << index * width
    return packed


def unpack_fields(packed: Tensor, width: int, dim: int = -1) -> Tensor:
    """Splits each uint8 into its fields of `width` bits, which lie along a new axis."""
    return torch.stack([packed >> shift & 2**width - 1 for shift in range(0, 8, width)], dim)


def as_rows(matrix: QuantizedMatrix) -> Tensor:
    """The matrix must be padded to its depth."""
    format = matrix.format
    starts = part_starts(format, matrix.depth)
    parts = [
        pack_fields((matrix.codes >> lowest & 2**width - 1).unflatten(1, (-1, 8 // width)), width)
        for width, lowest in format.planes
    ]
    parts += [
        matrix.tables[table.name].values.flatten().view(torch.uint8).view(len(matrix), -1) for table in format.tables
    ]
    rows = matrix.codes.new_zeros(len(matrix), starts[-1])
    for start, part in zip(starts, parts, strict=False):
        rows[:, start : start + part.shape[1]] = part
    return rows


def from_rows(rows: Tensor, format: Format, depth: int, input_order: Tensor | None) -> QuantizedMatrix:
    starts = iter(part_starts(format, depth))
    codes = rows.new_zeros(len(rows), depth)
    for (width, lowest), start in zip(format.planes, starts, strict=False):
        codes |= unpack_fields(rows[:, start : start + depth * width // 8], width).flatten(1) << lowest
    tables = {
        table.name: Table(rows[:, start:].view(table.dtype)[:, : table.num_entries(depth)], table.span)
        for table, start in zip(format.tables, starts, strict=False)
    }
    return QuantizedMatrix(codes, format.bits, tables, format.zero, format.kind, input_order)

"""Makes a quantized matrix of codes whose inputs share their scales in any pattern, and slices one by its inputs."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from headrace_kernels.formats.matrix import MIN_SPAN, ROUND, WHOLE_ROW, Kind, QuantizedMatrix, Table


def grouped(
    codes: Tensor, bits: int, tables: Mapping[str, tuple[Tensor, Tensor]], zero: int = 0, kind: Kind = "int"
) -> QuantizedMatrix:
    """Each table is given as its values, and the index of each input's entry.

    The kernels need an entry to cover an aligned run of columns. If the inputs do not lie that way, as after GPTQ's
    activation reordering, they are sorted by their group, and groups of unequal sizes are padded.
    """
    order = None
    columns = torch.arange(codes.shape[1])
    if not all(_span_of(entries) for _, entries in tables.values()):
        groups = torch.stack([entries for _, entries in tables.values()]).unique(dim=1, return_inverse=True)[1]
        columns, order = _sorted_by_group(groups)
        codes = codes[:, columns]
    arranged = {}
    for name, (values, entries) in tables.items():
        span = _span_of(entries[columns])
        assert span is not None
        arranged[name] = Table(values[:, entries[columns][::span]], span)
    return QuantizedMatrix(codes, bits, arranged, zero, kind, order)


def take_inputs(matrix: QuantizedMatrix, inputs: slice | Tensor) -> QuantizedMatrix:
    if isinstance(inputs, slice) and inputs == slice(0, matrix.shape[1]):
        return matrix
    columns = matrix.columns_of_inputs[inputs]
    tables = {name: (values, columns // span) for name, (values, span) in matrix.tables.items()}
    return grouped(matrix.codes[:, columns], matrix.bits, tables, matrix.zero, matrix.kind)


def _span_of(entries: Tensor) -> int | None:
    """Returns the length of the longest aligned runs that share an entry, or None if the kernels cannot take it."""
    span = math.gcd(*(entries.diff().nonzero().flatten() + 1).tolist()) or WHOLE_ROW
    return None if span % MIN_SPAN else span


def _sorted_by_group(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the input whose code each column holds, and the input that it multiplies, which is -1 for padding."""
    columns = groups.argsort(stable=True)
    if _span_of(groups[columns]):
        return columns, columns.int()
    runs = columns.split(groups.bincount().tolist())
    sources = [torch.cat([run, run[:1].expand(-len(run) % ROUND)]) for run in runs]
    order = [torch.nn.functional.pad(run, (0, -len(run) % ROUND), value=-1) for run in runs]
    return torch.cat(sources), torch.cat(order).int()

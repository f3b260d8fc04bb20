"""The one type that every quantized format is read into.

A weight is `(level - zero - zero_point) * scale * block_scale + offset * block_offset`. Its level is what its code
stands for, and `zero` is the same for the whole matrix. The other five terms come from tables, in which an entry covers
a run of one output's inputs. Only the table of scales must be there.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

Kind = Literal["int", "fp4", "fp8"]
"""A code is an unsigned integer, or a float in E2M1 or E4M3."""

NEUTRAL = {"scales": 1, "block_scales": 1, "zero_points": 0, "offsets": 0, "block_offsets": 1}
"""This has the name of each table, with the value that a missing one stands for."""

ROUND = 32
"""The kernels take so many inputs at once, and pad a matrix to a multiple of it."""
MIN_SPAN = 16
WHOLE_ROW = 2**30
"""The span of a table that has one entry for each output."""

FP4_LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
TABLE_DTYPES = (torch.int8, torch.float16, torch.bfloat16, torch.float32)


class Table(NamedTuple):
    values: Tensor
    """These have the shape [outputs, entries], and one of the `TABLE_DTYPES`."""
    span: int
    """How many columns an entry covers, which is a multiple of `MIN_SPAN`."""

    def spread(self, num_columns: int) -> Tensor:
        """Returns float32 values that broadcast to [outputs, columns]."""
        if self.span >= num_columns:
            return self.values[:, :1].float()
        return self.values.float().repeat_interleave(self.span, dim=1)[:, :num_columns]


class TableFormat(NamedTuple):
    name: str
    dtype: torch.dtype
    span: int

    def num_entries(self, depth: int) -> int:
        return -(-depth // self.span)


@dataclass(frozen=True)
class Format:
    """All that a kernel is compiled for."""

    kind: Kind
    bits: int
    zero: int
    tables: tuple[TableFormat, ...]

    @property
    def planes(self) -> list[tuple[int, int]]:
        """Codes are stored in planes of 8, 4, 2 or 1 bits. This has each plane's width, and its lowest bit."""
        widths = [width for width in (8, 4, 2, 1) if self.bits & width]
        return [(width, sum(widths[:index])) for index, width in enumerate(widths)]

    @property
    def step(self) -> int:
        """How many columns of a round share all their table entries."""
        return math.gcd(ROUND, *(table.span for table in self.tables))

    def __str__(self) -> str:
        tables = (f"{name} in {str(dtype).removeprefix('torch.')} by {span}" for name, dtype, span in self.tables)
        return ", ".join([f"{self.bits}-bit {self.kind} less {self.zero}", *tables])


@dataclass(frozen=True)
class QuantizedMatrix:
    codes: Tensor
    """One uint8 for each weight, in the shape [outputs, columns]."""
    bits: int
    tables: Mapping[str, Table]
    zero: int = 0
    kind: Kind = "int"
    input_order: Tensor | None = None
    """The input that each column multiplies, or -1 for a column of padding. Without it, columns are inputs."""

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of outputs and inputs."""
        outputs, columns = self.codes.shape
        return outputs, columns if self.input_order is None else int((self.input_order >= 0).sum())

    @property
    def depth(self) -> int:
        """The number of columns that the kernels keep."""
        return -(-self.codes.shape[1] // ROUND) * ROUND

    @property
    def format(self) -> Format:
        tables = ((name, self.tables[name]) for name in NEUTRAL if name in self.tables)
        formats = tuple(TableFormat(name, table.values.dtype, table.span) for name, table in tables)
        return Format(self.kind, self.bits, self.zero, formats)

    @functools.cached_property
    def columns_of_inputs(self) -> Tensor:
        if self.input_order is None:
            return torch.arange(self.codes.shape[1], device=self.codes.device)
        return self.input_order.argsort(stable=True)[-self.shape[1] :]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, outputs: slice | Tensor) -> Self:
        tables = {name: Table(values[outputs], span) for name, (values, span) in self.tables.items()}
        return replace(self, codes=self.codes[outputs], tables=tables)

    def padded(self, outputs: int, columns: int) -> Self:
        """Returns the matrix at a larger size. The weights of added outputs are zeros."""

        def pad(values: Tensor, width: int) -> Tensor:
            padding = 0, width - values.shape[1], 0, outputs - len(values)
            return torch.nn.functional.pad(values, padding) if any(padding) else values

        tables = {name: Table(pad(values, -(-columns // span)), span) for name, (values, span) in self.tables.items()}
        order = self.input_order
        if order is not None:
            order = torch.nn.functional.pad(order, (0, columns - len(order)), value=-1)
        return replace(self, codes=pad(self.codes, columns), tables=tables, input_order=order)

    def equals(self, other: "QuantizedMatrix") -> bool:
        def tensors(matrix: QuantizedMatrix) -> list[Tensor]:
            return [matrix.columns_of_inputs, matrix.codes, *(table.values for table in matrix.tables.values())]

        return self.format == other.format and all(map(torch.equal, tensors(self), tensors(other)))

    def dequantize(self) -> Tensor:
        """Returns the weights as float32 [outputs, inputs]."""
        terms = {name: table.spread(self.codes.shape[1]) for name, table in self.tables.items()}
        weights = self._levels().sub_(self.zero + terms.get("zero_points", 0))
        weights *= terms["scales"] * terms.get("block_scales", 1)
        if "offsets" in terms:
            weights += terms["offsets"] * terms.get("block_offsets", 1)
        return weights if self.input_order is None else weights[:, self.columns_of_inputs]

    def _levels(self) -> Tensor:
        if self.kind == "fp4":
            return torch.tensor(FP4_LEVELS, device=self.codes.device)[self.codes.int()]
        return (self.codes.view(torch.float8_e4m3fn) if self.kind == "fp8" else self.codes).float()


def check_finite(matrix: QuantizedMatrix) -> None:
    """Raises `ValueError` for a damaged matrix. The kernels would read FP8's NaN as a number."""
    has_nan_codes = matrix.kind == "fp8" and bool((matrix.codes & 0x7F).max() == 0x7F)
    if has_nan_codes or not all(table.values.isfinite().all() for table in matrix.tables.values()):
        raise ValueError("it has codes or scales that are not finite")

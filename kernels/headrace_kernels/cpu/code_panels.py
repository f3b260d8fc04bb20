"""The panels of a quantized matrix, and the code that reads them.

A panel has the codes of each round of 32 columns, and then its tables, each entry with a value for every output. In a
round, a place is four consecutive columns, whose codes share one word for each output. A plane of `width` bits has as
many rows of words, and its row `place % width` holds a place in the field `place // width` of each byte.
"""

import functools
import hashlib
from typing import Any

import torch
from llvmlite import ir

from headrace_kernels.cpu.jit import LANES, PANEL
from headrace_kernels.cpu.panels import BYTES, HALVES, padded
from headrace_kernels.cpu.product import CACHE_LINE, I64, STREAMS, Tile, product_for
from headrace_kernels.cpu.vectors import FLOATS, WORDS, multiply_add
from headrace_kernels.formats import Format, QuantizedMatrix
from headrace_kernels.formats.matrix import ROUND
from headrace_kernels.formats.rows import pack_fields

PLACES = ROUND // 4
_ROW_BYTES = 4 * PANEL
_SHORTS = ir.VectorType(ir.IntType(16), LANES)
_ENTRY_TYPES = {torch.int8: BYTES, torch.float16: HALVES, torch.bfloat16: _SHORTS, torch.float32: FLOATS}


def as_code_panels(matrix: QuantizedMatrix) -> torch.Tensor:
    """Returns uint8 [panels, bytes]."""
    format = matrix.format
    matrix = matrix.padded(padded(len(matrix)), matrix.depth)
    planes = []
    for width, lowest in format.planes:
        fields = (matrix.codes >> lowest & 2**width - 1).reshape(len(matrix), -1, 8 // width, 4 * width)
        planes.append(pack_fields(fields, width, dim=2).view(torch.int32))
    parts = [torch.cat(planes, dim=2).flatten(1), *(matrix.tables[table.name].values for table in format.tables)]
    in_panels = [part.unflatten(0, (-1, PANEL)).mT.flatten().view(torch.uint8) for part in parts]
    panels = torch.cat([part.view(len(matrix) // PANEL, -1) for part in in_panels], dim=1)
    return torch.nn.functional.pad(panels, (0, -panels.shape[1] % CACHE_LINE))


@functools.cache
def code_product_for(format: Format, tile: type["CodeTile"]) -> Any:
    """Compiles a tile for one format. Its number must be the same in every process, since the disk cache uses it."""
    number = int.from_bytes(hashlib.sha256(f"{tile.__name__} {format}".encode()).digest()[:7])
    return product_for(number, type(tile.__name__, (tile,), {"format": format}))


def every(value: int) -> ir.Value:
    return WORDS([value - 2**32 * (value >= 2**31)] * LANES)


class CodeTile(Tile):
    """A tile whose panel is quantized. Its depth counts places."""

    format: Format
    round_rows = PLACES
    fetches_windows = True

    @classmethod
    def stream_step(cls, storage: int) -> int:
        table_bytes = sum(table.dtype.itemsize * PANEL * ROUND // table.span for table in cls.format.tables)
        return -(-(cls.format.bits * _ROW_BYTES + table_bytes) // STREAMS)

    def _codes(self, index: ir.Value, place: int, half: int) -> ir.Value:
        """Emits the load of a place's codes for half of the panel's outputs, one code in each byte."""
        builder = self.builder
        start = self._offset(self.panel, index, I64(self.format.bits * _ROW_BYTES))
        codes = WORDS(None)
        for width, lowest in self.format.planes:
            row = builder.add(start, I64((lowest + place % width) * _ROW_BYTES))
            words = builder.bitcast(builder.load(self._half(row, half), align=4), WORDS)
            shift = place // width * width - lowest
            words = builder.lshr(words, every(shift)) if shift >= 0 else builder.shl(words, every(-shift))
            codes = builder.or_(codes, builder.and_(words, every(0x01010101 * (2**width - 1 << lowest))))
        return codes

    def _terms(self, index: ir.Value, place: int, half: int) -> tuple[ir.Value, ir.Value | None, ir.Value | None]:
        """Emits the loads of a place's scales, and of its zero points and offsets if the format has them."""
        builder = self.builder
        column = self._offset(I64(4 * place), index, I64(ROUND))
        num_columns = builder.mul(self.depth, I64(4))
        start = self._offset(self.panel, self.depth, I64(self.format.bits * _ROW_BYTES // PLACES))
        entries = {}
        for name, dtype, span in self.format.tables:
            entry_bytes = I64(PANEL * dtype.itemsize)
            address = self._offset(start, builder.udiv(column, I64(span)), entry_bytes)
            entries[name] = self._load_entry(builder.add(address, I64(half * LANES * dtype.itemsize)), dtype)
            start = self._offset(start, builder.udiv(builder.add(num_columns, I64(span - 1)), I64(span)), entry_bytes)
        for name in ("scales", "offsets"):
            if f"block_{name}" in entries:
                entries[name] = builder.fmul(entries[name], entries[f"block_{name}"])
        return entries["scales"], entries.get("zero_points"), entries.get("offsets")

    def _load_entry(self, address: ir.Value, dtype: torch.dtype) -> ir.Value:
        builder = self.builder
        stored = builder.load(builder.inttoptr(address, _ENTRY_TYPES[dtype].as_pointer()), align=1)
        if dtype == torch.int8:
            return builder.sitofp(stored, FLOATS)
        if dtype == torch.bfloat16:
            return builder.bitcast(builder.shl(builder.zext(stored, WORDS), every(16)), FLOATS)
        return builder.fpext(stored, FLOATS) if dtype == torch.float16 else stored

    def _finish_sums(self, rounds: ir.Value) -> None:
        pass


class WideningTile(CodeTile):
    """Multiplies nothing, but writes the panel's exact weights to `copy` as a float32 panel."""

    max_rows = 1

    def _add_round(self, index: ir.Value) -> None:
        builder = self.builder
        start = self._offset(self.copy, index, I64(ROUND * _ROW_BYTES))
        step = self.format.step // 4
        for half in range(2):
            for first in range(0, PLACES, step):
                scales, zero_points, offsets = self._terms(index, first, half)
                zeros = FLOATS([float(self.format.zero)] * LANES)
                zeros = zeros if zero_points is None else builder.fadd(zeros, zero_points)
                for place in range(first, first + step):
                    codes = self._codes(index, place, half)
                    for byte in range(4):
                        levels = builder.fsub(self._levels(builder.lshr(codes, every(8 * byte))), zeros)
                        if offsets is None:
                            weights = builder.fmul(levels, scales)
                        else:
                            weights = multiply_add(builder, levels, scales, offsets)
                        row = builder.add(start, I64((4 * place + byte) * _ROW_BYTES))
                        builder.store(weights, self._half(row, half), align=4)

    def _levels(self, codes: ir.Value) -> ir.Value:
        """Takes a code in the low byte of each word. A small float's bits move to their places in a float16."""
        builder = self.builder
        if self.format.kind == "int":
            return builder.sitofp(builder.and_(codes, every(0xFF)), FLOATS)
        bits = self.format.bits
        exponent_bits = bits // 2
        signed = builder.ashr(builder.shl(codes, every(32 - bits)), every(21 - exponent_bits))
        as_half = builder.and_(signed, every(0x8000 | 2 ** (10 + exponent_bits) - 1))
        small = builder.fpext(builder.bitcast(builder.trunc(as_half, _SHORTS), HALVES), FLOATS)
        return builder.fmul(small, FLOATS([2.0 ** (16 - 2 ** (exponent_bits - 1))] * LANES))

    def _start_sums(self) -> None:
        pass

    def _store_sums(self, finish: object) -> None:
        pass

"""bfloat16 panels in three quarters of the bytes, with no bit lost. A decode step takes as long as reading them does.

Nearly all of an output's weights lie within 16 binades, so four bits hold an exponent above the column's base. That
frees a nibble in each value, and three rows' nibbles hold a fourth row. A round of four rows with a smaller value in it
stays as it is. A panel is a row of bases, a bit for each round that says so, and the rounds. A matrix starts with its
panels' offsets.
"""

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils

from headrace_kernels.cpu.jit import LANES, PANEL, entry, helper
from headrace_kernels.cpu.panels import from_bfloat16, widen_bfloat16
from headrace_kernels.cpu.pointers import floats, longs, octets, shorts
from headrace_kernels.cpu.product import I64, STREAMS, Tile
from headrace_kernels.cpu.vectors import WORDS

ROUND_ROWS = 4
_ROW_BYTES = 2 * PANEL
_KEPT = 0x87FF
_EXPONENT = 0x7F80
_FRACTION_BITS = 7
_SHORTS = ir.VectorType(ir.IntType(16), PANEL)


@helper
def _flag_bytes(depth: int) -> int:
    return (depth // ROUND_ROWS // 8 // _ROW_BYTES + 1) * _ROW_BYTES


@helper
def first_round(panel: int, depth: int) -> int:
    return panel + _ROW_BYTES + _flag_bytes(depth)


@helper
def _write_round(out: int, rows: int, bases: int) -> bool:
    """Packs four rows into three, and returns whether they had to stay as they are instead."""
    source = shorts(rows)
    target = shorts(out)
    base = shorts(bases)
    lowest = 0
    for row in range(ROUND_ROWS):
        for lane in range(PANEL):
            lowest = min(lowest, np.int64(source[row * PANEL + lane] & _EXPONENT) - base[lane])
    if lowest < 0:
        for index in range(ROUND_ROWS * PANEL):
            target[index] = source[index]
        return True
    for lane in range(PANEL):
        last = source[3 * PANEL + lane] - base[lane]
        target[lane] = source[lane] - base[lane] | (last & 0x000F) << 11
        target[PANEL + lane] = source[PANEL + lane] - base[lane] | (last & 0x00F0) << 7
        target[2 * PANEL + lane] = source[2 * PANEL + lane] - base[lane] | (last & 0x0700) << 3 | (last & 0x8000) >> 1
    return False


@entry
def _write_panels(out: int, start: int, panels: int, count: int, depth: int) -> int:
    for panel in range(count):
        longs(out)[panel] = start
        source = panels + panel * depth * _ROW_BYTES
        bases = out + start
        for row in range(depth):
            for lane in range(PANEL):
                base = np.int64(shorts(source)[row * PANEL + lane] & _EXPONENT) - (15 << _FRACTION_BITS)
                shorts(bases)[lane] = max(np.int64(shorts(bases)[lane]), base)
        start += _ROW_BYTES + _flag_bytes(depth)
        for index in range(depth // ROUND_ROWS):
            is_whole = _write_round(out + start, source + index * ROUND_ROWS * _ROW_BYTES, bases)
            octets(bases + _ROW_BYTES)[index // 8] |= is_whole << index % 8
            start += (3 + is_whole) * _ROW_BYTES
    longs(out)[count] = start
    return start


def compacted(panels: torch.Tensor) -> torch.Tensor:
    """Packs contiguous panels of the shape [panels, depth, PANEL], whose depth is a multiple of a round's rows."""
    count, depth, _ = panels.shape
    start = (count // 8 + 1) * 64
    room = torch.zeros(
        (start + count * (_ROW_BYTES + _flag_bytes.py_func(depth)) + panels.nbytes) // 2, dtype=torch.int16
    )
    return room[: _write_panels(room.data_ptr(), start, panels.data_ptr(), count, depth) // 2]


@helper
def read_compact_column(out: int, matrix: int, depth: int, column: int, accumulate: bool) -> None:
    panel = matrix + longs(matrix)[column // PANEL]
    lane = column % LANES * 2 + column % PANEL // LANES
    base = shorts(panel)[lane]
    stored = first_round(panel, depth) + lane * 2
    for index in range(depth // ROUND_ROWS):
        is_whole = octets(panel + _ROW_BYTES)[index // 8] >> index % 8 & 1
        rows = shorts(stored)
        third = rows[2 * PANEL]
        last = rows[0] >> 11 & 0x000F | rows[PANEL] >> 7 & 0x00F0 | third >> 3 & 0x0700 | third << 1 & 0x8000
        for row in range(ROUND_ROWS):
            bits = rows[row * PANEL] if is_whole else (rows[row * PANEL] & _KEPT if row < 3 else last) + base
            place = index * ROUND_ROWS + row
            floats(out)[place] = from_bfloat16(np.uint16(bits)) + (floats(out)[place] if accumulate else np.float32(0))
        stored += (3 + is_whole) * _ROW_BYTES


def _load_row(builder: ir.IRBuilder, address: ir.Value, row: int = 0) -> ir.Value:
    return builder.load(builder.inttoptr(builder.add(address, I64(row * _ROW_BYTES)), _SHORTS.as_pointer()), align=2)


def _unpacked(builder: ir.IRBuilder, rows: list[ir.Value], bases: ir.Value) -> list[ir.Value]:
    def every(value: int) -> ir.Value:
        return _SHORTS([value] * PANEL)

    last = builder.and_(builder.shl(rows[2], every(1)), every(0x8000))
    for row, shift, bits in zip(rows, (11, 7, 3), (0x000F, 0x00F0, 0x0700), strict=True):
        last = builder.or_(last, builder.and_(builder.lshr(row, every(shift)), every(bits)))
    return [builder.add(code, bases) for code in (*(builder.and_(row, every(_KEPT)) for row in rows), last)]


def emit_round_load(builder: ir.IRBuilder, panel: ir.Value, index: ir.Value, cursor: ir.Value) -> list[ir.Value]:
    """Emits the load of a round's plain rows.

    `cursor` points to the round's address, and moves on to the next one's.
    """
    address = builder.load(cursor)
    flags = builder.add(panel, builder.add(builder.lshr(index, I64(3)), I64(_ROW_BYTES)))
    byte = builder.zext(builder.load(builder.inttoptr(flags, ir.IntType(8).as_pointer())), I64)
    is_whole = builder.trunc(builder.lshr(byte, builder.and_(index, I64(7))), ir.IntType(1))
    stored = [_load_row(builder, address, row) for row in range(3)]
    rows = [cgutils.alloca_once(builder, _SHORTS) for _ in range(ROUND_ROWS)]
    with builder.if_else(is_whole, likely=False) as branches:
        for branch, size in zip(branches, (4, 3), strict=True):
            with branch:
                if size == 4:
                    values = [*stored, _load_row(builder, address, 3)]
                else:
                    values = _unpacked(builder, stored, _load_row(builder, panel))
                for value, row in zip(values, rows, strict=True):
                    builder.store(value, row)
                builder.store(builder.add(address, I64(size * _ROW_BYTES)), cursor)
    return [builder.bitcast(builder.load(row), WORDS) for row in rows]


class CompactTile(Tile):
    """A tile that reads a compact panel. If `copy` is given, it leaves the plain panel there for later tiles."""

    round_rows = ROUND_ROWS

    @classmethod
    def stream_step(cls, storage: int) -> int:
        # This leaves room for the rounds that are not packed.
        return ROUND_ROWS * _ROW_BYTES * 13 // 16 // STREAMS

    def emit(self) -> None:
        builder = self.builder
        flags = self.builder.udiv(self.depth, I64(ROUND_ROWS * 8 * _ROW_BYTES))
        self._next = cgutils.alloca_once(builder, I64)
        builder.store(self._offset(self.panel, builder.add(flags, I64(2)), I64(_ROW_BYTES)), self._next)
        super().emit()

    def _add_round(self, index: ir.Value) -> None:
        builder = self.builder
        rows = emit_round_load(self.builder, self.panel, index, self._next)
        places = [self._offset(I64(place), index, I64(ROUND_ROWS)) for place in range(ROUND_ROWS)]
        with builder.if_then(builder.icmp_signed("!=", self.copy, I64(0))):
            for k, words in zip(places, rows, strict=True):
                builder.store(words, builder.inttoptr(self._offset(self.copy, k, I64(_ROW_BYTES)), WORDS.as_pointer()))
        for k, words in zip(places, rows, strict=True):
            self._add_weights(k, widen_bfloat16(builder, words))

    def _finish_sums(self, rounds: ir.Value) -> None:
        pass

"""The one matrix product: float32 rows times a panel. Linears and both halves of attention use it.

Each result is a single chain of fused multiply-adds down the panel, whichever tile it falls in. For a panel
of pairs, the rows hold pairs too.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from headrace_kernels.cpu.jit import IS_ZEN_5, L2_BYTES, LANES, TILE_ROWS, by_address, helper
from headrace_kernels.cpu.panels import PAIRS, emit_row_load, row_bytes
from headrace_kernels.cpu.pointers import primitive
from headrace_kernels.cpu.vectors import FLOATS, I32, WORDS, broadcast, llvm, multiply_add

REPLACE, ADD, CONTINUE = range(3)
"""What a product does with its output. `CONTINUE` starts its chain there, so where a sum was cut changes nothing."""

I64 = ir.IntType(64)
# So many pages are read at once, since memory then delivers more. On Zen 5, two give up to a tenth more than four.
STREAMS = 2 if IS_ZEN_5 else 4
CACHE_LINE = 64
_PAGE_BYTES = 4096
WINDOW_BYTES = STREAMS * _PAGE_BYTES
# A block of rows stays in the L2 cache while the panels pass by. With under four tiles, memory would set the pace.
_ROW_BLOCK_BYTES = max(400 * 1024, L2_BYTES // 2)
_FEWEST_TILES = 4


def row_block(row_words: int) -> int:
    """Returns how many rows of inputs one task of a product takes."""
    return TILE_ROWS * max(_FEWEST_TILES, _ROW_BLOCK_BYTES // (4 * row_words * TILE_ROWS))


@helper
def window_ahead(panel: int, panel_bytes: int) -> int:
    """Returns the address to fetch beside a panel, for a tile that fetches windows."""
    return panel + max(panel_bytes, WINDOW_BYTES)


def _add_pair_products(builder: ir.IRBuilder, x: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
    # llvmlite has no bfloat16 type. LLVM still takes this intrinsic's older signature, with words.
    pairs = builder.bitcast(weights, WORDS), builder.bitcast(x, WORDS)
    return llvm(builder, "x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    # The arguments ask for a read of data into the L1 cache.
    llvm(builder, "prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


prefetch = primitive(types.void, types.int64)(emit_prefetch)


class Tile:
    """Emits `rows` rows of the product, with all their sums in registers."""

    max_rows = TILE_ROWS
    round_rows = STREAMS
    """The number of the panel's rows that one turn of the loop takes."""
    fetches_windows = False
    """Whether the streams are the pages of an aligned window, and not the quarters of the next panel.

    That suits panels of only a page or two. They must lie end to end, and `ahead` must be `window_ahead`.
    """

    def __init__(self, builder: ir.IRBuilder, storage: int, rows: int, arguments: list[ir.Value]) -> None:
        self.builder = builder
        self.storage = storage
        self.out, self.out_stride, self.x, self.x_stride, self.panel, self.depth = arguments[:6]
        self.bias, self.accumulate, self.ahead, self.ahead_step, self.copy = arguments[6:]
        self.sums = [[cgutils.alloca_once(builder, FLOATS) for _ in range(2)] for _ in range(rows)]

    @classmethod
    def stream_step(cls, storage: int) -> int:
        """Returns the bytes of each stream that a round must fetch to keep pace."""
        return row_bytes(storage) * cls.round_rows // STREAMS

    def emit(self) -> None:
        builder = self.builder
        self._start_sums()
        rounds = builder.udiv(self.depth, I64(self.round_rows))
        with cgutils.for_range(builder, rounds) as loop:
            ahead, stream_bytes = self._first_stream(loop.index, rounds)
            for stream in range(STREAMS):
                self._prefetch(self._offset(ahead, I64(stream), stream_bytes))
            self._add_round(loop.index)
        self._finish_sums(rounds)
        with builder.if_else(builder.icmp_signed("==", self.accumulate, I64(ADD))) as (adding, replacing):
            with adding:
                self._store_sums(lambda total, target: builder.fadd(builder.load(target, align=4), total))
            with replacing:
                self._store_sums(lambda total, target: total)

    def _first_stream(self, index: ir.Value, rounds: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Returns the address that a round fetches in the first stream, and the distance between two streams."""
        builder = self.builder
        ahead = self._offset(self.ahead, index, self.ahead_step)
        if not self.fetches_windows:
            return ahead, builder.mul(rounds, I64(self.stream_step(self.storage)))
        progress = builder.udiv(builder.and_(ahead, I64(WINDOW_BYTES - 1)), I64(STREAMS))
        return builder.add(builder.and_(ahead, I64(-WINDOW_BYTES)), progress), I64(_PAGE_BYTES)

    def _offset(self, base: ir.Value, index: ir.Value, stride: ir.Value) -> ir.Value:
        return self.builder.add(base, self.builder.mul(index, stride))

    def _half(self, address: ir.Value, half: int) -> ir.Value:
        return self.builder.inttoptr(self.builder.add(address, I64(half * LANES * 4)), FLOATS.as_pointer())

    def _panel_row(self, k: ir.Value) -> list[ir.Value]:
        return emit_row_load(self.builder, self._offset(self.panel, k, I64(row_bytes(self.storage))), self.storage)

    def _input(self, row: int, k: ir.Value) -> ir.Value:
        """Emits the load of a word of `x` into every lane."""
        x_row = self.builder.inttoptr(self._offset(self.x, I64(row), self.x_stride), ir.FloatType().as_pointer())
        return broadcast(self.builder, self.builder.load(self.builder.gep(x_row, [k])))

    def _clear_sums(self) -> None:
        for pair in self.sums:
            for total in pair:
                self.builder.store(FLOATS(None), total)

    def _add_bias(self) -> None:
        builder = self.builder
        with builder.if_then(builder.icmp_signed("!=", self.bias, I64(0))):
            for pair in self.sums:
                for half, total in enumerate(pair):
                    bias = builder.load(self._half(self.bias, half), align=4)
                    builder.store(builder.fadd(builder.load(total), bias), total)

    def _start_sums(self) -> None:
        builder = self.builder
        self._clear_sums()
        self._add_bias()
        with builder.if_then(builder.icmp_signed("==", self.accumulate, I64(CONTINUE))):
            for row, pair in enumerate(self.sums):
                for half, total in enumerate(pair):
                    source = self._half(self._offset(self.out, I64(row), self.out_stride), half)
                    builder.store(builder.load(source, align=4), total)

    def _prefetch(self, address: ir.Value) -> None:
        for line in range(0, self.stream_step(self.storage), CACHE_LINE):
            emit_prefetch(self.builder, self.builder.add(address, I64(line)))

    def _add_round(self, index: ir.Value) -> None:
        for place in range(self.round_rows):
            k = self._offset(I64(place), index, I64(self.round_rows))
            self._add_weights(k, self._panel_row(k))

    def _finish_sums(self, rounds: ir.Value) -> None:
        with cgutils.for_range(self.builder, self.depth, start=self.builder.mul(rounds, I64(self.round_rows))) as loop:
            self._add_weights(loop.index, self._panel_row(loop.index))

    def _add_weights(self, k: ir.Value, weights: list[ir.Value]) -> None:
        builder = self.builder
        combine = _add_pair_products if self.storage == PAIRS else multiply_add
        for row, pair in enumerate(self.sums):
            factor = self._input(row, k)
            for weight, total in zip(weights, pair, strict=True):
                builder.store(combine(builder, factor, weight, builder.load(total)), total)

    def _store_sums(self, finish: Callable[[ir.Value, ir.Value], ir.Value]) -> None:
        for row, pair in enumerate(self.sums):
            for half, total in enumerate(pair):
                target = self._half(self._offset(self.out, I64(row), self.out_stride), half)
                self.builder.store(finish(self.builder.load(total), target), target, align=4)


# By storage, since Numba can cache a function only if it closes over plain values.
_TILES: dict[int, type[Tile]] = {}


@intrinsic(prefer_literal=True)
def _run_tile(_: Any, storage: Any, rows: Any, arguments: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        done = builder.append_basic_block("done")
        tile = _TILES[storage.literal_value]
        switch = builder.switch(values[1], done)
        for height in range(1, tile.max_rows + 1):
            case = builder.append_basic_block(f"rows{height}")
            switch.add_case(height, case)
            builder.position_at_end(case)
            tile(builder, storage.literal_value, height, cgutils.unpack_tuple(builder, values[2])).emit()
            builder.branch(done)
        builder.position_at_end(done)
        return context.get_dummy_value()

    return types.void(storage, rows, arguments), lower


@functools.cache
def product_for(storage: int, tile: type[Tile]) -> Any:
    """Compiles the product for panels of one storage type."""
    _TILES[storage] = tile
    max_rows = tile.max_rows
    round_rows = tile.round_rows
    round_bytes = tile.stream_step(storage) * (STREAMS if tile.fetches_windows else 1)

    def product(
        out: int,
        out_stride: int,
        x: int,
        x_stride: int,
        rows: int,
        panel: int,
        depth: int,
        bias: int,
        accumulate: int,
        ahead: int,
        copy: int,
    ) -> None:
        """`ahead` is the panel that comes next. Each tile fetches a share of it, so memory keeps pace."""
        tiles = (rows + max_rows - 1) // max_rows
        ahead_step = (round_bytes + tiles - 1) // tiles
        for done in range(tiles):
            height = (rows + tiles - done - 1) // (tiles - done)
            arguments = out, out_stride, x, x_stride, panel, depth, bias, accumulate, ahead, ahead_step, copy
            _run_tile(storage, height, arguments)
            out += height * out_stride
            x += height * x_stride
            ahead += depth // round_rows * ahead_step
            rows -= height

    return by_address(product, *[types.int64] * 11)

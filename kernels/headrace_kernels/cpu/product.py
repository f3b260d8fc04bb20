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

from headrace_kernels.cpu.jit import LANES, TILE_ROWS, by_address
from headrace_kernels.cpu.panels import PAIRS, emit_row_load, row_bytes
from headrace_kernels.cpu.vectors import FLOATS, I32, WORDS, broadcast, llvm, multiply_add

REPLACE, ADD, CONTINUE = range(3)
"""What a product does with its output. `CONTINUE` starts its chain there, so where a sum was cut changes nothing."""

_I64 = ir.IntType(64)
_STREAMS = 4  # memory delivers more when several pages are read at once
_CACHE_LINE = 64


def _add_pair_products(builder: ir.IRBuilder, x: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
    # llvmlite has no bfloat16 type. LLVM still takes this intrinsic's older signature, with words.
    pairs = builder.bitcast(weights, WORDS), builder.bitcast(x, WORDS)
    return llvm(builder, "x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)


class _Tile:
    """Emits `rows` rows of the product, with all their sums in registers."""

    def __init__(self, builder: ir.IRBuilder, storage: int, rows: int, arguments: list[ir.Value]) -> None:
        self.builder, self.storage, self.rows = builder, storage, rows
        self.out, self.out_stride, self.x, self.x_stride, self.panel, self.depth = arguments[:6]
        self.bias, self.accumulate, self.ahead, self.ahead_step = arguments[6:]
        self.sums = [[cgutils.alloca_once(builder, FLOATS) for _ in range(2)] for _ in range(rows)]

    def emit(self) -> None:
        builder = self.builder
        self._start_sums()
        rounds = builder.udiv(self.depth, _I64(_STREAMS))
        stream_bytes = builder.mul(rounds, _I64(row_bytes(self.storage)))
        with cgutils.for_range(builder, rounds) as loop:
            ahead = self._offset(self.ahead, loop.index, self.ahead_step)
            for stream in range(_STREAMS):
                self._prefetch(self._offset(ahead, _I64(stream), stream_bytes))
                self._add_row(self._offset(_I64(stream), loop.index, _I64(_STREAMS)))
        with cgutils.for_range(builder, self.depth, start=builder.mul(rounds, _I64(_STREAMS))) as loop:
            self._add_row(loop.index)
        with builder.if_else(builder.icmp_signed("==", self.accumulate, _I64(ADD))) as (adding, replacing):
            with adding:
                self._store_sums(lambda total, target: builder.fadd(builder.load(target, align=4), total))
            with replacing:
                self._store_sums(lambda total, target: total)

    def _offset(self, base: ir.Value, index: ir.Value, stride: ir.Value) -> ir.Value:
        return self.builder.add(base, self.builder.mul(index, stride))

    def _half(self, address: ir.Value, half: int) -> ir.Value:
        return self.builder.inttoptr(self.builder.add(address, _I64(half * LANES * 4)), FLOATS.as_pointer())

    def _start_sums(self) -> None:
        builder = self.builder
        for pair in self.sums:
            for total in pair:
                builder.store(FLOATS(None), total)
        with builder.if_then(builder.icmp_signed("!=", self.bias, _I64(0))):
            for pair in self.sums:
                for half, total in enumerate(pair):
                    builder.store(builder.load(self._half(self.bias, half), align=4), total)
        with builder.if_then(builder.icmp_signed("==", self.accumulate, _I64(CONTINUE))):
            for row, pair in enumerate(self.sums):
                for half, total in enumerate(pair):
                    source = self._half(self._offset(self.out, _I64(row), self.out_stride), half)
                    builder.store(builder.load(source, align=4), total)

    def _prefetch(self, address: ir.Value) -> None:
        for line in range(0, row_bytes(self.storage), _CACHE_LINE):
            pointer = self.builder.inttoptr(self.builder.add(address, _I64(line)), ir.IntType(8).as_pointer())
            llvm(self.builder, "prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))  # read, into L2, data

    def _add_row(self, k: ir.Value) -> None:
        builder = self.builder
        combine = _add_pair_products if self.storage == PAIRS else multiply_add
        weights = emit_row_load(builder, self._offset(self.panel, k, _I64(row_bytes(self.storage))), self.storage)
        for row, pair in enumerate(self.sums):
            x_row = builder.inttoptr(self._offset(self.x, _I64(row), self.x_stride), ir.FloatType().as_pointer())
            factor = broadcast(builder, builder.load(builder.gep(x_row, [k])))
            for weight, total in zip(weights, pair, strict=True):
                builder.store(combine(builder, factor, weight, builder.load(total)), total)

    def _store_sums(self, finish: Callable[[ir.Value, ir.Value], ir.Value]) -> None:
        for row, pair in enumerate(self.sums):
            for half, total in enumerate(pair):
                target = self._half(self._offset(self.out, _I64(row), self.out_stride), half)
                self.builder.store(finish(self.builder.load(total), target), target, align=4)


@intrinsic(prefer_literal=True)
def _run_tile(_: Any, storage: Any, rows: Any, arguments: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        done = builder.append_basic_block("done")
        switch = builder.switch(values[1], done)
        for height in range(1, TILE_ROWS + 1):
            case = builder.append_basic_block(f"rows{height}")
            switch.add_case(height, case)
            builder.position_at_end(case)
            _Tile(builder, storage.literal_value, height, cgutils.unpack_tuple(builder, values[2])).emit()
            builder.branch(done)
        builder.position_at_end(done)
        return context.get_dummy_value()

    return types.void(storage, rows, arguments), lower


@functools.cache
def product_for(storage: int) -> Any:
    """Compiles the product for panels of one storage type."""
    panel_row_bytes = row_bytes(storage)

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
    ) -> None:
        """`ahead` is the panel that comes next. Each tile fetches a share of it, so memory keeps pace."""
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        ahead_step = (panel_row_bytes + tiles - 1) // tiles
        for tile in range(tiles):
            height = (rows + tiles - tile - 1) // (tiles - tile)
            _run_tile(
                storage, height, (out, out_stride, x, x_stride, panel, depth, bias, accumulate, ahead, ahead_step)
            )
            out += height * out_stride
            x += height * x_stride
            ahead += depth // _STREAMS * ahead_step
            rows -= height

    return by_address(product, *[types.int64] * 10)

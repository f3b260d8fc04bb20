"""Products with packed weights. A task is one panel for a block of rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from headrace_kernels import ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu import amx_linear
from headrace_kernels.cpu.calls import Argument, Call, record_call
from headrace_kernels.cpu.code_linear import record_code_linear
from headrace_kernels.cpu.compact import CompactTile
from headrace_kernels.cpu.jit import PANEL, TILE_ROWS
from headrace_kernels.cpu.panels import BFLOAT16, COMPACT, PAIRS, QUADS, STORAGE, padded, round_to_pairs
from headrace_kernels.cpu.pointers import Record, call, head_address, longs, row_address
from headrace_kernels.cpu.product import ADD, REPLACE, Tile, product_for, row_block, window_ahead
from headrace_kernels.cpu.quads import GROUP, QuadTile, num_groups, round_to_quads
from headrace_kernels.cpu.rowwise import scale_into

_ROUNDED_ROWS = 16
_HEAD_ROWS = 8 * TILE_ROWS


def _linear(args: Record, first: int, end: int, panel: int, scratch: int) -> None:
    offset = panel * PANEL * 4
    out = row_address(args.out, first) + offset
    x = row_address(args.x, first)
    weights = row_address(args.panels, panel)
    ahead = window_ahead(weights, args.panels[1]) if args.fetches_windows else weights + args.panels[1]
    bias = args.bias + offset if args.bias else 0
    rows = end - first
    call(args.product, (out, args.out[1], x, args.x[1], rows, weights, args.depth, bias, args.accumulate, ahead, 0))


def _compact_linear(args: Record, first: int, end: int, panel: int, scratch: int) -> None:
    """The first tile unpacks the panel for the others. If they are several, they fetch the next one alone."""
    offset = panel * PANEL * 4
    tiles = (end - first + TILE_ROWS - 1) // TILE_ROWS
    own = args.panels + longs(args.panels)[panel]
    following = args.panels + longs(args.panels)[panel + 1]
    bias = args.bias + offset if args.bias else 0
    rows = (end - first + tiles - 1) // tiles
    out = row_address(args.out, first) + offset
    x = row_address(args.x, first)
    ahead = following if tiles < 3 else own
    copy = scratch if tiles > 1 else 0
    call(args.product, (out, args.out[1], x, args.x[1], rows, own, args.depth, bias, args.accumulate, ahead, copy))
    if copy:
        out = out + rows * args.out[1]
        x = x + rows * args.x[1]
        rows = end - first - rows
        call(
            args.plain_product,
            (out, args.out[1], x, args.x[1], rows, copy, args.depth, bias, args.accumulate, following, 0),
        )


def _round_to_pairs(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    for row in range(first, end):
        round_to_pairs(row_address(args.out, row), row_address(args.x, row), args.width)


def _round_to_quads(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    for row in range(first, end):
        round_to_quads(row_address(args.out, row), row_address(args.x, row), args.width)


def record_linear(op: ops.Linear, rounded: Callable[[int, int], torch.Tensor], is_exact: bool) -> list[Call]:
    """Records the calls of a product. `rounded` gives a buffer for so many rows of so many words.

    With `is_exact`, a quantized matrix multiplies its inputs as they are.
    """
    if op.weight.format:
        return record_code_linear(op, rounded, is_exact)
    storage = STORAGE[op.weight.data.dtype]
    inputs = op.weight.inputs
    on_amx = amx_linear.takes(op.weight)
    if storage == PAIRS or on_amx:
        depth = (inputs + 1) // 2
        rounding = _round_to_pairs
        x = rounded(len(op.x), depth)
        tile = Tile
    elif storage == QUADS:
        groups = num_groups.py_func(inputs)
        depth = groups * GROUP // 4
        rounding = _round_to_quads
        x = rounded(len(op.x), depth + groups + 1)
        tile = QuadTile
    else:
        return [_record_product(op, op.x, inputs, CompactTile if storage == COMPACT else Tile)]
    arguments: dict[str, Argument] = {"x": op.x, "out": x, "width": inputs}
    product = amx_linear.record_product(op, x) if on_amx else _record_product(op, x, depth, tile)
    return [record_call(rounding, arguments, op.rows, _ROUNDED_ROWS), product]


def _record_product(op: ops.Linear, x: torch.Tensor, depth: int, tile: Any) -> Call:
    panels = op.weight.data
    arguments: dict[str, Argument] = {
        "x": x,
        "out": op.out,
        "panels": panels,
        "depth": depth,
        "fetches_windows": tile.fetches_windows,
        "bias": op.bias,
        "accumulate": ADD if op.accumulate else REPLACE,
        "product": product_for(STORAGE[panels.dtype], tile).address,
    }
    rows = row_block(depth)
    columns = padded(op.weight.outputs) // PANEL
    if tile is not CompactTile:
        return record_call(_linear, arguments, op.rows, rows, columns)
    arguments["plain_product"] = product_for(BFLOAT16, Tile).address
    return record_call(_compact_linear, arguments, op.rows, rows, columns, scratch_bytes=2 * PANEL * depth)


def _head_linear(args: Record, first: int, end: int, head: int, scratch: int) -> None:
    """A last panel that the outputs do not fill goes through scratch memory, since the next head may follow at once."""
    x = head_address(args.x, first, head)
    rows = end - first
    for column in range(0, args.outputs, PANEL):
        width = min(PANEL, args.outputs - column)
        target = head_address(args.out, first, head) + 4 * column
        out, stride = (target, args.out[1]) if width == PANEL else (scratch, np.int64(4 * PANEL))
        panel = head_address(args.panels, head, column // PANEL)
        call(args.product, (out, stride, x, args.x[1], rows, panel, args.inputs, 0, REPLACE, panel + args.panels[2], 0))
        for row in range(rows if width < PANEL else 0):
            scale_into(target + row * args.out[1], scratch + row * stride, width, np.float32(1))


def record_head_linear(op: ops.HeadLinear, batch: Batch) -> Call:
    _, num_heads, outputs = op.out.shape
    arguments: dict[str, Argument] = {
        "x": op.x,
        "out": op.out,
        "panels": op.weights,
        "inputs": op.x.shape[2],
        "outputs": outputs,
        "product": product_for(STORAGE[op.weights.dtype], Tile).address,
    }
    return record_call(_head_linear, arguments, ops.Rows.TOKENS, _HEAD_ROWS, num_heads, 4 * PANEL * _HEAD_ROWS)

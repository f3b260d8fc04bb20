"""Products with a quantized matrix. A task is some panels for a block of rows."""

from collections.abc import Callable

import torch

from headrace_kernels import ops
from headrace_kernels.cpu.calls import Argument, Call, record_call
from headrace_kernels.cpu.code_panels import WideningTile, code_product_for
from headrace_kernels.cpu.code_products import (
    IntegerTile,
    UnpackedTile,
    UnpackingTile,
    has_integer_product,
    needs_limited_pairs,
    round_in_steps,
    rounded_words,
)
from headrace_kernels.cpu.jit import PANEL, helper
from headrace_kernels.cpu.panels import FLOAT32
from headrace_kernels.cpu.pointers import Record, call, floats, ints, row_address
from headrace_kernels.cpu.product import ADD, REPLACE, Tile, product_for, row_block, window_ahead
from headrace_kernels.formats import Format

_PREPARED_ROWS = 16
# A smaller task would spend much of its time on being claimed.
_TASK_BYTES = 24 * 1024


@helper
def _put_in_order(out: int, x: int, order: int, depth: int) -> None:
    for column in range(depth):
        source = ints(order)[column]
        floats(out)[column] = floats(x)[source] if source >= 0 else 0


def _prepare_inputs(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    """Puts rows of inputs in the order of the matrix's columns, rounds them to int8, or does both."""
    for row in range(first, end):
        x = row_address(args.x, row)
        out = row_address(args.out, row)
        if args.order:
            _put_in_order(scratch if args.step else out, x, args.order, args.depth)
            x = scratch
        if args.step:
            round_in_steps(out, x, args.width, args.depth, args.step, args.limits_pairs != 0)


def _code_linear(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    x = row_address(args.x, first)
    rows = end - first
    expands = rows > args.max_packed_rows
    product = args.expanded_product if expands else args.packed_product
    for panel in range(column * args.task_panels, min((column + 1) * args.task_panels, args.num_panels)):
        offset = panel * PANEL * 4
        out = row_address(args.out, first) + offset
        weights = row_address(args.panels, panel)
        ahead = window_ahead(weights, args.panels[1])
        bias = args.bias + offset if args.bias else 0
        if expands:
            call(args.expand, (0, 0, 0, 0, 1, weights, args.places, 0, 0, ahead, scratch))
            weights = scratch
        call(product, (out, args.out[1], x, args.x[1], rows, weights, args.depth, bias, args.accumulate, ahead, 0))


def record_code_linear(op: ops.Linear, rounded: Callable[[int, int], torch.Tensor], is_exact: bool) -> list[Call]:
    """If the product must be exact, or the codes are no integers, each panel is widened into scratch memory."""
    weight = op.weight
    assert weight.format is not None
    depth = weight.depth
    width = weight.inputs if weight.input_order is None else depth
    step = weight.format.step if has_integer_product(weight.format) and not is_exact else 0
    calls = []
    x = op.x
    if step or weight.input_order is not None:
        x = rounded(len(op.x), rounded_words(depth, step) if step else depth)
        sizes = {"width": width, "depth": depth, "step": step, "limits_pairs": needs_limited_pairs(weight.format)}
        preparing: dict[str, Argument] = {"x": op.x, "out": x, "order": weight.input_order, **sizes}
        calls.append(record_call(_prepare_inputs, preparing, op.rows, _PREPARED_ROWS, scratch_bytes=4 * depth))

    num_panels, panel_bytes = weight.data.shape
    task_panels = -(-_TASK_BYTES // panel_bytes)
    arguments: dict[str, Argument] = {
        "x": x,
        "out": op.out,
        "panels": weight.data,
        "num_panels": num_panels,
        "task_panels": task_panels,
        "places": depth // 4,
        "depth": depth // 4 if step else width,
        "bias": op.bias,
        "accumulate": ADD if op.accumulate else REPLACE,
        **(_integer_products(weight.format) if step else _float_products(weight.format)),
    }
    grid = op.rows, row_block(x.shape[1]), -(-num_panels // task_panels)
    return [*calls, record_call(_code_linear, arguments, *grid, scratch_bytes=4 * PANEL * depth)]


def _integer_products(format: Format) -> dict[str, Argument]:
    """Several tiles share the work of unpacking a panel."""
    return {
        "max_packed_rows": 2 * IntegerTile.max_rows,
        "packed_product": code_product_for(format, IntegerTile).address,
        "expand": code_product_for(format, UnpackingTile).address,
        "expanded_product": code_product_for(format, UnpackedTile).address,
    }


def _float_products(format: Format) -> dict[str, Argument]:
    return {
        "max_packed_rows": 0,
        "packed_product": None,
        "expand": code_product_for(format, WideningTile).address,
        "expanded_product": product_for(FLOAT32, Tile).address,
    }


def lookup_arguments(table: ops.Weight) -> tuple[dict[str, Argument], int]:
    """Returns the arguments that `read_code_column` needs for an embedding, and the bytes of scratch memory."""
    if table.format is None:
        return {"widen": None, "panel_bytes": None, "places": None}, 0
    arguments: dict[str, Argument] = {
        "widen": code_product_for(table.format, WideningTile).address,
        "panel_bytes": table.data.stride(0),
        "places": table.depth // 4,
    }
    return arguments, 4 * PANEL * table.depth


@helper
def read_code_column(args: Record, out: int, output: int, scratch: int) -> None:
    panel = args.table + output // PANEL * args.panel_bytes
    call(args.widen, (0, 0, 0, 0, 1, panel, args.places, 0, 0, panel, scratch))
    for column in range(args.width):
        floats(out)[column] = floats(scratch)[column * PANEL + output % PANEL]

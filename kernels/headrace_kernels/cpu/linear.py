"""Products with packed weights. A task is one panel for a block of rows."""

from headrace_kernels import ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.calls import Argument, Call, record_call
from headrace_kernels.cpu.jit import PANEL, TILE_ROWS
from headrace_kernels.cpu.panels import STORAGE
from headrace_kernels.cpu.pointers import Record, call, row_address
from headrace_kernels.cpu.product import product_for

# A block of rows stays in the L2 cache while the panels pass by. With under four tiles, memory would set the pace.
_ROW_BLOCK_BYTES = 400 * 1024
_FEWEST_TILES = 4


def _linear(args: Record, first: int, end: int, panel: int, scratch: int) -> None:
    offset = panel * PANEL * 4
    out, x = row_address(args.out, first) + offset, row_address(args.x, first)
    weights, ahead = row_address(args.panels, panel), row_address(args.panels, panel + 1)
    bias = args.bias + offset if args.bias else 0
    rows = end - first
    call(args.product, (out, args.out[1], x, args.x[1], rows, weights, args.depth, bias, args.accumulate, ahead))


def record_linear(op: ops.Linear, batch: Batch) -> Call:
    panels = op.weight.data
    arguments: dict[str, Argument] = {
        "x": op.x,
        "out": op.out,
        "panels": panels,
        "depth": op.weight.inputs,
        "bias": op.bias,
        "accumulate": op.accumulate,
        "product": product_for(STORAGE[panels.dtype]).address,
    }
    tiles = max(_FEWEST_TILES, _ROW_BLOCK_BYTES // (4 * op.weight.inputs * TILE_ROWS))
    return record_call(_linear, arguments, op.rows, tiles * TILE_ROWS, columns=len(panels))

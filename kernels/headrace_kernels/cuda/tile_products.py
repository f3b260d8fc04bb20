"""Products of many rows, a tile at a time. Experts use the same tiles.

The weights are the left factor of the tensor cores' product. Only that one may come from registers, where quantized
weights are widened, and only the right one may be as narrow as a few rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from headrace_kernels import ops
from headrace_kernels.cuda.codes import SHRUNK, layout_of, load_inputs, load_weights
from headrace_kernels.cuda.fp8 import Rounded
from headrace_kernels.cuda.launch import Action, Launch, Workspace, await_inputs

FEW_ROWS = 64
_MIN_STEPS_PER_SPLIT = 2


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    num_warps: int
    num_stages: int
    programs_per_processor: int = 0
    """If a product has too few tiles to give each processor so many, several programs share a tile's inputs."""

    @property
    def constants(self) -> dict[str, int]:
        return {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.num_warps, "num_stages": self.num_stages}


@triton.jit
def scale_sums(
    sums: tl.tensor,
    x_sums: tl.tensor,
    x_scales: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    live_rows: tl.tensor,
    columns: tl.tensor,
    OUTPUTS: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
) -> tl.tensor:
    """Applies the scales and offsets of 8-bit factors to a tile of sums."""
    if scales is not None:
        sums *= tl.load(scales + columns, columns < OUTPUTS)
    if HAS_OFFSETS:
        sums += x_sums[:, None] * tl.load(scales + OUTPUTS + columns, columns < OUTPUTS)
    if x_scales is not None:
        sums *= tl.load(x_scales + rows, live_rows)[:, None]
    return sums


@triton.jit
def store_product(
    out: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    live_rows: tl.tensor,
    columns: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """Adds the bias to a tile of sums, and writes it out."""
    live_columns = columns < OUTPUTS
    if bias is not None:
        sums += tl.load(bias + columns, live_columns).to(tl.float32)
    targets = out + rows[:, None] * OUTPUTS + columns
    live = live_rows[:, None] & live_columns
    if ACCUMULATE:
        sums += tl.load(targets, live).to(tl.float32)
        tl.debug_barrier()  # In a small tile, two threads may hold the same element, and both must read it first.
    tl.store(targets, sums, live)


@triton.jit
def multiply_tile(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    input_order: tl.tensor,
    rows: tl.tensor,
    live_rows: tl.tensor,
    columns: tl.tensor,
    split: tl.tensor,
    num_splits: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Returns a tile of a product, in the shape [rows, columns], summed over one split of the inputs."""
    HAS_OFFSETS: tl.constexpr = weight.dtype.element_ty == tl.int8
    STEPS: tl.constexpr = ((INPUTS if LAYOUT is None else LAYOUT.depth) + DEPTH - 1) // DEPTH
    # Only float16 lacks the range for shrunk weights. For the other types, it is cheaper to enlarge the sums.
    GAIN: tl.constexpr = 1.0 if LAYOUT is None or x.dtype.element_ty == tl.float16 else SHRUNK
    live_columns = columns < OUTPUTS
    depths = tl.arange(0, DEPTH)
    own_x = x + rows[:, None] * INPUTS + depths
    own_weights = weight + columns[:, None] * INPUTS + depths
    sums = tl.zeros([columns.shape[0], rows.shape[0]], tl.float32)
    x_sums = tl.zeros([rows.shape[0]], tl.float32)
    for step in range(STEPS * split // num_splits, STEPS * (split + 1) // num_splits):
        start = step * DEPTH
        if LAYOUT is None:
            inside = depths < INPUTS - start
            factors = tl.load(own_x + start, live_rows[:, None] & inside, 0.0)
            weights = tl.load(own_weights + start, live_columns[:, None] & inside, 0.0).to(factors.dtype)
        else:
            factors = load_inputs(x + rows * INPUTS, live_rows, input_order, start + depths, INPUTS, LAYOUT)
            shrunk = load_weights(weight, columns, live_columns, start, DEPTH, LAYOUT)
            weights = (shrunk * (GAIN / SHRUNK)).to(factors.dtype)
        # Hopper sums FP8 products in fewer bits than float32, so each step's sum is added apart.
        sums = tl.dot(weights, tl.trans(factors), sums, input_precision="ieee", max_num_imprecise_acc=DEPTH)
        if HAS_OFFSETS:
            x_sums += tl.sum(factors.to(tl.float32), 1)
    tile = tl.trans(sums) * (1 / GAIN)
    return scale_sums(tile, x_sums, x_scales, scales, rows, live_rows, columns, OUTPUTS, HAS_OFFSETS)


@triton.jit
def _merge_splits(
    sums: tl.tensor, live_rows: tl.tensor, partial_sums: tl.tensor, arrivals: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Says whether this program is the last of its tile to end. If so, it also returns the sum of all splits."""
    ROWS: tl.constexpr = sums.shape[0]
    COLUMNS: tl.constexpr = sums.shape[1]
    num_splits = tl.num_programs(2)
    tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    places = partial_sums + (tile * num_splits * ROWS + tl.arange(0, ROWS)[:, None]) * COLUMNS + tl.arange(0, COLUMNS)
    tl.store(places + tl.program_id(2) * ROWS * COLUMNS, sums, live_rows[:, None])
    tl.debug_barrier()
    is_last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == num_splits - 1
    total = tl.zeros_like(sums)
    if is_last:
        tl.store(arrivals + tile, 0)
        for split in tl.range(num_splits, loop_unroll_factor=4 if ROWS * COLUMNS <= 2048 else 1):
            # Other processors wrote these, so the loads bypass L1.
            total += tl.load(places + split * ROWS * COLUMNS, live_rows[:, None], 0.0, cache_modifier=".cg")
    return is_last, total


@triton.jit(do_not_specialize=["num_rows"])
def _product(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    input_order: tl.tensor,
    partial_sums: tl.tensor,
    arrivals: tl.tensor,
    num_rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    live_rows = rows < num_rows
    sums = multiply_tile(
        x, x_scales, weight, scales, input_order, rows, live_rows, columns, tl.program_id(2), tl.num_programs(2),
        OUTPUTS, INPUTS, LAYOUT, DEPTH,
    )  # fmt: skip
    is_last = True
    if partial_sums is not None and tl.num_programs(2) > 1:
        is_last, sums = _merge_splits(sums, live_rows, partial_sums, arrivals)
    if is_last:
        store_product(out, sums, bias, rows, live_rows, columns, OUTPUTS, ACCUMULATE)


def product_arguments(
    op: ops.Linear, rounded: Rounded | None
) -> tuple[tuple[torch.Tensor | None, ...], dict[str, int]]:
    """Returns the first tensors of a product's kernel, and its sizes."""
    weight = op.weight
    x, x_scales = rounded or (op.x, None)
    sizes = {"OUTPUTS": weight.outputs, "INPUTS": weight.inputs, "ACCUMULATE": op.accumulate}
    return (op.out, x, x_scales, weight.data, weight.scales, op.bias), sizes


def plan_tiled(tile: Tile, op: ops.Linear, rows: int, workspace: Workspace, rounded: Rounded | None) -> list[Action]:
    tensors, sizes = product_arguments(op, rounded)
    grid = triton.cdiv(rows, tile.rows), triton.cdiv(op.weight.outputs, tile.columns)
    max_programs = workspace.gpu.processors * tile.programs_per_processor
    wanted_splits = max_programs // (grid[0] * grid[1])
    num_splits = max(min(wanted_splits, op.weight.inputs // tile.depth // _MIN_STEPS_PER_SPLIT), 1)
    merging: tuple[torch.Tensor | None, ...] = None, None
    if tile.programs_per_processor:
        merging = (
            workspace.scratch("partial products", (max_programs, tile.rows, tile.columns), torch.float32),
            workspace.scratch("product arrivals", (max_programs,), torch.int32),
        )
    arguments = *tensors, op.weight.input_order, *merging, rows
    constants = {**sizes, **tile.constants, "LAYOUT": layout_of(op.weight)}
    return [Launch(_product, (*grid, num_splits), arguments, constants, tile.options)]


def tile_for(weight: ops.Weight, itemsize: int, rows: int, workspace: Workspace) -> Tile:
    """Returns the default tile, which splits no sum."""
    if itemsize == 4:
        # Without tensor cores, the factors stay in registers, and a step over codes is at least a round deep.
        return (
            Tile(16, 32, 32, num_warps=4, num_stages=3)
            if weight.format
            else Tile(32, 32, 16, num_warps=4, num_stages=3)
        )
    depth = 128 // itemsize
    # The order in which a row's inputs are summed for int8's offsets follows the tile.
    if workspace.deterministic and weight.data.dtype == torch.int8:
        rows = FEW_ROWS
    if rows <= FEW_ROWS:
        height = 16 if rows <= 16 else FEW_ROWS
        if weight.format:
            return Tile(height, 64, 128, num_warps=4, num_stages=3)
        return Tile(height, 64, depth, num_warps=4, num_stages=6)
    if not workspace.gpu.has_large_shared_memory:
        # On these GPUs, both factors pass through registers.
        depth //= 2
    return Tile(128, 128, depth, num_warps=8, num_stages=3)

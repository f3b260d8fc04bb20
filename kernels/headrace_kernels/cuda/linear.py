"""Chooses how a product with weights is computed.

A single row has kernels of its own, more rows go to cuBLAS if the weights are plain, and a tiled kernel takes the
quantized products. Warming up times other tiles and torch's primitives against those defaults.

cuBLAS picks its order of summing by the batch's size. So a deterministic program always has the tiled kernel, which
sums down the inputs in fixed steps, with tiles that all take the same kind of tensor-core instruction.
"""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from headrace_kernels import ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.fp8 import Rounded, as_fp8, fp8_scale
from headrace_kernels.cuda.launch import Action, Launch, Workspace, await_inputs
from headrace_kernels.cuda.library_products import plan_cublas, plan_scaled_mm, plan_widened
from headrace_kernels.cuda.tile_products import FEW_ROWS, Tile, plan_tiled, tile_for
from headrace_kernels.cuda.vector_products import plan_vector, vector_tiles
from headrace_kernels.quantization import FP8

TUNED_ROWS = (1, 16, 64, 128, 256, 512, 2048)
"""A product is timed at these heights. A choice also serves lower heights, and the last one all higher ones."""

_ROUNDED_COLUMNS = 4096

_Planner = Callable[[ops.Linear, int, Workspace, Rounded | None], list[Action]]


@triton.jit
def _round_to_fp8(
    codes: tl.tensor,
    row_scales: tl.tensor,
    x: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    peaks = tl.zeros([COLUMNS], tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        values = tl.load(x + row * WIDTH + start + columns, start + columns < WIDTH, 0.0).to(tl.float32)
        peaks = tl.maximum(peaks, tl.abs(values))
    row_scale = fp8_scale(tl.max(peaks))
    tl.store(row_scales + row, row_scale)
    for start in range(0, WIDTH, COLUMNS):
        values = tl.load(x + row * WIDTH + start + columns, start + columns < WIDTH, 0.0).to(tl.float32)
        tl.store(codes + row * WIDTH + start + columns, as_fp8(values, row_scale), start + columns < WIDTH)


def plan_linear(op: ops.Linear, shape: StepShape, workspace: Workspace) -> list[Action]:
    rounded, launches = plan_rounding(op.weight, op.x, shape[op.rows], workspace)
    return [*launches, *plan_product(op, shape[op.rows], workspace, rounded)]


def plan_product(op: ops.Linear, rows: int, workspace: Workspace, rounded: Rounded | None) -> list[Action]:
    """Plans the launches of a product. For FP8 weights, `rounded` holds the input."""
    plan = workspace.choices.pick(tuning_key(op, rows), product_candidates(op, rows, workspace))
    return plan(op, rows, workspace, rounded)


def tuning_key(op: ops.Linear, rows: int) -> str:
    weight = op.weight
    height = next((height for height in TUNED_ROWS if rows <= height), TUNED_ROWS[-1])
    types = f"{op.x.dtype} by {weight.format or weight.data.dtype} {'onto' if op.accumulate else 'into'} {op.out.dtype}"
    return f"product, {height} rows, {weight.outputs} by {weight.inputs}, {types}, bias {op.bias is not None}"


def product_candidates(op: ops.Linear, rows: int, workspace: Workspace) -> dict[str, _Planner]:
    """Lists the ways to compute a product, with the default first. They change only at `TUNED_ROWS`."""
    weight = op.weight
    is_fp8 = weight.data.dtype == FP8
    itemsize = 1 if is_fp8 else op.x.itemsize
    default_tile = tile_for(weight, itemsize, rows, workspace)
    if workspace.deterministic:
        return {"tile": functools.partial(plan_tiled, default_tile)}
    candidates: dict[str, _Planner] = {}
    if rows == 1:
        for vector in vector_tiles(weight):
            name = f"vector of {vector.columns} columns on {vector.num_warps} warps"
            candidates[name] = functools.partial(plan_vector, vector)
    is_quantized = weight.scales is not None or weight.format is not None
    if not is_quantized:
        candidates["cuBLAS"] = plan_cublas
    if rows == 1:
        return candidates

    tiles = [default_tile] if is_quantized or (rows <= FEW_ROWS and itemsize == 2) else []
    if tiles and itemsize < 4:
        # Up to a few hundred rows, the default tile would leave most processors without a program.
        low_tile = tile_for(weight, itemsize, min(rows, FEW_ROWS), workspace)
        tiles += [low_tile._replace(programs_per_processor=count) for count in (2, 4)]
    for tile in tiles:
        candidates[_name_of(tile)] = functools.partial(plan_tiled, tile)
    is_aligned = weight.inputs % 16 == 0 and weight.outputs % 16 == 0
    if is_fp8 and is_aligned and op.x.dtype == torch.bfloat16:
        candidates["_scaled_mm"] = plan_scaled_mm
    if is_quantized and not is_fp8 and rows > FEW_ROWS and weight.input_order is None:
        candidates["widened for cuBLAS"] = plan_widened
    return candidates


def _name_of(tile: Tile) -> str:
    splitting = f", {tile.programs_per_processor} for each processor" if tile.programs_per_processor else ""
    return f"tile of {tile.rows} by {tile.columns}{splitting}"


def plan_fetch(op: ops.Fetch, shape: StepShape, workspace: Workspace) -> list[Action]:
    def copy() -> None:
        op.out.copy_(op.source, non_blocking=True)

    return [copy]


def plan_rounding(
    weight: ops.Weight, x: torch.Tensor, rows: int, workspace: Workspace
) -> tuple[Rounded | None, list[Action]]:
    """FP8 weights multiply an input in FP8. Returns where that will be, and the launch that makes it."""
    if weight.data.dtype != FP8:
        return None, []
    rounded = Rounded.scratch_for(x, workspace)
    sizes = {"WIDTH": weight.inputs, "COLUMNS": min(triton.next_power_of_2(weight.inputs), _ROUNDED_COLUMNS)}
    return rounded, [Launch(_round_to_fp8, (rows,), (*rounded, x), sizes)]

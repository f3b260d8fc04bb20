"""Products with weights.

A single row has a kernel of its own, more rows go to cuBLAS if the weights are plain, and a tiled kernel takes the
quantized products. Warming up times other tiles and torch's primitives against those defaults.

cuBLAS picks its order of summing by the batch's size. So a deterministic program always has the tiled kernel, which
sums down the inputs in fixed steps, with tiles that are never so low that they would take another tensor-core
instruction.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from headrace_kernels import ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.codes import layout_of, load_inputs, load_weights
from headrace_kernels.cuda.fp8 import Rounded, as_fp8, fp8_scale
from headrace_kernels.cuda.launch import Action, Launch, Workspace, await_inputs
from headrace_kernels.quantization import FP8

TUNED_ROWS = (1, 16, 64, 128, 256, 512, 2048)
"""A product is timed at these heights. A choice also serves lower heights, and the last one all higher ones."""

_FEW_ROWS = 64
_ROUNDED_COLUMNS = 4096
_VECTOR_DEPTH = 2048
_VECTOR_TILES = ((4, 8), (2, 4))
"""Each has the columns that a program of the one-row product takes, and its warps."""

_Planner = Callable[[ops.Linear, int, Workspace, Rounded | None], Action]


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    num_warps: int
    num_stages: int

    @property
    def constants(self) -> dict[str, int]:
        return {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.num_warps, "num_stages": self.num_stages}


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


@triton.jit
def _store_product(
    out: tl.tensor,
    sums: tl.tensor,
    x_sums: tl.tensor,
    x_scales: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    out_rows: tl.tensor,
    live_rows: tl.tensor,
    columns: tl.tensor,
    OUTPUTS: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """Applies the scales of 8-bit factors and the bias to a tile of sums, and writes it out."""
    live_columns = columns < OUTPUTS
    if scales is not None:
        sums *= tl.load(scales + columns, live_columns)
    if HAS_OFFSETS:
        sums += x_sums[:, None] * tl.load(scales + OUTPUTS + columns, live_columns)
    if x_scales is not None:
        sums *= tl.load(x_scales + rows, live_rows)[:, None]
    if bias is not None:
        sums += tl.load(bias + columns, live_columns).to(tl.float32)
    targets = out + out_rows[:, None] * OUTPUTS + columns
    live = live_rows[:, None] & live_columns
    if ACCUMULATE:
        sums += tl.load(targets, live).to(tl.float32)
        tl.debug_barrier()  # In a small tile, two threads may hold the same element, and both must read it first.
    tl.store(targets, sums, live)


@triton.jit
def multiply_tile(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    input_order: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    out_rows: tl.tensor,
    live_rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Sums one tile of a product. The grid's second axis chooses the columns."""
    HAS_OFFSETS: tl.constexpr = weight.dtype.element_ty == tl.int8
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    live_columns = columns < OUTPUTS
    depths = tl.arange(0, DEPTH)
    own_x = x + rows[:, None] * INPUTS + depths
    own_weights = weight + columns[:, None] * INPUTS + depths
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    x_sums = tl.zeros([ROWS], tl.float32)
    for start in range(0, INPUTS if LAYOUT is None else LAYOUT.depth, DEPTH):
        if LAYOUT is None:
            inside = depths < INPUTS - start
            factors = tl.load(own_x + start, live_rows[:, None] & inside, 0.0)
            weights = tl.load(own_weights + start, live_columns[:, None] & inside, 0.0).to(factors.dtype)
        else:
            factors = load_inputs(x + rows * INPUTS, live_rows, input_order, start + depths, INPUTS, LAYOUT)
            weights = load_weights(weight, columns, live_columns, start, DEPTH, LAYOUT).to(factors.dtype)
        # Hopper sums FP8 products in fewer bits than float32, so each step's sum is added apart.
        sums = tl.dot(factors, tl.trans(weights), sums, input_precision="ieee", max_num_imprecise_acc=DEPTH)
        if HAS_OFFSETS:
            x_sums += tl.sum(factors.to(tl.float32), 1)
    _store_product(
        out, sums, x_sums, x_scales, scales, bias, rows, out_rows, live_rows, columns, OUTPUTS, HAS_OFFSETS, ACCUMULATE
    )


@triton.jit
def _vector_product(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The product of one row, which lasts as long as reading the weights.

    The first weights are requested before the input is ready, so memory stays busy through the small kernels between
    two products.
    """
    HAS_OFFSETS: tl.constexpr = weight.dtype.element_ty == tl.int8
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    live_columns = (columns < OUTPUTS)[:, None]
    depths = tl.arange(0, DEPTH)[None, :]
    own_weights = weight + columns[:, None] * INPUTS + depths
    upcoming = tl.load(own_weights, live_columns & (depths < INPUTS), 0.0, eviction_policy="evict_first")
    await_inputs(PDL)
    sums = tl.zeros([COLUMNS, DEPTH], tl.float32)
    x_sums = tl.zeros([1, DEPTH], tl.float32)
    for start in tl.static_range(0, INPUTS, DEPTH):
        weights = upcoming
        if start + DEPTH < INPUTS:
            inside = live_columns & (depths < INPUTS - start - DEPTH)
            upcoming = tl.load(own_weights + start + DEPTH, inside, 0.0, eviction_policy="evict_first")
        factors = tl.load(x + start + depths, depths < INPUTS - start, 0.0).to(tl.float32)
        sums += weights.to(tl.float32) * factors
        x_sums += factors
    row = tl.zeros([1], tl.int64)
    _store_product(
        out, tl.sum(sums, 1)[None, :], tl.sum(x_sums, 1), x_scales, scales, bias, row, row, row == 0, columns,
        OUTPUTS, HAS_OFFSETS, ACCUMULATE,
    )  # fmt: skip


@triton.jit
def _code_vector_product(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    input_order: tl.tensor,
    bias: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The product of one row and a `QuantizedMatrix`."""
    await_inputs(PDL)
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.zeros([1], tl.int64)
    sums = tl.zeros([COLUMNS, DEPTH], tl.float32)
    for start in range(0, LAYOUT.depth, DEPTH):
        factors = load_inputs(x + row, row == 0, input_order, start + tl.arange(0, DEPTH), INPUTS, LAYOUT)
        sums += load_weights(weight, columns, columns < OUTPUTS, start, DEPTH, LAYOUT) * factors.to(tl.float32)
    _store_product(
        out, tl.sum(sums, 1)[None, :], None, None, None, bias, row, row, row == 0, columns, OUTPUTS, False, ACCUMULATE
    )


@triton.jit(do_not_specialize=["num_rows"])
def _product(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    input_order: tl.tensor,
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
    multiply_tile(
        out, x, x_scales, weight, scales, input_order, bias, rows, rows, rows < num_rows,
        OUTPUTS, INPUTS, LAYOUT, ACCUMULATE, ROWS, COLUMNS, DEPTH,
    )  # fmt: skip


def _cublas(op: ops.Linear, rows: int) -> None:
    x = op.x[:rows]
    out = op.out[:rows]
    weight = op.weight.data.T
    if out.dtype != x.dtype and x.is_cuda and op.bias is None:
        torch.mm(x, weight, out.dtype, out=out)
    elif out.dtype != x.dtype:
        out.copy_(torch.nn.functional.linear(x, op.weight.data, op.bias))
    elif op.accumulate:
        out.addmm_(x, weight)
        if op.bias is not None:
            out.add_(op.bias)
    elif op.bias is None:
        torch.mm(x, weight, out=out)
    else:
        torch.addmm(op.bias, x, weight, out=out)


def _scaled_mm(op: ops.Linear, rounded: Rounded, product: torch.Tensor, rows: int) -> None:
    """torch's FP8 product can only overwrite a bfloat16 buffer. That is `product`, which may be the output itself."""
    assert op.weight.scales is not None
    result = product[:rows]
    scales = rounded.scales[:rows, None], op.weight.scales[:1]
    torch._scaled_mm(
        rounded.codes[:rows], op.weight.data.T, *scales, out_dtype=result.dtype, use_fast_accum=True, out=result
    )
    if op.accumulate:
        op.out[:rows].add_(result)
    elif product is not op.out:
        op.out[:rows].copy_(result)
    if op.bias is not None:
        op.out[:rows].add_(op.bias)


def plan_linear(op: ops.Linear, shape: StepShape, workspace: Workspace) -> list[Action]:
    rounded, launches = plan_rounding(op.weight, op.x, shape[op.rows], workspace)
    return [*launches, plan_product(op, shape[op.rows], workspace, rounded)]


def plan_product(op: ops.Linear, rows: int, workspace: Workspace, rounded: Rounded | None) -> Action:
    """Plans the launch of a product. For FP8 weights, `rounded` holds the input."""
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
    itemsize = 1 if weight.data.dtype == FP8 else op.x.itemsize
    default_tile = tile_for(weight, itemsize, rows, workspace)
    if workspace.deterministic:
        return {"tile": functools.partial(_plan_tiled, default_tile)}
    candidates: dict[str, _Planner] = {}
    if rows == 1:
        for columns, num_warps in _VECTOR_TILES:
            plan_vector = _plan_code_vector if weight.format else _plan_vector
            candidates[f"vector of {columns} columns"] = functools.partial(plan_vector, columns, num_warps)
    is_quantized = weight.scales is not None or weight.format is not None
    if not is_quantized:
        candidates["cuBLAS"] = _plan_cublas
    if rows == 1:
        return candidates

    tiles = [default_tile] if is_quantized or (rows <= _FEW_ROWS and itemsize == 2) else []
    if is_quantized and itemsize < 4:
        # Up to a few hundred rows, the large tile would leave most processors without a program.
        depth = default_tile.depth
        tiles.append(Tile(_FEW_ROWS, 64, depth, num_warps=4, num_stages=4))
        if rows > _FEW_ROWS:
            tiles.append(Tile(128, 64, depth, num_warps=8, num_stages=4))
    for tile in tiles:
        candidates[f"tile of {tile.rows} by {tile.columns}"] = functools.partial(_plan_tiled, tile)
    is_aligned = weight.inputs % 16 == 0 and weight.outputs % 16 == 0
    if weight.data.dtype == FP8 and is_aligned and op.x.dtype == torch.bfloat16:
        candidates["_scaled_mm"] = _plan_scaled_mm
    return candidates


def _arguments(op: ops.Linear, rounded: Rounded | None) -> tuple[tuple[torch.Tensor | None, ...], dict[str, int]]:
    weight = op.weight
    x, x_scales = rounded or (op.x, None)
    sizes = {"OUTPUTS": weight.outputs, "INPUTS": weight.inputs, "ACCUMULATE": op.accumulate}
    return (op.out, x, x_scales, weight.data, weight.scales, op.bias), sizes


def _plan_vector(
    columns: int, num_warps: int, op: ops.Linear, rows: int, workspace: Workspace, rounded: Rounded | None
) -> Action:
    tensors, sizes = _arguments(op, rounded)
    tile = {"COLUMNS": columns, "DEPTH": min(triton.next_power_of_2(op.weight.inputs), _VECTOR_DEPTH)}
    grid = (triton.cdiv(op.weight.outputs, columns),)
    return Launch(_vector_product, grid, tensors, sizes | tile, {"num_warps": num_warps})


def _plan_code_vector(
    columns: int, num_warps: int, op: ops.Linear, rows: int, workspace: Workspace, rounded: Rounded | None
) -> Action:
    weight = op.weight
    _, sizes = _arguments(op, rounded)
    tile = {"COLUMNS": columns, "DEPTH": min(triton.next_power_of_2(weight.depth), _VECTOR_DEPTH)}
    tensors = op.out, op.x, weight.data, weight.input_order, op.bias
    constants = {**sizes, **tile, "LAYOUT": layout_of(weight)}
    return Launch(
        _code_vector_product, (triton.cdiv(weight.outputs, columns),), tensors, constants, {"num_warps": num_warps}
    )


def _plan_tiled(tile: Tile, op: ops.Linear, rows: int, workspace: Workspace, rounded: Rounded | None) -> Action:
    tensors, sizes = _arguments(op, rounded)
    grid = triton.cdiv(rows, tile.rows), triton.cdiv(op.weight.outputs, tile.columns)
    constants = {**sizes, **tile.constants, "LAYOUT": layout_of(op.weight)}
    return Launch(_product, grid, (*tensors, op.weight.input_order, rows), constants, tile.options)


def _plan_cublas(op: ops.Linear, rows: int, workspace: Workspace, rounded: Rounded | None) -> Action:
    return functools.partial(_cublas, op, rows)


def _plan_scaled_mm(op: ops.Linear, rows: int, workspace: Workspace, rounded: Rounded | None) -> Action:
    assert rounded is not None
    is_direct = op.out.dtype == op.x.dtype and not op.accumulate
    product = op.out if is_direct else workspace.scratch("product", tuple(op.out.shape), op.x.dtype)
    return functools.partial(_scaled_mm, op, rounded, product, rows)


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


def tile_for(weight: ops.Weight, itemsize: int, rows: int, workspace: Workspace) -> Tile:
    """Returns the default tile. Few rows get a narrow one, so that every processor reads weights."""
    if itemsize == 4:
        return Tile(32, 32, 32 if weight.format else 16, num_warps=4, num_stages=3)
    depth = 128 // itemsize
    # The order in which a row's inputs are summed for int8's offsets follows the tile.
    if rows <= _FEW_ROWS or (workspace.deterministic and weight.data.dtype == torch.int8):
        return Tile(_FEW_ROWS, 32, depth, num_warps=4, num_stages=6)
    if not workspace.gpu.has_large_shared_memory:
        # On these GPUs, both factors pass through registers.
        depth //= 2
    return Tile(128, 128, depth, num_warps=8, num_stages=3)

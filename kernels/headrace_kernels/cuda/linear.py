"""Products with weights.

A single row has a kernel of its own. More rows go to cuBLAS if the weights are plain, or on Hopper if the product is a
large one in FP8. A tiled kernel takes the other 8-bit products, and every product of a deterministic program.

cuBLAS picks its order of summing by the batch's size. The tiled kernel sums down the inputs in fixed steps, and its
tiles are never so low that they would take another tensor-core instruction.
"""

import functools

import torch
import triton
import triton.language as tl

from headrace_kernels import ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.fp8 import Rounded, as_fp8, fp8_scale
from headrace_kernels.cuda.launch import Action, Launch, Workspace, await_inputs
from headrace_kernels.quantization import FP8

_FEW_ROWS = 64
_ROUNDED_COLUMNS = 4096
_VECTOR_COLUMNS = 4
_VECTOR_DEPTH = 2048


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
    bias: tl.tensor,
    rows: tl.tensor,
    out_rows: tl.tensor,
    live_rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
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
    for start in range(0, INPUTS, DEPTH):
        inside = depths < INPUTS - start
        factors = tl.load(own_x + start, live_rows[:, None] & inside, 0.0)
        weights = tl.load(own_weights + start, live_columns[:, None] & inside, 0.0).to(factors.dtype)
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


@triton.jit(do_not_specialize=["num_rows"])
def _product(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    num_rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    multiply_tile(
        out, x, x_scales, weight, scales, bias, rows, rows, rows < num_rows,
        OUTPUTS, INPUTS, ACCUMULATE, ROWS, COLUMNS, DEPTH,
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


def _uses_scaled_mm(op: ops.Linear, rows: int, workspace: Workspace) -> bool:
    gpu = workspace.gpu
    is_aligned = op.weight.inputs % 16 == 0 and op.weight.outputs % 16 == 0
    is_possible = gpu.is_hopper and not gpu.is_interpreted and is_aligned and op.x.dtype == torch.bfloat16
    return is_possible and rows > _FEW_ROWS and not workspace.deterministic


def plan_linear(op: ops.Linear, shape: StepShape, workspace: Workspace) -> list[Action]:
    rounded, launches = plan_rounding(op.weight, op.x, shape[op.rows], workspace)
    return [*launches, plan_product(op, shape[op.rows], workspace, rounded)]


def plan_product(op: ops.Linear, rows: int, workspace: Workspace, rounded: Rounded | None) -> Action:
    """Plans the launches of a product. For FP8 weights, `rounded` holds the input."""
    weight = op.weight
    x, x_scales = rounded or (op.x, None)
    arguments = op.out, x, x_scales, weight.data, weight.scales, op.bias
    sizes = {"OUTPUTS": weight.outputs, "INPUTS": weight.inputs, "ACCUMULATE": op.accumulate}
    if rows == 1 and not workspace.deterministic:
        tile = {"COLUMNS": _VECTOR_COLUMNS, "DEPTH": min(triton.next_power_of_2(weight.inputs), _VECTOR_DEPTH)}
        programs = triton.cdiv(weight.outputs, _VECTOR_COLUMNS)
        return Launch(_vector_product, (programs,), arguments, sizes | tile, {"num_warps": 8})
    if weight.scales is None and not workspace.deterministic:
        return functools.partial(_cublas, op, rows)
    if rounded and _uses_scaled_mm(op, rows, workspace):
        is_direct = op.out.dtype == op.x.dtype and not op.accumulate
        product = op.out if is_direct else workspace.scratch("product", tuple(op.out.shape), op.x.dtype)
        return functools.partial(_scaled_mm, op, rounded, product, rows)
    tile, options = tile_for(weight, x.itemsize, rows, workspace)
    grid = triton.cdiv(rows, tile["ROWS"]), triton.cdiv(weight.outputs, tile["COLUMNS"])
    return Launch(_product, grid, (*arguments, rows), sizes | tile, options)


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


def tile_for(
    weight: ops.Weight, itemsize: int, rows: int, workspace: Workspace
) -> tuple[dict[str, int], dict[str, int]]:
    """Few rows get narrow tiles, so that every processor reads weights."""
    if itemsize == 4:
        return {"ROWS": 32, "COLUMNS": 32, "DEPTH": 16}, {"num_warps": 4, "num_stages": 3}
    depth = 128 // itemsize
    # The order in which a row's inputs are summed for int8's offsets follows the tile.
    if rows <= _FEW_ROWS or (workspace.deterministic and weight.data.dtype == torch.int8):
        return {"ROWS": _FEW_ROWS, "COLUMNS": 32, "DEPTH": depth}, {"num_warps": 4, "num_stages": 6}
    if workspace.gpu.capability < 90:
        # Before Hopper, both factors pass through registers.
        depth //= 2
    return {"ROWS": 128, "COLUMNS": 128, "DEPTH": depth}, {"num_warps": 8, "num_stages": 3}

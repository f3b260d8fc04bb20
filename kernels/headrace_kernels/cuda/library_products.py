"""Products that torch's libraries compute."""

import dataclasses
import functools

import torch
import triton
import triton.language as tl

from headrace_kernels import ops
from headrace_kernels.cuda.codes import SHRUNK, layout_of, load_weights
from headrace_kernels.cuda.fp8 import Rounded
from headrace_kernels.cuda.launch import Action, Launch, Workspace, await_inputs

_MAX_WIDENED_WEIGHTS = 2**25
_WIDENED_OUTPUTS = 8
_WIDENED_DEPTH = 1024
_SLAB_MULTIPLE = 256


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


@triton.jit(do_not_specialize=["first", "count"])
def _widen(
    out: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes the weights of `count` outputs, from the output `first` on."""
    places = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    outputs = first + places
    start = tl.program_id(1) * DEPTH
    depths = start + tl.arange(0, DEPTH)
    live = (places < count)[:, None] & (depths < INPUTS)
    await_inputs(PDL)
    if LAYOUT is None:
        weights = tl.load(weight + outputs[:, None] * INPUTS + depths, live).to(tl.float32)
        weights *= tl.load(scales + outputs, places < count)[:, None]
        weights += tl.load(scales + OUTPUTS + outputs, places < count)[:, None]
    else:
        weights = load_weights(weight, outputs, places < count, start, DEPTH, LAYOUT) * (1 / SHRUNK)
    tl.store(out + places[:, None] * INPUTS + depths, weights, live)


def plan_cublas(op: ops.Linear, rows: int, workspace: Workspace, rounded: Rounded | None) -> list[Action]:
    return [functools.partial(_cublas, op, rows)]


def plan_widened(op: ops.Linear, rows: int, workspace: Workspace, rounded: Rounded | None) -> list[Action]:
    """Widens a slab of the quantized matrix at a time, for cuBLAS. A tile would widen it again for each run of rows."""
    weight = op.weight
    max_outputs = max(_MAX_WIDENED_WEIGHTS // weight.inputs // _SLAB_MULTIPLE, 1) * _SLAB_MULTIPLE
    num_slabs = triton.cdiv(weight.outputs, max_outputs)
    slab_outputs = triton.cdiv(weight.outputs, num_slabs * _SLAB_MULTIPLE) * _SLAB_MULTIPLE
    memory = workspace.scratch("widened", (triton.next_power_of_2(slab_outputs * weight.inputs),), op.x.dtype)
    sizes = {"OUTPUTS": weight.outputs, "INPUTS": weight.inputs, "COLUMNS": _WIDENED_OUTPUTS, "DEPTH": _WIDENED_DEPTH}
    actions: list[Action] = []
    for first in range(0, weight.outputs, slab_outputs):
        count = min(slab_outputs, weight.outputs - first)
        slab = ops.Weight(memory[: count * weight.inputs].view(count, -1), count, weight.inputs)
        bias = None if op.bias is None else op.bias[first : first + count]
        part = dataclasses.replace(op, weight=slab, out=op.out[:, first : first + count], bias=bias)
        grid = triton.cdiv(count, _WIDENED_OUTPUTS), triton.cdiv(weight.inputs, _WIDENED_DEPTH)
        arguments = memory, weight.data, weight.scales, first, count
        actions.append(Launch(_widen, grid, arguments, {**sizes, "LAYOUT": layout_of(weight)}))
        actions += plan_cublas(part, rows, workspace, None)
    return actions


def plan_scaled_mm(op: ops.Linear, rows: int, workspace: Workspace, rounded: Rounded | None) -> list[Action]:
    assert rounded is not None
    is_direct = op.out.dtype == op.x.dtype and not op.accumulate
    product = op.out if is_direct else workspace.scratch("product", tuple(op.out.shape), op.x.dtype)
    return [functools.partial(_scaled_mm, op, rounded, product, rows)]

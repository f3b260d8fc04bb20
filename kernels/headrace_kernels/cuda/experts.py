"""Mixtures of experts. The device lists each expert's tokens, so the host never waits and a graph can hold it all.

A pair is a token and one of its choices, numbered token by token.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from headrace_kernels import ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.codes import layout_of
from headrace_kernels.cuda.launch import Action, Launch, Workspace, await_inputs
from headrace_kernels.cuda.linear import plan_rounding
from headrace_kernels.cuda.rowwise import plan_activation
from headrace_kernels.cuda.tile_products import multiply_tile, store_product, tile_for

_PAIRS = tl.constexpr(1024)
_COLUMNS = tl.constexpr(1024)


@triton.jit(do_not_specialize=["num_pairs"])
def _list_pairs(
    members: tl.tensor,
    counts: tl.tensor,
    chosen: tl.tensor,
    num_pairs: tl.tensor,
    TOKENS: tl.constexpr,
    FIRST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    expert = tl.program_id(0)
    count = 0
    for start in range(0, num_pairs, _PAIRS):
        pairs = start + tl.arange(0, _PAIRS)
        is_own = tl.load(chosen + pairs, pairs < num_pairs, -1) == FIRST + expert
        tl.store(members + expert * TOKENS + count + tl.cumsum(is_own.to(tl.int32), 0) - 1, pairs, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def _grouped_product(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    input_orders: tl.tensor,
    biases: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    chosen: tl.tensor,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    TOKENS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    if tl.num_programs(2) == END - FIRST:
        expert = tl.program_id(2).to(tl.int64)
        count = tl.load(counts + expert)
    else:
        # There are fewer pairs than experts, so the grid covers pairs. An expert's first pair does all its work.
        expert = tl.load(chosen + tl.program_id(2)).to(tl.int64) - FIRST
        is_held = (expert >= 0) & (expert < END - FIRST)
        is_first = tl.load(members + expert * TOKENS, is_held, -1) == tl.program_id(2)
        count = tl.load(counts + expert, is_first, 0)
    own_scales = None if scales is None else scales + expert * 2 * OUTPUTS
    own_weights = weights + expert * OUTPUTS * (INPUTS if LAYOUT is None else LAYOUT.row_bytes)
    own_order = None if input_orders is None else input_orders + expert * LAYOUT.depth
    own_bias = None if biases is None else biases + expert * OUTPUTS
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        indices = start + tl.arange(0, ROWS)
        pairs = tl.load(members + expert * TOKENS + indices, indices < count, 0).to(tl.int64)
        sums = multiply_tile(
            x, x_scales, own_weights, own_scales, own_order, pairs // PAIRS_PER_ROW, indices < count, columns, 0, 1,
            OUTPUTS, INPUTS, LAYOUT, DEPTH,
        )  # fmt: skip
        store_product(out, sums, own_bias, pairs, indices < count, columns, OUTPUTS, False)


@triton.jit
def _combine(
    out: tl.tensor,
    results: tl.tensor,
    shares: tl.tensor,
    chosen: tl.tensor,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    total = tl.zeros([_COLUMNS], tl.float32)
    if ACCUMULATE:
        total = tl.load(out + token * WIDTH + columns, columns < WIDTH).to(tl.float32)
    for choice in range(CHOICES):
        pair = token * CHOICES + choice
        expert = tl.load(chosen + pair)
        if expert >= FIRST and expert < END:
            share = 1.0 if shares is None else tl.load(shares + pair)
            total += tl.load(results + pair * WIDTH + columns, columns < WIDTH).to(tl.float32) * share
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def plan_experts(op: ops.Experts, shape: StepShape, workspace: Workspace) -> list[Action]:
    (max_tokens, choices) = op.route.chosen.shape
    experts = len(op.ups)
    width = op.x.shape[1]
    members = workspace.scratch("members", (experts, max_tokens), torch.int32)
    counts = workspace.scratch("counts", (experts,), torch.int32)
    pairs = shape.tokens * choices
    usual_rows = triton.cdiv(pairs, len(op.route.load))

    def product(
        x: torch.Tensor,
        out: torch.Tensor,
        weights: Sequence[ops.Weight],
        biases: torch.Tensor | None,
        pairs_per_row: int,
    ) -> list[Action]:
        first = weights[0]
        rounded, launches = plan_rounding(first, x, pairs // pairs_per_row, workspace)
        x, x_scales = rounded or (x, None)
        tile = tile_for(first, x.itemsize, usual_rows, workspace)
        sizes = {
            "FIRST": op.first,
            "END": op.first + experts,
            "TOKENS": max_tokens,
            "PAIRS_PER_ROW": pairs_per_row,
            "OUTPUTS": first.outputs,
            "INPUTS": first.inputs,
            "LAYOUT": layout_of(first),
        }
        grid = triton.cdiv(usual_rows, tile.rows), triton.cdiv(first.outputs, tile.columns), min(experts, pairs)
        tensors = (
            out,
            x,
            x_scales,
            first.data,
            first.scales,
            first.input_order,
            biases,
            members,
            counts,
            op.route.chosen,
        )
        return [*launches, Launch(_grouped_product, grid, tensors, sizes | tile.constants, tile.options)]

    # The first product is linear, so a share of its input can be taken of its result.
    input_shares, result_shares = (op.route.shares, None) if op.weighs_inputs else (None, op.route.shares)
    grid = shape.tokens, triton.cdiv(width, _COLUMNS.value)
    held = {"FIRST": op.first, "END": op.first + experts, "ACCUMULATE": op.accumulate}
    return [
        Launch(
            _list_pairs,
            (experts,),
            (members, counts, op.route.chosen, pairs),
            {"TOKENS": max_tokens, "FIRST": op.first},
        ),
        *product(op.x, op.activation.x, op.ups, op.up_biases, choices),
        *plan_activation(op.activation, shape._replace(tokens=pairs), workspace, input_factors=input_shares),
        *product(op.activation.out, op.results, op.downs, op.down_biases, 1),
        Launch(
            _combine,
            grid,
            (op.out, op.results, result_shares, op.route.chosen),
            held | {"CHOICES": choices, "WIDTH": width},
        ),
    ]

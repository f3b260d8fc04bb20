"""Low-rank adapters. A program takes a tile of rows and one slot, and leaves at once if none of the rows uses it.

So a step's launches do not depend on which adapters it holds, and a graph can replay them.
"""

import torch
import triton
import triton.language as tl

from headrace_kernels import ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.launch import Launch, Workspace, await_inputs

ROWS = tl.constexpr(32)
_RANKS = tl.constexpr(16)
_COLUMNS = tl.constexpr(128)
_SPLITS = 8
_MAX_SPLIT_ROWS = 256


@triton.jit
def slot_members(
    adapter_slots: tl.tensor, token_rows: tl.tensor, output_tokens: tl.tensor, num_rows: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tokens = rows if output_tokens is None else tl.load(output_tokens + rows, rows < num_rows, 0)
    slots = tl.load(adapter_slots + tl.load(token_rows + tokens, rows < num_rows, 0), rows < num_rows, 0)
    return rows, slots == tl.program_id(1) + 1


@triton.jit
def _site(
    values: tl.tensor,
    directory: tl.tensor,
    site: tl.tensor,
    is_member: tl.tensor,
    ROOM: tl.constexpr,
    SITES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a site's matrices and its rank. A slot that no row uses may be loading, so it gets the rank 0 unread."""
    slot = tl.program_id(1).to(tl.int64)
    entry = directory + (slot * SITES + site) * 2
    is_used = tl.max(is_member.to(tl.int32)) > 0
    start = tl.multiple_of(tl.load(entry, is_used, 0), 8)
    return values + slot * ROOM + start, tl.multiple_of(tl.load(entry + 1, is_used, 0), 8)


@triton.jit(do_not_specialize=["site", "num_rows"])
def _shrink(
    lows: tl.tensor,
    x: tl.tensor,
    values: tl.tensor,
    directory: tl.tensor,
    adapter_slots: tl.tensor,
    token_rows: tl.tensor,
    output_tokens: tl.tensor,
    site: tl.tensor,
    num_rows: tl.tensor,
    ROOM: tl.constexpr,
    SITES: tl.constexpr,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    LOWS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    rows, is_member = slot_members(adapter_slots, token_rows, output_tokens, num_rows)
    down, rank = _site(values, directory, site, is_member, ROOM, SITES)
    first_rank = tl.program_id(2) // SPLITS * _RANKS
    split = tl.program_id(2) % SPLITS
    if first_rank < PARTS * rank:
        ranks = first_rank + tl.arange(0, _RANKS)
        depths = tl.arange(0, DEPTH)
        sums = tl.zeros([ROWS, _RANKS], tl.float32)
        live = ranks < PARTS * rank
        for start in range(split * DEPTH, INPUTS, SPLITS * DEPTH):
            inside = depths < INPUTS - start
            factors = tl.load(x + rows[:, None] * INPUTS + start + depths, is_member[:, None] & inside, 0.0)
            weights = tl.load(down + ranks[:, None] * INPUTS + start + depths, live[:, None] & inside, 0.0)
            sums = tl.dot(factors, tl.trans(weights), sums, input_precision="ieee")
        tl.store(lows + (rows[:, None] * SPLITS + split) * LOWS + ranks, sums, is_member[:, None] & live)


@triton.jit(do_not_specialize=["site", "num_rows"])
def _expand(
    lows: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    directory: tl.tensor,
    adapter_slots: tl.tensor,
    token_rows: tl.tensor,
    output_tokens: tl.tensor,
    site: tl.tensor,
    num_rows: tl.tensor,
    ROOM: tl.constexpr,
    SITES: tl.constexpr,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    LOWS: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Adds each row's LoRA product. `SECOND` and `THIRD` are where those parts start, and no tile spans two parts."""
    await_inputs(PDL)
    rows, is_member = slot_members(adapter_slots, token_rows, output_tokens, num_rows)
    down, rank = _site(values, directory, site, is_member, ROOM, SITES)
    if rank > 0:
        IN_FIRST: tl.constexpr = (SECOND + _COLUMNS - 1) // _COLUMNS
        IN_TWO: tl.constexpr = IN_FIRST + (THIRD - SECOND + _COLUMNS - 1) // _COLUMNS
        tile = tl.program_id(2)
        part = (tile >= IN_FIRST).to(tl.int32) + (tile >= IN_TWO).to(tl.int32)
        shift = tl.where(part == 0, 0, tl.where(part == 1, SECOND - IN_FIRST * _COLUMNS, THIRD - IN_TWO * _COLUMNS))
        columns = tile * _COLUMNS + shift + tl.arange(0, _COLUMNS)
        live = columns < tl.where(part == 0, SECOND, tl.where(part == 1, THIRD, OUTPUTS))
        up = down + PARTS * rank * INPUTS
        sums = tl.zeros([ROWS, _COLUMNS], tl.float32)
        for start in range(0, rank, _RANKS):
            ranks = start + tl.arange(0, _RANKS)
            low = tl.zeros([ROWS, _RANKS], tl.float32)
            for split in tl.static_range(SPLITS):
                sources = lows + (rows[:, None] * SPLITS + split) * LOWS + part * rank + ranks
                low += tl.load(sources, is_member[:, None] & (ranks < rank), 0.0)
            weights = tl.load(up + columns[:, None] * rank + ranks, live[:, None] & (ranks < rank), 0.0)
            sums = tl.dot(low.to(weights.dtype), tl.trans(weights), sums, input_precision="ieee")
        targets = out + rows[:, None] * OUTPUTS + columns
        written = is_member[:, None] & live
        tl.store(targets, sums + tl.load(targets, written).to(tl.float32), written)


def plan_adapt(op: ops.Adapt, shape: StepShape, workspace: Workspace) -> list[Launch]:
    batch = workspace.batch
    slots = op.slots
    rows = shape[op.rows]
    parts = len(op.widths)
    # Few rows would leave a handful of programs to read all the inputs, so those are split among more.
    splits = _SPLITS if rows <= _MAX_SPLIT_ROWS and not workspace.deterministic else 1
    lows_shape = max(len(op.x), _MAX_SPLIT_ROWS * _SPLITS), parts * slots.max_rank
    lows = workspace.scratch("lows", lows_shape, torch.float32)
    outputs = batch.output_tokens if op.rows is ops.Rows.OUTPUTS else None
    state = slots.values, slots.directory, batch.adapter_slots, batch.token_rows, outputs, op.site, rows
    sizes = {"ROOM": slots.values.stride(0), "SITES": slots.directory.shape[1], "INPUTS": op.x.shape[1]}
    sizes |= {"PARTS": parts, "LOWS": lows.shape[1], "SPLITS": splits}
    bounds = {"SECOND": op.widths[0], "THIRD": sum(op.widths[:2]), "OUTPUTS": sum(op.widths)}
    grid = (triton.cdiv(rows, ROWS.value), len(slots.values))
    depth = 32 if op.x.itemsize == 4 else 128
    ranks = triton.cdiv(lows.shape[1], _RANKS.value)
    tiles = sum(triton.cdiv(width, _COLUMNS.value) for width in op.widths)
    return [
        Launch(_shrink, (*grid, ranks * splits), (lows, op.x, *state), sizes | {"DEPTH": depth}),
        Launch(_expand, (*grid, tiles), (lows, op.out, *state), sizes | bounds, {"num_warps": 2 * op.x.itemsize}),
    ]

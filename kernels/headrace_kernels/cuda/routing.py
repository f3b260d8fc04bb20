"""Chooses each token's experts, and their routing weights."""

import triton
import triton.language as tl

from headrace_kernels import ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.launch import Launch, Workspace, await_inputs
from headrace_kernels.cuda.rowwise import sigmoid

_LOWEST = tl.constexpr(-1e30)
_SMALLEST_TOTAL_SHARE = tl.constexpr(ops.SMALLEST_TOTAL_SHARE)


@triton.jit
def _drop_weak_groups(
    merits: tl.tensor,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    BY_BEST: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    GROUP_SIZE: tl.constexpr = EXPERTS // GROUPS
    experts = tl.arange(0, WIDTH)
    groups = experts // GROUP_SIZE
    # Each expert holds the merit of its group.
    group_merits = tl.full([WIDTH], -float("inf"), tl.float32)
    for group in range(GROUPS):
        members = tl.where(groups == group, merits, -float("inf"))
        second = 0.0 if BY_BEST else tl.max(tl.where(experts == tl.argmax(members, 0), -float("inf"), members))
        group_merits = tl.where(groups == group, tl.max(members) + second, group_merits)
    kept = tl.full([WIDTH], -float("inf"), tl.float32)
    for _ in range(CHOSEN_GROUPS):
        is_best = groups == tl.argmax(group_merits, 0) // GROUP_SIZE
        kept = tl.where(is_best, merits, kept)
        group_merits = tl.where(is_best, -float("inf"), group_merits)
    return kept


@triton.jit
def _route(
    chosen: tl.tensor,
    shares: tl.tensor,
    load: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    expert_factors: tl.tensor,
    token_rows: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    BY_BEST: tl.constexpr,
    USES_SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    FACTOR: tl.constexpr,
    PADDING_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, WIDTH)
    exists = experts < EXPERTS
    values = tl.load(logits + token * EXPERTS + experts, exists, -float("inf"))
    if USES_SIGMOID:
        scores = sigmoid(values)
        total = 1.0
    else:
        scores = tl.exp(values - tl.max(tl.where(values > _LOWEST, values, _LOWEST)))
        total = tl.sum(scores)
    merits = values if bias is None else scores / total + tl.load(bias + experts, exists, 0.0)
    # A NaN is replaced, so that its token still chooses experts.
    merits = tl.where(exists, tl.where(merits > _LOWEST, merits, _LOWEST), -float("inf"))
    if CHOSEN_GROUPS < GROUPS:
        merits = _drop_weak_groups(merits, EXPERTS, GROUPS, CHOSEN_GROUPS, BY_BEST, WIDTH)
    order = tl.full([WIDTH], CHOICES, tl.int32)
    for choice in range(CHOICES):
        is_best = experts == tl.argmax(merits, 0)
        order = tl.where(is_best, choice, order)
        merits = tl.where(is_best, -float("inf"), merits)
    is_chosen = order < CHOICES
    if NORMALIZE:
        total = tl.sum(tl.where(is_chosen, scores, 0.0)) + _SMALLEST_TOTAL_SHARE
    if expert_factors is not None:
        scores *= tl.load(expert_factors + experts, exists, 0.0)
    tl.store(chosen + token * CHOICES + order, experts, is_chosen)
    tl.store(shares + token * CHOICES + order, scores / total * FACTOR, is_chosen)
    if tl.load(token_rows + token) != PADDING_ROW:
        tl.atomic_add(load + experts, 1, is_chosen, sem="relaxed")


def plan_route(op: ops.Route, shape: StepShape, workspace: Workspace) -> list[Launch]:
    batch = workspace.batch
    constants = {
        "EXPERTS": len(op.load),
        "CHOICES": op.chosen.shape[1],
        "GROUPS": op.num_groups,
        "CHOSEN_GROUPS": op.num_chosen_groups,
        "BY_BEST": op.ranks_groups_by_best,
        "USES_SIGMOID": op.uses_sigmoid,
        "NORMALIZE": op.normalize,
        "FACTOR": float(op.factor),
        "PADDING_ROW": batch.limits.rows - 1,
        "WIDTH": triton.next_power_of_2(len(op.load)),
    }
    tensors = op.chosen, op.shares, op.load, op.logits, op.bias, op.expert_factors, batch.token_rows
    return [Launch(_route, (shape.tokens,), tensors, constants, {"num_warps": 1})]

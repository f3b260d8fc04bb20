"""Chooses each token's experts, and their routing weights."""

import math

import numpy as np

from headrace_kernels import ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.calls import Argument, Call, record_call
from headrace_kernels.cpu.jit import helper
from headrace_kernels.cpu.pointers import Pointer, Record, atomic_add, floats, ints, row_address
from headrace_kernels.cpu.rowwise import TASK_ROWS

_LOWEST = -1e30
_SMALLEST_TOTAL_SHARE = ops.SMALLEST_TOTAL_SHARE


@helper
def _score(args: Record, logit: float, top: float) -> float:
    """For a softmax, the result is not yet divided by the sum over all experts."""
    return 1 / (1 + math.exp(-logit)) if args.uses_sigmoid else math.exp(logit - top)


@helper
def _take_best(merits: Pointer, count: int) -> int:
    """Returns the first index of the highest merit, and takes it out of the running."""
    best = 0
    for index in range(count):
        best = index if merits[index] > merits[best] else best
    merits[best] = -np.inf
    return best


@helper
def _drop_weak_groups(args: Record, merits: Pointer, group_merits: Pointer) -> None:
    size = args.experts // args.groups
    for group in range(args.groups):
        highest = second = np.float32(-np.inf)
        for expert in range(group * size, (group + 1) * size):
            second = max(second, min(highest, merits[expert]))
            highest = max(highest, merits[expert])
        group_merits[group] = highest if args.ranks_groups_by_best else highest + second
    for _ in range(args.chosen_groups):
        _take_best(group_merits, args.groups)
    for expert in range(args.experts):
        if group_merits[expert // size] > -np.inf:
            merits[expert] = -np.inf


def _route(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    merits = floats(scratch)
    for token in range(first, end):
        logits = floats(row_address(args.logits, token))
        chosen = ints(row_address(args.chosen, token))
        shares = floats(row_address(args.shares, token))
        top = _LOWEST
        for expert in range(args.experts):
            top = logits[expert] if logits[expert] > top else top
        total = 1.0
        if not args.uses_sigmoid:
            total = 0.0
            for expert in range(args.experts):
                total += _score(args, logits[expert], top)
        for expert in range(args.experts):
            merit = logits[expert]
            if args.bias:
                merit = np.float32(_score(args, logits[expert], top) / total) + floats(args.bias)[expert]
            # A NaN is replaced, so that its token still chooses experts.
            merits[expert] = merit if merit > _LOWEST else _LOWEST
        if args.chosen_groups < args.groups:
            _drop_weak_groups(args, merits, floats(scratch + 4 * args.experts))

        kept = 0.0
        for choice in range(args.choices):
            best = _take_best(merits, args.experts)
            chosen[choice] = best
            shares[choice] = _score(args, logits[best], top)
            kept += shares[choice]
            if ints(args.token_rows)[token] != args.padding_row:
                atomic_add(args.load + best * 8, 1)
        for choice in range(args.choices):
            shares[choice] /= kept + _SMALLEST_TOTAL_SHARE if args.normalize else total
            shares[choice] *= args.factor
            if args.expert_factors:
                shares[choice] *= floats(args.expert_factors)[chosen[choice]]


def record_route(op: ops.Route, batch: Batch) -> Call:
    arguments: dict[str, Argument] = {
        "logits": op.logits,
        "chosen": op.chosen,
        "shares": op.shares,
        "load": op.load,
        "experts": len(op.load),
        "choices": op.chosen.shape[1],
        "normalize": op.normalize,
        "uses_sigmoid": op.uses_sigmoid,
        "bias": op.bias,
        "groups": op.num_groups,
        "chosen_groups": op.num_chosen_groups,
        "ranks_groups_by_best": op.ranks_groups_by_best,
        "expert_factors": op.expert_factors,
        "factor": float(op.factor),
        "token_rows": batch.token_rows,
        "padding_row": batch.limits.rows - 1,
    }
    return record_call(_route, arguments, ops.Rows.TOKENS, TASK_ROWS, scratch_bytes=4 * (len(op.load) + op.num_groups))

"""Times the candidates of each product and attention on the GPU at hand, and keeps the fastest.

A candidate counts only if it runs there, and agrees with the first one, which the start-up check has verified.
"""

import dataclasses
import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
import triton

from headrace_kernels import BLOCK_TOKENS, ops
from headrace_kernels.batch import BatchLimits, StepShape
from headrace_kernels.cuda import attention_plans, linear
from headrace_kernels.cuda.batch import LONG_PROMPT_TOKENS, CudaBatch
from headrace_kernels.cuda.graphs import GraphRecorder
from headrace_kernels.cuda.launch import Action, Workspace, perform
from headrace_kernels.links import RowLinks

logger = logging.getLogger("headrace.kernels")

_REPEATS = 5
_TOLERANCE = 0.05
"""A candidate may differ from the first by this share of the largest result."""
_COMPARED_ROWS = 61
_MIN_GAIN = 0.02
"""A candidate must save this share of the time, so that noise does not displace the default."""
_CACHE_FILLS = 3
"""A trial reads this many times the size of the L2 cache, since a step finds none of its weights or keys there."""
_DECODE_ROWS = 64
_DECODE_CONTEXT = 1024
_MAX_PROMPT_TOKENS = 4096


def tune(calls: Sequence[ops.Op], workspace: Workspace) -> None:
    """Times whatever the calls need that has no choice yet."""
    num_known = len(workspace.choices.fastest)
    products = defaultdict[tuple[str, int], list[ops.Linear]](list)
    for call in calls:
        if isinstance(call, ops.Linear):
            products[linear.tuning_key(call, 1), min(len(call.x), len(call.out))].append(call)
        elif isinstance(call, ops.Attention):
            _tune_attention(call, workspace)
    for (_, max_rows), alike in products.items():
        for rows in dict.fromkeys(min(height, max_rows) for height in linear.TUNED_ROWS):
            _tune_product(alike, rows, workspace)
    if len(workspace.choices.fastest) > num_known:
        workspace.choices.save()


def _tune_product(alike: Sequence[ops.Linear], rows: int, shared: Workspace) -> None:
    """The products of several layers run in turn, as they do in a step."""
    first = alike[0]
    key = linear.tuning_key(first, rows)
    candidates = linear.product_candidates(first, rows, shared)
    if len(candidates) == 1 or key in shared.choices.fastest:
        return
    workspace = Workspace(shared.batch, shared.choices)  # Its scratch memory is freed after the trial.
    x = _random_like(first.x[:rows])
    out = torch.zeros_like(first.out[:rows])
    num_layers = 1 + _CACHE_FILLS * workspace.gpu.cache_bytes // first.weight.data.nbytes
    layers = [dataclasses.replace(op, x=x, out=out) for op in alike[:num_layers]]
    rounded, rounding = linear.plan_rounding(first.weight, x, rows, workspace)
    perform(workspace.finish(rounding))
    trials = {
        name: [action for op in layers for action in plan(op, rows, workspace, rounded)]
        for name, plan in candidates.items()
    }
    _choose(key, trials, out, workspace)


def _tune_attention(op: ops.Attention, shared: Workspace) -> None:
    limits = shared.batch.limits
    fastest = shared.choices.fastest
    decode_key, prefill_key, long_key = (
        attention_plans.tuning_key(kind, op, shared) for kind in ("decode", "prefill", "long prompt")
    )
    prompt_tokens = min(limits.tokens, limits.length, _MAX_PROMPT_TOKENS)

    tiles = attention_plans.decode_tiles(op, shared)
    if len(tiles) > 1 and decode_key not in fastest:
        context = min(limits.length, _DECODE_CONTEXT)
        trial, shape, workspace = _attention_trial(op, shared, min(limits.rows, _DECODE_ROWS), context, 1)
        trials = {name: attention_plans.plan_decodes(trial, shape, workspace, tile) for name, tile in tiles.items()}
        _choose(decode_key, trials, trial.out, workspace)

    tiles = attention_plans.prefill_tiles(op, shared)
    if len(tiles) > 1 and prefill_key not in fastest:
        trial, shape, workspace = _attention_trial(op, shared, 1, prompt_tokens, prompt_tokens)
        trials = {name: attention_plans.plan_prefills(trial, shape, workspace, tile) for name, tile in tiles.items()}
        _choose(prefill_key, trials, trial.out, workspace)

    if prompt_tokens >= LONG_PROMPT_TOKENS and attention_plans.can_use_flash(op, shared) and long_key not in fastest:
        trial, shape, workspace = _attention_trial(op, shared, 1, prompt_tokens, prompt_tokens)
        tile = shared.choices.pick(prefill_key, tiles)
        trials = {
            "paged": attention_plans.plan_prefills(trial, shape, workspace, tile),
            "flash": attention_plans.plan_prefills(trial, shape, workspace, tile, workspace.batch.long_prompt),
        }
        _choose(long_key, trials, trial.out, workspace)


def _attention_trial(
    op: ops.Attention, shared: Workspace, num_rows: int, context: int, new_tokens: int
) -> tuple[ops.Attention, StepShape, Workspace]:
    """Sets up a step of so many sequences, with a batch and a pool of its own, since the real pool may be in use."""
    kv = op.kv
    real = shared.batch
    limits = BatchLimits(num_rows, num_rows * new_tokens, context)
    batch = CudaBatch(limits, real.device, real.span_tokens, kv.group, kv.num_kv_heads, real.gpu, deterministic=False)
    blocks_per_row = math.ceil(context / BLOCK_TOKENS)
    num_blocks = min(num_rows * blocks_per_row, 1 + _CACHE_FILLS * real.gpu.cache_bytes // kv.blocks[0].nbytes)
    pool = kv.blocks.new_empty(num_blocks, *kv.blocks.shape[1:])
    # These bytes are small numbers, whether they are read as int8, as FP8 or as float32 scales.
    pool = pool.random_(56, 60, generator=_generator(pool)) if kv.is_scaled else _random_like(pool)
    slots = range(num_rows * blocks_per_row)
    batch.assign_blocks([(0, *divmod(slot, blocks_per_row), slot % num_blocks) for slot in slots])
    for row in range(num_rows):
        batch.link(row, RowLinks(length=context))
    counts = np.full(num_rows, new_tokens, np.int32)
    shape = batch.describe_step(np.arange(num_rows, dtype=np.int32), context - counts, counts, counts > 0)
    trial = dataclasses.replace(
        op,
        qkv=_random_like(op.qkv.new_empty(limits.tokens, op.qkv.shape[1])),
        out=op.out.new_empty(limits.tokens, op.out.shape[1]),
        kv=dataclasses.replace(kv, blocks=pool, block_table=batch.block_tables[0]),
    )
    return trial, shape, Workspace(batch, shared.choices)


def _choose(key: str, trials: Mapping[str, Sequence[Action]], out: torch.Tensor, workspace: Workspace) -> None:
    expected: torch.Tensor | None = None
    least_seconds = math.inf
    for name, planned in trials.items():
        actions = workspace.finish(planned)
        out.zero_()
        try:
            perform(actions)
        except (RuntimeError, ValueError, triton.TritonError) as error:
            if expected is None:
                raise
            logger.info("%s: %s cannot run here (%s)", key, name, error)
            continue
        result = out[:: max(len(out) // _COMPARED_ROWS, 1)].to(torch.float32, copy=True)
        expected = result if expected is None else expected
        if result is not expected and not (result - expected).abs().max() <= _TOLERANCE * expected.abs().max():
            logger.warning("%s: %s disagrees with the default, and is left out", key, name)
            continue
        seconds = _least_seconds(GraphRecorder(out.device).record(actions))
        logger.debug("%s: %s takes %.1f µs", key, name, seconds * 1e6)
        if seconds < least_seconds * (1 - _MIN_GAIN):
            least_seconds = seconds
            workspace.choices.fastest[key] = name


def _least_seconds(replay: Callable[[], None]) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPEATS + 1)]
    replay()  # The first replay uploads the graph.
    marks[0].record()
    for mark in marks[1:]:
        replay()
        mark.record()
    marks[-1].synchronize()
    return min(float(start.elapsed_time(end)) for start, end in itertools.pairwise(marks)) / 1000


def _generator(tensor: torch.Tensor) -> torch.Generator:
    """A trainer in the same process must keep the state of torch's own generator."""
    return torch.Generator(tensor.device).manual_seed(0)


def _random_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor).normal_(generator=_generator(tensor))

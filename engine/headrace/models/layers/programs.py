"""Builds the variants of a forward pass, so that a step pays only for what its adapters need.

A pass is recorded with all calls for adapters. Each variant gives the same bits for the rows that it can serve.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from headrace_kernels import ops
from headrace_kernels.batch import Batch, StepShape
from headrace_kernels.interface import Kernels, Program

WITHOUT_ADAPTERS, WITH_LORA, WITH_EXTRAS = VARIANTS = range(3)


def program_variant(has_adapters: bool, slots: ops.AdapterSlots | None) -> int:
    if not has_adapters:
        return WITHOUT_ADAPTERS
    return WITH_EXTRAS if slots and slots.extras and slots.extras.used_slots else WITH_LORA


def build_programs(kernels: Kernels, calls: Sequence[ops.Op], batch: Batch) -> list[Program]:
    with_lora = [
        replace(call, saved=None) if isinstance(call, ops.Embed) else call
        for call in calls
        if not isinstance(call, ops.Rescale | ops.SavedHead)
    ]
    without_adapters = [call for call in with_lora if not isinstance(call, ops.Adapt | ops.AdaptHeads)]
    programs = [kernels.build(without_adapters, batch)]
    if len(without_adapters) < len(with_lora):
        programs.append(kernels.build(with_lora, batch))
        programs.append(_LazyProgram(lambda: kernels.build(list(_with_dora(kernels, calls)), batch)))
    return programs


def _with_dora(kernels: Kernels, calls: Sequence[ops.Op]) -> Iterator[ops.Op]:
    """Puts DoRA's factors between each site's product and its low-rank term, whose matrices already hold them."""
    buffers = functools.cache(functools.partial(kernels.buffer, dtype=torch.float32))
    for call, following in itertools.pairwise([*calls, None]):
        assert call is not None
        if not (isinstance(call, ops.Linear) and isinstance(following, ops.Adapt) and following.slots.extras):
            yield call
            continue
        start = following.slots.extras.site_starts[following.site]
        gains = following.slots.extras.gains[:, None, start : start + call.weight.outputs]
        # A product that is added to the residual must first be seen alone.
        product = buffers(len(call.out), call.weight.outputs) if call.accumulate else call.out
        yield replace(call, out=product, accumulate=False)
        yield ops.Rescale(product[:, None], call.out[:, None], gains, call.bias, call.accumulate, call.rows)


class _LazyProgram(Program):
    """A program that is built when it is first used, since most engines never need it."""

    def __init__(self, build: Callable[[], Program]) -> None:
        self._build = functools.cache(build)

    def run(self, shape: StepShape) -> None:
        self._build().run(shape)

    def tune(self) -> None:
        self._build().tune()

    def capture(self, shape: StepShape) -> None:
        self._build().capture(shape)

"""A batch that also schedules attention: the host lists each step's work, so that launches need not depend on it.

A step's spans go into two work lists. Decodes and other short spans take a low tile, and the rest a high one. Each
list runs from the longest context to the shortest, so that no long program starts last. A context that would outlast
the others is split among several programs.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from headrace_kernels.batch import Batch, BatchLimits, StepShape
from headrace_kernels.cuda.gpu import Gpu
from headrace_kernels.tables import Tables

SMALLEST_TILE = 16
"""The fewest rows or columns that `tl.dot` accepts."""

WORK_FIELDS = ("first_token", "num_tokens", "row", "first_position", "split", "num_splits")
"""The columns of an item of work. An item is a span, or one split of its context, for all KV heads."""

_DECODE_PROGRAMS_PER_PROCESSOR = 2
_PREFILL_PROGRAMS_PER_PROCESSOR = 1
_MIN_DECODE_SPLIT = 64
_MIN_PREFILL_SPLIT = 512
_MAX_SPLITS = 32

LONG_PROMPT_TOKENS = 2048
"""From this length on, a GPU computes a prompt for much longer than the host needs to launch it without a graph."""


class LongPrompt(NamedTuple):
    """The tokens of a step that are the first of their sequence, if there are at least `LONG_PROMPT_TOKENS`."""

    row: int
    first_token: int
    num_tokens: int


class WorkList:
    """The items of one attention launch, after a first row that holds their number."""

    def __init__(self, tables: Tables, name: str, max_split_items: int, min_split_keys: int) -> None:
        self.items = tables[name]
        self.max_split_items = max_split_items
        """Splitting aims at this many items, and the items of split spans never exceed it."""
        self._tables = tables
        self._name = name
        self._min_split_keys = min_split_keys

    def write(self, spans: NDArray[np.int32], contexts: NDArray[np.int32]) -> None:
        """Lists a step's work. `spans` has a column for each span, with the first four of `WORK_FIELDS`."""
        order = (-contexts).argsort()
        keys_per_item = max(-(-int(contexts.sum()) // self.max_split_items), self._min_split_keys)
        splits: NDArray[np.integer] | int = 0
        num_splits: NDArray[np.integer] | int = 1
        if len(order) and contexts[order[0]] >= 2 * keys_per_item:
            counts = np.minimum(np.maximum(contexts[order] // keys_per_item, 1), _MAX_SPLITS)
            order = order.repeat(counts)
            splits = np.arange(len(order)) - (counts.cumsum() - counts).repeat(counts)
            num_splits = counts.repeat(counts)

        items = np.empty((1 + len(order), len(WORK_FIELDS)), np.int32)
        items[0] = len(order)
        items[1:, :4] = spans.take(order, axis=1).T
        items[1:, 4] = splits
        items[1:, 5] = num_splits
        self._tables.write(self._name, 0, items)


class CudaBatch(Batch):
    def __init__(
        self,
        limits: BatchLimits,
        device: torch.device,
        span_tokens: int,
        group: int,
        num_kv_heads: int,
        gpu: Gpu,
        deterministic: bool,
    ) -> None:
        def split_items(programs_per_processor: int) -> int:
            return 1 if deterministic else max(gpu.processors * programs_per_processor // num_kv_heads, 1)

        decode_items = split_items(_DECODE_PROGRAMS_PER_PROCESSOR)
        prefill_items = split_items(_PREFILL_PROGRAMS_PER_PROCESSOR)
        list_shape = 1 + limits.tokens + max(decode_items, prefill_items), len(WORK_FIELDS)
        super().__init__(limits, device, span_tokens, {"decodes": list_shape, "prefills": list_shape})
        self.decodes = WorkList(self.tables, "decodes", decode_items, _MIN_DECODE_SPLIT)
        self.prefills = WorkList(self.tables, "prefills", prefill_items, _MIN_PREFILL_SPLIT)
        self.gpu = gpu
        self.deterministic = deterministic
        # A deterministic batch has one list and splits nothing, so that one compiled kernel treats all tokens alike.
        self.decode_tokens = 0 if deterministic else max(SMALLEST_TILE, triton.next_power_of_2(group)) // group
        """The most tokens of a span that is listed with the decodes."""
        self.long_prompt: LongPrompt | None = None
        """The longest such prompt of the step, if it has any."""

    def is_decode_only(self, shape: StepShape) -> bool:
        """Whether a step of this shape leaves the list of prefills unread."""
        return shape.tokens == shape.spans and not self.deterministic

    def _write_step(self, step: NDArray[np.int32], shape: StepShape, num_spans: int) -> None:
        first_tokens = step[2, :num_spans]
        spans = np.empty((4, num_spans), np.int32)
        spans[0] = first_tokens
        spans[1] = step[2, 1 : num_spans + 1] - first_tokens
        spans[2:] = step[:2].take(first_tokens, axis=1)
        contexts = np.maximum(spans[3] + spans[1], self._host_lengths.take(spans[2]))
        if self.is_decode_only(shape):
            self.decodes.write(spans, contexts)
        else:
            is_decode = spans[1] <= self.decode_tokens
            for work_list, is_member in ((self.decodes, is_decode), (self.prefills, ~is_decode)):
                work_list.write(spans.compress(is_member, axis=1), contexts[is_member])
        self.long_prompt = _find_long_prompt(spans) if num_spans and shape.tokens >= LONG_PROMPT_TOKENS else None
        super()._write_step(step, shape, num_spans)


def _find_long_prompt(spans: NDArray[np.int32]) -> LongPrompt | None:
    first_tokens, num_tokens, rows, first_positions = spans
    tokens_by_row = np.bincount(rows, num_tokens)
    lengths = np.where(first_positions == 0, tokens_by_row[rows], 0)
    span = lengths.argmax()
    if lengths[span] < LONG_PROMPT_TOKENS:
        return None
    return LongPrompt(int(rows[span]), int(first_tokens[span]), int(lengths[span]))

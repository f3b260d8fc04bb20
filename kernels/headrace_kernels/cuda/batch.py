"""A batch that also schedules attention: the host lists each step's work, so that launches need not depend on it.

A step's spans go into two work lists. Decodes and other short spans take a low tile, and the rest a high one. Each
list runs from the longest context to the shortest, so that no long program starts last. A context that would outlast
the others is split among several programs.
"""

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from headrace_kernels.batch import Batch, BatchLimits, StepShape
from headrace_kernels.cuda.gpu import Gpu

SMALLEST_TILE = 16
"""The fewest rows or columns that `tl.dot` accepts."""

WORK_FIELDS = ("first_token", "num_tokens", "row", "first_position", "split", "num_splits")
"""The columns of an item of work. An item is a span, or one split of its context, for all KV heads."""

_DECODE_PROGRAMS_PER_PROCESSOR = 2
_PREFILL_PROGRAMS_PER_PROCESSOR = 1
_MIN_DECODE_SPLIT = 64
_MIN_PREFILL_SPLIT = 512
_MAX_SPLITS = 32


class WorkList:
    """The items of one attention launch, after a first row that holds their number."""

    def __init__(self, device: torch.device, max_spans: int, max_split_items: int, min_split_keys: int) -> None:
        self.max_split_items = max_split_items
        """Splitting aims at this many items, and the items of split spans never exceed it."""
        self._min_split_keys = min_split_keys
        self.items = torch.zeros(1 + max_spans + max_split_items, len(WORK_FIELDS), dtype=torch.int32, device=device)

    def write(self, spans: NDArray[np.int32], contexts: NDArray[np.int32]) -> None:
        """Lists a step's work. `spans` has a row for each span, with the first four of `WORK_FIELDS`."""
        order = np.argsort(-contexts)
        keys_per_item = max(-(-int(contexts.sum()) // self.max_split_items), self._min_split_keys)
        num_splits = np.clip(contexts[order] // keys_per_item, 1, _MAX_SPLITS)
        count = int(num_splits.sum())

        items = np.empty((1 + count, len(WORK_FIELDS)), np.int32)
        items[0] = count
        items[1:, :4] = spans[np.repeat(order, num_splits)]
        items[1:, 4] = np.arange(count) - np.repeat(np.cumsum(num_splits) - num_splits, num_splits)
        items[1:, 5] = np.repeat(num_splits, num_splits)
        # This must stay a plain copy from the host. Attention reads the count without waiting for earlier kernels.
        staged = torch.from_numpy(items)
        self.items[: 1 + count].copy_(staged.pin_memory() if self.items.is_cuda else staged, non_blocking=True)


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
        super().__init__(limits, device, span_tokens)
        self.gpu = gpu
        self.deterministic = deterministic
        # A deterministic batch has one list and splits nothing, so that one compiled kernel treats all tokens alike.
        self.decode_tokens = 0 if deterministic else max(SMALLEST_TILE, triton.next_power_of_2(group)) // group
        """The most tokens of a span that is listed with the decodes."""

        def work_list(programs_per_processor: int, min_split_keys: int) -> WorkList:
            max_split_items = 1 if deterministic else max(gpu.processors * programs_per_processor // num_kv_heads, 1)
            return WorkList(device, limits.tokens, max_split_items, min_split_keys)

        self.decodes = work_list(_DECODE_PROGRAMS_PER_PROCESSOR, _MIN_DECODE_SPLIT)
        self.prefills = work_list(_PREFILL_PROGRAMS_PER_PROCESSOR, _MIN_PREFILL_SPLIT)

    def is_decode_only(self, shape: StepShape) -> bool:
        """Whether a step of this shape leaves the list of prefills unread."""
        return shape.tokens == shape.spans and not self.deterministic

    def _write_step(self, step: NDArray[np.int32], shape: StepShape, num_spans: int) -> None:
        super()._write_step(step, shape, num_spans)
        first_tokens = step[2, :num_spans]
        num_tokens = step[2, 1 : num_spans + 1] - first_tokens
        rows = step[0, first_tokens]
        first_positions = step[1, first_tokens]
        spans = np.stack([first_tokens, num_tokens, rows, first_positions], axis=1)
        contexts = np.maximum(first_positions + num_tokens, self._host_lengths[rows])
        if self.is_decode_only(shape):
            self.decodes.write(spans, contexts)
        else:
            is_decode = num_tokens <= self.decode_tokens
            self.decodes.write(spans[is_decode], contexts[is_decode])
            self.prefills.write(spans[~is_decode], contexts[~is_decode])

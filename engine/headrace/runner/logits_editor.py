"""Applies a step's edits to its logits, between the forward pass and the sampler."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from headrace.base.errors import first_line
from headrace.runner.custom_processors import CustomProcessor
from headrace.scheduling.step import (
    Ban,
    BanUnlessLikeliest,
    Bias,
    LogitsEdit,
    Mask,
    Process,
    Redirect,
    TextOrTimestamp,
    bitmask_bytes,
)
from headrace_kernels import ops
from headrace_kernels.batch import Batch, StepShape
from headrace_kernels.interface import Kernels

logger = logging.getLogger(__name__)


class LogitsEditor:
    def __init__(
        self, kernels: Kernels, batch: Batch, logits: torch.Tensor, processors: Mapping[str, CustomProcessor]
    ) -> None:
        self._batch = batch
        self._logits = logits
        self._processors = processors
        # torch's threads would compete with those of the CPU kernels.
        self._numpy_logits = logits.numpy() if kernels.has_own_threads else None
        num_words = 1 + bitmask_bytes(logits.shape[1]) // 4
        self._bitmask = torch.empty(len(logits), num_words, dtype=torch.int32, device=logits.device)
        self._mask_program = kernels.build([ops.Mask(logits, self._bitmask)], batch)

    def apply(self, edits: Sequence[tuple[int, LogitsEdit]]) -> dict[int, str]:
        """Returns the errors of custom processors, by output. Those run first, so that none can undo a ban."""
        calls = [(output, edit) for output, edit in edits if isinstance(edit, Process)]
        errors = self._run_processors(calls) if calls else {}
        bans: list[tuple[int, Sequence[int]]] = []
        masks: dict[int, bytes | bytearray] = {}
        timestamps: dict[int, TextOrTimestamp] = {}
        for output, edit in edits:
            # All masks wait for one kernel call, unless an edit must see the row as an earlier mask leaves it.
            if output in masks and isinstance(edit, BanUnlessLikeliest | Redirect):
                self._mask({output: masks.pop(output)})
            match edit:
                case Ban(token_ids):
                    bans.append((output, token_ids))
                case Bias(token_ids, values):
                    self._add_bias(output, token_ids, values)
                case Mask(allowed):
                    masks[output] = _allowed_by_both(masks[output], allowed) if output in masks else allowed
                case BanUnlessLikeliest(token_id):
                    row = self._logits[output]
                    row[token_id].masked_fill_(row[token_id] < row.max(), -np.inf)
                case Redirect(sources, target):
                    row = self._logits[output]
                    row[target] = row[self._batch.upload(np.array([*sources, target]), np.int64)].max()
                    bans.append((output, sources))
                case TextOrTimestamp():
                    timestamps[output] = edit
        if masks:
            self._mask(masks)
        if bans:
            self._ban(bans)
        if timestamps and self._numpy_logits is not None:
            for output, edit in timestamps.items():
                _choose_on_host(self._numpy_logits[output], edit)
        elif timestamps:
            self._choose_on_device(timestamps)
        return errors

    def _add_bias(self, output: int, token_ids: np.ndarray, values: np.ndarray) -> None:
        # A bias that names every id has them in order.
        is_whole_row = len(token_ids) == self._logits.shape[1]
        if is_whole_row and self._numpy_logits is not None:
            self._numpy_logits[output] += values
        elif is_whole_row:
            self._logits[output] += self._batch.upload(values, np.float32)
        elif self._numpy_logits is not None:
            self._numpy_logits[output, token_ids] += values
        else:
            self._logits[output].index_add_(0, self._batch.upload(token_ids), self._batch.upload(values, np.float32))

    def _mask(self, masks: Mapping[int, bytes | bytearray]) -> None:
        """Uploads the masks as one packed bitmask, and applies them."""
        count = len(masks)
        on_gpu = self._bitmask.is_cuda
        staged = self._bitmask[:count]
        if on_gpu:
            staged = torch.empty(staged.shape, dtype=torch.int32, pin_memory=True)
        rows = staged.numpy()
        rows[:, 0] = list(masks)
        for row, allowed in zip(rows, masks.values(), strict=True):
            row[1:] = np.frombuffer(allowed, np.int32)
        if on_gpu:
            self._bitmask[:count].copy_(staged, non_blocking=True)
        self._mask_program.run(StepShape(count, count, count))

    def _ban(self, bans: list[tuple[int, Sequence[int]]]) -> None:
        """Ids past the vocabulary are left out, since a tokenizer may know more ids than its model."""
        vocab_size = self._logits.shape[1]
        if self._numpy_logits is not None:
            for output, banned in bans:
                banned_ids = np.asarray(banned, np.int64)
                self._numpy_logits[output][banned_ids[banned_ids < vocab_size]] = -np.inf
            return
        outputs, token_ids = zip(*bans, strict=True)
        counts = [len(banned) for banned in token_ids]
        indices = np.stack([np.repeat(outputs, counts), np.concatenate(token_ids)])
        indices = indices[:, indices[1] < vocab_size]
        self._logits[tuple(self._batch.upload(indices, np.int64))] = self._batch.upload(-np.inf, np.float32)

    def _choose_on_device(self, edits: Mapping[int, TextOrTimestamp]) -> None:
        outputs = self._batch.upload(list(edits), np.int64)
        ranges = [(one.text.start, one.text.stop, one.timestamps.start, one.timestamps.stop) for one in edits.values()]
        bounds = self._batch.upload(ranges)
        ids = torch.arange(self._logits.shape[1], device=self._logits.device)
        logits = self._logits[outputs]
        text = logits.masked_fill((ids < bounds[:, 0:1]) | (ids >= bounds[:, 1:2]), -np.inf)
        timestamps = logits.masked_fill((ids < bounds[:, 2:3]) | (ids >= bounds[:, 3:4]), -np.inf)
        needs_timestamp = timestamps.logsumexp(1, keepdim=True) > text.amax(1, keepdim=True)
        self._logits[outputs] = torch.maximum(timestamps, text.masked_fill(needs_timestamp, -np.inf))

    def _run_processors(self, calls: list[tuple[int, Process]]) -> dict[int, str]:
        # A request's processors run in its own order, one in each turn. The outputs that have the same batched
        # processor in the same turn share a call.
        turns: dict[int, int] = defaultdict(int)
        groups: dict[tuple[int, str, int], list[tuple[int, list[int]]]] = defaultdict(list)
        for output, call in calls:
            batch_key = -1 if self._processors[call.name].batched else output
            groups[turns[output], call.name, batch_key].append((output, call.token_ids))
            turns[output] += 1
        errors: dict[int, str] = {}
        for (_, name, _), members in sorted(groups.items()):
            outputs, histories = zip(*members, strict=True)
            try:
                self._processors[name](list(histories), [self._logits[output] for output in outputs])
            except Exception as error:  # The operator's code runs on the client's tokens, and may raise anything.
                logger.exception("the logits processor %r failed", name)
                errors |= dict.fromkeys(outputs, f"the logits processor {name!r} failed: {first_line(error)}")
        return errors


def _choose_on_host(logits: np.ndarray, edit: TextOrTimestamp) -> None:
    text = slice(edit.text.start, edit.text.stop)
    timestamps = slice(edit.timestamps.start, edit.timestamps.stop)
    text_logits = logits[text].copy()
    timestamp_logits = logits[timestamps].copy()
    logits[:] = -np.inf
    logits[timestamps] = timestamp_logits
    if not np.logaddexp.reduce(timestamp_logits, initial=-np.inf) > text_logits.max(initial=-np.inf):
        logits[text] = text_logits


def _allowed_by_both(first: bytes | bytearray, second: bytes | bytearray) -> bytes:
    return (np.frombuffer(first, np.uint8) & np.frombuffer(second, np.uint8)).tobytes()

"""Executes steps on a device. With its editor and its mover, the only part of the step loop that touches tensors."""

import bisect
import contextlib
from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.core.editing import Editor
from headrace.core.mover import Mover
from headrace.core.processors import Processor
from headrace.core.protocol import Sampling
from headrace.models.attention import AttentionPlan
from headrace.models.decoder import Decoder
from headrace.scheduling.step import Outcome, RowSettings, Step
from headrace_kernels import BLOCK_TOKENS, ops
from headrace_kernels.batch import BatchLimits, StepShape
from headrace_kernels.interface import Kernels
from headrace_kernels.sampling import SETTINGS, seed_keys

_SAME_NAMES = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"


def decode_buckets(largest: int) -> list[int]:
    """The batch sizes that decode steps are padded to."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 1025, 64)]
    return [size for size in sizes if size < largest] + [min(largest, sizes[-1])]


class Runner:
    """Owns one more row and one more block than the scheduler knows of. Padding and warm-up steps use those."""

    def __init__(
        self,
        kernels: Kernels,
        decoder: Decoder,
        limits: BatchLimits,
        num_blocks: int,
        processors: Mapping[str, Processor],
        attention: AttentionPlan,
        has_tiers: bool,
    ) -> None:
        self._kernels, self._on_gpu = kernels, kernels.device.type == "cuda"
        self._batch = kernels.batch(limits, decoder.spec.query_heads // decoder.spec.kv_heads)
        self._spare_row, self._spare_block = limits.rows - 1, num_blocks
        self._pool = kernels.kv_pool(num_blocks + 1, attention.block)
        self._mover = Mover(self._pool, self._batch, kernels.has_own_threads, has_tiers)
        calls, self._logits, self._hidden = decoder.record(self._batch, self._pool, attention)
        self._forward = kernels.build(calls, self._batch)
        self._editor = Editor(self._batch, self._logits, processors, kernels.has_own_threads)
        self._sampler = kernels.build([ops.Sample(self._logits)], self._batch)
        self._buckets = decode_buckets(min(self._spare_row, limits.tokens)) if kernels.replays_shapes else []

    def warm_up(self) -> None:
        """Runs every kind of step through the real path, so that no request waits for a compiler."""
        limits = self._batch.limits
        step = Step([RowSettings(self._spare_row, Sampling(), 1)])
        step.new_blocks = [(group, self._spare_row, 0, self._spare_block) for group in range(limits.layer_groups)]
        step.add(self._spare_row, 0, min(BLOCK_TOKENS, limits.tokens, limits.length), outputs=1, samples=True)
        self.launch(step)()
        # Largest first, so that smaller graphs fit in the memory that it reserved.
        for size in reversed(self._buckets):
            self._forward.capture(self._batch.describe_decodes([self._spare_row] * size, [0] * size))

    def launch(self, step: Step) -> Callable[[], Outcome]:
        with torch.cuda.device(self._batch.device) if self._on_gpu else contextlib.nullcontext():
            self._move_blocks(step)
            if not step.rows:
                if step.transfers.writes and self._on_gpu:
                    torch.cuda.current_stream().synchronize()  # no later event would keep their pages alive
                return lambda: Outcome([])
            self._update_rows(step)
            num_outputs = sum(step.outputs)
            shape = self._describe(step)
            self._forward.run(shape)
            raw, hidden = self._read(self._logits, step.raw), self._read(self._hidden, step.hidden)
            errors = self._editor.apply(step.edits) if step.edits else {}
            if num_outputs:
                self._sampler.run(StepShape(shape.tokens, shape.spans, num_outputs))
            processed = self._read(self._logits, step.processed)
            # Copies, since the next step overwrites the buffers. The caller waits for these alone.
            sampled = self._batch.read_sampled(num_outputs)
            copied = torch.cuda.current_stream().record_event() if self._on_gpu else None

        def outcome() -> Outcome:
            if copied is not None:
                copied.synchronize()
            return Outcome(sampled.tolist(), raw, processed, hidden, errors)

        return outcome

    def close(self) -> None:
        """Frees the weights and the pool."""
        self._kernels.close()
        del self._forward, self._editor, self._sampler, self._logits, self._hidden, self._mover, self._pool, self._batch
        torch.cuda.empty_cache()

    def _move_blocks(self, step: Step) -> None:
        """In this order, since a block that is read or copied may already have its next owner."""
        if step.transfers.reads:
            self._mover.read(step.transfers.reads)
        if step.block_copies:
            self._mover.copy(*map(list, zip(*step.block_copies, strict=True)))
        if step.transfers.writes:
            self._mover.write(step.transfers.writes)

    def _update_rows(self, step: Step) -> None:
        for settings in step.settings:
            self._batch.write_settings(settings.row, _packed(settings))
        for write in step.token_writes:
            self._batch.write_tokens(*write)
        if step.new_blocks:
            self._batch.assign_blocks(step.new_blocks)

    def _read(self, buffer: torch.Tensor, outputs: list[int]) -> dict[int, np.ndarray]:
        """On a GPU, the arrays are filled once the step has ended."""
        if not outputs:
            return {}
        if not self._kernels.has_own_threads:
            rows = buffer[self._batch.upload(outputs, np.int64)].float().to("cpu", non_blocking=True).numpy()
        else:
            rows = buffer.numpy()[outputs]
        return dict(zip(outputs, rows, strict=True))

    def _describe(self, step: Step) -> StepShape:
        count = len(step.rows)
        if sum(step.counts) == sum(step.samples) == count:
            bucket = bisect.bisect_left(self._buckets, count)
            padding = self._buckets[bucket] - count if bucket < len(self._buckets) else 0
            return self._batch.describe_decodes(step.rows + [self._spare_row] * padding, step.starts + [0] * padding)
        rows, starts, counts, outputs = np.array([step.rows, step.starts, step.counts, step.outputs], np.int32)
        return self._batch.describe_step(rows, starts, counts, np.array(step.samples), outputs, step.skips)


def _packed(row: RowSettings) -> NDArray[np.void]:
    settings = np.zeros((), SETTINGS)
    for name in _SAME_NAMES:
        settings[name] = getattr(row.sampling, name)
    settings["counted_from"] = 0 if row.sampling.penalize_prompt else row.prompt_length
    settings["key_low"], settings["key_high"] = seed_keys(row.sampling.seed + row.sequence_index)
    return settings

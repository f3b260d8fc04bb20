"""Executes steps on a device. The only part of the step loop that touches tensors."""

import bisect
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.core.protocol import Sampling
from headrace.models.decoder import Decoder
from headrace.scheduling.step import RowStart, Step
from headrace_kernels import BLOCK_TOKENS, ops
from headrace_kernels.batch import BatchLimits, StepShape
from headrace_kernels.interface import Kernels
from headrace_kernels.sampling import SETTINGS, seed_keys


def decode_buckets(largest: int) -> list[int]:
    """The batch sizes that decode steps are padded to."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 1025, 64)]
    return [size for size in sizes if size < largest] + [min(largest, sizes[-1])]


class Runner:
    """Owns one more row and one more block than the scheduler knows of. Padding and warm-up steps use those."""

    def __init__(self, kernels: Kernels, decoder: Decoder, limits: BatchLimits, num_blocks: int) -> None:
        self._kernels = kernels
        self._batch = kernels.batch(limits, decoder.spec.query_heads // decoder.spec.kv_heads)
        self._spare_row, self._spare_block = limits.rows - 1, num_blocks
        calls, self._logits = decoder.record(self._batch, kernels.kv_pool(num_blocks + 1, decoder.kv_block_shape))
        self._forward = kernels.build(calls, self._batch)
        self._sampler = kernels.build([ops.Sample(self._logits)], self._batch)
        self._buckets = decode_buckets(min(self._spare_row, limits.tokens)) if kernels.replays_shapes else []

    def warm_up(self) -> None:
        """Runs every kind of step through the real path, so that no request waits for a compiler."""
        step = Step([RowStart(self._spare_row, [0], 1, Sampling())], [(0, self._spare_row, 0, self._spare_block)])
        limits = self._batch.limits
        step.add(self._spare_row, 0, min(BLOCK_TOKENS, limits.tokens, limits.length), samples=True)
        self.launch(step)()
        # Largest first, so that smaller graphs fit in the memory that it reserved.
        for size in reversed(self._buckets):
            self._forward.capture(self._describe(Step(), size))

    def launch(self, step: Step) -> Callable[[], list[int]]:
        with torch.cuda.device(self._batch.device.index if self._batch.device.type == "cuda" else -1):
            for start in step.row_starts:
                self._batch.start_row(start.row, start.token_ids, _settings(start))
            if step.new_blocks:
                self._batch.assign_blocks(step.new_blocks)
            num_outputs = sum(step.samples)
            shape = self._describe(step, self._padding(step, num_outputs))
            self._forward.run(shape)
            if step.banned:
                self._ban(step)
            if num_outputs:
                self._sampler.run(shape._replace(outputs=num_outputs))
            return _fetch(self._batch.sampled[:num_outputs])

    def close(self) -> None:
        """Frees the weights and the pool."""
        self._kernels.close()
        del self._forward, self._sampler, self._logits, self._batch
        torch.cuda.empty_cache()

    def _ban(self, step: Step) -> None:
        outputs, token_ids = zip(*step.banned, strict=True)
        places = np.stack([np.repeat(outputs, list(map(len, token_ids))), np.concatenate(token_ids)])
        places = places[:, places[1] < self._logits.shape[1]]  # a tokenizer may know more ids than its model
        self._logits[tuple(self._batch.upload(places, np.int64))] = self._batch.upload(-np.inf, np.float32)

    def _padding(self, step: Step, num_outputs: int) -> int:
        bucket = bisect.bisect_left(self._buckets, num_outputs)
        decodes = sum(step.counts) == num_outputs
        return self._buckets[bucket] - num_outputs if decodes and bucket < len(self._buckets) else 0

    def _describe(self, step: Step, padding: int) -> StepShape:
        return self._batch.describe_step(
            np.array(step.rows + [self._spare_row] * padding, np.int32),
            np.array(step.starts + [0] * padding, np.int32),
            np.array(step.counts + [1] * padding, np.int32),
            np.array(step.samples + [True] * padding, np.bool_),
        )


def _settings(start: RowStart) -> NDArray[np.void]:
    settings = np.zeros((), SETTINGS)
    for name in (
        "temperature",
        "top_k",
        "top_p",
        "min_p",
        "repetition_penalty",
        "presence_penalty",
        "frequency_penalty",
    ):
        settings[name] = getattr(start.sampling, name)
    settings["counted_from"] = 0 if start.sampling.penalize_prompt else start.prompt_length
    settings["key_low"], settings["key_high"] = seed_keys(start.sampling.seed + start.sequence_index)
    return settings


def _fetch(sampled: torch.Tensor) -> Callable[[], list[int]]:
    """Copies the ids before the next step overwrites them, and waits for that copy alone."""
    host = sampled.to("cpu", non_blocking=True, copy=True)
    if not sampled.is_cuda:
        return host.tolist
    copied = torch.cuda.Event()
    copied.record()

    def wait() -> list[int]:
        copied.synchronize()
        return host.tolist()

    return wait

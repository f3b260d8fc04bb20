"""The most that a device's memory and arithmetic allow a workload."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch

from headrace.models.families import DecoderSpec
from workloads import Requests

_REPEATS = 20


def _seconds(device: torch.device, work: Callable[[], object]) -> float:
    times = []
    for _ in range(_REPEATS):
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times)


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls, device: torch.device, dtype: torch.dtype) -> Self:
        side = 8192 if device.type == "cuda" else 64
        memory = torch.ones(16, side, side, device=device)
        matrix = torch.randn(side, side, device=device, dtype=dtype)
        return cls(
            memory.nbytes / _seconds(device, memory.sum), 2 * side**3 / _seconds(device, lambda: matrix @ matrix)
        )

    def tokens_per_second(self, spec: DecoderSpec, requests: Requests) -> float:
        """With 16-bit weights and KV, every request in one batch, and memory and arithmetic fully overlapped."""
        head = spec.vocab_size * spec.hidden
        layers = spec.num_parameters - head * (2 - spec.tied_embeddings)
        prompt_tokens, outputs = sum(len(prompt) for prompt, _ in requests), [count for _, count in requests]
        attended = sum((count - 1) * (len(prompt) + count / 2) for prompt, count in requests)
        read = 2 * (max(outputs) * (layers + head) + attended * spec.layers * sum(spec.qkv_widths[1:]))
        operations = 2 * (layers * (prompt_tokens + sum(outputs) - len(outputs)) + head * sum(outputs))
        return sum(outputs) / max(read / self.bytes_per_second, operations / self.flops)

"""The most that a device's memory and arithmetic allow a workload."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch

from headrace.models.families.spec import DecoderSpec
from workloads import Workload

_REPEATS = 20


def least_seconds(device: torch.device, work: Callable[[], object]) -> float:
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
    def measure(cls, device: torch.device, dtype: torch.dtype, side: int) -> Self:
        """Multiplies square matrices with this side, and reads sixteen such."""
        memory = torch.ones(16, side, side, device=device)
        matrix = torch.randn(side, side, device=device, dtype=dtype)
        return cls(
            memory.nbytes / least_seconds(device, memory.sum),
            2 * side**3 / least_seconds(device, lambda: matrix @ matrix),
        )

    def best(self, other: Self) -> Self:
        """Takes the higher of each reading, since on a shared machine any one of them may be far too low."""
        return type(self)(max(self.bytes_per_second, other.bytes_per_second), max(self.flops, other.flops))

    def __str__(self) -> str:
        return f"{self.bytes_per_second / 1e9:,.1f} GB/s of reads, {self.flops / 1e9:,.0f} G operations a second"

    def tokens_per_second(self, spec: DecoderSpec, workload: Workload, weight_bytes: int = 2) -> float:
        """Computes the ceiling for 16-bit KV, with all requests in one batch, a shared prefix computed once, and memory
        reads overlapping the arithmetic.
        """
        head = spec.vocab_size * spec.hidden_size
        requests = workload.draw(spec.vocab_size, seed=0)
        layers = spec.num_parameters - head * (2 - spec.tied_embeddings)
        lengths = [(len(prompt) - workload.shared, count) for prompt, count in requests]
        prompts, outputs = zip(*lengths, strict=True)
        attended = sum((count - 1) * (own + count / 2) for own, count in lengths) + max(outputs) * workload.shared
        read = weight_bytes * max(outputs) * (layers + head) + 2 * attended * len(spec.attentions) * sum(
            spec.qkv_widths[1:]
        )
        computed = workload.shared + sum(prompts) + sum(outputs) - len(outputs)
        operations = 2 * (layers * computed + head * sum(outputs))
        return float(sum(outputs) / max(read / self.bytes_per_second, operations / self.flops))

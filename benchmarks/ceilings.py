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

    def tokens_per_second(self, spec: DecoderSpec, workload: Workload, weight_bytes: float = 2) -> float:
        """Computes the ceiling for 16-bit KV, with all requests in one batch, a shared prefix computed once, and memory
        reads overlapping the arithmetic.
        """
        head = spec.vocab_size * spec.hidden_size
        requests = workload.draw(spec.vocab_size, seed=0)
        lengths = [(len(prompt) - workload.shared, count) for prompt, count in requests]
        prompts, outputs = zip(*lengths, strict=True)
        layers = _parameters_in_use(spec, num_tokens=1)
        attended = sum((count - 1) * (own + count / 2) for own, count in lengths) + max(outputs) * workload.shared
        step_sizes = (sum(count > step for count in outputs) for step in range(max(outputs)))
        weights = sum(_parameters_in_use(spec, size) + head for size in step_sizes)
        read = weight_bytes * weights + attended * kv_bytes_per_token(spec)
        computed = workload.shared + sum(prompts) + sum(outputs) - len(outputs)
        operations = 2 * (layers * computed + head * sum(outputs))
        return float(sum(outputs) / max(read / self.bytes_per_second, operations / self.flops))


def kv_bytes_per_token(spec: DecoderSpec) -> float:
    """Counts a 16-bit cache."""
    shapes = [shape for attention in spec.attentions for shape in attention.cache_shapes]
    return sum(
        2 * (1 + (shape.kind == "blocks")) * shape.num_heads * shape.dim / shape.entry_tokens for shape in shapes
    )


def _parameters_in_use(spec: DecoderSpec, num_tokens: int) -> float:
    """Returns how many of the layers' parameters a step reads, if its tokens choose experts at random."""
    if not (moe := spec.moe):
        return spec.layer_parameters
    num_unused = moe.num_experts * (1 - moe.top_k / moe.num_experts) ** num_tokens
    return spec.layer_parameters - num_unused * moe.expert_parameters(spec.hidden_size) * len(spec.moe_layers)

"""Times a model's workloads on random weights: on the engine, and on transformers' continuous batching."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from gpu.ceilings import Ceilings
from gpu.shapes import CONFIGS, WORKLOADS
from headrace import ExecutorConfig
from headrace.core.protocol import Job, Sampling, Stopping
from headrace.core.startup import start_engine
from headrace.models.loading import Model, describe_decoder
from workloads import Requests, Workload

Figures = Iterator[tuple[str, str, float]]
"""Workload, contender, and tokens a second."""

_LARGEST_BATCH = 1024


class _RandomWeights:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._empty = functools.partial(torch.empty, device=device, dtype=dtype)

    def __contains__(self, name: str) -> bool:
        return False  # so a tied head is not read; any name can be

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return self._empty(shape).normal_(mean=float(len(shape) == 1), std=0.02)

    def close(self) -> None:
        pass


def _timed(run: Callable[[Requests], int], workload: Workload, vocabulary: int) -> float:
    run([(prompt, 2) for prompt, _ in workload.draw(vocabulary, seed=0)[:64]])
    requests, began = workload.draw(vocabulary, seed=1), time.perf_counter()
    generated = run(requests)
    seconds = time.perf_counter() - began
    if generated != sum(count for _, count in requests):
        raise SystemExit(f"{generated} tokens were generated, which is not what was asked for")
    return generated / seconds


def time_headrace(device: torch.device, model: str, dtype: torch.dtype) -> Figures:
    spec, ceilings = describe_decoder(CONFIGS[model]), Ceilings.measure(device, dtype)
    print(f"{ceilings.bytes_per_second / 1e9:,.0f} GB/s of reads, {ceilings.flops / 1e12:,.1f} TFLOP/s of products")
    batch_size = min(_LARGEST_BATCH, max(workload.requests for workload in WORKLOADS[model].values()))
    config = ExecutorConfig(
        device=str(device),
        kernels="cuda",
        max_batch_size=batch_size,
        iter_stats_max_iterations=0,
        request_stats_max_iterations=0,
    )
    engine = start_engine(Model(spec, _RandomWeights(device, dtype), dtype), config)

    def run(temperature: float, requests: Requests) -> int:
        for index, (prompt, count) in enumerate(requests):
            engine.add(Job(index, prompt, Stopping(count), Sampling(temperature, seed=index)), time.monotonic())
        generated = 0
        while engine.busy:
            generated += sum(len(delta.token_ids) for delta in engine.step())
        return generated

    for name, workload in WORKLOADS[model].items():
        yield name, "ceiling", ceilings.tokens_per_second(spec, workload.draw(spec.vocab_size, seed=1))
        yield name, "Headrace", _timed(functools.partial(run, workload.temperature), workload, spec.vocab_size)


def time_transformers(device: torch.device, model: str, dtype: torch.dtype) -> Figures:
    from transformers import ContinuousBatchingConfig

    with device:
        peer: Any = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIGS[model]), dtype=dtype).eval()
    # On a GPU it sizes its own cache.
    batching = None if device.type == "cuda" else ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=256)

    def run(manager: Any, requests: Requests) -> int:
        for prompt, count in requests:
            manager.add_request(prompt, max_new_tokens=count, eos_token_id=-1)
        return sum(len(manager.get_result(timeout=60).generated_tokens) for _ in requests)

    for name, workload in WORKLOADS[model].items():
        sampling: dict[str, Any] = {"do_sample": True, "temperature": workload.temperature, "top_k": 0}
        generation = GenerationConfig(eos_token_id=-1, **sampling if workload.temperature else {})
        with peer.continuous_batching_context_manager(generation, continuous_batching_config=batching) as manager:
            yield name, "transformers", _timed(functools.partial(run, manager), workload, peer.config.vocab_size)

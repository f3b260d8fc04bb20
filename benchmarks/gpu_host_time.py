"""Measures the host's work in a GPU's step of 256 sequences of Llama-3.1-8B, without a GPU.

The engine runs on the stubs of `simulated_gpu`, through the Triton language's real JIT. All that the host does is
timed: planning, staging the uploads, launching, committing the tokens, and encoding them for the frontend. Calls of
torch go to the simulation, which is slower than the driver would be, so their time is also taken out in a column.
"""

import argparse
import contextlib
import gc
import itertools
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

import simulated_gpu
from gpu.shapes import CONFIGS
from gpu.speed import DRAFT_TOKENS, DRAFTING_SEQUENCES, RandomWeights, random_eagle3
from headrace import ExecutorConfig
from headrace.api.config import LIBRARY_ONLY
from headrace.engine.loop import EngineLoop
from headrace.models.loading import Model, describe_decoder
from headrace.protocol.request import EngineRequest, LogprobsParams, LoraRequest, SamplingParams, StopParams
from headrace.startup.engine import start_engine
from headrace_kernels import BLOCK_TOKENS
from scheduling import encode_outputs
from simulated_gpu import monitor
from simulated_gpu.shortcuts import skip_kernel_checks

MODEL = "Llama-3.1-8B"
SEQUENCES = 256
COUNTED = (
    "graph replays",
    "kernel launches",
    "torch operations",
    "copies",
    "bytes to the device",
    "bytes to the host",
    "waits",
)
_PROMPT_TOKENS = 128
_CHUNK_TOKENS = 512
_CHUNKED = {"max_num_tokens": SEQUENCES - 1 + _CHUNK_TOKENS}
_SETTLING_STEPS = 8
_NUM_ADAPTERS = 8
_RANK = 16


@dataclass(frozen=True)
class Case:
    options: dict[str, Any] = field(default_factory=dict)
    prompt_tokens: int = 0
    """The length of the prompts that arrive one after the other, beside the decodes."""
    has_drafts: bool = False
    num_sequences: int = SEQUENCES
    num_logprobs: int | None = None


CASES = {
    "Plain": Case(),
    f"With a prefill chunk of {_CHUNK_TOKENS} tokens": Case(_CHUNKED, prompt_tokens=7 * _CHUNK_TOKENS),
    "With a request that arrives, prefills as many and ends": Case(_CHUNKED, prompt_tokens=_CHUNK_TOKENS),
    f"{DRAFTING_SEQUENCES} sequences with EAGLE-3 drafts of {DRAFT_TOKENS} tokens": Case(
        has_drafts=True, num_sequences=DRAFTING_SEQUENCES
    ),
    f"With {_NUM_ADAPTERS} adapters": Case({"max_loras": _NUM_ADAPTERS, "max_lora_rank": _RANK}),
    "FP8 weights and KV": Case({"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    "`logprobs=5` for all": Case(num_logprobs=5),
}


class BusyEngine:
    """An engine with a full batch, whose sequences reach the ends of their blocks at different steps."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._ids = itertools.count()
        self._chance = random.Random(0)
        self._spec = describe_decoder(CONFIGS[MODEL])
        # A prompt's row is free again two steps after it was taken.
        sizes = {"max_batch_size": SEQUENCES + 2, "kv_cache_tokens": SEQUENCES * 400, "device": "cuda:0"}
        device = torch.device("cuda", 0)
        with skip_kernel_checks(), random_eagle3(self._spec, device, torch.bfloat16) as drafting:
            options = (drafting if case.has_drafts else {"speculation": "none"}) | case.options
            config = ExecutorConfig.from_mapping(sizes | options | dict.fromkeys(LIBRARY_ONLY, 0))
            engine = start_engine(Model(self._spec, RandomWeights(device, torch.bfloat16), torch.bfloat16), config)
        self.loop = EngineLoop(
            engine, config.scheduler_config, config.session_config, config.observability_config, encode_outputs
        )

    def fill(self) -> None:
        """Replaces the running sequences by new ones."""
        scheduler = self.loop.engine.scheduler
        for request_id in list(scheduler.running):
            self.loop.cancel(request_id)
        while scheduler.running:
            self.loop.turn()
        self._steps = itertools.count()
        num_decodes = self._case.num_sequences - bool(self._case.prompt_tokens)
        lengths = (_PROMPT_TOKENS + index % BLOCK_TOKENS for index in range(num_decodes))
        self.loop.is_paused = True  # No sequence may get ahead while the adapters of others are prepared.
        self.loop.submit([self._request(length, max_tokens=2048) for length in lengths])
        while len(scheduler.waiting) < self.loop.num_open:
            self.loop.turn()
        self.loop.is_paused = False
        while sum(bool(request.num_output_tokens) for request in scheduler.running.values()) < num_decodes:
            if self.loop.num_open < num_decodes:
                raise SystemExit("a request has failed")
            self.loop.turn()
        for _ in range(_SETTLING_STEPS):
            self.step()

    def step(self) -> float:
        """Runs one step, and returns its seconds."""
        prompt_tokens = self._case.prompt_tokens
        is_due = prompt_tokens and next(self._steps) % (prompt_tokens // _CHUNK_TOKENS) == 0
        arrivals = [self._request(prompt_tokens, max_tokens=1)] if is_due else []
        began = time.perf_counter()
        self.loop.submit(arrivals)
        self.loop.turn()
        if self._case.has_drafts:
            self.loop.turn()  # Such a step does not overlap with the next, so its commit takes a turn of its own.
        return time.perf_counter() - began

    def _request(self, length: int, max_tokens: int) -> EngineRequest:
        request_id = next(self._ids)
        lora = None
        if "max_loras" in self._case.options:
            weights = np.full((1, 2 * _RANK * self._spec.hidden_size), request_id % _NUM_ADAPTERS, np.float32)
            lora = LoraRequest(task_id=request_id % _NUM_ADAPTERS, weights=weights, lora_config=((1, 0, _RANK),))
        return EngineRequest(
            request_id,
            self._chance.choices(range(self._spec.vocab_size), k=length),
            StopParams(max_tokens),
            SamplingParams(temperature=0.7, top_p=0.9, seed=request_id),
            logprobs=LogprobsParams(self._case.num_logprobs),
            lora=lora,
        )


@contextlib.contextmanager
def busy_engine(case: Case) -> Iterator[BusyEngine]:
    engine = BusyEngine(case)
    try:
        yield engine
    finally:
        engine.loop.close()
        engine.loop.run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help=f"Each round has {BLOCK_TOKENS} steps of each case.")
    rounds = parser.parse_args().rounds
    if monitor.computes:
        raise SystemExit("TRITON_INTERPRET must not be set")
    simulated_gpu.install()
    with contextlib.ExitStack() as stack:
        engines = {name: stack.enter_context(busy_engine(case)) for name, case in CASES.items()}
        gc.freeze()  # The engine's own process does this too.
        seconds: dict[str, list[float]] = {name: [] for name in CASES}
        own_seconds: dict[str, list[float]] = {name: [] for name in CASES}
        counts = {name: Counter[str]() for name in CASES}
        for _, (name, engine) in itertools.product(range(rounds), engines.items()):
            engine.fill()
            monitor.counts.clear()
            monitor.torch_seconds = 0.0
            seconds[name].append(statistics.mean(engine.step() for _ in range(BLOCK_TOKENS)))
            own_seconds[name].append(seconds[name][-1] - monitor.torch_seconds / BLOCK_TOKENS)
            counts[name] = monitor.counts.copy()
    if faults := monitor.take_faults():
        raise SystemExit("\n".join(faults))
    heads = ["Step", "Median, µs", "Without torch", "Fastest round", *(what.capitalize() for what in COUNTED)]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for name in CASES:
        times = statistics.median(seconds[name]), statistics.median(own_seconds[name]), min(seconds[name])
        cells = [*(one * 1e6 for one in times), *(counts[name][what] / BLOCK_TOKENS for what in COUNTED)]
        print(f"| {name} | {' | '.join(f'{cell:,.0f}' for cell in cells)} |")


if __name__ == "__main__":
    main()

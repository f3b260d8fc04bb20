"""Measures the host's work in a decode step, as the batch and the queue grow.

The model's forward pass and the sampler are taken out. All else is timed: planning, filling the step's buffers,
committing the tokens, and encoding them for the frontend.
"""

import argparse
import random
import statistics
import time
from collections.abc import Sequence

import torch

from gpu.shapes import CONFIGS
from gpu.speed import RandomWeights
from headrace import ExecutorConfig
from headrace.api.config import LIBRARY_ONLY
from headrace.engine.loop import EngineLoop
from headrace.ipc.codec import encode
from headrace.models.loading import Model, describe_decoder
from headrace.protocol.output import EngineOutput
from headrace.protocol.request import EngineRequest, StopParams
from headrace.runner.topology import Topology
from headrace.service import messages
from headrace.startup.engine import build_engine
from headrace_kernels import BLOCK_TOKENS
from headrace_kernels.batch import Batch, StepShape
from headrace_kernels.interface import Kernels, Program
from headrace_kernels.ops import Op

_SIZES = ((16, 0), (64, 0), (256, 0), (256, 10_000))
_POLICIES = "max_utilization", "guaranteed_no_evict"
_LENGTH = 4096
_PROMPT_TOKENS = 128


class _Nothing(Program):
    def run(self, shape: StepShape) -> None:
        pass


class _NoDevice(Kernels):
    replays_shapes = True
    kv_layout = "none"

    def build(self, calls: Sequence[Op], batch: Batch) -> Program:
        return _Nothing()


def encode_outputs(outputs: list[EngineOutput]) -> None:
    report = messages.StepOutputs()
    for output in outputs:
        report.add(output)
    encode(report)


def _busy_loop(running: int, waiting: int, policy: str) -> EngineLoop:
    """Under `guaranteed_no_evict` memory limits the batch, so each step also tries the queue's head."""
    cpu = torch.device("cpu")
    spec = describe_decoder(CONFIGS["tiny"])
    chance = random.Random(0)
    sizes = {"max_batch_size": running + (policy != _POLICIES[0]), "max_queue_size": waiting, "max_num_tokens": 8192}
    options = {"capacity_policy": policy, "overlap": True, "kv_cache_tokens": running * _LENGTH}
    config = ExecutorConfig.from_mapping(sizes | {"speculation": "none"} | options | dict.fromkeys(LIBRARY_ONLY, 0))
    engine = build_engine(
        Model(spec, RandomWeights(cpu, torch.float16), torch.float16), config, _NoDevice(cpu, torch.float16), Topology()
    )
    loop = EngineLoop(
        engine, config.scheduler_config, config.session_config, config.observability_config, encode_outputs
    )
    for request_id in range(running + waiting):
        prompt = chance.choices(range(spec.vocab_size), k=_PROMPT_TOKENS + request_id % BLOCK_TOKENS)
        priority = 0 if request_id < running else chance.randrange(4)
        loop.submit([EngineRequest(request_id, prompt, StopParams(_LENGTH - len(prompt)), priority=priority)])
    while len(engine.scheduler.running) < running:
        loop.turn()
    return loop


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help=f"Of {BLOCK_TOKENS} steps each")
    args = parser.parse_args()
    loops = {size: [_busy_loop(*size, policy) for policy in _POLICIES] for size in _SIZES}
    seconds: dict[EngineLoop, list[float]] = {loop: [] for pair in loops.values() for loop in pair}
    for _ in range(args.rounds):
        for loop, own in seconds.items():
            began = time.perf_counter()
            # In so many steps, each sequence takes one new block.
            for _ in range(BLOCK_TOKENS):
                loop.turn()
            own.append((time.perf_counter() - began) / BLOCK_TOKENS)
    print(f"| Running | Waiting | {' | '.join(f'`{policy}`' for policy in _POLICIES)} |\n|---|---|---|---|")
    for (running, waiting), pair in loops.items():
        micros = [statistics.median(seconds[loop]) * 1e6 for loop in pair]
        print(f"| {running} | {waiting:,} | {' | '.join(f'{one:,.0f}' for one in micros)} |")


if __name__ == "__main__":
    main()

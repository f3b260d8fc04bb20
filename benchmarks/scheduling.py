"""Measures the host's work in a decode step, with the device taken out, as the batch and the queue grow."""

import argparse
import random
import statistics
import time
from collections.abc import Callable

from headrace.core.engine import Engine
from headrace.core.protocol import Job, ModelInfo, Stopping
from headrace.core.recorder import Recorder
from headrace.kv.layout import KvLayout
from headrace.kv.manager import KvManager
from headrace.kv.tiers import Tiers
from headrace.scheduling.policy import Policy
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.step import Outcome, Step
from headrace_kernels import BLOCK_TOKENS

_SIZES = ((16, 0), (64, 0), (256, 0), (256, 10_000))
_LENGTH, _PROMPT_TOKENS = 4096, 128


class _NoDevice:
    def launch(self, step: Step) -> Callable[[], Outcome]:
        return lambda: Outcome([1] * sum(step.outputs))

    def close(self) -> None:
        pass


def _busy_engine(running: int, waiting: int, no_evict: bool) -> Engine:
    """Under `no_evict` memory limits the batch, so each step also tries the queue's head."""
    kv = KvManager(Tiers(running * _LENGTH // BLOCK_TOKENS), KvLayout(), reuse=True)
    scheduler = Scheduler(kv, running + no_evict, 8192, Policy(no_evict=no_evict))
    recorder = Recorder(scheduler, 0, 0, int)
    engine, chance = (
        Engine(ModelInfo(1000, _LENGTH, _LENGTH), scheduler, _NoDevice(), recorder, None, True),
        random.Random(0),
    )
    for job_id in range(running + waiting):
        prompt = chance.choices(range(1000), k=_PROMPT_TOKENS + job_id % BLOCK_TOKENS)
        priority = 0 if job_id < running else chance.randrange(4)
        engine.add(Job(job_id, prompt, Stopping(_LENGTH - len(prompt)), priority=priority), 0.0)
    while len(scheduler.running) < running:
        engine.step()
    return engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    engines = {size: [_busy_engine(*size, no_evict) for no_evict in (False, True)] for size in _SIZES}
    seconds: dict[Engine, list[float]] = {engine: [] for pair in engines.values() for engine in pair}
    for _ in range(args.steps):
        for engine, own in seconds.items():
            began = time.perf_counter()
            engine.step()
            own.append(time.perf_counter() - began)
    print("| Running | Waiting | `max_utilization` | `guaranteed_no_evict` |\n|---|---|---|---|")
    for (running, waiting), pair in engines.items():
        micros = [statistics.median(seconds[engine]) * 1e6 for engine in pair]
        print(f"| {running} | {waiting:,} | {' | '.join(f'{one:.0f} ({one / running:.1f})' for one in micros)} |")


if __name__ == "__main__":
    main()

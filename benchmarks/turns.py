"""Times several servers side by side on the same cores. One runs for a moment while the others are frozen.

A shared machine's speed drifts by a third within minutes, which is as long as one large burst takes.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil

from server import Server
from traces import Trace, trace_all

# All requests must arrive in this turn, since Triton gives up on a model that is slow to take one.
_FIRST_TURN_SECONDS = 2.0


@dataclass(eq=False)
class Burst:
    server: Server
    requests: Sequence[Any]
    turn_seconds: float
    """A slower server gets longer turns, so that all end at about the same time."""
    seconds: float = field(default=0.0, init=False)
    """The time that its own turns took, until its last answer."""


@contextlib.contextmanager
def _frozen(processes: Sequence[psutil.Process]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for process in processes:
            process.suspend()
            stack.callback(process.resume)
        yield


async def _run(burst: Burst, cores: asyncio.Lock) -> None:
    """Thawing and freezing count as the server's time, since parts of it run meanwhile."""
    processes = psutil.Process(burst.server.process.pid).children(recursive=True)
    answers: asyncio.Task[list[Trace]] | None = None
    with contextlib.ExitStack() as freeze:
        while answers is None or not answers.done():
            async with cores:
                began = time.perf_counter()
                turn = burst.turn_seconds if answers else _FIRST_TURN_SECONDS
                freeze.close()
                answers = answers or asyncio.create_task(
                    trace_all(burst.server.grpc, burst.requests, [0] * len(burst.requests))
                )
                await asyncio.wait([answers], timeout=turn)
                freeze.enter_context(_frozen(processes))
                burst.seconds += time.perf_counter() - began
    answers.result()


def take_turns(bursts: Sequence[Burst]) -> None:
    """Runs the bursts in turns. Each needs a server of its own."""

    async def run_all() -> None:
        # The lock is handed on in the order of asking.
        cores = asyncio.Lock()
        await asyncio.gather(*(_run(burst, cores) for burst in bursts))

    asyncio.run(run_all())

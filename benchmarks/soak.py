"""Soaks a server with mixed requests, cancels, disconnects, bad input, overload and engine kills.

It fails if a request is lost or gets other tokens than it gets alone, if a block stays held, or if a resource grows.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import grpc
import psutil
from tritonclient.grpc import service_pb2_grpc

from headrace_triton.client import send_operation
from server import Server
from soaking.clients import ENDLESS, VOCABULARY, Answer, Case, ask, bad_case, good_case, hang_up
from tiny import write_tiny_model

_BATCH, _QUEUE, _CASES, _ROUNDS = 16, 32, 300, 12
_KILLED_ROUNDS, _OVERLOADED_ROUNDS = (2, 3, 4), (1, 3, 5, 8, 11)
_FIRST_STEADY = 6  # its engine is the last, and has met an overload
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_SLACK = {"Memory, MiB": 0.03, "Threads": 0.03, "Descriptors": 0.0, "Shared memory, MiB": 0.0, "Processes": 0.0}
_UNAVAILABLE = {"queue is full": "refused, the queue being full", "engine": "failed by a kill, or before the restart"}
_FAULTS = ("lost", "with other tokens than alone", "with another error")


class Soak:
    def __init__(self, server: Server, stub: Any) -> None:
        self._server, self._stub, self._draw = server, stub, random.Random(0)
        self._solo: list[tuple[Case, Answer | str]] = []
        self.outcomes = Counter[str]()
        self.restarts: list[float] = []

    async def learn_solo_answers(self) -> None:
        for case in (good_case(self._draw) for _ in range(_CASES)):
            self._solo.append((case, answer := await ask(self._stub, case)))
            if isinstance(answer, str):
                raise SystemExit(f"a request failed alone: {answer}")

    def operate(self, op: str) -> Any:
        return json.loads(send_operation(self._server.http, "headrace_control", {"op": op}, None))

    async def _one(self) -> str:
        chance, (case, solo) = self._draw.random(), self._draw.choice(self._solo)
        if chance < 0.04:
            got, wanted = await ask(self._stub, ENDLESS, cancels=True), "cancelled"
        elif chance < 0.08:
            got, wanted = await hang_up(self._server.http), "disconnected"
        elif chance < 0.16:
            got, wanted = await ask(self._stub, bad_case(self._draw)), "refused as bad input"
            got = wanted if isinstance(got, str) and "UNAVAILABLE" not in got else got
        else:
            got, wanted = await ask(self._stub, case), "finished with its solo tokens"
            got = wanted if got == solo else got
        if got == wanted or not isinstance(got, str):
            return wanted if got == wanted else _FAULTS[1]
        causes = (outcome for words, outcome in _UNAVAILABLE.items() if "UNAVAILABLE" in got and words in got)
        if (outcome := next(causes, _FAULTS[2])) in _FAULTS:
            print(got)
        return outcome

    async def run_round(self, count: int, clients: int, kills: bool) -> None:
        turns = iter(range(count))

        async def client() -> None:
            for turn in turns:
                if kills and turn == count // 2:
                    await self._kill_the_engine()
                try:
                    outcome = await self._one()
                except (OSError, EOFError, grpc.RpcError):
                    outcome = _FAULTS[0]
                self.outcomes[outcome] += 1
                await self._serving.wait()

        self._serving = asyncio.Event()
        self._serving.set()
        await asyncio.gather(*(client() for _ in range(clients)))

    async def _kill_the_engine(self) -> None:
        """Clients wait for the restart, or most of the round would be refusals."""
        psutil.Process((await asyncio.to_thread(self.operate, "loads"))["engine_pid"]).kill()
        killed_at = time.monotonic()
        self._serving.clear()
        await asyncio.sleep(0.5)
        while isinstance(await ask(self._stub, self._solo[0][0]), str):
            await asyncio.sleep(0.1)
        self.restarts.append(time.monotonic() - killed_at)
        self._serving.set()

    def resources(self) -> dict[str, float]:
        """Of all the server's processes, once it is idle."""
        deadline = time.monotonic() + 30
        while (loads := self.operate("loads"))["queue"]["open"] and time.monotonic() < deadline:
            time.sleep(0.1)
        time.sleep(1)
        processes = psutil.Process(self._server.process.pid).children(recursive=True)
        mapped = {Path(region.path) for process in processes for region in process.memory_maps()}
        return {
            "Blocks held": loads["memory"]["kv_blocks_used"],
            "Memory, MiB": sum(process.memory_full_info().pss for process in processes) / 2**20,
            "Threads": sum(process.num_threads() for process in processes),
            "Descriptors": sum(process.num_fds() for process in processes),
            "Shared memory, MiB": sum(one.stat().st_size for one in mapped if one.match("/dev/shm/*")) / 2**20,
            "Processes": len(processes),
        }


async def _soak(server: Server, requests: int) -> list[str]:
    async with grpc.aio.insecure_channel(server.grpc) as channel:
        soak, history = Soak(server, service_pb2_grpc.GRPCInferenceServiceStub(channel)), []
        await soak.learn_solo_answers()
        began = time.monotonic()
        print("| Round | " + " | ".join(soak.resources()) + " |\n" + "|---" * 7 + "|")
        for number in range(1, _ROUNDS + 1):
            clients = (_BATCH + _QUEUE) * 10 if number in _OVERLOADED_ROUNDS else 2 * _BATCH
            await soak.run_round(-(-requests // _ROUNDS), clients, kills=number in _KILLED_ROUNDS)
            history.append(soak.resources())
            print(f"| {number} | " + " | ".join(f"{value:.0f}" for value in history[-1].values()) + " |", flush=True)
    print(f"\n{soak.outcomes.total():,} requests in {time.monotonic() - began:.0f} s:")
    for outcome, count in (dict(soak.outcomes.most_common()) | {one: soak.outcomes[one] for one in _FAULTS}).items():
        print(f"{count:8,} {outcome}")
    print("Seconds from a kill to the next answer:", ", ".join(f"{seconds:.1f}" for seconds in soak.restarts))
    grown = [
        name for name, slack in _SLACK.items() if history[-1][name] > history[_FIRST_STEADY - 1][name] * (1 + slack)
    ]
    return (
        [f"requests {fault}" for fault in _FAULTS if soak.outcomes[fault]]
        + ["blocks stayed held"] * any(one["Blocks held"] for one in history)
        + [f"{name} grew" for name in grown]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=48_000)
    args = parser.parse_args()
    limits = f"--max-batch-size={_BATCH}", f"--max-queue-size={_QUEUE}", "--kv-cache-tokens=2048"
    options = "--device=cpu", "--threads=1", "--overlap", "--host-cache-bytes=1MiB", "--enable-control", *limits
    with tempfile.TemporaryDirectory() as folder:
        write_tiny_model(folder, VOCABULARY, initializer_range=0.3, **_SIZES)
        with Server(folder, *options) as server:
            faults = asyncio.run(_soak(server, args.requests))
    raise SystemExit("; ".join(faults) or None)


if __name__ == "__main__":
    main()

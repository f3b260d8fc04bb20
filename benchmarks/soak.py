"""Soaks a server that three tenants share, with mixed, bad and costly requests, cancels, disconnects and overload.

Meanwhile its operator runs operations, changes the weights, and kills the engine. The soak fails if a request is lost
or gets other tokens than it gets alone from the weights that were set last, if a block stays held, or if a resource
grows.
"""

import argparse
import asyncio
import random
import re
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

import grpc
import psutil
from tritonclient.grpc import service_pb2_grpc

from server import Server
from soaking import clients
from soaking.clients import Answer, Case, ask, ending_of
from soaking.operator import Operator
from tiny import write_tiny_model

_KEYS = ("first-tenant", "second-tenant", "third-tenant")
_BATCH = 16
_QUEUE = 48
_CASES = 300
_ROUNDS = 12
_KILLED_ROUNDS = (2, 3, 4)
_OVERLOADED_ROUNDS = (1, 3, 5, 8, 11)
_FIRST_STEADY = 6  # its engine is the last, and has met an overload
_LAST_COMPARED = 8
_OPERATION_SECONDS = 2.0
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_SLACK = {"Memory, MiB": 0.03, "Threads": 0.03, "Descriptors": 0.0, "Shared memory, MiB": 0.0, "Processes": 0.0}
_UNAVAILABLE = {"queue is full": "refused, the queue being full", "engine": "failed by a kill, or before the restart"}
_LOST = "lost"
_WRONG = "with other tokens than alone"
_FAILED = "with another error"
_LEAKED = "with another tenant's blocks, or without a key"
_FAULTS = (_LOST, _WRONG, _FAILED, _LEAKED)


def _outcome_of_error(error: str) -> str:
    for words, outcome in _UNAVAILABLE.items():
        if "UNAVAILABLE" in error and words in error:
            return outcome
    print(error)
    return _FAILED


def _own_memory(process: psutil.Process) -> int:
    """It leaves out mapped files, whose share depends on what else runs on the machine."""
    rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    return 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+) kB", rollup)))


class Soak:
    def __init__(self, server: Server, stub: Any, operator: Operator) -> None:
        self._server = server
        self._stub = stub
        self._blocking_stub = service_pb2_grpc.GRPCInferenceServiceStub(grpc.insecure_channel(server.grpc))
        self.operator = operator
        self._draw = random.Random(0)
        self._cases = [clients.good_case(self._draw) for _ in range(_CASES)]
        self._costly = clients.costly_cases()
        self._solo: list[list[Answer | str]] = []
        """For each checkpoint, the answer of each case."""
        self._serving = asyncio.Event()
        self._operating = asyncio.Lock()
        self.outcomes = Counter[str]()
        self.restarts: list[float] = []

    async def learn_solo_answers(self) -> None:
        self.operator.load_adapter()
        for weights in range(2):
            self.operator.set_weights(weights, from_disk=True)
            self._solo.append([await ask(self._stub, case, _KEYS[0]) for case in self._cases])
            if errors := [answer for answer in self._solo[-1] if isinstance(answer, str)]:
                raise SystemExit(f"a request failed alone: {errors[0]}")

    async def _one(self, key: str) -> str:
        chance = self._draw.random()
        if chance < 0.01:
            return await self._cut_short(key)
        if chance < 0.04:
            got = await ask(self._stub, clients.ENDLESS, key, cancels=True)
            return "cancelled" if got == "cancelled" else _outcome_of_error(str(got))
        if chance < 0.08:
            got = await clients.hang_up(self._server.http, key)
            return got if got == "disconnected" else _outcome_of_error(got)
        if chance < 0.14:
            return await self._refused(clients.bad_case(self._draw), key, "refused as bad input", _WRONG)
        if chance < 0.15:
            return await self._without_a_key()
        if chance < 0.155:
            got = await ask(self._stub, self._draw.choice(self._costly), key)
            is_unavailable = isinstance(got, str) and "UNAVAILABLE" in got
            return _outcome_of_error(str(got)) if is_unavailable else "costly, and answered or refused"
        if chance < 0.165:
            return await self._probe_cache(key)
        index = self._draw.randrange(_CASES)
        got = await ask(self._stub, self._cases[index], key)
        if isinstance(got, str):
            return _outcome_of_error(got)
        return "finished with its solo tokens" if got == self._solo[self.operator.weights][index] else _WRONG

    async def _refused(self, case: Case, key: str, outcome: str, fault: str) -> str:
        got = await ask(self._stub, case, key)
        if not isinstance(got, str):
            return fault
        return _outcome_of_error(got) if "UNAVAILABLE" in got else outcome

    async def _cut_short(self, key: str) -> str:
        """A deadline, or the error of a second request, ends a stream in the middle of its answer."""
        cases = [clients.ENDLESS]
        if self._draw.random() < 0.5:
            wanted = grpc.StatusCode.DEADLINE_EXCEEDED
            ending = asyncio.to_thread(ending_of, self._blocking_stub, cases, key, self._draw.uniform(0.001, 0.1))
        else:
            wanted = grpc.StatusCode.INVALID_ARGUMENT
            ending = asyncio.to_thread(ending_of, self._blocking_stub, [*cases, clients.bad_case(self._draw)], key)
        status, message = await ending
        return "ended by a deadline or by its stream's error" if status == wanted else _outcome_of_error(message)

    async def _without_a_key(self) -> str:
        status, _ = await asyncio.to_thread(ending_of, self._blocking_stub, self._cases[:1], "no-tenant")
        return "refused for a wrong key" if status == grpc.StatusCode.UNAUTHENTICATED else _LEAKED

    async def _probe_cache(self, key: str) -> str:
        case = clients.cache_probe(self._draw)
        await ask(self._stub, case, key)
        got = await ask(self._stub, case, _KEYS[_KEYS.index(key) - 1])
        if isinstance(got, str):
            return _outcome_of_error(got)
        return "found none of another tenant's blocks" if got == {0: [0]} else _LEAKED

    async def run_round(self, count: int, num_clients: int, kills: bool) -> None:
        turns = iter(range(count))

        async def client(key: str) -> None:
            for turn in turns:
                if kills and turn == count // 2:
                    await self._kill_the_engine()
                try:
                    outcome = await self._one(key)
                except (OSError, EOFError, grpc.RpcError):
                    traceback.print_exc()
                    outcome = _LOST
                self.outcomes[outcome] += 1
                await self._serving.wait()

        self._serving.set()
        working = asyncio.gather(*(client(_KEYS[index % len(_KEYS)]) for index in range(num_clients)))
        while not (await asyncio.wait([working], timeout=_OPERATION_SECONDS))[0]:
            async with self._operating:
                await asyncio.to_thread(self.operator.meddle)
        await working

    async def _kill_the_engine(self) -> None:
        """Clients wait for the restart, or most of the round would be refusals."""
        async with self._operating:
            await asyncio.to_thread(self.operator.kill_engine)
            killed_at = time.monotonic()
            self._serving.clear()
            await asyncio.sleep(0.5)
            while isinstance(await ask(self._stub, self._cases[0], _KEYS[0]), str):
                await asyncio.sleep(0.1)
            self.restarts.append(time.monotonic() - killed_at)
            self._serving.set()
            while (version := await asyncio.to_thread(self.operator.served_version)) is None:
                await asyncio.sleep(0.1)
        if version != self.operator.version:
            raise SystemExit(f"after a restart, the version is {version} and not {self.operator.version}")

    def resources(self) -> dict[str, float]:
        """Of all the server's processes, once it is idle."""
        deadline = time.monotonic() + 30
        while (loads := self.operator.operate("loads"))["queue"]["open"] and time.monotonic() < deadline:
            time.sleep(0.1)
        time.sleep(1)
        launcher = psutil.Process(self._server.process.pid)
        processes = [launcher, *launcher.children(recursive=True)]
        mapped = {Path(region.path) for process in processes for region in process.memory_maps()}
        return {
            "Blocks held": loads["memory"]["kv_blocks_used"],
            "Memory, MiB": sum(map(_own_memory, processes)) / 2**20,
            "Threads": sum(process.num_threads() for process in processes),
            "Descriptors": sum(process.num_fds() for process in processes),
            "Shared memory, MiB": sum(one.stat().st_size for one in mapped if one.match("/dev/shm/*")) / 2**20,
            "Processes": len(processes),
        }


async def _soak(server: Server, operator: Operator, requests: int) -> list[str]:
    async with grpc.aio.insecure_channel(server.grpc, [("grpc.max_receive_message_length", -1)]) as channel:
        soak = Soak(server, service_pb2_grpc.GRPCInferenceServiceStub(channel), operator)
        history = []
        await soak.learn_solo_answers()
        began = time.monotonic()
        print("| Round | " + " | ".join(soak.resources()) + " |\n" + "|---" * 7 + "|")
        for number in range(1, _ROUNDS + 1):
            # Rounds 2 and 4 kill an engine whose weights are not the checkpoint's that it started with.
            operator.set_weights((number + 1) % 2, from_disk=number % 4 == 0)
            num_clients = (_BATCH + _QUEUE) * 5 if number in _OVERLOADED_ROUNDS else 2 * _BATCH
            await soak.run_round(-(-requests // _ROUNDS), num_clients, kills=number in _KILLED_ROUNDS)
            history.append(soak.resources())
            print(f"| {number} | " + " | ".join(f"{value:.0f}" for value in history[-1].values()) + " |", flush=True)
    seconds = time.monotonic() - began
    print(f"\n{soak.outcomes.total():,} requests and {operator.num_operations:,} operations in {seconds:.0f} s:")
    for outcome, count in (dict(soak.outcomes.most_common()) | {one: soak.outcomes[one] for one in _FAULTS}).items():
        print(f"{count:8,} {outcome}")
    print("Seconds from a kill to the next answer:", ", ".join(f"{seconds:.1f}" for seconds in soak.restarts))
    # Grammar workers come and go, so the last round is held to the peak of several earlier ones.
    steady = history[_FIRST_STEADY - 1 : _LAST_COMPARED]
    peaks = {name: max(resources[name] for resources in steady) for name in _SLACK}
    grown = [name for name, slack in _SLACK.items() if history[-1][name] > peaks[name] * (1 + slack)]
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
        checkpoints = [Path(folder, f"seed{seed}") for seed in range(2)]
        for seed, checkpoint in enumerate(checkpoints):
            write_tiny_model(str(checkpoint), clients.VOCABULARY, seed=seed, initializer_range=0.3, **_SIZES)
        keys = [f"--api-key={key}" for key in _KEYS]
        with Server(checkpoints[0], "--speculation=auto", *options, *keys, f"--control-folders={folder}") as server:
            operator = Operator(server.http, _KEYS[0], checkpoints, _SIZES["hidden_size"])
            faults = asyncio.run(_soak(server, operator, args.requests))
    raise SystemExit("; ".join(faults) or None)


if __name__ == "__main__":
    main()

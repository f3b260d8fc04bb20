"""Two ordinary clients in a process of their own: one streams without a break, and one keeps sending new requests."""

import asyncio
import itertools
import multiprocessing
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import grpc
from tritonclient.grpc import service_pb2_grpc

from traces import native_request

_STREAM_TOKENS = 1000  # One endless stream would slow down by itself, as its context grows.
_PROBE_SECONDS = 0.2


@dataclass(frozen=True)
class Experience:
    """What the neighbors saw in one stretch of time."""

    tokens_per_second: float
    longest_gap: float
    longest_wait: float


class _Clients:
    def __init__(self, stub: Any) -> None:
        self._stub = stub
        self._arrivals: list[tuple[float, int]] = []
        self._waits: list[tuple[float, float]] = []

    async def _ask(self, request: Any, arrivals: list[tuple[float, int]]) -> None:
        async for response in self._stub.ModelStreamInfer(iter([request])):
            if response.error_message:
                raise RuntimeError(f"a neighbor failed: {response.error_message}")
            outputs = response.infer_response.outputs
            arrivals.append((time.monotonic(), next(one.shape[0] for one in outputs if one.name == "output_ids")))

    async def stream(self) -> None:
        while True:
            await self._ask(native_request([5], _STREAM_TOKENS), self._arrivals)

    async def probe(self) -> None:
        """Its prompts are text, so that they meet whatever holds up the tokenizer."""
        request = native_request([], 1, stream=False)
        request.inputs[0].CopyFrom(type(request.inputs[0])(name="text_input", datatype="BYTES", shape=[1]))
        request.raw_input_contents[0] = b"\5\0\0\0Hello"
        while True:
            sent_at = time.monotonic()
            await self._ask(request, [])
            self._waits.append((sent_at, time.monotonic()))
            await asyncio.sleep(_PROBE_SECONDS)

    async def experience(self, start: float, end: float) -> Experience:
        """Waits for the gap and the request that were open at `end`."""
        while not (self._waits and self._waits[-1][1] > end and self._arrivals and self._arrivals[-1][0] > end):
            await asyncio.sleep(0.05)
        gaps = itertools.pairwise(moment for moment, _ in self._arrivals)
        longest_gap, longest_wait = (
            max((last - first for first, last in spans if last > start and first < end), default=0.0)
            for spans in (gaps, self._waits)
        )
        num_tokens = sum(count for moment, count in self._arrivals if start <= moment < end)
        del self._arrivals[:-1]
        return Experience(num_tokens / (end - start), longest_gap, longest_wait)


async def _serve(address: str, pipe: Connection) -> None:
    async with grpc.aio.insecure_channel(address) as channel, asyncio.TaskGroup() as tasks:
        clients = _Clients(service_pb2_grpc.GRPCInferenceServiceStub(channel))
        tasks.create_task(clients.stream())
        tasks.create_task(clients.probe())
        while True:
            start, end = await asyncio.to_thread(pipe.recv)
            pipe.send(await clients.experience(start, end))


def _run(address: str, pipe: Connection) -> None:
    asyncio.run(_serve(address, pipe))


class Neighbors:
    def __init__(self, address: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_run, args=[address, theirs], daemon=True)
        self._process.start()
        theirs.close()

    def since(self, start: float) -> Experience:
        self._pipe.send((start, time.monotonic()))
        experience: Experience = self._pipe.recv()
        return experience

    def close(self) -> None:
        self._process.kill()

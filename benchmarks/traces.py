"""Streams answers, each over a gRPC stream of its own, and notes when their tokens arrive."""

import asyncio
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

from workloads import Requests


@dataclass
class Trace:
    sent_at: float
    arrivals: list[float] = field(default_factory=list)

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]


def raw_request(model: str, **inputs: tuple[str, list[int], bytes]) -> Any:
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, (datatype, shape, content) in inputs.items():
        request.inputs.add(name=name, datatype=datatype, shape=shape)
        request.raw_input_contents.append(content)
    return request


def native_request(prompt: list[int], count: int, stream: bool = True) -> Any:
    ids = "INT32", [len(prompt)], np.array(prompt, np.int32).tobytes()
    request = raw_request("headrace", input_ids=ids, stream=("BOOL", [1], bytes([stream])))
    request.parameters["max_tokens"].int64_param = count
    request.parameters["ignore_eos"].bool_param = True
    return request


def ensemble_request(prompt: list[int], count: int) -> Any:
    text = " ".join(map(str, prompt)).encode()
    length = ("INT32", [1, 1], np.int32(count).tobytes())
    string = ("BYTES", [1, 1], np.uint32(len(text)).tobytes() + text)
    true = ("BOOL", [1, 1], b"\1")
    return raw_request("ensemble", text_input=string, max_tokens=length, min_tokens=length, stream=true)


async def _trace(stub: Any, request: Any, delay: float) -> Trace:
    await asyncio.sleep(delay)
    trace = Trace(time.perf_counter())
    async for response in stub.ModelStreamInfer(iter([request])):
        if response.error_message:
            raise RuntimeError(response.error_message)
        trace.arrivals.append(time.perf_counter())
    return trace


async def trace_all(address: str, requests: Sequence[Any], delays: Sequence[float]) -> list[Trace]:
    async with grpc.aio.insecure_channel(address) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        return await asyncio.gather(*(_trace(stub, *one) for one in zip(requests, delays, strict=True)))


def run_traced(address: str, requests: Sequence[Any], delays: Sequence[float]) -> list[Trace]:
    return asyncio.run(trace_all(address, requests, delays))


def throughput(requests: Requests, traces: list[Trace]) -> float:
    seconds = max(trace.arrivals[-1] for trace in traces) - min(trace.sent_at for trace in traces)
    return sum(count for _, count in requests) / seconds


def median_and_tail(seconds: list[float]) -> list[float]:
    """The 50th and the 99th percentile, in milliseconds."""
    return list(np.percentile(seconds, [50, 99]) * 1000)

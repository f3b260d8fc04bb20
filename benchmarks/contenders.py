"""The engines that the CPU benchmark compares. Each takes requests, and says how many tokens each got."""

import contextlib
import json
import os
import queue
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc as triton

from headrace import Executor, ExecutorConfig, Request, SamplingConfig
from server import Server
from workloads import Requests

Contender = Callable[[Requests], list[int]]
_Sent = tuple[list[triton.InferInput], dict[str, Any]]
_PEERS = Path(__file__).parent / "peers"


def _input(name: str, datatype: str, values: np.ndarray) -> triton.InferInput:
    return triton.InferInput(name, values.shape, datatype).set_data_from_numpy(values)


@contextlib.contextmanager
def _sending(server: Server, output: str) -> Iterator[Callable[[list[_Sent]], list[int]]]:
    """Sends all at once, and counts each request's elements of `output`. The client shares the server's cores."""
    endings: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
    counts: list[int] = []

    def receive(result: triton.InferResult, error: Exception | None) -> None:
        if error is None:
            response = result.get_response()
            counts[int(response.id)] += next(one.shape[0] for one in response.outputs if one.name == output)
        if error or response.parameters["triton_final_response"].bool_param:
            endings.put(error)

    def send(requests: list[_Sent]) -> list[int]:
        counts[:] = [0] * len(requests)
        for index, (inputs, options) in enumerate(requests):
            client.async_stream_infer("headrace", inputs, request_id=str(index), parameters=options)
        for _ in requests:
            if error := endings.get():
                raise error
        return list(counts)

    with triton.InferenceServerClient(server.grpc) as client:
        client.start_stream(receive)
        yield send


@contextlib.contextmanager
def served(server: Server, stream: bool, adapters: Sequence[str] = (), **options: Any) -> Iterator[Contender]:
    """Runs Headrace behind Triton. Requests take the adapters in turn, and all have the sampling `options`."""

    def describe(index: int, prompt: list[int], max_tokens: int) -> _Sent:
        inputs = [
            _input("input_ids", "INT32", np.array(prompt, np.int32)),
            _input("stream", "BOOL", np.array([stream])),
        ]
        adapter = {"lora_name": adapters[index % len(adapters)]} if adapters else {}
        return inputs, {"max_tokens": max_tokens, "ignore_eos": True, "temperature": 0, **adapter, **options}

    with _sending(server, "output_ids") as send:
        yield lambda requests: send([describe(index, *request) for index, request in enumerate(requests)])


@contextlib.contextmanager
def embedding(server: Server) -> Iterator[Callable[[list[str]], list[int]]]:
    """Embeds through Triton, with a request for each text."""

    def describe(text: str) -> _Sent:
        return [_input("text_input", "BYTES", np.array([text], object))], {"truncate": True}

    with _sending(server, "embedding") as send:
        yield lambda texts: send(list(map(describe, texts)))


@contextlib.contextmanager
def transcribing(server: Server) -> Iterator[Callable[[list[str]], list[int]]]:
    """Transcribes through Triton, with a request for each path. It counts one transcript for each."""

    def describe(path: str) -> _Sent:
        return [_input("audio", "BYTES", np.array([Path(path).read_bytes()], object))], {"language": "en"}

    with _sending(server, "text_output") as send:
        yield lambda paths: send(list(map(describe, paths)))


@contextlib.contextmanager
def in_process(model: str, **options: Any) -> Iterator[Contender]:
    def run(requests: Requests) -> list[int]:
        sent = [
            Request(ids, SamplingConfig(max_tokens=count, ignore_eos=True, temperature=0)) for ids, count in requests
        ]
        responses = executor.await_responses(executor.enqueue_requests(sent))
        return [response.result.num_output_tokens if response.result else 0 for (response,) in responses]

    with Executor(model, ExecutorConfig(speculation="none", **options)) as executor:
        yield run


def primed(contender: Contender) -> Contender:
    """Prefills the first request alone, so that the others find their shared prefix in the cache."""

    def run(requests: Requests) -> list[int]:
        contender([(requests[0][0], 1)])
        return contender(requests)

    return run


@contextlib.contextmanager
def peer(python: Path, script: str, *arguments: object) -> Iterator[Callable[[Any], list[Any]]]:
    """Runs another engine, in a process of its own and without a server before it."""

    def run(requests: Any) -> list[Any]:
        assert process.stdin
        assert process.stdout
        print(json.dumps(requests), file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            raise RuntimeError(f"{script} ended with status {process.wait()}")
        return list(json.loads(answer))

    command = [str(python), str(_PEERS / script), *map(str, arguments)]
    environment = os.environ | {"OPENVINO_TELEMETRY_OPTOUT": "1"}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        yield run

"""The engines that the CPU benchmark compares. Each takes requests, and says how many tokens each got."""

import contextlib
import json
import os
import queue
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton

from server import Server
from workloads import Requests

Contender = Callable[[Requests], list[int]]
_PEERS = Path(__file__).parent / "peers"


def _input(name: str, datatype: str, values: np.ndarray) -> triton.InferInput:
    return triton.InferInput(name, values.shape, datatype).set_data_from_numpy(values)


@contextlib.contextmanager
def served(server: Server, stream: bool) -> Iterator[Contender]:
    """Headrace behind Triton. The client shares the server's cores."""
    responses: queue.SimpleQueue[tuple[triton.InferResult, Exception | None]] = queue.SimpleQueue()

    def run(requests: Requests) -> list[int]:
        for index, (prompt, max_tokens) in enumerate(requests):
            inputs = [
                _input("input_ids", "INT32", np.array(prompt, np.int32)),
                _input("stream", "BOOL", np.array([stream])),
            ]
            options = {"max_tokens": max_tokens, "ignore_eos": True, "temperature": 0}
            client.async_stream_infer("headrace", inputs, request_id=str(index), parameters=options)
        counts, unfinished = [0] * len(requests), len(requests)
        while unfinished:
            result, error = responses.get()
            if error:
                raise error
            counts[int(result.get_response().id)] += result.as_numpy("output_ids").size
            unfinished -= result.get_response().parameters["triton_final_response"].bool_param
        return counts

    with triton.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: responses.put((result, error)))
        yield run


@contextlib.contextmanager
def peer(python: Path, script: str, model: object) -> Iterator[Contender]:
    """Another engine, in a process of its own and without a server before it."""

    def run(requests: Requests) -> list[int]:
        assert process.stdin
        assert process.stdout
        print(json.dumps(requests), file=process.stdin, flush=True)
        return list(json.loads(process.stdout.readline()))

    command = [str(python), str(_PEERS / script), str(model)]
    environment = os.environ | {"OPENVINO_TELEMETRY_OPTOUT": "1"}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        yield run

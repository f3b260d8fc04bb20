"""Clients of a real server."""

import contextlib
import copy
import http.client
import json
import os
import queue
import re
import time

import numpy as np
import psutil
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

import server

TIMEOUT = 120
ENGINE, STUB = "headrace.service.server", "triton_python_backend_stub"
FOLLOWER, REPLICA = "headrace.sharding.follower", "headrace.replicas.worker"
ENDLESS = {"input_ids": [5], "stream": True, "parameters": {"ignore_eos": True}}
_GAUGES = ("requests_running", "requests_waiting", "kv_blocks_used")


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def as_list(value):
    """Triton's HTTP endpoint turns a tensor of one element into a scalar."""
    return value if isinstance(value, list) else [value]


def joined(events, name="text_output"):
    values = [value for event in events for value in np.ravel(np.array(event.get(name, []), object))]
    return "".join(values) if name == "text_output" else values


def rows(**inputs):
    """Each value with a batch axis before it. A list is one row's values."""

    def shaped(name, value):
        array = np.atleast_1d(value)[None]
        return array.astype(np.uint64) if name.endswith(("seed", "_task_id")) else array.tolist()

    return {name: shaped(name, value) for name, value in inputs.items()}


def _input(name, value):
    array = np.atleast_1d(value)
    if not isinstance(value, np.ndarray | np.generic):
        array = array.astype({"i": np.int32, "f": np.float32, "b": np.bool_}.get(array.dtype.kind, object))
    return triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)


def _file(name, content):
    return {} if content is None else {name: np.array([content], object)}


def _outputs(result):
    def plain(value):
        return value.decode() if isinstance(value, bytes) else value

    arrays = {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}
    return {name: np.frompyfunc(plain, 1, 1)(array).tolist() for name, array in arrays.items()}


class Call:
    """One request on a gRPC stream of its own. A response is a dict of lists, or of `error`."""

    def __init__(self, address, model, inputs, parameters=None, outputs=None, request_id="", headers=None):
        self._responses = queue.SimpleQueue()
        self._client = triton.InferenceServerClient(address)
        self._client.start_stream(lambda result, error: self._responses.put((result, error)), headers=headers)
        self._client.async_stream_infer(
            model,
            [_input(name, value) for name, value in inputs.items()],
            outputs=outputs and [triton.InferRequestedOutput(name) for name in outputs],
            request_id=request_id,
            parameters=parameters,
            enable_empty_final_response=True,
        )
        self.ended = False

    def next(self):
        result, error = self._responses.get(timeout=TIMEOUT)
        self.ended = bool(error) or result.get_response().parameters["triton_final_response"].bool_param
        return {"error": error.message(), "code": error.status()} if error else _outputs(result)

    def rest(self):
        responses = []
        while not self.ended:
            responses.append(self.next())
        self._client.close()
        return responses

    def cancel(self):
        self._client.stop_stream(cancel_requests=True)
        self._client.close()


class Served:
    """The clients. They need `http`, `grpc` and `metrics` addresses."""

    key = None

    def with_key(self, key):
        """The same clients, sending this API key."""
        client = copy.copy(self)
        client.key = key
        return client

    @property
    def headers(self):
        return {} if self.key is None else {"authorization": f"Bearer {self.key}"}

    def send(self, path, body=None, address=None):
        connection = http.client.HTTPConnection(address or self.http, timeout=TIMEOUT)
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, self.headers)
        return connection

    def fetch(self, path, body=None, address=None):
        with contextlib.closing(self.send(path, body, address)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def post(self, model="headrace", /, **body):
        status, text = self.fetch(f"/v2/models/{model}/generate", body)
        return status, json.loads(text)

    def generate(self, model="headrace", /, **body):
        status, answer = self.post(model, **body)
        assert (status, answer.get("error")) == (200, None)
        return answer

    def events(self, model="headrace", /, **body):
        """Closing the generator drops the connection."""
        with contextlib.closing(
            self.send(f"/v2/models/{model}/generate_stream", {"stream": True} | body)
        ) as connection:
            yield from (json.loads(line.removeprefix(b"data:")) for line in connection.getresponse() if line.strip())

    def call(self, model="headrace", /, parameters=None, outputs=None, request_id="", headers=None, **inputs):
        return Call(self.grpc, model, inputs, parameters, outputs, request_id, self.headers | (headers or {}))

    def infer(self, model, /, **inputs):
        """Over unary gRPC."""
        with triton.InferenceServerClient(self.grpc) as client:
            tensors = [_input(name, value) for name, value in inputs.items()]
            return _outputs(client.infer(model, tensors, headers=self.headers))

    def control(self, action, model):
        assert self.fetch(f"/v2/repository/models/{model}/{action}", {}) == (200, "")

    def operate(self, op, tensors=None, **arguments):
        """The control model's report, or its `error`."""
        inputs = {"request": json.dumps({"op": op, **arguments})}
        (answer,) = self.call("headrace_control", **inputs, **_file("tensors", tensors)).rest()
        return answer if "error" in answer else json.loads(answer["response"][0])

    def scrape(self):
        lines = self.fetch("/metrics", address=self.metrics)[1].splitlines()
        samples = (re.fullmatch(r"([^{ ]+)(.*) (\S+)", line) for line in lines if not line.startswith("#"))
        return [(one[1], dict(re.findall(r'(\w+)="([^"]*)"', one[2])), float(one[3])) for one in samples]

    def metric(self, name, prefix="headrace_", **labels):
        values = [
            value for found, own, value in self.scrape() if found == prefix + name and labels.items() <= own.items()
        ]
        assert values, f"there is no metric {name} with {labels}"
        return sum(values)

    def await_idle(self):
        time.sleep(0.25)  # metrics are reported ten times a second
        eventually(lambda: not any(map(self.metric, _GAUGES)))


class Server(server.Server, Served):
    def tritons_own_grpc(self):
        """The address behind the guard."""
        (triton_server,) = self.children("--grpc-address=unix:")
        argument = next(one for one in triton_server.cmdline() if one.startswith("--grpc-address="))
        folder = os.readlink(f"/proc/{triton_server.pid}/fd/{argument.split('/')[-2]}")
        return f"unix:{folder}/grpc:{self.grpc.split(':')[1]}"

    def children(self, marker=""):
        processes = psutil.Process(self.process.pid).children(recursive=True)
        return [one for one in processes if is_alive(one) and marker in _command_of(one)]


def refusal(*arguments, **options):
    """The one message of a server that does not start."""
    refusing = Server(*arguments, **options)
    assert refusing.process.wait(120) != 0
    assert "Traceback" not in refusing.log
    (error,) = (line for line in refusing.log.splitlines() if "error" in line)
    return error


def _command_of(process):
    with contextlib.suppress(psutil.NoSuchProcess):  # it may end at any moment
        return " ".join(process.cmdline())
    return ""


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False

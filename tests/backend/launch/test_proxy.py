"""No HTTP request can crash Triton, and clients that leave are noticed."""

import contextlib
import gzip
import http.client
import json
import socket
import subprocess
import zlib

import numpy as np
import pytest

from support.serving import TIMEOUT, as_list, eventually, joined, needs_curl

GENERATE = "/v2/models/headrace/generate"
INFER = "/v2/models/headrace_unary/infer"
SHORT = json.dumps({"input_ids": [5], "max_tokens": 3, "ignore_eos": True}).encode()
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
CLASSIFIED = {"name": "text_output", "parameters": {"classification": 1}}
DEEP = b"[" * 1_000_000


@pytest.fixture
def server(crowded):
    """It must still answer after each test."""
    yield crowded
    assert len(crowded.generate(**json.loads(SHORT))["output_ids"]) == 3


def post(address, path, body, headers=None):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=TIMEOUT)) as connection:
        connection.request("POST", path, body, headers or {})
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def connect(server):
    host, port = server.http.split(":")
    return socket.create_connection((host, int(port)), TIMEOUT)


def read_response(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def head(*headers, path=GENERATE, version="1.1"):
    return "\r\n".join([f"POST {path} HTTP/{version}", *headers, "", ""]).encode()


def infer_body(shape=(1,), outputs=("output_ids",), **tensor):
    inputs = [{"name": "input_ids", "datatype": "INT32", "shape": shape} | (tensor or {"data": [5]})]
    outputs = [{"name": one} if isinstance(one, str) else one for one in outputs]
    return json.dumps(
        {"inputs": inputs, "outputs": outputs, "parameters": {"max_tokens": 3, "ignore_eos": True}}
    ).encode()


@needs_curl
def test_curl_can_send_five_megabytes_with_its_default_content_type(server):
    command = ["curl", "--silent", "--noproxy", "*", server.http + GENERATE, "--data", "@-"]
    answer = subprocess.check_output(command, input=SHORT[:-1] + b" " * 5_000_000 + b"}", timeout=TIMEOUT)
    assert len(json.loads(answer)["output_ids"]) == 3


@pytest.mark.parametrize("path", ["/metrics", "/v2/health/ready", "/v2/repository/index", "/nowhere"])
def test_a_large_form_is_refused_on_other_routes_and_on_the_metrics_port(server, path):
    address = server.metrics if path == "/metrics" else server.http
    status, answer = post(address, path, b"a" * 5_000_000, FORM)
    assert status == 413
    assert "the limit is 131072" in answer["error"]


def test_a_body_past_the_limit_is_refused_before_it_is_sent(server):
    with connect(server) as connection:
        connection.sendall(head(f"Content-Length: {2**40}"))
        status, answer = read_response(connection)
    assert status == 413
    assert "max_request_bytes" in answer["error"]


HARMFUL = [
    (GENERATE, b'{"input_ids":' + DEEP, {}, 400, "nested deeper than the limit of 64"),
    (INFER, b'{"inputs":' + DEEP, {}, 400, "nested deeper"),
    ("/v2/repository/index", DEEP[:100_000], {}, 400, "nested deeper"),
    ("/v2/repository/models/headrace/load", DEEP, {}, 400, "nested deeper"),
    (INFER, gzip.compress(DEEP), {"Content-Encoding": "gzip"}, 400, "nested deeper"),
    ("/v2/logging", gzip.compress(bytes(2**20)), {"Content-Encoding": "gzip"}, 413, "the limit is 131072"),
    (INFER, gzip.compress(infer_body())[:-9], {"Content-Encoding": "gzip"}, 400, "ends too early"),
    (INFER, b"not gzip", {"Content-Encoding": "gzip"}, 400, "cannot be decompressed"),
    (GENERATE, json.dumps(dict.fromkeys(range(100_000), 0)), {}, 400, "more keys than the limit of 1024"),
    (GENERATE, b'{"seed": 1, "s\\u0065ed": 2}', {}, 400, "the key 'seed' twice"),
    (GENERATE, b'{"input_ids": [' + b"5," * 3_000_000 + b"5]}", {}, 400, "more values than the limit"),
    (GENERATE, b'{"input_ids": [5], "id": "\\udc00"}', {}, 400, "the request id is not valid UTF-8"),
    (GENERATE, b'{"input_ids": [5], "headrace_client": "a"}', {}, 400, "the server sets it"),
    (GENERATE, b'{"input_ids": [5],}', {}, 500, "failed to parse the request JSON"),
    (GENERATE, b"{}", {}, 400, "this has none"),
    (INFER, infer_body([2**62]), {}, 400, "the limit is 2147483647 elements"),
    (INFER, infer_body([2**30]), {}, 400, "its data has fewer elements"),
    (INFER, infer_body([-1]), {}, 400, "a list of up to 32 integers from 0"),
    (INFER, infer_body(), {"Inference-Header-Content-Length": "9999"}, 400, "is 9999, but the body has"),
    (INFER, b"{}", {"Inference-Header-Content-Length": 2**27}, 413, "the limit is 67108864 for JSON"),
    (INFER, infer_body(outputs=[CLASSIFIED]), {}, 400, "classification is not supported"),
    (GENERATE + "?" + "a" * 50_000, SHORT, {}, 431, "longer than the limit of 8000 bytes"),
    (GENERATE, SHORT, {"Cookie": "a" * 1_000_000}, 431, "longer than the limit of 8000 bytes"),
    (GENERATE, SHORT, {f"Header-{index}": "a" for index in range(200)}, 431, "more headers than the limit of 128"),
]


@pytest.mark.parametrize(("path", "body", "headers", "status", "message"), HARMFUL, ids=[row[-1] for row in HARMFUL])
def test_a_harmful_request_is_refused_by_name(server, path, body, headers, status, message):
    got, answer = post(server.http, path, body, headers)
    assert message in answer["error"]
    assert got == status


@pytest.mark.parametrize(
    ("path", "body", "headers"),
    [
        (GENERATE + "?a=%zz&b", SHORT, FORM),
        (GENERATE, SHORT[:-1] + b" " * 5_000_000 + b"}", FORM),
        (GENERATE, SHORT, {"Accept-Encoding": "gzip;q=1e999"}),
        (GENERATE, SHORT, {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}),
        (GENERATE, SHORT, {"Cookie": "a" * 7990}),
        (GENERATE, [SHORT[:9], SHORT[9:]], {}),
    ],
    ids=["query", "large form", "weight", "upgrade", "long header", "chunks"],
)
def test_an_unusual_request_is_answered(server, path, body, headers):
    assert len(post(server.http, path, body, headers)[1]["output_ids"]) == 3


@pytest.mark.parametrize("encoding", ["identity", "gzip", "deflate"])
def test_binary_tensors_pass_whatever_their_bytes_spell(server, encoding):
    ids = np.full(100, ord("["), np.int32).tobytes()
    header = infer_body([100], parameters={"binary_data_size": len(ids)})
    body = {"identity": bytes, "gzip": gzip.compress, "deflate": zlib.compress}[encoding](header + ids)
    headers = {"Content-Encoding": encoding, "Inference-Header-Content-Length": len(header)}
    (output,) = post(server.http, INFER, body, headers)[1]["outputs"]
    assert output["data"] == server.generate(input_ids=[ord("[")] * 100, max_tokens=3, ignore_eos=True)["output_ids"]


def test_one_connection_takes_a_continue_and_then_pipelined_requests(server):
    length = f"Content-Length: {len(SHORT)}"
    with connect(server) as connection:
        connection.sendall(head(length, "Expect: 100-continue"))
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(SHORT + head(length) + SHORT + head(length, "Connection: close") + SHORT)
        assert connection.makefile("rb").read().count(b'"output_ids"') == 3


def test_a_client_of_http_1_0_gets_a_stream_without_chunks(server):
    body = SHORT[:-1] + b', "stream": true}'
    with connect(server) as connection:
        connection.sendall(head(f"Content-Length: {len(body)}", path=GENERATE + "_stream", version="1.0") + body)
        events = connection.makefile("rb").read().partition(b"\r\n\r\n")[2].split(b"data:")[1:]
    assert len(joined(map(json.loads, events), "output_ids")) == 3


def test_slow_senders_hold_up_nobody_and_are_answered_in_the_end(server):
    request = head(f"Content-Length: {len(SHORT)}") + SHORT
    with contextlib.ExitStack() as stack:
        slow = {cut: stack.enter_context(connect(server)) for cut in range(1, len(request), 7)}
        for cut, connection in slow.items():
            connection.sendall(request[:cut])
        wanted = as_list(server.generate(**json.loads(SHORT))["output_ids"])
        for cut, connection in slow.items():
            connection.sendall(request[cut:])
            assert read_response(connection)[1]["output_ids"] == wanted


def test_the_requests_of_unstreamed_clients_that_leave_end(server):
    endless = {"max_tokens": 130_000, "ignore_eos": True}
    tensor = {"name": "input_ids", "datatype": "INT32", "shape": [1], "data": [5]}
    text = {"text_input": "a", "max_tokens": 130_000, "min_tokens": 130_000}
    server.await_idle()
    before = server.metric("requests_total", outcome="cancelled")
    connections = [
        server.send(GENERATE, {"input_ids": [5]} | endless),
        server.send(GENERATE + "_stream", {"input_ids": [5]} | endless),
        server.send(INFER, {"inputs": [tensor], "parameters": endless}),
        server.send("/v2/models/vllm_model/generate", {"text_input": "a"} | endless),
        server.send("/v2/models/ensemble/generate", text),
        server.send("/v2/models/tensorrt_llm_bls/generate", text),
    ]
    eventually(lambda: server.metric("requests_running") == len(connections))
    for connection in connections:
        connection.close()
    eventually(lambda: server.metric("requests_total", outcome="cancelled") == before + len(connections))
    server.await_idle()

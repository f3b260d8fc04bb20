"""No gRPC request can crash or stall Triton, and a refusal ends only its own stream."""

import asyncio
import queue
import socket
from unittest import mock

import grpc
import hpack
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
from tritonclient.grpc import service_pb2

from headrace_triton.launch.guard import frames
from headrace_triton.launch.guard.relay import FrameRelay
from support.http2 import OPENING, SERVICE, SETTINGS, header_block, padded, prefixed, request, split_frames
from support.serving import TIMEOUT, eventually

CLASSIFIED = [{"name": "text_output", "parameters": {"classification": {"int64_param": 1}}}]
MANY = [f"name{index}" for index in range(100_000)]
ENDLESS = {"stream": {"bool_param": True}, "ignore_eos": {"bool_param": True}, "max_tokens": {"int64_param": 10**5}}
SHORT = {"max_tokens": 3, "ignore_eos": True}
REFUSED = {
    "classification": lambda: request(outputs=CLASSIFIED),
    "more inputs than the limit of 1024": lambda: request(inputs=[{"name": name} for name in MANY]),
    "more raw inputs than the limit of 1024": lambda: request(raw_input_contents=[b""] * 100_000),
    "more outputs than the limit of 1024": lambda: request(outputs=[{"name": name} for name in MANY]),
    "more parameters than the limit of 1024": lambda: request(parameters={name: {} for name in MANY}),
    "more unknown fields than the limit of 1024": lambda: request() + b"\x78\x00" * 100_000,
    "more fields than the limit of 65536": lambda: request(inputs=[{"contents": {"bytes_contents": [b""] * 100_000}}]),
    "up to 32 integers": lambda: request(shape=[1] * 100_000),
    "integers from 0": lambda: request(shape=[-1]),
    "the limit is 2147483647 elements": lambda: request(shape=[2**62]),
    "has 100000 bytes; the limit is 65536": lambda: request(id="a" * 100_000),
}


@pytest.fixture
def channel(crowded):
    """A stream that was open on the connection before the test must still answer after it."""
    with grpc.insecure_channel(crowded.grpc) as channel:
        requests = queue.SimpleQueue()
        neighbor = channel.stream_stream(SERVICE + "ModelStreamInfer")(iter(requests.get, None), timeout=TIMEOUT)

        def check():
            requests.put(request())
            response = service_pb2.ModelStreamInferResponse.FromString(next(neighbor))
            assert num_tokens(response.infer_response) == 3

        check()
        yield channel
        check()
        requests.put(None)
        assert list(neighbor) == []


def num_tokens(response):
    return triton.InferResult(response).as_numpy("output_ids").size


def infer(channel, message, **options):
    return channel.unary_unary(SERVICE + "ModelInfer")(message, timeout=TIMEOUT, **options)


def exchange(server, data):
    """Returns the trailers and the data of stream 1."""
    host, port = server.grpc.split(":")
    received = b""
    with socket.create_connection((host, int(port)), TIMEOUT) as connection:
        connection.sendall(
            OPENING + frames.frame(frames.HEADERS, frames.END_HEADERS, 1, header_block(hpack.Encoder(), "ModelInfer"))
        )
        connection.sendall(data)
        while (response := response_in(received)) is None:
            piece = connection.recv(2**16)
            assert piece
            received += piece
    return response


def response_in(received):
    """Returns the trailers and the data, or None before the trailers. Like a client, it ignores what follows them."""
    decoder = hpack.Decoder()
    data = b""
    for kind, flags, _, payload in split_frames(received):
        if kind == frames.DATA:
            data += payload
        elif kind == frames.HEADERS:
            headers = dict(decoder.decode(payload))
            if flags & frames.END_STREAM:
                return headers, data
    return None


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
@pytest.mark.parametrize("cause", REFUSED)
def test_a_harmful_request_is_refused_by_name(channel, cause, compression):
    with pytest.raises(grpc.RpcError) as raised:
        infer(channel, REFUSED[cause](), compression=compression)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in raised.value.details()


def test_a_refusal_ends_a_stream_in_mid_answer_and_frees_its_request(crowded, channel):
    requests = queue.SimpleQueue()
    responses = channel.stream_stream(SERVICE + "ModelStreamInfer")(iter(requests.get, None), timeout=TIMEOUT)
    requests.put(request("headrace", parameters=ENDLESS))
    assert not service_pb2.ModelStreamInferResponse.FromString(next(responses)).error_message
    requests.put(request("headrace", outputs=CLASSIFIED))
    with pytest.raises(grpc.RpcError, match="classification"):
        list(responses)
    requests.put(None)
    crowded.await_idle()


def test_an_error_may_end_a_stream_whose_other_requests_are_still_answering(crowded, channel):
    """In Triton's own form of this mode, a few such streams crash the server."""
    bad = request("headrace", parameters={"top_p": {"int64_param": 7}})
    requests = [request("headrace", parameters=ENDLESS), request("headrace"), bad, bad]
    stream = channel.stream_stream(SERVICE + "ModelStreamInfer")
    for _ in range(30):
        with pytest.raises(grpc.RpcError, match="top_p") as raised:
            list(stream(iter(requests), timeout=TIMEOUT, metadata=[("triton_grpc_error", "true")]))
        assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    crowded.await_idle()


def test_a_deadline_ends_its_requests(crowded, channel):
    before = crowded.metric("requests_total", outcome="cancelled")
    requests = [request("headrace", parameters=ENDLESS | {"n": {"int64_param": 8}})] * 4
    with pytest.raises(grpc.RpcError) as raised:
        list(channel.stream_stream(SERVICE + "ModelStreamInfer")(iter(requests), timeout=0.3))
    assert raised.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    eventually(lambda: crowded.metric("requests_total", outcome="cancelled") >= before + 4)
    crowded.await_idle()


def test_refused_bytes_do_not_use_up_the_connections_window(channel):
    message = request(shape=[-1], raw_input_contents=[bytes(2**22)])
    for _ in range(30):
        with pytest.raises(grpc.RpcError, match="shape"):
            infer(channel, message)


def test_large_metadata_ends_only_its_own_stream(channel):
    with pytest.raises(grpc.RpcError, match="metadata size exceeds"):
        infer(channel, request(), metadata=[("note", "a" * 1_000_000)])


def test_a_huge_message_is_refused_from_its_first_bytes(crowded):
    trailers, _ = exchange(crowded, frames.frame(frames.DATA, 0, 1, prefixed(request(), length=2 * 10**9)))
    assert trailers["grpc-status"] == "8"
    assert "max_request_bytes" in trailers["grpc-message"]


def test_tritons_end_of_a_stream_does_not_overtake_a_refusal():
    """On a new connection a refusal waits for Triton's settings, and Triton's own error can come in the same read."""
    client = mock.Mock(**{"is_closing.return_value": False, "get_write_buffer_size.return_value": 0})
    relay = FrameRelay(client, mock.Mock(), mock.Mock())
    relay.connection_made(mock.Mock())
    relay.open_stream(1)
    relay.refuse(1, frames.GrpcError("too large", frames.Status.RESOURCE_EXHAUSTED))
    settings = frames.frame(SETTINGS, 0, 0, b"")
    block = hpack.Encoder().encode([(":status", "200"), ("grpc-status", "13")])
    tritons_error = frames.frame(frames.HEADERS, frames.END_HEADERS | frames.END_STREAM, 1, block)
    relay.data_received(settings + tritons_error)
    received = b"".join(call.args[0] for call in client.write.call_args_list)
    assert received.startswith(settings)
    assert received.endswith(tritons_error)  # It must still arrive, since it may change the client's HPACK table.
    trailers, _ = response_in(received)
    assert trailers["grpc-status"] == "8"


def test_a_message_may_come_byte_by_byte_with_padding(crowded):
    data = b"".join(padded(frames.DATA, 0, 1, bytes([byte]), 2) for byte in prefixed(request()))
    trailers, answer = exchange(crowded, data + frames.frame(frames.DATA, frames.END_STREAM, 1, b""))
    assert trailers["grpc-status"] == "0"
    assert num_tokens(service_pb2.ModelInferResponse.FromString(answer[5:])) == 3


@pytest.mark.parametrize("algorithm", [None, "gzip", "deflate"])
def test_tritonclient_works_with_and_without_compression(crowded, algorithm):
    inputs = [triton.InferInput("input_ids", [500], "INT32").set_data_from_numpy(np.full(500, 5, np.int32))]
    options = {"parameters": SHORT, "compression_algorithm": algorithm}

    async def with_aio():
        async with triton_aio.InferenceServerClient(crowded.grpc) as client:
            return await client.infer("headrace_unary", inputs, **options)

    with triton.InferenceServerClient(crowded.grpc) as client:
        assert client.is_server_ready()
        assert client.infer("headrace_unary", inputs, **options).as_numpy("output_ids").size == 3
    assert asyncio.run(with_aio()).as_numpy("output_ids").size == 3


def test_the_standard_health_check_answers(channel):
    assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=TIMEOUT) == b"\x08\x01"

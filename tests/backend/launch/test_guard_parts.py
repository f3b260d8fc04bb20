"""The gRPC guard between a scripted client and a scripted Triton, with the bytes split at random places."""

import asyncio
import gzip
import random
import zlib
from urllib.parse import unquote

import hpack
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from headrace_triton.api_keys import ApiKeys
from headrace_triton.launch.endpoints import DEFAULT_PORTS, Endpoints
from headrace_triton.launch.guard import calls, frames
from headrace_triton.launch.guard.connection import GrpcConnection, GrpcPort, MessageMemory
from headrace_triton.launch.guard.frames import (
    CONTINUATION,
    DATA,
    END_HEADERS,
    END_STREAM,
    HEADERS,
    RST_STREAM,
    GrpcError,
    frame,
)
from headrace_triton.launch.guard.relay import FrameRelay
from headrace_triton.launch.proxy.policy import Policy
from support.http2 import OPENING, SETTINGS, header_block, padded, prefixed, request, split_frames

CLASSIFIED = [{"name": "text_output", "parameters": {"classification": {"int64_param": 1}}}]
LARGE = [bytes(200_000)]
TYPED = [{"name": "a", "shape": [2, 300], "contents": {"int_contents": range(600), "bytes_contents": [b"", b"b"]}}]
GOOD = [b"", request(), request(inputs=TYPED), request("numbers", outputs=CLASSIFIED), request() + b"\x7d1234"]
BAD = [
    (request(outputs=CLASSIFIED), "classification"),
    (request("numbers", outputs=CLASSIFIED) + request(), "classification"),
    (request(inputs=[{}] * 1025), "more inputs than the limit of 1024"),
    (request(shape=[1] * 33), "up to 32 integers"),
    (request(shape=[2**20, 0, 2**20]), "2147483647 elements"),
    (request() + b"\x78\x00" * 1025, "more unknown fields"),
    (request()[:-1], "not a valid protobuf"),
    (b"\x2a\x01\x0a\x01a", "not a valid protobuf"),
    (b"\xb2\x80\x80\x80\x10\x00", "not a valid protobuf"),
]


class Wire:
    """It stands in for a transport."""

    def __init__(self):
        self.written = bytearray()
        self.is_closed = False
        self.is_reading = True

    def write(self, data):
        self.written += data

    def close(self):
        self.is_closed = True

    abort = close

    def is_closing(self):
        return self.is_closed

    def get_write_buffer_size(self):
        return 0

    def pause_reading(self):
        self.is_reading = False

    def resume_reading(self):
        self.is_reading = True


class Rig:
    """It is also the guard's upstream."""

    def __init__(self, keys=(), memory=2**30):
        policy = Policy(ApiKeys.of(keys), 1000, ["control"], ["numbers"], lambda: None)
        self.client = Wire()
        self.triton = Wire()
        self.encoder = hpack.Encoder()
        self.left = []
        self.connection = GrpcConnection(GrpcPort(self, policy, MessageMemory(memory), 1, self.left.append))
        self.connection.connection_made(self.client)
        self.connection.data_received(OPENING)

    async def connect(self, relay):
        self.relay = relay
        relay.connection_made(self.triton)
        relay.data_received(frame(SETTINGS, 0, 0, b""))

    def opening(self, stream_id, *extra, method="ModelStreamInfer"):
        return frame(HEADERS, END_HEADERS, stream_id, header_block(self.encoder, method, *extra))

    async def send(self, *pieces):
        """Returns once a last frame, of no known type, has passed the guard."""
        last = frame(99, 0, 0, b"%d" % len(self.triton.written))
        for piece in (*pieces, last):
            self.connection.data_received(piece)
            await asyncio.sleep(0)
        while not self.triton.written.endswith(last):
            assert not self.client.is_closed
            await asyncio.sleep(0)

    def at_triton(self, kind, stream_id):
        sent = split_frames(self.triton.written[len(frames.PREFACE) :])
        return b"".join(one[3] for one in sent if (one[0], one[2]) == (kind, stream_id))

    def metadata(self, stream_id):
        return dict(hpack.Decoder().decode(self.at_triton(HEADERS, stream_id)))

    def is_half_closed(self, stream_id):
        return (DATA, END_STREAM, stream_id, b"") in split_frames(self.triton.written[len(frames.PREFACE) :])

    def at_client(self, kind, stream_id):
        return [one[3] for one in split_frames(self.client.written) if (one[0], one[2]) == (kind, stream_id)]

    def error(self, stream_id):
        blocks = self.at_client(HEADERS, stream_id)
        return unquote(dict(hpack.Decoder().decode(blocks[0]))["grpc-message"]) if blocks else None


def cut(draws, data, most=40):
    places = sorted(draws.choices(range(len(data) + 1), k=draws.randint(0, most)))
    return [data[start:end] for start, end in zip([0, *places], [*places, len(data)], strict=True)]


@pytest.mark.parametrize("seed", range(4 * len(BAD)))
def test_the_verdict_and_the_windows_do_not_depend_on_how_bytes_are_split(seed):
    draws = random.Random(seed)
    encoding, compress = draws.choice([("gzip", gzip.compress), ("deflate", zlib.compress)])

    def encoded(message):
        return prefixed(compress(message), True) if draws.random() < 0.5 else prefixed(message)

    bad, cause = BAD[seed % len(BAD)]
    contents = {1: b"".join(map(encoded, draws.choices(GOOD, k=8))), 3: encoded(request()) + encoded(bad)}
    pieces = {stream_id: cut(draws, content) for stream_id, content in contents.items()}
    order = [stream_id for stream_id in pieces for _ in pieces[stream_id]]
    draws.shuffle(order)
    data = b""
    for stream_id in order:
        piece = pieces[stream_id].pop(0)
        is_padded = draws.random() < 0.3
        data += padded(DATA, 0, stream_id, piece, draws.randrange(9)) if is_padded else frame(DATA, 0, stream_id, piece)

    async def run():
        rig = Rig()
        block = header_block(rig.encoder, "ModelStreamInfer", ("grpc-encoding", encoding))
        opening = padded(HEADERS, 0, 1, block[:7], 3) + frame(CONTINUATION, END_HEADERS, 1, block[7:])
        await rig.send(*cut(draws, opening + rig.opening(3, ("grpc-encoding", encoding)) + data, most=300))
        assert (rig.is_half_closed(1), rig.is_half_closed(3)) == (False, True)
        assert rig.metadata(1).items() > dict(hpack.Decoder().decode(block)).items()
        return rig

    rig = asyncio.run(run())
    assert (rig.at_triton(DATA, 1), rig.error(1)) == (contents[1], None)
    assert cause in rig.error(3)
    assert contents[3][:-1].startswith(rig.at_triton(DATA, 3))
    given_back = sum(map(int.from_bytes, rig.at_client(frames.WINDOW_UPDATE, 0)))
    assert given_back + len(rig.at_triton(DATA, 1) + rig.at_triton(DATA, 3)) == len(data) - 9 * len(order)


@pytest.mark.parametrize("seed", range(40))
def test_a_refusal_fits_between_tritons_frames_wherever_they_are_split(seed):
    draws = random.Random(seed)
    own = [(SETTINGS, 0, 0, b""), (HEADERS, END_HEADERS, 1, b"\x88"), (DATA, 0, 1, bytes(30))]
    own += [(HEADERS, 0, 3, b"\x88"), (CONTINUATION, END_HEADERS, 3, b"\x88"), (DATA, 0, 3, bytes(9))]
    pieces = cut(draws, b"".join(frame(*one) for one in own))
    client = Wire()
    relay = FrameRelay(client, lambda stream_id: None, lambda token: None)
    relay.connection_made(Wire())
    relay.open_stream(1)
    relay.open_stream(3)
    moment = draws.randrange(len(pieces))
    for index, piece in enumerate(pieces):
        if index == moment:
            relay.refuse(1, GrpcError("no"))
        relay.data_received(piece)
    received = split_frames(client.written)
    trailers, reset = (one for one in received if one not in own)
    before = received[: received.index(trailers)]
    kept = [one for one in own if one[:3] != (DATA, 0, 1) or one in before]
    assert [one for one in received if one in own] == kept
    assert before[-1] != own[3]
    assert reset[0] == RST_STREAM
    assert (":status" in dict(hpack.Decoder().decode(trailers[3]))) == (own[1] not in before)


@pytest.mark.parametrize(
    ("method", "key", "message", "cause"),
    [
        ("ModelInfer", "a", prefixed(request("control", raw_input_contents=LARGE)), None),
        ("ModelInfer", "a", prefixed(request("control", raw_input_contents=LARGE) + request()), "max_request_bytes"),
        ("ModelInfer", "a", prefixed(b"\x3a", length=10**9), "max_request_bytes"),
        ("ModelInfer", "a", prefixed(b"", length=2**31), "the limit is 2147483647"),
        ("ModelInfer", "a", prefixed(gzip.compress(request(raw_input_contents=LARGE)), True), "max_request_bytes"),
        ("ModelInfer", "a", prefixed(gzip.compress(request())[:-1], True), "ends too early"),
        ("ModelInfer", "a", prefixed(gzip.compress(request()) + b"a", True), "goes on after"),
        ("ModelInfer", "b", prefixed(b"", length=9), "API key"),
        ("ModelReady", "b", prefixed(b"\x0a\x01a"), None),
        ("ModelReady", "a", prefixed(b"", length=200_000), "131072 for this method"),
        ("RepositoryModelLoad", "a", prefixed(b"", length=10**9), None),
        ("RepositoryModelLoad", "b", prefixed(b"", length=10**9), "131072 for this method"),
    ],
    ids=lambda value: "message" if isinstance(value, bytes) else None,
)
def test_the_size_limit_follows_the_method_the_key_and_the_model(method, key, message, cause):
    async def run():
        rig = Rig(keys=["a"])
        extra = [("authorization", f"Bearer {key}"), ("grpc-encoding", "gzip")]
        await rig.send(rig.opening(1, *extra, method=method), frame(DATA, 0, 1, message))
        return rig

    rig = asyncio.run(run())
    assert (rig.at_triton(DATA, 1) == message) == (cause is None)
    assert rig.error(1) is None if cause is None else cause in rig.error(1)


def test_the_largest_unfinished_message_gives_way_and_a_cancelled_one_counts_no_more():
    def start(rig, stream_id, size):
        message = prefixed(request("control", raw_input_contents=[bytes(size)]))
        return rig.opening(stream_id) + frame(DATA, 0, stream_id, message[:-1])

    async def run():
        rig = Rig(memory=1_000_000)
        await rig.send(start(rig, 1, 900_000), frames.reset(1, frames.CANCEL), start(rig, 3, 700_000))
        assert rig.error(3) is None
        await rig.send(start(rig, 5, 400_000))
        assert "fill the limit of 1000000 bytes" in rig.error(3)
        assert (rig.error(1), rig.error(5)) == (None, None)

    asyncio.run(run())


@pytest.mark.parametrize("way", ["cancel", "deadline", "refusal", "disconnect"])
def test_a_call_that_ends_early_is_reported_to_the_models_and_not_reset(way):
    async def run():
        rig = Rig()
        extra = [("headrace_client", "forged"), ("grpc-timeout", "50m" if way == "deadline" else "1H")]
        await rig.send(rig.opening(1, *extra), frame(DATA, 0, 1, prefixed(request())))
        if way == "cancel":
            await rig.send(frames.reset(1, frames.CANCEL), frames.reset(1, frames.CANCEL))
        elif way == "refusal":
            await rig.send(frame(DATA, 0, 1, prefixed(request(outputs=CLASSIFIED))))
        elif way == "disconnect":
            rig.client.close()
            rig.connection.connection_lost(None)
        while not rig.left:
            await asyncio.sleep(0.001)
        assert "grpc-timeout" not in rig.metadata(1)
        assert rig.left == [rig.metadata(1)["headrace_client"]] != ["forged"]
        assert rig.is_half_closed(1)
        assert not rig.triton.is_closed
        rig.relay.data_received(frame(DATA, 0, 1, bytes(70)) + frames.headers(1, END_STREAM, [(b"grpc-status", b"0")]))
        assert rig.at_client(DATA, 1) == []
        assert rig.at_triton(frames.WINDOW_UPDATE, 0) == (70).to_bytes(4)
        assert rig.at_triton(RST_STREAM, 1) == b""
        assert rig.triton.is_closed == (way == "disconnect")
        if way == "deadline":
            assert rig.error(1) == "Deadline Exceeded"

    asyncio.run(run())


def test_a_canceled_call_that_goes_on_is_reset_in_the_end(monkeypatch):
    monkeypatch.setattr(calls, "RESET_SECONDS", 0.001)

    async def run():
        rig = Rig()
        await rig.send(rig.opening(1), frame(DATA, 0, 1, prefixed(request())), frames.reset(1, frames.CANCEL))
        await asyncio.sleep(0.01)
        assert rig.at_triton(RST_STREAM, 1) == frames.CANCEL.to_bytes(4)

    asyncio.run(run())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("top_p must not be 'UNAVAILABLE: é'", 3),
        ("a" * 50_000, 3),
        ("UNAVAILABLE: the queue is full", 14),
        ("in ensemble 'ensemble', INTERNAL: NaN", 13),
        ("CANCELLED: the request timed out", 1),
        ("Server not ready", 14),
    ],
    ids=lambda value: str(value)[:12],
)
def test_the_first_error_becomes_the_status_wherever_responses_are_split(message, status, seed):
    def response(**fields):
        return prefixed(service_pb2.ModelStreamInferResponse(**fields).SerializeToString())

    draws = random.Random(seed)
    good = b"".join(response(infer_response={"id": "\n" * size}) for size in (0, 10, 40_000, 3)) + response()
    sent = good + response(error_message=message, infer_response={"id": "a"}) + good
    data = b"".join(frames.data(1, piece) for piece in cut(draws, sent, most=300))

    async def run():
        rig = Rig()
        await rig.send(rig.opening(1, ("triton_grpc_error", "true")), frame(DATA, 0, 1, prefixed(request())))
        for piece in cut(draws, data):
            rig.relay.data_received(piece)
        return rig

    rig = asyncio.run(run())
    assert "triton_grpc_error" not in rig.metadata(1)
    assert b"".join(rig.at_client(DATA, 1)) == good
    assert rig.error(1)[:2000] == message[:2000]
    assert dict(hpack.Decoder().decode(rig.at_client(HEADERS, 1)[0]))["grpc-status"] == str(status)
    assert sum(np.frombuffer(rig.at_triton(frames.WINDOW_UPDATE, 0), ">u4")) == len(sent) - len(good)


def test_a_side_that_does_not_read_holds_the_other_back():
    async def run():
        rig = Rig()
        await rig.send(rig.opening(1))
        rig.connection.pause_writing()
        assert not rig.triton.is_reading
        rig.connection.resume_writing()
        assert rig.triton.is_reading
        rig.relay.pause_writing()
        message = prefixed(request("control", raw_input_contents=LARGE))
        rig.connection.data_received(frame(DATA, 0, 1, message))
        for _ in range(100):
            await asyncio.sleep(0)
        assert not rig.client.is_reading
        assert len(rig.at_triton(DATA, 1)) <= frames.MAX_PAYLOAD_BYTES
        rig.relay.resume_writing()
        await rig.send()
        assert rig.at_triton(DATA, 1) == message

    asyncio.run(run())


@pytest.mark.parametrize(
    ("argument", "is_guarded"),
    [("--grpc-use-ssl=false", True), ("--grpc-use-ssl=1", False), ("--grpc-use-ssl-mutual=true", False)],
)
def test_encrypted_grpc_goes_straight_to_triton(argument, is_guarded):
    assert ("grpc" in Endpoints.choose("127.0.0.1", DEFAULT_PORTS, [argument]).proxied) == is_guarded

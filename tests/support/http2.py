"""Writes and reads gRPC's frames by hand, for what a gRPC library would not send."""

import hpack
from tritonclient.grpc import service_pb2

from headrace_triton.launch.guard import frames

SERVICE = "/inference.GRPCInferenceService/"
SETTINGS = 4
OPENING = frames.PREFACE + frames.frame(SETTINGS, 0, 0, b"")


def request(model="headrace_unary", shape=(1,), **fields):
    """It asks for three tokens, unless `fields` spoil it."""
    fields.setdefault("inputs", [{"name": "input_ids", "datatype": "INT32", "shape": shape}])
    fields.setdefault("raw_input_contents", [(5).to_bytes(4, "little")])
    fields.setdefault("parameters", {"max_tokens": {"int64_param": 3}, "ignore_eos": {"bool_param": True}})
    return service_pb2.ModelInferRequest(model_name=model, **fields).SerializeToString()


def prefixed(message, compressed=False, length=None):
    return bytes([compressed]) + (length or len(message)).to_bytes(4) + message


def header_block(encoder: hpack.Encoder, method, *extra):
    fields = [(":method", "POST"), (":scheme", "http"), (":path", SERVICE + method), (":authority", "localhost")]
    return encoder.encode([*fields, ("content-type", "application/grpc"), ("te", "trailers"), *extra])


def padded(kind, flags, stream_id, payload, count):
    return frames.frame(kind, flags | frames.PADDED, stream_id, bytes([count]) + payload + bytes(count))


def split_frames(data):
    """Returns the type, flags, stream and payload of each whole frame."""
    found = []
    offset = 0
    while offset + 9 <= len(data):
        word, flags, stream_id = frames.FRAME_HEADER.unpack_from(data, offset)
        start = offset + 9
        offset = start + (word >> 8)
        if offset <= len(data):
            found.append((word & 0xFF, flags, stream_id, bytes(data[start:offset])))
    return found

"""Divides a call's headers into those for Triton and those that the guard applies itself."""

import re
from dataclasses import dataclass

from headrace_triton.launch.guard.frames import Fields, GrpcError, Status
from headrace_triton.launcher_link import CLIENT_PARAMETER

MAX_METADATA_BYTES = 16_000
"""Triton refuses less than this. With the guard's own header, the block still fits into one frame."""

_FIELD_OVERHEAD_BYTES = 32
_STREAM_METHOD = b"/inference.GRPCInferenceService/ModelStreamInfer"
_TIMEOUT = b"grpc-timeout"
_ERROR_MODE = b"triton_grpc_error"
_SECONDS_BY_UNIT = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}


@dataclass(frozen=True, slots=True)
class Metadata:
    forwarded: Fields
    timeout: float | None
    """The seconds until the call's deadline."""
    ends_at_first_error: bool


def read_metadata(fields: Fields) -> Metadata:
    """Raises `GrpcError` to refuse the call."""
    size = sum(len(name) + len(value) + _FIELD_OVERHEAD_BYTES for name, value in fields)
    if size > MAX_METADATA_BYTES:
        message = f"the metadata size exceeds the limit of {MAX_METADATA_BYTES} bytes"
        raise GrpcError(message, Status.RESOURCE_EXHAUSTED)
    values = dict(fields)
    ends_at_first_error = values.get(_ERROR_MODE) == b"true" and values.get(b":path") == _STREAM_METHOD
    withheld = {_TIMEOUT, _ERROR_MODE, CLIENT_PARAMETER.encode()}
    if ends_at_first_error:
        withheld.add(b"grpc-accept-encoding")  # The guard must be able to read the responses.
    forwarded = [(name, value) for name, value in fields if name not in withheld]
    timeout = _seconds(values[_TIMEOUT]) if _TIMEOUT in values else None
    return Metadata(forwarded, timeout, ends_at_first_error)


def _seconds(timeout: bytes) -> float:
    match = re.fullmatch(rb"(\d{1,10})([HMSmun])", timeout)
    if match is None:
        raise GrpcError("grpc-timeout must be a number and a unit, such as 100m")
    return int(match[1]) * _SECONDS_BY_UNIT[match[2]]

"""Follows the gRPC messages that a client sends on one stream, and decides whether they may reach Triton."""

import asyncio
import zlib
from collections.abc import Sequence

from headrace_triton.api_keys import AUTHORIZATION, AuthenticationError
from headrace_triton.launch.guard.fields import FieldWalker
from headrace_triton.launch.guard.frames import MESSAGE_PREFIX_BYTES, GrpcError, Status
from headrace_triton.launch.proxy.bodies import SMALL_BODY_BYTES
from headrace_triton.launch.proxy.policy import Policy

MAX_MESSAGE_BYTES = 2**31 - 1

_SERVICE = b"/inference.GRPCInferenceService/"
_INFERENCE = (_SERVICE + b"ModelInfer", _SERVICE + b"ModelStreamInfer")
_LOAD = _SERVICE + b"RepositoryModelLoad"
_WINDOW_BITS = {b"gzip": zlib.MAX_WBITS | 16, b"deflate": zlib.MAX_WBITS}
_INFLATED_PIECE_BYTES = 2**15
_MIN_HELD_BYTES = 2**16


class MessageReader:
    """Raises `GrpcError` to refuse its stream."""

    def __init__(self, policy: Policy, headers: Sequence[tuple[bytes, bytes]]) -> None:
        names = [name for name, _ in headers]
        if names.count(b":path") > 1 or names.count(b"grpc-encoding") > 1:
            raise GrpcError("the request has the header :path or grpc-encoding twice")
        values = dict(headers)
        self._policy = policy
        self._method = values.get(b":path")
        self._window_bits = _WINDOW_BITS.get(values.get(b"grpc-encoding", b""))
        self._key_error: str | None = None
        authorization = values.get(AUTHORIZATION.encode())
        try:
            policy.keys.tenant_of(None if authorization is None else authorization.decode("latin-1"))
        except AuthenticationError as error:
            self._key_error = str(error)
        self._prefix = b""
        self._length = 0
        self._num_missing = 0
        self._num_inflated = 0
        self._inflater: zlib._Decompress | None = None
        self._walker: FieldWalker | None = None

    @property
    def held_bytes(self) -> int:
        """What the unfinished message costs. Even a short one has buffers in Triton and here."""
        if self._walker is None:
            return 0
        return max(self._length - self._num_missing, self._num_inflated, _MIN_HELD_BYTES)

    async def feed(self, data: bytes) -> None:
        """Takes the stream's next bytes, which may go on to Triton unless it raises."""
        while data:
            if self._walker is None:
                wanted = MESSAGE_PREFIX_BYTES - len(self._prefix)
                self._prefix += data[:wanted]
                data = data[wanted:]
                if len(self._prefix) < MESSAGE_PREFIX_BYTES:
                    return
                self._walker = self._begin()
            piece = data[: self._num_missing]
            data = data[len(piece) :]
            self._num_missing -= len(piece)
            await self._walk(self._walker, piece)
            if self._num_missing == 0:
                self._finish(self._walker)
                if data:
                    await asyncio.sleep(0)  # One frame can hold thousands of messages.

    def _begin(self) -> FieldWalker:
        is_inference = self._method in _INFERENCE
        # This waits for a message because tritonclient's send raises on a stream that has failed already.
        if is_inference and self._key_error is not None:
            raise GrpcError(self._key_error, Status.UNAUTHENTICATED)
        is_compressed = self._prefix[0] != 0
        if is_compressed:
            if self._window_bits is None:
                raise GrpcError("the message is compressed, so grpc-encoding must be gzip or deflate")
            self._inflater = zlib.decompressobj(self._window_bits)
        self._length = int.from_bytes(self._prefix[1:])
        self._num_missing = self._length
        self._num_inflated = 0
        self._prefix = b""
        return FieldWalker(is_inference)

    async def _walk(self, walker: FieldWalker, piece: bytes) -> None:
        self._check_size(walker.model)
        if self._inflater is None:
            walker.feed(piece)
        else:
            while inflated := _inflate(self._inflater, piece):
                self._num_inflated += len(inflated)
                walker.feed(inflated)
                self._check_size(walker.model)
                piece = self._inflater.unconsumed_tail
                await asyncio.sleep(0)
        self._check_size(walker.model)

    def _finish(self, walker: FieldWalker) -> None:
        if self._inflater is not None and not self._inflater.eof:
            raise GrpcError("the compressed message ends too early")
        walker.finish()
        # Triton divides by zero when it classifies an output of text.
        if walker.classifies and walker.model not in self._policy.textless_models:
            raise GrpcError("classification is not supported for a model that may have outputs of text")
        self._walker = None
        self._inflater = None

    def _check_size(self, model: bytes | None) -> None:
        size = max(self._length, self._num_inflated)
        if size <= SMALL_BODY_BYTES:
            return
        limit, reason = self._size_limit(model)
        if size > limit:
            message = f"the request has {size} bytes or more; the limit is {limit} {reason}"
            raise GrpcError(message, Status.RESOURCE_EXHAUSTED)

    def _size_limit(self, model: bytes | None) -> tuple[int, str]:
        policy = self._policy
        if self._method == _LOAD and self._key_error is None:
            return MAX_MESSAGE_BYTES, "over gRPC"
        if self._method not in _INFERENCE:
            return SMALL_BODY_BYTES, "for this method"
        if policy.control_models and (model is None or model in policy.control_models):
            return MAX_MESSAGE_BYTES, "over gRPC, whatever max_request_bytes is"
        reason = f"over gRPC, which is the {policy.max_request_bytes} of max_request_bytes with room for the encoding"
        return policy.inference_limit.size, reason


def _inflate(inflater: "zlib._Decompress", piece: bytes) -> bytes:
    try:
        inflated = inflater.decompress(piece, _INFLATED_PIECE_BYTES)
    except zlib.error as error:
        raise GrpcError(f"the message cannot be decompressed: {error}") from None
    if inflater.unused_data:
        raise GrpcError("the message goes on after the end of its compressed data")
    return inflated

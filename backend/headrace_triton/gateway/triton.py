"""The gateway's gRPC client of Triton."""

import asyncio
import contextlib
import struct
from collections.abc import AsyncGenerator, Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import grpc
import msgspec
import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2, service_pb2_grpc

from headrace_triton.api_keys import AUTHORIZATION
from headrace_triton.gateway.errors import ApiError, from_triton

_STREAM_METHOD = "/inference.GRPCInferenceService/ModelStreamInfer"
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
)
_QUESTION_SECONDS = 30
_CANCEL_SECONDS = 2
_LENGTH = struct.Struct("<I")
_STATUS_BY_CODE = {
    grpc.StatusCode.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    grpc.StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    grpc.StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
}

Input = bool | str | bytes | Sequence[str] | NDArray[np.int32]
"""Text and bytes become a STRING tensor of one element."""


@dataclass(frozen=True)
class ModelRequest:
    """A request to a native Triton model."""

    model: str
    id: str
    authorization: str | None
    inputs: Mapping[str, Input]
    options: Mapping[str, Any] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    """If it is empty, all outputs are sent."""
    client_names: Mapping[str, str] = field(default_factory=dict)
    """What the HTTP client calls each input and option. Error messages use these names."""


class Tensors:
    """The outputs of one response. Each is decoded only when it is asked for."""

    __slots__ = ("_contents", "_outputs")

    def __init__(self, response: Any) -> None:
        self._outputs = response.outputs
        names = (output.name for output in self._outputs)
        self._contents: dict[str, bytes] = dict(zip(names, response.raw_output_contents, strict=True))

    def __contains__(self, name: str) -> bool:
        return name in self._contents

    def strings(self, name: str) -> list[bytes]:
        """An output that is absent has none."""
        content = self._contents.get(name, b"")
        values = []
        offset = 0
        while offset < len(content):
            start = offset + _LENGTH.size
            offset = start + _LENGTH.unpack_from(content, offset)[0]
            values.append(content[start:offset])
        return values

    def integer(self, name: str) -> int:
        """An output that is absent counts as 0."""
        return int.from_bytes(self._contents.get(name, b""), "little")

    def array(self, name: str, dtype: type) -> NDArray[Any]:
        shape = next(output.shape for output in self._outputs if output.name == name)
        return np.frombuffer(self._contents[name], dtype).reshape(shape)


class TritonClient:
    """Create it on the event loop that uses it. Its methods raise `ApiError`."""

    def __init__(self, target: str) -> None:
        self._target = target
        self._channel = grpc.aio.insecure_channel(target, _CHANNEL_OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        # Each call has one request, and gRPC's library takes far fewer steps if it knows that.
        self._infer = self._channel.unary_stream(_STREAM_METHOD, None, service_pb2.ModelStreamInferResponse.FromString)
        self._tasks: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        await self._channel.close()

    async def is_ready(self) -> bool:
        with self._translating_errors():
            reply = await self._stub.ServerReady(service_pb2.ServerReadyRequest(), timeout=_QUESTION_SECONDS)
        return bool(reply.ready)

    async def loaded_models(self) -> list[str]:
        """Reads the names from the statistics, since API keys close the repository's index."""
        with self._translating_errors():
            reply = await self._stub.ModelStatistics(service_pb2.ModelStatisticsRequest(), timeout=_QUESTION_SECONDS)
        return list(dict.fromkeys(model.name for model in reply.model_stats))

    async def config(self, model: str) -> Any:
        """Returns None for a model that is not loaded."""
        with self._translating_errors():
            try:
                request = service_pb2.ModelConfigRequest(name=model)
                return (await self._stub.ModelConfig(request, timeout=_QUESTION_SECONDS)).config
            except grpc.aio.AioRpcError as error:
                if "Request for unknown model" in (error.details() or ""):
                    return None
                raise

    async def ask(self, request: ModelRequest) -> Tensors:
        """Returns the only response of a request that does not stream."""
        async with contextlib.aclosing(self.stream(request)) as responses:
            (response,) = [response async for response in responses]
        return response

    async def stream(self, request: ModelRequest) -> AsyncGenerator[Tensors, None]:
        """Closing the generator cancels the request."""
        responses = asyncio.Queue[Any]()
        receiving = self._spawn(self._receive(self._start(request), responses))
        is_open = True
        try:
            while (response := await responses.get()) is not None:
                if isinstance(response, ApiError):
                    raise response
                if response.error_message:
                    is_open = False
                    raise from_triton(response.error_message, request.client_names)
                yield Tensors(response.infer_response)
        finally:
            if is_open and not receiving.done():
                self._spawn(self._cancel(request, receiving))

    def _start(self, request: ModelRequest) -> Any:
        metadata = [] if request.authorization is None else [(AUTHORIZATION, request.authorization)]
        return self._infer(_encode(request), metadata=metadata)

    async def _receive(self, call: Any, responses: asyncio.Queue[Any]) -> None:
        """Reads the responses in a task of its own, because canceling the task that reads a call cancels the call."""
        try:
            with self._translating_errors():
                async for response in call:
                    responses.put_nowait(response)
        except ApiError as error:
            responses.put_nowait(error)
        responses.put_nowait(None)

    async def _cancel(self, request: ModelRequest, receiving: asyncio.Task[None]) -> None:
        """The model is asked first, since a canceled gRPC call can hang a Triton that has no guard before it."""
        cancel = ModelRequest(request.model, request.id, request.authorization, {"task": "cancel"})
        with contextlib.suppress(grpc.aio.AioRpcError):
            async for _ in self._start(cancel):
                pass
        await asyncio.wait([receiving], timeout=_CANCEL_SECONDS)
        receiving.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            if status := _STATUS_BY_CODE.get(error.code()):
                code = "invalid_api_key" if status == HTTPStatus.UNAUTHORIZED else None
                raise ApiError(error.details(), status, code=code) from None
            message = f"Triton gives no answer over gRPC; it may be starting or stopping ({error.details()})"
            raise ApiError(message, HTTPStatus.SERVICE_UNAVAILABLE) from None


def _encode(request: ModelRequest) -> bytes:
    message = service_pb2.ModelInferRequest(model_name=request.model, id=request.id)
    if request.authorization is not None:
        # The parameter reaches the model even on a Triton that forwards no headers.
        message.parameters[AUTHORIZATION].string_param = request.authorization
    inputs = dict(request.inputs)
    if request.options:
        inputs["sampling_parameters"] = msgspec.json.encode(request.options)
    for name, value in inputs.items():
        datatype, size, content = _tensor(value)
        message.inputs.add(name=name, datatype=datatype, shape=[size])
        message.raw_input_contents.append(content)
    for name in request.outputs:
        message.outputs.add(name=name)
    return bytes(message.SerializeToString())


def _tensor(value: Input) -> tuple[str, int, bytes]:
    """Returns the data type, the number of elements, and the content."""
    if isinstance(value, bool):
        return "BOOL", 1, bytes([value])
    if isinstance(value, np.ndarray):
        return "INT32", value.size, value.tobytes()
    texts = [value] if isinstance(value, str | bytes) else value
    pieces = []
    for text in texts:
        encoded = text.encode() if isinstance(text, str) else text
        pieces += [_LENGTH.pack(len(encoded)), encoded]
    return "BYTES", len(texts), b"".join(pieces)

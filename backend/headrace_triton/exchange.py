"""One Triton request, from its tensors to its final response."""

import json
import time
from collections.abc import Mapping
from typing import Any

import triton_python_backend_utils as pb_utils

from headrace.errors import RequestError, UnavailableError, first_line
from headrace.request import Result
from headrace_triton.dialects.dialect import Dialect, Parsed

# By name, since Triton fills `pb_utils` only after it has imported the model.
_CODES: dict[type, str] = {RequestError: "INVALID_ARG", UnavailableError: "UNAVAILABLE"}


class Exchange:
    """Used by one thread at a time: Triton frees the request at the final response, even during a cancel check."""

    def __init__(self, request: Any, dialect: Dialect) -> None:
        self.arrived_at = time.monotonic()
        self._sender = request.get_response_sender()
        self._dialect = dialect
        # Triton 2.51 drops the other outputs without holding the GIL, which corrupts the heap.
        requested = request.requested_output_names()
        self._outputs = [tensor for tensor in dialect.outputs if tensor.name in requested]

    def parse(self, request: Any) -> Parsed:
        arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        inputs = {
            tensor.name: tensor.read(arrays[tensor.name]) for tensor in self._dialect.inputs if tensor.name in arrays
        }
        return self._dialect.parse(inputs, _parameters(request))

    def is_cancelled(self) -> bool:
        return bool(self._sender.is_cancelled())

    def send(self, result: Result) -> None:
        values = self._dialect.render(result)
        tensors = [
            pb_utils.Tensor(one.name, one.write(values[one.name])) for one in self._outputs if one.name in values
        ]
        self._sender.send(pb_utils.InferenceResponse(tensors), _flags(result.is_final))

    def fail(self, error: Exception) -> None:
        message = (str(error) or first_line(error)).encode(errors="backslashreplace").decode()
        if isinstance(error, UnavailableError):
            # A gRPC stream drops the code, and so does HTTP's generate in Triton 2.51. Clients must know to retry.
            message = f"UNAVAILABLE: {message}"
        code = getattr(pb_utils.TritonError, _CODES.get(type(error), "INTERNAL"))
        self._sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError(message, code)), _flags(final=True))


def _flags(final: bool) -> int:
    return pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if final else 0


def _parameters(request: Any) -> Mapping[str, Any]:
    try:
        return dict(json.loads(request.parameters() or "{}"))
    except ValueError as error:
        raise RequestError(
            f"the request parameters must be UTF-8 text or finite numbers: {first_line(error)}"
        ) from None

"""One Triton request, from its tensors to its final response."""

import time
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from headrace.errors import HeadraceError, RequestError, UnavailableError, first_line
from headrace_triton.configs.reading import ModelConfig
from headrace_triton.dialects.dialect import Outputs
from headrace_triton.dialects.tensors import stack_padded


class CancelledError(HeadraceError):
    """For dialects that end a cancelled request with an error."""


# By name, since Triton fills `pb_utils` only after it has imported the model.
_CODES: dict[type, str] = {RequestError: "INVALID_ARG", UnavailableError: "UNAVAILABLE", CancelledError: "CANCELLED"}


class Exchange:
    """Used by one thread at a time: Triton frees the request at the final response, even during a cancel check.

    Rows answer separately. A model that is not decoupled may respond only once, so there they wait for each other.
    """

    def __init__(self, request: Any, config: ModelConfig) -> None:
        self.arrived_at = time.monotonic()
        self.id: str = request.request_id()
        self._sender = request.get_response_sender()
        self._config = config
        # Triton 2.51 drops the other outputs without holding the GIL, which corrupts the heap.
        self._requested = set(request.requested_output_names())
        self._num_rows = self._num_open = 1
        self._held: dict[int, list[Outputs]] = {}
        self.closed = False

    def expect_rows(self, count: int) -> None:
        self._num_rows = self._num_open = count

    def is_cancelled(self) -> bool:
        """Also true once one row's error has ended the request for the others."""
        return self.closed or bool(self._sender.is_cancelled())

    def send(self, row: int, responses: list[Outputs], ends_row: bool) -> None:
        self._num_open -= ends_row
        if not self._config.decoupled:
            self._held[row] = responses
            if self._num_open or self.closed:
                return
            responses = [self._merge([outputs for index in sorted(self._held) for outputs in self._held[index]])]
        for outputs in responses:
            tensors = [pb_utils.Tensor(name, self._array(name, outputs)) for name in outputs.keys() & self._requested]
            self._respond(pb_utils.InferenceResponse(tensors), final=not self._num_open and outputs is responses[-1])

    def _array(self, name: str, outputs: Outputs) -> Any:
        return np.ascontiguousarray(outputs[name], self._config.output_types[name])

    def _merge(self, parts: list[Outputs]) -> Outputs:
        if len(parts) == 1:
            return parts[0]
        merged = {}
        for name in self._requested & {name for part in parts for name in part}:
            arrays = {index: self._array(name, part) for index, part in enumerate(parts) if name in part}
            some = next(iter(arrays.values()))
            nothing = np.empty((1, *[0] * (some.ndim - 1)), some.dtype)  # for a row that did not ask for it
            rows = [arrays.get(index, nothing) for index in range(len(parts))]
            merged[name] = stack_padded(rows, self._config.dialect.padding(name, parts[0]))
        return merged

    def fail(self, row: int, error: Exception) -> None:
        message = (str(error) or first_line(error)).encode(errors="backslashreplace").decode()
        if self._num_rows > 1:
            message = f"row {row}: {message}"
        if isinstance(error, UnavailableError):
            # A gRPC stream drops the code, and so does HTTP's generate in Triton 2.51. Clients must know to retry.
            message = f"UNAVAILABLE: {message}"
        self._num_open -= 1
        code = getattr(pb_utils.TritonError, _CODES.get(type(error), "INTERNAL"))
        response = pb_utils.InferenceResponse(error=pb_utils.TritonError(message, code))
        self._respond(response, final=not (self._num_open and self._config.decoupled))

    def abandon(self, error: Exception) -> None:
        """Ends all rows. The next cancel check then stops them."""
        self._num_rows = self._num_open = 1
        self.fail(0, error)

    def _respond(self, response: Any, final: bool) -> None:
        if not self.closed:
            self.closed = final
            self._sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if final else 0)

"""One Triton request, from its tensors to its final response."""

import threading
import time
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from headrace.base.errors import HeadraceError, RequestError, UnavailableError, first_line
from headrace.base.tenants import ANONYMOUS
from headrace_triton.configs.reading import ModelConfig
from headrace_triton.dialects.dialect import Outputs
from headrace_triton.dialects.tensors import stack_padded
from headrace_triton.shared_memory import room_for

MAX_ID_BYTES = 1024
MAX_PADDED_BYTES = 2**30
"""The largest output of a request whose rows share one response, each padded to the longest."""


class CancelledError(HeadraceError):
    """A request was cancelled or cut short, in a dialect that reports that as an error."""


# The codes are given by name, since Triton fills `pb_utils` only after it has imported the model.
_ERROR_CODES: dict[type, str] = {
    RequestError: "INVALID_ARG",
    UnavailableError: "UNAVAILABLE",
    CancelledError: "CANCELLED",
}


class Exchange:
    """Sends the responses of one Triton request. Any thread may call it.

    Triton frees the request at the final response, so a lock keeps other calls apart. Rows answer separately. They wait
    for each other only if they are a list's elements, or if the model is not decoupled and so may respond only once.
    """

    def __init__(self, request: Any, config: ModelConfig) -> None:
        self.arrived_at = time.monotonic()
        self.id = ""
        self.tenant = ANONYMOUS
        self.client: str | None = None
        """The token by which `headrace serve` reports that the client has left."""
        self.is_stopped = False
        """Whether a `stop` request has named it."""
        self.has_large_responses = False
        """Whether worker threads send its responses, in place of the responder's thread."""
        self.merges_rows = not config.decoupled
        """Whether all rows share one response."""
        self.is_logged = config.deployment.config.log_requests
        """Whether a refusal that the engine never sees gets a line in the log."""
        self.closed = False
        """Whether the final response has been sent."""
        self._sender = request.get_response_sender()
        self._config = config
        self._requested_outputs: set[str] = set()
        self._num_rows = 1
        self._num_open_rows = 1
        self._held_rows: dict[int, list[Outputs]] = {}
        self._lock = threading.RLock()

    def read_envelope(self, request: Any) -> None:
        """Reads the id and the names of the requested outputs. Raises `RequestError` if they cannot be used."""
        try:
            request_id = request.request_id()
            # Triton 2.51 drops the other outputs without holding the GIL, which corrupts the heap.
            self._requested_outputs = set(request.requested_output_names())
        except UnicodeDecodeError:
            raise RequestError("the request's id is not valid UTF-8") from None
        size = len(request_id.encode())
        if size > MAX_ID_BYTES:
            raise RequestError(f"the request's id has {size} bytes; the limit is {MAX_ID_BYTES}")
        self.id = request_id

    def expect_rows(self, count: int) -> None:
        self._num_rows = count
        self._num_open_rows = count

    def is_cancelled(self) -> bool:
        """It is also true once one row's error has ended the request. It never waits for a large send."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            return self.closed or bool(self._sender.is_cancelled())
        finally:
            self._lock.release()

    def send(self, row: int, responses: list[Outputs], ends_row: bool) -> None:
        """If this raises, the request is still open, and the caller must call `fail_all_rows`."""
        with self._lock:
            if ends_row:
                self._num_open_rows -= 1
            if self.closed:
                return
            if self.merges_rows:
                self._held_rows[row] = responses
                if self._num_open_rows:
                    return
                responses = [
                    self._merge([outputs for index in sorted(self._held_rows) for outputs in self._held_rows[index]])
                ]
            for outputs in responses:
                arrays = {name: self._array(name, outputs) for name in outputs.keys() & self._requested_outputs}
                with room_for(arrays.values()):
                    tensors = [pb_utils.Tensor(name, array) for name, array in arrays.items()]
                    is_final = not self._num_open_rows and outputs is responses[-1]
                    self._respond(pb_utils.InferenceResponse(tensors), is_final)

    def _array(self, name: str, outputs: Outputs) -> Any:
        return np.ascontiguousarray(outputs[name], self._config.output_types[name])

    def _merge(self, parts: list[Outputs]) -> Outputs:
        """Joins the responses of all rows along the batch axis."""
        if len(parts) == 1:
            return parts[0]
        merged = {}
        for name in self._requested_outputs & {name for part in parts for name in part}:
            arrays = {index: self._array(name, part) for index, part in enumerate(parts) if name in part}
            example = next(iter(arrays.values()))
            # A row that did not ask for this output gets only padding.
            empty_row = np.empty((1,) + (0,) * (example.ndim - 1), example.dtype)
            rows = [arrays.get(index, empty_row) for index in range(len(parts))]
            padding = self._config.dialect.padding(name, parts[0])
            merged[name] = stack_padded(rows, padding, MAX_PADDED_BYTES)
        return merged

    def fail(self, row: int, error: Exception) -> None:
        message = (str(error) or first_line(error)).encode(errors="backslashreplace").decode()
        code = next((name for kind, name in _ERROR_CODES.items() if isinstance(error, kind)), "INTERNAL")
        with self._lock:
            if self._num_rows > 1:
                message = f"row {row}: {message}"
            if code != "INVALID_ARG":
                # A gRPC stream drops the code, and so does HTTP's generate in Triton 2.51. Clients must know to retry.
                message = f"{code}: {message}"
            self._num_open_rows -= 1
            triton_error = pb_utils.TritonError(message, getattr(pb_utils.TritonError, code))
            is_final = not self._num_open_rows or self.merges_rows
            self._respond(pb_utils.InferenceResponse(error=triton_error), is_final)

    def fail_all_rows(self, error: Exception) -> None:
        """Ends the request with one error. The next cancel check then stops its rows in the engine."""
        with self._lock:
            self.expect_rows(1)
            self.fail(0, error)

    def _respond(self, response: Any, is_final: bool) -> None:
        if not self.closed:
            self.closed = is_final
            self._sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if is_final else 0)

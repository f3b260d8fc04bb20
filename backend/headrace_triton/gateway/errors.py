"""The gateway's errors, and the HTTP status that each of Triton's errors gets."""

import re
from collections.abc import Mapping
from http import HTTPStatus

from headrace_triton.error_codes import read_error

RETRY_SECONDS = 1

_OPENAI_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "server_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "server_error",
}
_ANTHROPIC_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "api_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
}
_STATUS_BY_CODE = {
    "INVALID_ARG": HTTPStatus.BAD_REQUEST,
    "UNAVAILABLE": HTTPStatus.SERVICE_UNAVAILABLE,
    "CANCELLED": HTTPStatus.SERVICE_UNAVAILABLE,
    "INTERNAL": HTTPStatus.INTERNAL_SERVER_ERROR,
}
# Triton has fewer codes than HTTP, so these errors are known by their words.
_KNOWN_ERRORS = (
    (r"the queue is full", HTTPStatus.TOO_MANY_REQUESTS, "rate_limit_exceeded"),
    (r"this server needs an API key|the Authorization|the API key in", HTTPStatus.UNAUTHORIZED, "invalid_api_key"),
    (r"lora_name is an unknown adapter", HTTPStatus.NOT_FOUND, "model_not_found"),
    (r"Request for unknown model", HTTPStatus.SERVICE_UNAVAILABLE, None),
    (r"the request('s tensors and parameters have| has) \d+ bytes", HTTPStatus.REQUEST_ENTITY_TOO_LARGE, None),
    (r"\w+ has (more than )?\d+ \w+; the limit is \d+ (tokens|\(max_model_len)", 400, "context_length_exceeded"),
)
_ROW = re.compile(r"row (\d+): ")


class ApiError(Exception):
    """Ends a request. `param` names the field that is at fault."""

    def __init__(
        self, message: str, status: int = HTTPStatus.BAD_REQUEST, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.status = HTTPStatus(status)
        self.param = param
        self.code = code

    @property
    def headers(self) -> dict[str, str]:
        if self.status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
            return {"retry-after": str(RETRY_SECONDS)}
        return {"www-authenticate": "Bearer"} if self.status == HTTPStatus.UNAUTHORIZED else {}

    def for_openai(self) -> dict[str, object]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, object]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}


class ModelError(ApiError):
    """A Triton model has refused or failed a request, and so has logged it too."""


def from_triton(text: str, client_names: Mapping[str, str]) -> ModelError:
    """A message starts with the name of the input or option at fault. `client_names` has the client's name for it."""
    error_code, message = read_error(text)
    place = ""
    if row := _ROW.match(message):
        place = f" (at index {row[1]})"
        message = message[row.end() :]
    status: int = _STATUS_BY_CODE[error_code]
    code = None
    for pattern, known_status, known_code in _KNOWN_ERRORS:
        if re.match(pattern, message):
            status = known_status
            code = known_code
    name, _, rest = message.partition(" ")
    param = client_names.get(name)
    return ModelError(f"{param or name} {rest}{place}", status, param=param, code=code)

"""The responses that the proxy writes by itself."""

import json
from http import HTTPStatus


class HttpError(Exception):
    """Ends a request with this status and message."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status

    def body(self) -> bytes:
        """It has the shape of Triton's own errors."""
        return json.dumps({"error": str(self)}).encode()

    def response(self) -> bytes:
        return closing_response(self.status, self.body())


def bad_request(message: str) -> HttpError:
    return HttpError(HTTPStatus.BAD_REQUEST, message)


def unavailable(message: str) -> HttpError:
    return HttpError(HTTPStatus.SERVICE_UNAVAILABLE, f"UNAVAILABLE: {message}")


def closing_response(status: HTTPStatus, body: bytes) -> bytes:
    """Returns a whole response, after which the connection closes."""
    lines = [
        f"HTTP/1.1 {status.value} {status.phrase}",
        "Content-Type: application/json",
        f"Content-Length: {len(body)}",
        "Connection: close",
    ]
    if status is HTTPStatus.UNAUTHORIZED:
        lines.append("WWW-Authenticate: Bearer")
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body

"""Decides which requests reach Triton, and in what form."""

import contextlib
import json
import re
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass
from http import HTTPStatus

from headrace_triton.api_keys import AUTHORIZATION, ApiKeys, AuthenticationError
from headrace_triton.launch.proxy.bodies import SMALL_BODY_BYTES, BodyLimit
from headrace_triton.launch.proxy.contents import check_inference, check_tensors
from headrace_triton.launch.proxy.errors import HttpError, bad_request
from headrace_triton.launch.proxy.heads import Head
from headrace_triton.launch.proxy.outline import Outline
from headrace_triton.launch.proxy.pacing import Pacer
from headrace_triton.launcher_link import CLIENT_PARAMETER

MAX_BODY_BYTES = 2**31 - 2**16
"""Triton keeps a body's length in 32 bits, and the proxy may add to a body."""
MAX_JSON_BYTES = 2**26
"""Other clients' streams stand still while Triton parses, for about 0.3 s at this size."""

_MIN_BODY_MEMORY = 2**30
_INFERENCE = re.compile(rb"/v2/models/([^/]+)(?:/versions/[0-9]+)?/(infer|generate|generate_stream)")
_LOAD = re.compile(rb"/v2/repository/models/[^/]+/load")
_PLAIN_PATH = re.compile(rb"(?:/[\w.~%:@+=,!$&'()*\x80-\xff-]+)+/?")
# Triton aborts on a weight that no double can hold.
_PLAIN_ACCEPT_ENCODING = re.compile(rb"(?:[\w*, -]|; ?q=[01](?:\.\d{0,3})?(?= *(?:,|$)))*+")
_JSON_LENGTH = b"inference-header-content-length"
_NOT_FORWARDED = frozenset(
    b"connection content-encoding content-length content-type expect http2-settings keep-alive te trailer "
    b"transfer-encoding upgrade".split()
) | {_JSON_LENGTH, CLIENT_PARAMETER.encode()}
_SMALL = BodyLimit(SMALL_BODY_BYTES, "on this route")
_MODEL_FILES = BodyLimit(MAX_JSON_BYTES, "for JSON; send a model's files over gRPC")
_LARGEST = BodyLimit(MAX_BODY_BYTES, "over HTTP")


@dataclass(frozen=True, slots=True)
class Forwarded:
    """A request as Triton gets it."""

    pieces: list[bytes | memoryview]
    token: str | None
    """An inference request has one, by which the models know its client."""


class Policy:
    """Holds the server's keys and limits. The gRPC guard goes by its public attributes too."""

    def __init__(
        self,
        keys: ApiKeys,
        max_request_bytes: int,
        control_models: Collection[str],
        textless_models: Collection[str],
        before_repository_request: Callable[[], None],
    ) -> None:
        """`textless_models` are known to have no output of text."""
        self._pacer = Pacer()
        self.textless_models = {name.encode() for name in textless_models}
        self.keys = keys
        self.max_request_bytes = max_request_bytes
        self.control_models = {name.encode() for name in control_models}
        self._before_repository_request = before_repository_request
        # A float of 4 bytes can take 26 in JSON. The model makes the exact check.
        slack = min(7 * max_request_bytes, 2**27) + 2**16
        self.inference_limit = BodyLimit(
            min(max_request_bytes + slack, MAX_BODY_BYTES),
            f"over HTTP, which is the {max_request_bytes} of max_request_bytes with room for JSON's spelling",
        )
        self._json_limit = self.inference_limit
        if self.inference_limit.size > MAX_JSON_BYTES:
            self._json_limit = BodyLimit(
                MAX_JSON_BYTES, f"for JSON; gRPC and binary tensors may have {max_request_bytes} (max_request_bytes)"
            )
        self.body_memory = max(2 * self.inference_limit.size, MAX_BODY_BYTES if control_models else _MIN_BODY_MEMORY)

    def admit(self, head: Head) -> BodyLimit:
        """Refuses what it can before the body is read."""
        if head.method not in (b"GET", b"POST"):
            raise HttpError(HTTPStatus.METHOD_NOT_ALLOWED, "Method Not Allowed")
        # Triton must not be able to read another route into a path than this class does.
        if not _PLAIN_PATH.fullmatch(head.path):
            raise HttpError(HTTPStatus.NOT_FOUND, "Not Found")
        if inference := _INFERENCE.fullmatch(head.path):
            self._authenticate(head)
            if inference[1] in self.control_models:
                return _LARGEST
            json_length = _declared_json_length(head) if inference[2] == b"infer" else None
            if json_length is None:
                return self._json_limit
            self._json_limit.check(json_length)
            return self.inference_limit
        if _LOAD.fullmatch(head.path):
            # A caller without a key is left to Triton, which may want the operator's own header instead.
            with contextlib.suppress(HttpError):
                self._authenticate(head)
                return _MODEL_FILES
        return _SMALL

    async def rewrite(self, head: Head, content: bytearray) -> Forwarded:
        """Refuses a body that would harm Triton, and adds the client's token and key to an inference request."""
        inference = _INFERENCE.fullmatch(head.path)
        is_infer = inference is not None and inference[2] == b"infer"
        body = memoryview(content)
        json_length = _json_length(head, len(body)) if is_infer else len(body)
        outline = Outline(body[:json_length])
        await outline.scan()
        headers = [header for header in head.headers if _is_forwarded(*header)]
        if inference is None:
            if head.path.startswith(b"/v2/repository/"):
                self._before_repository_request()
            return Forwarded(_request(head, headers, [body]), None)
        token = secrets.token_hex(12)
        parameters = {CLIENT_PARAMETER: token}
        if self.keys:
            parameters[AUTHORIZATION] = _authorization(head) or ""
        check_inference(outline, reserved=parameters)
        if is_infer:
            check_tensors(outline, can_classify=inference[1] in self.textless_models)
        await self._pacer.wait_for_turn(outline)
        if not is_infer:
            return Forwarded(_request(head, headers, _with_members(outline, parameters)), token)
        # On this route Triton makes parameters of headers, and `Authorization` is among them already.
        headers += [(CLIENT_PARAMETER.encode(), token.encode()), (_JSON_LENGTH, b"%d" % json_length)]
        return Forwarded(_request(head, headers, [body]), token)

    def _authenticate(self, head: Head) -> None:
        try:
            self.keys.tenant_of(_authorization(head))
        except AuthenticationError as error:
            raise HttpError(HTTPStatus.UNAUTHORIZED, str(error)) from None


def _authorization(head: Head) -> str | None:
    value = head.get(AUTHORIZATION.encode())
    return None if value is None else value.decode("latin-1")


def _is_forwarded(name: bytes, value: bytes) -> bool:
    if name.lower() == b"accept-encoding":
        return _PLAIN_ACCEPT_ENCODING.fullmatch(value) is not None
    return bool(value) and name.lower() not in _NOT_FORWARDED


def _declared_json_length(head: Head) -> int | None:
    """Under the binary tensor extension, a header says where the JSON ends."""
    value = head.get(_JSON_LENGTH)
    if value is None:
        return None
    if not re.fullmatch(rb"\d{1,19}", value):
        raise bad_request("Inference-Header-Content-Length must be a number of bytes")
    return int(value)


def _json_length(head: Head, body_length: int) -> int:
    declared = _declared_json_length(head)
    if declared is None:
        return body_length
    if declared > body_length:
        raise bad_request(f"Inference-Header-Content-Length is {declared}, but the body has {body_length} bytes")
    return declared


def _with_members(outline: Outline, members: dict[str, str]) -> list[bytes | memoryview]:
    """Adds members at the end of the JSON, so that the offsets in Triton's messages about wrong JSON stay true."""
    end = outline.closing_offset
    if end is None or outline.text[end] != ord("}"):
        return [outline.text]
    added = json.dumps(members).encode()[1:-1]
    separator = b"," if outline.members else b""
    return [outline.text[:end], separator + added, outline.text[end:]]


def _request(
    head: Head, headers: list[tuple[bytes, bytes]], body: list[bytes | memoryview]
) -> list[bytes | memoryview]:
    """The request gets no content type. Triton reads none, but its HTTP library overflows the stack on a large form."""
    lines = [b"%s %s HTTP/1.1" % (head.method, head.path), b"Content-Length: %d" % sum(map(len, body))]
    lines += [b"%s: %s" % header for header in headers]
    return [b"\r\n".join(lines) + b"\r\n\r\n", *body]

"""The way of every request through the gateway: its key, its body, its handler, and its answer or error."""

import asyncio
import contextlib
import logging
import re
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.base.json_parsing import MAX_TEXT_BYTES
from headrace.base.logs import log_request
from headrace_triton.api_keys import AuthenticationError
from headrace_triton.gateway.bodies import Body, parse_body
from headrace_triton.gateway.calls import Call, Events, Services, event, named_event, offload
from headrace_triton.gateway.errors import ApiError, ModelError
from headrace_triton.launch.proxy.bodies import MIN_BYTES_PER_SECOND, PATIENCE_SECONDS, SMALL_BODY_BYTES

logger = logging.getLogger(__name__)

MAX_BODY_MEMORY = 2**29

_HEADER_VALUE = re.compile(r"[ -~]{1,2048}")
_REQUEST_ID = re.compile(r"[!-~]{1,256}")
_TRACE_HEADERS = ("traceparent", "tracestate")
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


@dataclass(frozen=True)
class ApiRoute:
    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    """The handler maps the `Call` and any body to JSON data, a `Response` or `Events`.

    Its docstring is the route's summary.
    """
    body: type[Body] | None = None
    id_prefix: str = "req-"
    is_anthropic: bool = False
    needs_key: bool = True


class Endpoint:
    """The ASGI application of one route."""

    def __init__(self, route: ApiRoute, services: Services) -> None:
        self._route = route
        self._services = services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        call = Call(self._services, f"{self._route.id_prefix}{secrets.token_hex(16)}")
        try:
            with contextlib.ExitStack() as cleanup:
                arguments = await self._read(request, call, cleanup)
                async with _until_disconnect(receive):
                    await self._answer(call, arguments, request, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = self._as_refusal(call, error)
            content = refusal.for_anthropic() if self._route.is_anthropic else refusal.for_openai()
            await json_response(content, refusal.status, refusal.headers | _id_headers(call))(scope, receive, send)

    async def _read(self, request: Request, call: Call, cleanup: contextlib.ExitStack) -> list[Body]:
        """Fills in the call, and returns the handler's other arguments."""
        headers = request.headers
        self._name(call, headers.get("x-request-id"))
        if self._route.needs_key:
            self._authenticate(call, headers)
        call.path_parameters = request.path_params
        call.query = request.query_params
        if self._route.body is None:
            return []
        content = bytearray()
        cleanup.enter_context(self._counting(call))
        await self._read_body(request, call, content)
        content_type = headers.get("content-type", "")
        body, call.options = await offload(len(content), parse_body, self._route.body, content, content_type)
        self._name(call, body.request_id)
        call.options |= {name: headers[name] for name in _TRACE_HEADERS if headers.get(name)}
        return [body]

    def _name(self, call: Call, client_id: str | None) -> None:
        if client_id is None:
            return
        if not _REQUEST_ID.fullmatch(client_id):
            raise ApiError("request_id must have 1 to 256 printable ASCII characters and no space", param="request_id")
        call.id = f"{self._route.id_prefix}{client_id}"
        call.is_named_by_client = True

    def _authenticate(self, call: Call, headers: Headers) -> None:
        authorization = headers.get("authorization")
        if authorization is None and "x-api-key" in headers:  # Anthropic's clients send this header.
            authorization = f"Bearer {headers['x-api-key']}"
        try:
            call.tenant = self._services.keys.tenant_of(authorization)
        except AuthenticationError as error:
            raise ApiError(str(error), HTTPStatus.UNAUTHORIZED, code="invalid_api_key") from None
        # Any other value is no valid key, and gRPC could not carry it.
        if authorization is not None and _HEADER_VALUE.fullmatch(authorization):
            call.authorization = authorization

    @contextlib.contextmanager
    def _counting(self, call: Call) -> Iterator[None]:
        try:
            yield
        finally:
            self._services.body_bytes -= max(call.body_size - SMALL_BODY_BYTES, 0)

    async def _read_body(self, request: Request, call: Call, content: bytearray) -> None:
        if request.headers.get("content-encoding", "identity") != "identity":
            raise ApiError("the body must not be compressed", HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
        self._check_size(int(request.headers.get("content-length", 0)))
        started_at = asyncio.get_running_loop().time()
        try:
            async with asyncio.timeout(PATIENCE_SECONDS) as patience:
                async for piece in request.stream():
                    content += piece
                    self._count(call, len(content))
                    earned = started_at + len(content) / MIN_BYTES_PER_SECOND
                    patience.reschedule(min(earned, asyncio.get_running_loop().time()) + PATIENCE_SECONDS)
        except TimeoutError:
            message = (
                f"the body fell {PATIENCE_SECONDS} s behind the lowest rate, {MIN_BYTES_PER_SECOND} bytes a second"
            )
            raise ApiError(message, HTTPStatus.REQUEST_TIMEOUT) from None

    def _count(self, call: Call, size: int) -> None:
        """Small bodies are taken even when the memory for bodies is used up."""
        self._check_size(size)
        growth = max(size - SMALL_BODY_BYTES, 0) - max(call.body_size - SMALL_BODY_BYTES, 0)
        call.body_size = size
        self._services.body_bytes += growth
        if growth and self._services.body_bytes > MAX_BODY_MEMORY:
            message = f"the bodies of open requests fill the limit of {MAX_BODY_MEMORY} bytes; try again later"
            raise ApiError(message, HTTPStatus.SERVICE_UNAVAILABLE)

    def _check_size(self, size: int) -> None:
        limit = self._services.settings.max_request_bytes
        if not (self._route.body and self._route.body.is_form):
            limit = min(limit, MAX_TEXT_BYTES)
        if size > limit:
            reason = "for JSON" if limit == MAX_TEXT_BYTES else "(max_request_bytes)"
            message = f"the request's body has {size} bytes or more; the limit is {limit} {reason}"
            raise ApiError(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)

    async def _answer(self, call: Call, arguments: list[Body], request: Request, send: Send) -> None:
        answer = await self._route.handler(call, *arguments)
        if isinstance(answer, AsyncGenerator):
            async with contextlib.aclosing(answer):
                await self._stream(call, answer, send)
        elif isinstance(answer, Response):
            answer.headers.update(_id_headers(call))
            await answer(request.scope, request.receive, send)
        else:
            await json_response(answer, HTTPStatus.OK, _id_headers(call))(request.scope, request.receive, send)

    async def _stream(self, call: Call, events: Events, send: Send) -> None:
        """The status waits for the first event, so that a request which the model refuses gets the right one."""
        first = await anext(events)
        headers = _STREAM_HEADERS + [(name.encode(), value.encode()) for name, value in _id_headers(call).items()]
        await send({"type": "http.response.start", "status": HTTPStatus.OK, "headers": headers})
        await send({"type": "http.response.body", "body": first, "more_body": True})
        last = b""
        try:
            async for piece in events:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        except Exception as error:
            refusal = self._as_refusal(call, error)
            last = named_event(refusal.for_anthropic()) if self._route.is_anthropic else event(refusal.for_openai())
        await send({"type": "http.response.body", "body": last})

    def _as_refusal(self, call: Call, error: Exception) -> ApiError:
        if isinstance(error, RecursionError):
            error = ApiError("the body is nested too deeply")
        if not isinstance(error, ApiError):
            logger.error("the gateway failed on request %s", call.id, exc_info=error)
            return ApiError(f"the gateway failed; its log has the cause under {call.id}", 500)
        is_logged = self._route.needs_key and not isinstance(error, ModelError) and not call.options.get("no_logs")
        if self._services.settings.log_requests and is_logged:
            log_request(logger, {"id": call.id, "finish_reason": "error", "error": str(error)})
        return error


def json_response(content: object, status: int, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def _id_headers(call: Call) -> dict[str, str]:
    """OpenAI's clients read the first of these, and Anthropic's the second."""
    return {"x-request-id": call.id, "request-id": call.id}


@contextlib.asynccontextmanager
async def _until_disconnect(receive: Receive) -> AsyncGenerator[None, None]:
    """Cancels the work inside as soon as the client has left."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as scope:
            watching = asyncio.create_task(watch())
            try:
                yield
            finally:
                watching.cancel()
    except TimeoutError:
        if not scope.expired():
            raise

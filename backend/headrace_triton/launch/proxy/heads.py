"""Reads a request's line and headers."""

import asyncio
import contextlib
from dataclasses import dataclass
from http import HTTPStatus

import httptools

from headrace_triton.launch.proxy.errors import HttpError, bad_request

MAX_LINE_BYTES = 8000
"""Triton's parser drops the connection at 8,192."""
MAX_HEAD_BYTES = 65536
MAX_HEADERS = 128
HEAD_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Head:
    method: bytes
    path: bytes
    """It comes without the query, which Triton has no use for."""
    headers: list[tuple[bytes, bytes]]
    is_http_1_0: bool
    keeps_alive: bool

    def get(self, lowercase_name: bytes) -> bytes | None:
        """Joins the values of a header that is repeated."""
        values = [value for name, value in self.headers if name.lower() == lowercase_name]
        return b", ".join(values) if values else None


class _HeadParser:
    """The methods that start with `on_` are httptools' callbacks."""

    def __init__(self) -> None:
        self.head: Head | None = None
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._parser = httptools.HttpRequestParser(self)

    def feed(self, line: bytes) -> None:
        try:
            # A server may ignore an offer to change protocols, such as to HTTP/2.
            with contextlib.suppress(httptools.HttpParserUpgrade):
                self._parser.feed_data(line)
        except httptools.HttpParserCallbackError:
            raise bad_request("the request's URL is not valid") from None
        except httptools.HttpParserError as error:
            raise bad_request(f"the request is not valid HTTP/1.1: {error}") from None

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value.strip()))

    def on_headers_complete(self) -> None:
        is_http_1_0 = self._parser.get_http_version() != "1.1"
        self.head = Head(
            method=self._parser.get_method(),
            path=httptools.parse_url(self._url).path or b"/",
            headers=self._headers,
            is_http_1_0=is_http_1_0,
            keeps_alive=self._parser.should_keep_alive() and not is_http_1_0,
        )


async def read_line(reader: asyncio.StreamReader) -> bytes:
    """The reader's own limit must be `MAX_LINE_BYTES`."""
    try:
        return await reader.readuntil(b"\n")
    except asyncio.LimitOverrunError:
        raise _too_large(f"the URL or a header is longer than the limit of {MAX_LINE_BYTES} bytes") from None


async def read_head(reader: asyncio.StreamReader, first_byte: bytes) -> Head:
    parser = _HeadParser()
    parser.feed(first_byte)
    size = 0
    try:
        async with asyncio.timeout(HEAD_SECONDS):
            # The request line and the closing empty line are no headers.
            for _ in range(MAX_HEADERS + 2):
                line = await read_line(reader)
                size += len(line)
                if size > MAX_HEAD_BYTES:
                    raise _too_large(f"the headers are longer than the limit of {MAX_HEAD_BYTES} bytes")
                parser.feed(line)
                if parser.head is not None:
                    return parser.head
    except TimeoutError:
        raise HttpError(HTTPStatus.REQUEST_TIMEOUT, f"the headers did not arrive within {HEAD_SECONDS} s") from None
    raise _too_large(f"the request has more headers than the limit of {MAX_HEADERS}")


def _too_large(message: str) -> HttpError:
    return HttpError(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)

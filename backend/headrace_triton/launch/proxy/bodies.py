"""Reads a request's body, within limits on its size, on its pace, and on the memory of all bodies together."""

import asyncio
import re
import zlib
from dataclasses import dataclass
from http import HTTPStatus

from headrace_triton.launch.proxy.errors import HttpError, bad_request, unavailable
from headrace_triton.launch.proxy.heads import MAX_HEADERS, Head, read_line

PATIENCE_SECONDS = 30
MIN_BYTES_PER_SECOND = 1024
SMALL_BODY_BYTES = 2**17
"""A body of up to this size is taken even when the memory for bodies is used up."""

_PIECE_BYTES = 2**18
_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,16})[ \t]*(;.*)?\r\n")
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


@dataclass(frozen=True, slots=True)
class BodyLimit:
    size: int
    reason: str
    """It ends the error's message, and says where the limit comes from."""

    def check(self, size: int) -> None:
        if size > self.size:
            raise HttpError(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"the request's body has {size} bytes or more; the limit is {self.size} {self.reason}",
            )


class BodyMemory:
    """Counts the bytes of large bodies, from their arrival until Triton answers. When full, it drops the largest."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._sizes: dict[Body, int] = {}
        self._used = 0

    def count(self, body: "Body") -> None:
        self._used += len(body.content) - self._sizes.get(body, 0)
        self._sizes[body] = len(body.content)
        if self._used > self.capacity:
            arriving = [other for other in self._sizes if not other.is_complete]
            max(arriving, key=self._sizes.__getitem__).discard()

    def release(self, body: "Body") -> None:
        self._used -= self._sizes.pop(body, 0)


class Body:
    """Its owner calls `discard` in the end."""

    def __init__(self, memory: BodyMemory, limit: BodyLimit) -> None:
        self.content = bytearray()
        self.is_complete = False
        self.limit = limit
        self._memory = memory
        self._is_discarded = False

    def append(self, piece: bytes) -> None:
        self.limit.check(len(self.content) + len(piece))
        self.content += piece
        if len(self.content) > SMALL_BODY_BYTES:
            self._memory.count(self)
        self._check_kept()

    def complete(self) -> None:
        self._check_kept()
        self.is_complete = True

    def take(self) -> bytearray:
        """Hands the content over. It still counts, since Triton holds it from then on."""
        content = self.content
        self.content = bytearray()
        return content

    def discard(self) -> None:
        self._is_discarded = True
        self.content = bytearray()
        self._memory.release(self)

    def _check_kept(self) -> None:
        if self._is_discarded:
            capacity = self._memory.capacity
            raise unavailable(f"the bodies of open requests fill the limit of {capacity} bytes; try again later")


class BodyReader:
    """Undoes chunking and compression. Its constructor refuses what the headers alone rule out."""

    def __init__(self, reader: asyncio.StreamReader, head: Head, body: Body) -> None:
        self._reader = reader
        self._body = body
        self._received = 0
        self._length = int(head.get(b"content-length") or 0)
        body.limit.check(self._length)
        transfer_encoding = head.get(b"transfer-encoding")
        self._is_chunked = transfer_encoding is not None
        if transfer_encoding is not None and transfer_encoding.lower() != b"chunked":
            raise HttpError(HTTPStatus.NOT_IMPLEMENTED, "the only Transfer-Encoding that is supported is chunked")
        encoding = (head.get(b"content-encoding") or b"identity").lower()
        if encoding not in (b"identity", b"gzip", b"deflate"):
            raise HttpError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Content-Encoding must be gzip, deflate or identity")
        self._inflater = None if encoding == b"identity" else zlib.decompressobj(_GZIP_OR_ZLIB)
        self._timeout = asyncio.timeout(PATIENCE_SECONDS)

    async def read(self) -> None:
        try:
            async with self._timeout:
                if self._is_chunked:
                    await self._read_chunks()
                else:
                    await self._read_bytes(self._length)
        except TimeoutError:
            raise HttpError(
                HTTPStatus.REQUEST_TIMEOUT,
                f"the body fell {PATIENCE_SECONDS} s behind the lowest rate, {MIN_BYTES_PER_SECOND} bytes a second",
            ) from None
        if self._received and self._inflater is not None and not self._inflater.eof:
            raise bad_request("the compressed body ends too early")
        self._body.complete()

    async def _read_chunks(self) -> None:
        while size := await self._read_chunk_size():
            self._body.limit.check(self._received + size)
            await self._read_bytes(size)
            if await self._reader.readexactly(2) != b"\r\n":
                raise bad_request("a chunk of the body is longer than it says")
            # Thousands of small chunks may be buffered, and reading them would never give way to other clients.
            await asyncio.sleep(0)
        for _ in range(MAX_HEADERS):
            if await read_line(self._reader) == b"\r\n":
                return
        raise bad_request(f"the body has more trailers than the limit of {MAX_HEADERS}")

    async def _read_chunk_size(self) -> int:
        match = _CHUNK_SIZE.fullmatch(await read_line(self._reader))
        if match is None:
            raise bad_request("a chunk of the body does not start with its size")
        return int(match[1], 16)

    async def _read_bytes(self, count: int) -> None:
        end = self._received + count
        while self._received < end:
            piece = await self._reader.read(min(end - self._received, _PIECE_BYTES))
            if not piece:
                raise EOFError
            self._received += len(piece)
            self._extend_deadline(len(piece))
            await self._store(piece)

    def _extend_deadline(self, num_bytes: int) -> None:
        earned = (self._timeout.when() or 0) + num_bytes / MIN_BYTES_PER_SECOND
        self._timeout.reschedule(min(earned, asyncio.get_running_loop().time() + PATIENCE_SECONDS))

    async def _store(self, piece: bytes) -> None:
        if self._inflater is None:
            self._body.append(piece)
            return
        while True:
            try:
                inflated = self._inflater.decompress(piece, _PIECE_BYTES)
            except zlib.error as error:
                raise bad_request(f"the body cannot be decompressed: {error}") from None
            if self._inflater.unused_data:
                raise bad_request("the body goes on after the end of its compressed data")
            if not inflated:
                return
            self._body.append(inflated)
            piece = self._inflater.unconsumed_tail
            await asyncio.sleep(0)

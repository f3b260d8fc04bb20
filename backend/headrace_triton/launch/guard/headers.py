"""Reads and decodes the headers that open a stream."""

import asyncio
import logging
from typing import cast

import hpack

from headrace_triton.launch.guard import frames
from headrace_triton.launch.guard.frames import ProtocolError
from headrace_triton.launch.proxy.heads import HEAD_SECONDS

MAX_BLOCK_BYTES = 2**22
"""A call may have far less, but that ends one stream, whereas a block that is not decoded ends the connection."""

_SMALL_BLOCK_BYTES = 2**12
_MAX_DECODED_BYTES = 2**24
_PRIORITY_BYTES = 5

logging.getLogger("hpack").setLevel(logging.INFO)  # its debug log would quote API keys


class HeaderReader:
    """Decoding is slow, so the large blocks of all connections take turns, and are decoded on another thread."""

    def __init__(self, reader: asyncio.StreamReader, large_turn: asyncio.Lock) -> None:
        self._reader = reader
        self._large_turn = large_turn
        self._decoder = hpack.Decoder(max_header_list_size=_MAX_DECODED_BYTES)

    async def read(self, flags: int, stream_id: int, length: int) -> frames.Fields:
        """Starts after the header of a HEADERS frame."""
        try:
            if flags & frames.END_HEADERS and length <= _SMALL_BLOCK_BYTES:
                block = await self._read_block(flags, stream_id, length)
                fields = self._decoder.decode(block, raw=True)
            else:
                async with asyncio.timeout(HEAD_SECONDS), self._large_turn:
                    block = await self._read_block(flags, stream_id, length)
                    fields = await asyncio.to_thread(self._decoder.decode, block, raw=True)
        except TimeoutError:
            raise ProtocolError(f"the headers did not arrive within {HEAD_SECONDS} s") from None
        except hpack.HPACKError:
            raise ProtocolError(f"the headers are not valid HPACK of up to {_MAX_DECODED_BYTES} bytes") from None
        return cast(frames.Fields, fields)

    async def _read_block(self, flags: int, stream_id: int, length: int) -> bytes:
        size = length
        _check_size(size)
        block = bytearray(_fragment(flags, await self._reader.readexactly(length)))
        while not flags & frames.END_HEADERS:
            await asyncio.sleep(0)
            kind, flags, continued_id, length = await frames.read_header(self._reader)
            if kind != frames.CONTINUATION or continued_id != stream_id:
                raise ProtocolError("another frame interrupts a block of headers")
            size += frames.FRAME_HEADER.size + length
            _check_size(size)
            block += await self._reader.readexactly(length)
        return bytes(block)


def _check_size(size: int) -> None:
    if size > MAX_BLOCK_BYTES:
        raise ProtocolError(f"the headers are longer than the limit of {MAX_BLOCK_BYTES} bytes")


def _fragment(flags: int, payload: bytes) -> bytes:
    """Takes the padding and the priority off a HEADERS frame's payload."""
    start = 0
    end = len(payload)
    if flags & frames.PADDED:
        start += 1
        end -= int.from_bytes(payload[:1])
    if flags & frames.PRIORITY:
        start += _PRIORITY_BYTES
    if start > end:
        raise ProtocolError("a frame's padding is longer than the frame")
    return payload[start:end]

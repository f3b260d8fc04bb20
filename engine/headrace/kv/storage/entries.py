"""The format of a stored block. It is a promise: a change needs a new version, and a reader for the old one."""

import hashlib
import struct
import zlib
from dataclasses import dataclass

import numpy as np

_MAGIC = b"HEADRACE"
_VERSION = 1
_HEADER = struct.Struct("<8sI32s32sI")
"""An entry starts with the magic, the version, the identity, the key, and the CRC-32 of the block that follows."""


class BadEntryError(Exception):
    """An entry is damaged, or is not the one that was asked for."""


@dataclass(frozen=True)
class EntryFormat:
    """Packs the blocks of one model into entries, and checks the entries that come back."""

    identity: bytes
    """A digest of all that decides a block's bytes, besides its block hash."""
    block_bytes: int
    earlier_identity: bytes | None = None
    """The identity under which release 0.1.0 stored the same blocks, if it differs. It is read, and never written."""

    @property
    def readable(self) -> list["EntryFormat"]:
        """The formats to look a block up in, in order."""
        if self.earlier_identity is None:
            return [self]
        return [self, EntryFormat(self.earlier_identity, self.block_bytes)]

    @property
    def entry_bytes(self) -> int:
        return _HEADER.size + self.block_bytes

    def key(self, block_hash: bytes) -> str:
        """Returns the key under which a store or a peer has the block."""
        return hashlib.sha256(self.identity + block_hash).hexdigest()

    def pack(self, key: str, content: np.ndarray) -> bytes:
        header = _HEADER.pack(_MAGIC, _VERSION, self.identity, bytes.fromhex(key), zlib.crc32(content.data))
        return header + content.data

    def unpack(self, key: str, entry: bytes) -> np.ndarray:
        if len(entry) != self.entry_bytes:
            raise BadEntryError(f"the entry {key} does not have {self.entry_bytes} bytes")
        magic, version, identity, stored_key, checksum = _HEADER.unpack_from(entry)
        content = np.frombuffer(entry, np.uint8, offset=_HEADER.size)
        if (magic, version) != (_MAGIC, _VERSION):
            raise BadEntryError(f"the entry {key} is not in format version {_VERSION}")
        if (identity, stored_key.hex()) != (self.identity, key):
            raise BadEntryError(f"the entry {key} belongs to another model or other tokens")
        if checksum != zlib.crc32(content.data):
            raise BadEntryError(f"the entry {key} fails its checksum")
        return content

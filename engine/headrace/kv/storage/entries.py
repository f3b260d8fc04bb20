"""The format of a stored block. It is a promise: a change needs a new version, and a reader for the old one."""

import hashlib
import struct
import zlib
from dataclasses import dataclass

import numpy as np

_MAGIC, _VERSION = b"HEADRACE", 1
_HEADER = struct.Struct("<8sI32s32sI")  # magic, version, identity, key, CRC-32 of the content


class BadEntryError(Exception):
    pass


@dataclass(frozen=True)
class EntryFormat:
    identity: bytes
    """A digest of all that decides a block's bytes, besides its name."""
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

    def key(self, name: bytes) -> str:
        return hashlib.sha256(self.identity + name).hexdigest()

    def pack(self, key: str, content: np.ndarray) -> bytes:
        return (
            _HEADER.pack(_MAGIC, _VERSION, self.identity, bytes.fromhex(key), zlib.crc32(content.data)) + content.data
        )

    def unpack(self, key: str, entry: bytes) -> np.ndarray:
        if len(entry) != self.entry_bytes:
            raise BadEntryError(f"the entry {key} does not have {self.entry_bytes} bytes")
        magic, version, identity, own_key, checksum = _HEADER.unpack_from(entry)
        content = np.frombuffer(entry, np.uint8, offset=_HEADER.size)
        if (magic, version) != (_MAGIC, _VERSION):
            raise BadEntryError(f"the entry {key} is not in format version {_VERSION}")
        if (identity, own_key.hex()) != (self.identity, key):
            raise BadEntryError(f"the entry {key} belongs to another model or other tokens")
        if checksum != zlib.crc32(content.data):
            raise BadEntryError(f"the entry {key} fails its checksum")
        return content

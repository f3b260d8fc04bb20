"""Stores what the operator has set, in two files that have no name and outlive the engine. It imports no torch.

The manifest is in memory, so a full disk cannot make it stale. Tensors go to the spool, which is on disk.
"""

import contextlib
import errno
import json
import os
import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from headrace.base.errors import HeadraceError, StartupError
from headrace.control.versions import VersionCounter
from headrace.models.checkpoint.fingerprint import Digests
from headrace.protocol.output import INITIAL_WEIGHT_VERSION

_HEADER = struct.Struct("<QQ")
"""The offset and the size of the manifest's current text."""


@dataclass(frozen=True)
class Extent:
    """A range of the spool."""

    offset: int
    size: int
    crc: int


@dataclass(frozen=True)
class SpooledTensor:
    extent: Extent
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class WeightRecord:
    """The weights are those of a checkpoint on disk, except for the tensors that updates have replaced since."""

    definition: Digests
    """The files of the first checkpoint that say how the weights are used, such as config.json."""
    digests: Digests
    """The checkpoint's weight files."""
    folder: str | None = None
    """The checkpoint's folder, or None for the one that the engine started with."""
    version: str = INITIAL_WEIGHT_VERSION
    tensors: dict[str, SpooledTensor | None] = field(default_factory=dict)
    """A value of None stands for a tensor that could not be spooled."""
    spool_error: str | None = None


@dataclass(frozen=True)
class Setting:
    """An operation that is repeated after a restart."""

    op: str
    arguments: str
    """They are in JSON, and do not include the tensors."""
    tensors: Extent | None = None
    digests: Digests | None = None
    """The files of an adapter that was loaded from a path."""
    spool_error: str | None = None


@dataclass(frozen=True)
class State:
    weights: WeightRecord | None = None
    """It is None until an engine has started."""
    skeleton: Extent | None = None
    """Where the spool holds the first checkpoint's `CheckpointSkeleton`."""
    versions: VersionCounter = field(default_factory=VersionCounter)
    settings: dict[str, Setting] = field(default_factory=dict)
    """The latest operation on each subject, in the order in which they were performed."""

    def extents(self) -> list[Extent]:
        """Lists the ranges of the spool that are in use."""
        tensors = self.weights.tensors.values() if self.weights else ()
        extents = [tensor.extent for tensor in tensors if tensor]
        extents += [setting.tensors for setting in self.settings.values() if setting.tensors]
        if self.skeleton:
            extents.append(self.skeleton)
        return extents


@dataclass(frozen=True)
class RestartInfo:
    """What an engine needs to know of earlier ones before it loads its checkpoint."""

    spool: int | None
    """The spool's descriptor, which a replica on Ray does not have."""
    is_restart: bool
    skeleton: Extent | None


class Manifest:
    """The file that holds the `State`. A process that is killed during a write leaves the old state or the new one."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @staticmethod
    def create() -> int:
        descriptor = os.memfd_create("headrace-manifest")
        os.write(descriptor, _HEADER.pack(0, 0))
        return descriptor

    def read(self) -> State:
        header = os.pread(self._descriptor, _HEADER.size, 0)
        if not header:
            raise StartupError("an operation could not be recorded, so the engine cannot be restored; restart Triton")
        offset, size = _HEADER.unpack(header)
        return msgspec.convert(json.loads(os.pread(self._descriptor, size, offset)), State) if size else State()

    def write(self, state: State) -> None:
        text = json.dumps(msgspec.to_builtins(state)).encode()
        old_offset, old_size = _HEADER.unpack(os.pread(self._descriptor, _HEADER.size, 0) or bytes(_HEADER.size))
        fits_before = not old_size or _HEADER.size + len(text) <= old_offset
        offset = _HEADER.size if fits_before else old_offset + old_size
        try:
            _write_all(self._descriptor, memoryview(text), offset)
            _write_all(self._descriptor, memoryview(_HEADER.pack(offset, len(text))), 0)
        except OSError as error:
            os.ftruncate(self._descriptor, 0)  # A restart must not take the old state for the current one.
            raise HeadraceError(f"the engine's state cannot be recorded for a restart: {error.strerror}") from None


class Spool:
    """The file that holds tensors.

    It writes into the gaps between the extents in use, so old tensors stay whole until the manifest drops them.
    """

    def __init__(self, descriptor: int, in_use: Iterable[Extent] = ()) -> None:
        self._descriptor = descriptor
        self._gaps: list[range] = []
        self._end = 0
        for extent in sorted(in_use, key=lambda extent: extent.offset):
            if extent.offset > self._end:
                self._gaps.append(range(self._end, extent.offset))
            self._end = max(self._end, extent.offset + extent.size)

    def write(self, content: memoryview) -> Extent:
        offset = self._allocate(content.nbytes)
        _write_all(self._descriptor, content, offset)
        return Extent(offset, content.nbytes, zlib.crc32(content))

    def _allocate(self, size: int) -> int:
        for index, gap in enumerate(self._gaps):
            if len(gap) >= size:
                self._gaps[index] = gap[size:]
                return gap.start
        self._end += size
        return self._end - size

    def read(self, extent: Extent) -> bytearray:
        content = bytearray(extent.size)
        done = 0
        while done < extent.size:
            count = os.preadv(self._descriptor, [memoryview(content)[done:]], extent.offset + done)
            if not count:
                break
            done += count
        if done < extent.size or zlib.crc32(content) != extent.crc:
            raise OSError(errno.EIO, "the copy is damaged")
        return content

    def trim(self) -> None:
        """Frees the disk after the last extent in use."""
        with contextlib.suppress(OSError):
            os.ftruncate(self._descriptor, self._end)


def _write_all(descriptor: int, content: memoryview, offset: int) -> None:
    done = 0
    while done < content.nbytes:
        done += os.pwrite(descriptor, content[done:], offset + done)

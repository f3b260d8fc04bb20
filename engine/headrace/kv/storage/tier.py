"""The storage tier as the step loop sees it. No step waits for the store, and any fault is a cache miss."""

import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from cachetools import FIFOCache

from headrace.base.errors import first_line
from headrace.base.io_threads import IoHealth, IoThreads
from headrace.kv.host_blocks import HostBlock
from headrace.kv.storage.entries import BadEntryError, EntryFormat

_MAX_BACKLOG_BYTES = 2**29
"""While this much waits to be written, further blocks go unsaved."""
_MAX_REMEMBERED_HASHES = 2**16
_REMEMBERED_SECONDS = 600
"""After this time, a block in use is written again, since the store may have dropped it."""

ChooseBlocks = Callable[[set[bytes]], list[bytes]]
"""Takes the hashes of the blocks that the store has, and says which of them to read, in order."""


class Store(Protocol):
    """Holds entries by key. Its methods may block, and may raise anything."""

    def has(self, keys: Sequence[str]) -> list[bool]: ...

    def get(self, key: str, max_bytes: int) -> bytes | None: ...

    def put(self, key: str, entry: bytes) -> None: ...

    def clear(self) -> None: ...


@dataclass(eq=False)
class StorageFetch:
    """The read of one request's prefix from storage.

    Its blocks can be found by their hashes for as long as somebody refers to it. Dropping it also ends the reading.
    """

    started_at: float = field(default_factory=time.monotonic)
    host_blocks: list[HostBlock] = field(default_factory=list)
    is_awaited: bool = False


@dataclass
class StorageStats:
    saved: int = 0
    faults: int = 0


class StorageTier:
    """Reads and writes blocks on threads of its own."""

    def __init__(
        self,
        store: Store,
        entries: EntryFormat,
        write_policy: str,
        prefetch_policy: str,
        timeout: float,
        pin: Callable[[np.ndarray], np.ndarray] = np.asarray,
        make_threads: Callable[[int, str], IoThreads] = IoThreads,
    ) -> None:
        """`pin` moves a block that has been read into the memory that the device copies from."""
        self.store = store
        self.write_policy = write_policy
        self.fetched = weakref.WeakValueDictionary[bytes, HostBlock]()
        self.max_backlog = max(_MAX_BACKLOG_BYTES // entries.block_bytes, 1)
        self.stats = StorageStats()
        self._entry_format = entries
        self._prefetch_policy = prefetch_policy
        self._timeout = timeout
        self._pin = pin
        self._readers = make_threads(2, "headrace-fetch")
        self._writer = make_threads(1, "headrace-save")
        self._read_health = IoHealth("storage cannot be read, so blocks are computed again", self._count_fault)
        self._write_health = IoHealth("storage cannot be written, so blocks are not saved", self._count_fault)
        self._last_progress_at = 0.0
        self._condition = threading.Condition()
        """Guards the next two fields. Its lock is reentrant."""
        self._backlog = 0
        # By block hash, this is the time until which the store is taken to have the block. A TTLCache would drop all
        # of its expired hashes in one call, which would stall a step after a quiet spell.
        self._stored_until: FIFOCache[bytes, float] = FIFOCache(_MAX_REMEMBERED_HASHES)

    def fetch(self, block_hashes: list[bytes], choose: ChooseBlocks) -> StorageFetch:
        """Starts to look these blocks up, and to read those that `choose` picks. It is called on a reader thread."""
        fetch = StorageFetch()
        if block_hashes and not self._read_health.is_backing_off:
            fetch.is_awaited = self._prefetch_policy != "best_effort"
            self._readers.submit(functools.partial(self._read, weakref.ref(fetch), block_hashes, choose))
        return fetch

    def should_wait_for(self, fetch: StorageFetch) -> bool:
        """Whether the request should go on waiting for its fetch."""
        waiting_since = fetch.started_at
        if self._prefetch_policy == "wait":
            waiting_since = max(waiting_since, self._last_progress_at)
        if fetch.is_awaited and time.monotonic() - waiting_since > self._timeout:
            fetch.is_awaited = False
            is_stuck = time.monotonic() - self._last_progress_at > self._timeout
            self._read_health.fail(f"it took over {self._timeout:g} s (storage_timeout)", rest=is_stuck)
        return fetch.is_awaited

    def reserve(self, block_hash: bytes) -> bool:
        """Says whether the block is worth copying for storage. If so, `save` or `end_reservation` must follow."""
        with self._condition:
            is_stored = self._stored_until.get(block_hash, 0.0) > time.monotonic()
            if is_stored or self._backlog >= self.max_backlog or self._write_health.is_backing_off:
                return False
            self._backlog += 1
            self._remember(block_hash)
        return True

    def save(self, block_hash: bytes, host_block: HostBlock) -> None:
        self._writer.submit(functools.partial(self._write, block_hash, host_block))

    def end_reservation(self, block_hash: bytes, is_stored: bool) -> None:
        """Ends what `reserve` began. For a block that cannot be trusted, it is called in place of `save`."""
        with self._condition:
            if is_stored:
                self._remember(block_hash)
            else:
                self._forget([block_hash])
            self._backlog -= 1
            self._condition.notify_all()

    def clear(self) -> None:
        """Empties the store, and waits for that."""
        self.store.clear()
        with self._condition:
            self._stored_until.clear()

    def drain(self, deadline: float) -> bool:
        """Waits until every reserved block has been dealt with. Returns False if the deadline came first."""
        with self._condition:
            return self._condition.wait_for(lambda: not self._backlog, deadline - time.monotonic())

    def close(self) -> None:
        self._readers.close()
        self._writer.close()

    def _read(self, fetch_ref: "weakref.ref[StorageFetch]", block_hashes: list[bytes], choose: ChooseBlocks) -> None:
        started_at = time.monotonic()
        try:
            if fetch_ref() and not self._read_health.is_backing_off:
                has_all = self._read_blocks(fetch_ref, block_hashes, choose)
                if has_all and time.monotonic() - started_at < self._timeout:
                    self._read_health.succeed()
        except Exception as error:  # The system or a client library may raise anything.
            self._read_health.fail(first_line(error), rest=not isinstance(error, BadEntryError))
        finally:
            if fetch := fetch_ref():
                fetch.is_awaited = False

    def _read_blocks(
        self, fetch_ref: "weakref.ref[StorageFetch]", block_hashes: list[bytes], choose: ChooseBlocks
    ) -> bool:
        """Returns whether all chosen blocks were read. It stops at the first that was not."""
        formats = self._locate(block_hashes)
        self._last_progress_at = time.monotonic()
        self._forget(set(block_hashes) - formats.keys())
        for block_hash in choose(set(formats)):
            if not self._read_block(fetch_ref, block_hash, formats.get(block_hash, self._entry_format)):
                return False
        return True

    def _locate(self, block_hashes: list[bytes]) -> dict[bytes, EntryFormat]:
        """Returns, for each block that the store has, the format that it is stored in."""
        formats: dict[bytes, EntryFormat] = {}
        for entry_format in self._entry_format.readable:
            missing = [block_hash for block_hash in block_hashes if block_hash not in formats]
            if not missing:
                break
            found = self.store.has([entry_format.key(block_hash) for block_hash in missing])
            for block_hash, is_stored in zip(missing, found, strict=True):
                if is_stored:
                    formats[block_hash] = entry_format
        return formats

    def _read_block(self, fetch_ref: "weakref.ref[StorageFetch]", block_hash: bytes, entry_format: EntryFormat) -> bool:
        """Returns False if the store has lost the block, or if the fetch has been dropped."""
        host_block = self.fetched.get(block_hash)
        if host_block is None:
            key = entry_format.key(block_hash)
            self._forget([block_hash])  # If the entry is missing or bad, the block must be saved again.
            entry = self.store.get(key, entry_format.entry_bytes + 1)
            if entry is None:
                return False
            content = self._pin(entry_format.unpack(key, entry))
            host_block = self.fetched.setdefault(block_hash, HostBlock(content))
            self._remember(block_hash)
        self._last_progress_at = time.monotonic()
        fetch = fetch_ref()
        if fetch is None:
            return False
        fetch.host_blocks.append(host_block)
        return True

    def _write(self, block_hash: bytes, host_block: HostBlock) -> None:
        is_stored = False
        try:
            if not self._write_health.is_backing_off:
                host_block.wait()
                assert host_block.data is not None
                key = self._entry_format.key(block_hash)
                self.store.put(key, self._entry_format.pack(key, host_block.data))
                self._write_health.succeed()
                is_stored = True
                self.stats.saved += 1
        except Exception as error:  # The system or a client library may raise anything.
            self._write_health.fail(first_line(error))
        self.end_reservation(block_hash, is_stored)

    def _remember(self, block_hash: bytes) -> None:
        with self._condition:
            self._stored_until[block_hash] = time.monotonic() + _REMEMBERED_SECONDS

    def _forget(self, block_hashes: Iterable[bytes]) -> None:
        with self._condition:
            for block_hash in block_hashes:
                self._stored_until.pop(block_hash, None)

    def _count_fault(self) -> None:
        self.stats.faults += 1

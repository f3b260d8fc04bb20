"""The storage tier as the step loop sees it. Nothing here waits for the store, and any fault is a miss."""

import functools
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from headrace.base.errors import first_line
from headrace.base.io_threads import Health, IoThreads
from headrace.kv.pages import HostBlock
from headrace.kv.storage.entries import BadEntryError, EntryFormat

_BACKLOG_BYTES = 2**29  # beyond this, blocks go unsaved until the store has caught up
_REMEMBERED_NAMES = 2**16
_REMEMBERED_SECONDS = 600  # after that, a block in use is written again, since the store may have dropped it


class Store(Protocol):
    def has(self, keys: Sequence[str]) -> list[bool]: ...

    def get(self, key: str, max_bytes: int) -> bytes | None: ...

    def put(self, key: str, entry: bytes) -> None: ...

    def clear(self) -> None: ...


@dataclass(eq=False)
class Fetch:
    """Its pages can be found by name for as long as somebody refers to it. Dropping it also ends the reading."""

    started_at: float = field(default_factory=time.monotonic)
    pages: list[HostBlock] = field(default_factory=list)
    is_awaited: bool = False


@dataclass
class Tally:
    saved: int = 0
    faults: int = 0


class Storage:
    def __init__(
        self,
        store: Store,
        entries: EntryFormat,
        write_policy: str,
        prefetch_policy: str,
        timeout: float,
        pin: Callable[[np.ndarray], np.ndarray] = np.asarray,
        make_workers: Callable[[int, str], IoThreads] = IoThreads,
    ) -> None:
        self.store, self._entries, self._pin = store, entries, pin
        self.write_policy, self._prefetch_policy, self._timeout = write_policy, prefetch_policy, timeout
        self.fetched = weakref.WeakValueDictionary[bytes, HostBlock]()
        self._readers, self._writer = make_workers(2, "headrace-fetch"), make_workers(1, "headrace-save")
        self._reading = Health("storage cannot be read, so blocks are computed again", self._count_fault)
        self._writing = Health("storage cannot be written, so blocks are not saved", self._count_fault)
        self._changed = threading.Condition()
        self._stored: OrderedDict[bytes, float] = OrderedDict()
        self._backlog, self.max_backlog = 0, max(_BACKLOG_BYTES // entries.block_bytes, 1)
        self._progress_at = 0.0
        self.tally = Tally()

    def _count_fault(self) -> None:
        self.tally.faults += 1

    def fetch(self, names: list[bytes], choose: Callable[[set[bytes]], list[bytes]]) -> Fetch:
        """`choose` is told which of the names are stored, and says which to read."""
        fetch = Fetch()
        if names and not self._reading.is_resting:
            fetch.is_awaited = self._prefetch_policy != "best_effort"
            self._readers.submit(functools.partial(self._read, weakref.ref(fetch), names, choose))
        return fetch

    def holds_back(self, fetch: Fetch) -> bool:
        """Whether its request should go on waiting."""
        since = max(fetch.started_at, self._progress_at) if self._prefetch_policy == "wait" else fetch.started_at
        if fetch.is_awaited and time.monotonic() - since > self._timeout:
            fetch.is_awaited, is_stuck = False, time.monotonic() - self._progress_at > self._timeout
            self._reading.fail(f"it took over {self._timeout:g} s (storage_timeout)", rest=is_stuck)
        return fetch.is_awaited

    def _read(
        self, wanted: "weakref.ref[Fetch]", names: list[bytes], choose: Callable[[set[bytes]], list[bytes]]
    ) -> None:
        began = time.monotonic()
        try:
            if wanted() and not self._reading.is_resting:
                formats = self._locate(names)
                self._progress_at = time.monotonic()
                self._note(set(names) - formats.keys(), is_stored=False)
                chosen = choose(set(formats))
                has_all = all(self._read_one(wanted, name, formats.get(name, self._entries)) for name in chosen)
                if has_all and time.monotonic() - began < self._timeout:
                    self._reading.succeed()
        except Exception as error:  # of the system or of a client library
            self._reading.fail(first_line(error), rest=not isinstance(error, BadEntryError))
        finally:
            if fetch := wanted():
                fetch.is_awaited = False

    def _locate(self, names: list[bytes]) -> dict[bytes, EntryFormat]:
        """For each block that the store has, the format that it is stored in."""
        formats: dict[bytes, EntryFormat] = {}
        for entries in self._entries.readable:
            if missing := [name for name in names if name not in formats]:
                found = self.store.has([entries.key(name) for name in missing])
                formats |= {name: entries for name, is_stored in zip(missing, found, strict=True) if is_stored}
        return formats

    def _read_one(self, wanted: "weakref.ref[Fetch]", name: bytes, entries: EntryFormat) -> bool:
        if (page := self.fetched.get(name)) is None:
            key = entries.key(name)
            self._note({name}, is_stored=False)
            if (entry := self.store.get(key, entries.entry_bytes + 1)) is None:
                return False
            page = self.fetched.setdefault(name, HostBlock(self._pin(entries.unpack(key, entry))))
            self._note({name}, is_stored=True)
        self._progress_at = time.monotonic()
        if fetch := wanted():
            fetch.pages.append(page)
        return fetch is not None

    def _note(self, names: set[bytes], is_stored: bool) -> None:
        with self._changed:
            for name in names:
                self._stored.pop(name, None)
                if is_stored:
                    self._stored[name] = time.monotonic() + _REMEMBERED_SECONDS
            while len(self._stored) > _REMEMBERED_NAMES:
                self._stored.popitem(last=False)

    def reserve(self, name: bytes) -> bool:
        """Whether the block is worth copying. If so, `save` must follow."""
        with self._changed:
            is_stored = self._stored.get(name, 0) > time.monotonic()
            if is_stored or self._backlog >= self.max_backlog or self._writing.is_resting:
                return False
            self._backlog += 1
            self._note({name}, is_stored=True)
        return True

    def save(self, name: bytes, page: HostBlock) -> None:
        self._writer.submit(functools.partial(self._write, name, page))

    def _write(self, name: bytes, page: HostBlock) -> None:
        is_stored = False
        try:
            if not self._writing.is_resting:
                page.wait()
                assert page.data is not None
                self.store.put(key := self._entries.key(name), self._entries.pack(key, page.data))
                self._writing.succeed()
                is_stored = True
                self.tally.saved += 1
        except Exception as error:  # as above
            self._writing.fail(first_line(error))
        self.settle(name, is_stored)

    def settle(self, name: bytes, is_stored: bool) -> None:
        """Ends what `reserve` began. Without `save`, for a block that cannot be trusted."""
        with self._changed:
            self._note({name}, is_stored)
            self._backlog -= 1
            self._changed.notify_all()

    def clear(self) -> None:
        self.store.clear()
        with self._changed:
            self._stored.clear()

    def drain(self, deadline: float) -> bool:
        """For shutting down. Says whether all that was to be saved has been dealt with."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._backlog, deadline - time.monotonic())

    def close(self) -> None:
        self._readers.close()
        self._writer.close()

"""Adapters in host memory. The least recently used leave first; one from a folder is read again when it is wanted."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from headrace.adapters.adapter import Adapter, Pairs
from headrace.adapters.bank import Bank
from headrace.adapters.folders import folder_stamp, holds_adapter, read_folder
from headrace.adapters.tensors import read_tensors
from headrace.base.errors import HeadraceError, RequestError
from headrace.base.option_types import show, unknown_name
from headrace.protocol.request import LoraRequest


class _ClientId(NamedTuple):
    tenant: str
    task_id: int


_Key = str | _ClientId
"""The operator's adapters go by their names, and each tenant's by numbers of its own."""


@dataclass(eq=False)
class _Entry:
    read: Callable[[], Pairs] | None
    stamp: object = None
    size: int = 0
    adapter: Adapter | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class AdapterStore:
    """Any thread may call it. A request keeps the adapter that it claimed, whatever is evicted or replaced later."""

    def __init__(
        self, bank: Bank, capacity: int, prefixes: Sequence[str], allow_pickle: bool, roots: Sequence[Path] = ()
    ) -> None:
        """Requests may name any adapter under `roots` by its path."""
        self._roots = roots
        self.bank, self.prefixes, self._capacity, self._allow_pickle = bank, prefixes, capacity, allow_pickle
        self._folders: dict[str, Path | None] = {}
        """None for a name whose adapter came as tensors, and so cannot be evicted."""
        self._pinned: set[str] = set()
        self._entries: dict[_Key, _Entry] = {}
        self._lock = threading.RLock()

    def add_folder(self, name: str, folder: Path, pinned: bool) -> None:
        self._add(name, folder, self._entry_for(folder), pinned)

    def add_pairs(self, name: str, read: Callable[[], Pairs], pinned: bool) -> None:
        self._add(name, None, _Entry(read), pinned)

    def _add(self, name: str, folder: Path | None, entry: _Entry, pinned: bool) -> None:
        """Reads it first, so that a bad one replaces nothing."""
        if pinned and len(self._pinned | {name}) >= (count := len(self.bank.slots.values)):
            raise RequestError(f"pinned adapters must leave one of the {count} slots free; raise max_loras")
        self._get(name, entry, pinned)
        with self._lock:
            self.remove(name)
            self._folders[name], self._entries[name] = folder, entry
            self._pinned |= {name} if pinned else set()
            self._evict()

    def remove(self, name: str) -> bool:
        with self._lock:
            self._entries.pop(name, None)
            self._pinned.discard(name)
            return self._folders.pop(name, False) is not False

    def describe(self, on_device: Container[bytes]) -> list[dict[str, object]]:
        with self._lock:
            held = {key: entry.adapter for key, entry in self._entries.items()}
            return [
                ({"name": key} if isinstance(key, str) else {"task_id": key.task_id})
                | {"pinned": key in self._pinned}
                | {"on_host": adapter is not None, "on_device": adapter is not None and adapter.digest in on_device}
                for key, adapter in (dict.fromkeys(self._folders) | held).items()
            ]

    def _entry_for(self, folder: Path) -> _Entry:
        return _Entry(
            lambda: read_folder(folder, self.bank.info, self.prefixes, self._allow_pickle), folder_stamp(folder)
        )

    def _stays(self, key: _Key) -> bool:
        return key in self._pinned or (isinstance(key, str) and self._folders.get(key, True) is None)

    def claim(self, use: LoraRequest) -> tuple[bool, Callable[[], Adapter]]:
        """Quick, and called in the order of arrival. Says whether the adapter is at hand, and gives what gets it."""
        with self._lock:
            key, entry = self._find(use)
            self._entries.pop(key, None)
            self._entries[key] = entry
            self._evict()
        return entry.adapter is not None, lambda: self._get(key, entry, key in self._pinned)

    def _find(self, use: LoraRequest) -> tuple[_Key, _Entry]:
        task_id = use.task_id
        if task_id is not None and str(task_id) not in self._folders:
            key = _ClientId(use.tenant, task_id)
            if use.weights is not None:
                pairs = read_tensors(use.weights, use.rows, self.bank.info)
                return key, _Entry(lambda: pairs, size=self._checked_size(key, pairs))
            if key in self._entries:
                return key, self._entries[key]
        elif use.weights is not None and not use.is_resent:
            raise RequestError(
                f"lora_task_id {task_id} is an adapter of the server's operator, which a request cannot replace; "
                "send the id without lora_weights, or choose another id"
            )
        if (name := use.name or str(task_id)) not in self._folders:
            if os.path.isabs(name):
                return self._find_by_path(name)
            if use.name:
                raise RequestError(f"lora_name is an {unknown_name('adapter', name, [*self._folders] or ['none'])}")
            raise RequestError(
                f"lora_task_id {task_id} is unknown, or was evicted; send it with lora_weights and lora_config"
            )
        if (folder := self._folders[name]) is None:
            return name, self._entries[name]
        return name, self._current_entry(name, folder)

    def _find_by_path(self, path: str) -> tuple[str, _Entry]:
        """There is one refusal for every cause, so that a client learns nothing about the server's other files."""
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            folder = Path(path).resolve()
            for name, named in self._folders.items():
                if named is not None and named.resolve() == folder:
                    return name, self._current_entry(name, named)
            if any(map(folder.is_relative_to, self._roots)) and holds_adapter(folder):
                return str(folder), self._current_entry(str(folder), folder)
        raise RequestError(f"the path {show(path)} holds no adapter of the engine's lora or lora_folders")

    def _current_entry(self, name: str, folder: Path) -> _Entry:
        known = self._entries.get(name)
        fresh = self._entry_for(folder)
        return known if known and known.stamp == fresh.stamp else fresh

    def _checked_size(self, key: _Key, pairs: Pairs) -> int:
        with self._lock:
            pinned = sum(entry.size for name, entry in self._entries.items() if self._stays(name) and name != key)
        if (size := self.bank.bytes_for(pairs)) > self._capacity - pinned:
            raise RequestError(
                f"the adapter takes {size} bytes; lora_cache_bytes leaves {self._capacity - pinned} beside pinned ones"
            )
        return size

    def _get(self, key: _Key, entry: _Entry, pinned: bool) -> Adapter:
        with entry.lock:
            if entry.read is not None:
                try:
                    pairs = entry.read()
                    entry.size = self._checked_size(key, pairs)
                except HeadraceError as error:
                    name = key if isinstance(key, str) else key.task_id
                    raise RequestError(f"the adapter {name!r} cannot be used: {error}") from None
                entry.adapter, entry.read = self.bank.pack(pairs, str(key) if pinned else None), None
                self._evict()
        assert entry.adapter is not None
        return entry.adapter

    def _evict(self) -> None:
        """Evicts the least recently used adapter, but of the tenants' only one of the tenant that holds the most."""
        with self._lock:
            while sum(entry.size for entry in self._entries.values()) > self._capacity:
                held = Counter[str]()
                for key, entry in self._entries.items():
                    if isinstance(key, _ClientId):
                        held[key.tenant] += entry.size
                most = max(held.values(), default=0)
                candidates = (key for key in self._entries if isinstance(key, str) or held[key.tenant] == most)
                victim = next((key for key in candidates if not self._stays(key)), None)
                if victim is None:
                    return
                del self._entries[victim]

    def close(self) -> None:
        self._entries.clear()
        self.bank.close()

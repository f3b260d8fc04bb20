"""Adapters in host memory. The least recently used leave first; one from a folder is read again when it is wanted."""

import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from headrace.adapters.adapter import Adapter, Pairs
from headrace.adapters.bank import Bank
from headrace.adapters.folders import folder_stamp
from headrace.adapters.tensors import read_tensors
from headrace.core.protocol import AdapterUse
from headrace.errors import HeadraceError, RequestError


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
        self,
        bank: Bank,
        folders: Mapping[str, Path],
        read_folder: Callable[[Path], Pairs],
        capacity: int,
        pinned: Collection[str],
    ) -> None:
        self.bank, self._folders, self._read_folder = bank, folders, read_folder
        self._capacity, self._pinned = capacity, pinned
        self._entries: dict[str | int, _Entry] = {}
        self._lock = threading.RLock()

    def claim(self, use: AdapterUse) -> tuple[bool, Callable[[], Adapter]]:
        """Quick, and called in the order of arrival. Says whether the adapter is at hand, and gives what gets it."""
        with self._lock:
            key, entry = self._find(use)
            self._entries.pop(key, None)
            self._entries[key] = entry
            self._evict()
        return entry.adapter is not None, lambda: self._get(key, entry)

    def _find(self, use: AdapterUse) -> tuple[str | int, _Entry]:
        if (task_id := use.task_id) is not None:
            if use.weights is not None:
                pairs = read_tensors(use.weights, use.rows, self.bank.info)
                return task_id, _Entry(lambda: pairs, size=self._checked_size(task_id, pairs))
            if task_id in self._entries:
                return task_id, self._entries[task_id]
        if (name := use.name or str(task_id)) not in self._folders:
            raise RequestError(
                f"lora_task_id {task_id} is unknown, or was evicted; send it with lora_weights and lora_config"
            )
        folder, known = self._folders[name], self._entries.get(name)
        stamp = folder_stamp(folder)
        return name, known if known and known.stamp == stamp else _Entry(lambda: self._read_folder(folder), stamp)

    def _checked_size(self, key: str | int, pairs: Pairs) -> int:
        with self._lock:
            pinned = sum(entry.size for name, entry in self._entries.items() if name in self._pinned and name != key)
        if (size := self.bank.bytes_for(pairs)) > self._capacity - pinned:
            raise RequestError(
                f"the adapter takes {size} bytes; lora_cache_bytes leaves {self._capacity - pinned} beside pinned ones"
            )
        return size

    def _get(self, key: str | int, entry: _Entry) -> Adapter:
        with entry.lock:
            if entry.read is not None:
                try:
                    pairs = entry.read()
                    entry.size = self._checked_size(key, pairs)
                except HeadraceError as error:
                    raise RequestError(f"the adapter {key!r} cannot be used: {error}") from None
                entry.adapter, entry.read = self.bank.pack(pairs, str(key) if key in self._pinned else None), None
                self._evict()
        assert entry.adapter is not None
        return entry.adapter

    def _evict(self) -> None:
        with self._lock:
            excess = sum(entry.size for entry in self._entries.values()) - self._capacity
            for key in list(self._entries) if excess > 0 else ():
                if excess > 0 and key not in self._pinned:
                    excess -= self._entries.pop(key).size

    def close(self) -> None:
        self._entries.clear()
        self.bank.close()

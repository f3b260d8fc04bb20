"""The cache of adapters in host memory. An evicted adapter that has a folder is read again when it is wanted."""

import contextlib
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from headrace.adapters.adapter import Adapter, AdapterWeights
from headrace.adapters.bank import AdapterBank
from headrace.adapters.folders import folder_stamp, holds_adapter, read_folder
from headrace.adapters.tensors import read_tensors
from headrace.adapters.vocabularies import check_vocabulary
from headrace.base.errors import HeadraceError, RequestError
from headrace.base.messages import show, unknown_name
from headrace.models.checkpoint.weight_source import WeightSource
from headrace.protocol.request import LoraRequest


class _ClientId(NamedTuple):
    tenant: str
    task_id: int


_Key = str | _ClientId
"""The operator's adapters go by their names, and each tenant's by numbers of its own."""


_Read = Callable[[WeightSource], AdapterWeights]


@dataclass(eq=False)
class _Entry:
    read: _Read | None
    """The read of the adapter's tensors. It is kept after packing only if the adapter depends on the base weights."""
    stamp: object = None
    """The `folder_stamp` from before the adapter was read, if it has a folder."""
    size: int = 0
    adapter: Adapter | None = None
    source: Callable[[], WeightSource | None] | None = None
    """A weak reference to the model's weights that `adapter` was computed from, if it depends on them."""
    lock: threading.Lock = field(default_factory=threading.Lock)


class AdapterStore:
    """Any thread may call it. A request keeps the adapter that it claimed, whatever is evicted or replaced later."""

    def __init__(
        self, bank: AdapterBank, capacity: int, source: WeightSource, allow_pickle: bool, roots: Sequence[Path] = ()
    ) -> None:
        """Requests may name any adapter under `roots` by its path."""
        self._roots = roots
        self.bank = bank
        self.source = source
        """The model's current weights, from which DoRA's factors and merged embeddings are computed."""
        self._capacity = capacity
        self._allow_pickle = allow_pickle
        self._folders: dict[str, Path | None] = {}
        """The operator's adapters by name. One that came as tensors has no folder, and so cannot be evicted."""
        self._pinned: set[str] = set()
        # A cachetools cache will not do, since eviction skips pinned adapters and weighs the tenants' shares, and an
        # entry's size is known only after it has been inserted and read.
        self._entries: dict[_Key, _Entry] = {}
        """The cached adapters, from the least recently used to the most."""
        self._lock = threading.RLock()

    def add_folder(self, name: str, folder: Path, pinned: bool) -> None:
        self._add(name, folder, self._entry_for(folder), pinned)

    def add_tensors(self, name: str, read: _Read, pinned: bool) -> None:
        self._add(name, None, _Entry(read), pinned)

    def _add(self, name: str, folder: Path | None, entry: _Entry, pinned: bool) -> None:
        """Reads the adapter first, so that a bad one replaces nothing."""
        num_slots = len(self.bank.slots.values)
        if pinned and len(self._pinned | {name}) >= num_slots:
            raise RequestError(f"pinned adapters must leave one of the {num_slots} slots free; raise max_loras")
        self._load(name, entry, pinned)
        with self._lock:
            self.remove(name)
            self._folders[name] = folder
            self._entries[name] = entry
            if pinned:
                self._pinned.add(name)
            self._evict()

    def remove(self, name: str) -> bool:
        """Returns whether the operator had an adapter of this name."""
        with self._lock:
            was_known = name in self._folders
            self._folders.pop(name, None)
            self._entries.pop(name, None)
            self._pinned.discard(name)
            return was_known

    def describe(self, on_device: Container[bytes]) -> list[dict[str, object]]:
        """Reports on each known adapter. `on_device` has the digests of those in the device's slots."""
        with self._lock:
            return [self._describe(key, on_device) for key in dict.fromkeys([*self._folders, *self._entries])]

    def _describe(self, key: _Key, on_device: Container[bytes]) -> dict[str, object]:
        adapter = self._entries[key].adapter if key in self._entries else None
        report: dict[str, object] = {"name": key} if isinstance(key, str) else {"task_id": key.task_id}
        report["pinned"] = key in self._pinned
        report["on_host"] = adapter is not None
        report["on_device"] = adapter is not None and adapter.digest in on_device
        return report

    def _entry_for(self, folder: Path) -> _Entry:
        return _Entry(
            lambda source: read_folder(folder, self.bank.info, source, self._allow_pickle), folder_stamp(folder)
        )

    def _is_permanent(self, key: _Key) -> bool:
        """Whether the adapter is pinned, or is one of the operator's that could not be read again."""
        return key in self._pinned or (isinstance(key, str) and key in self._folders and self._folders[key] is None)

    def claim(self, lora: LoraRequest) -> tuple[bool, Callable[[], Adapter]]:
        """Returns whether the adapter is in host memory already, and a function that returns it, reading it if need be.

        This call is quick, and must be made in the order in which requests arrive.
        """
        with self._lock:
            key, entry = self._find(lora)
            if entry.source and entry.source() is not self.source:
                entry = _Entry(entry.read, entry.stamp)
            self._entries.pop(key, None)
            self._entries[key] = entry
            self._evict()
        return entry.adapter is not None, lambda: self._load(key, entry, key in self._pinned)

    def _find(self, lora: LoraRequest) -> tuple[_Key, _Entry]:
        task_id = lora.task_id
        if task_id is not None and str(task_id) not in self._folders:
            key = _ClientId(lora.tenant, task_id)
            if lora.weights is not None:
                weights = AdapterWeights(read_tensors(lora.weights, lora.lora_config, self.bank.info))
                return key, _Entry(lambda _: weights, size=self._checked_size(key, weights))
            if key in self._entries:
                return key, self._entries[key]
        elif lora.weights is not None and not lora.is_resent:
            raise RequestError(
                f"lora_task_id {task_id} is an adapter of the server's operator, which a request cannot replace; "
                "send the id without lora_weights, or choose another id"
            )
        name = lora.name or str(task_id)
        if name not in self._folders:
            if os.path.isabs(name):
                return self._find_by_path(name)
            if lora.name:
                raise RequestError(f"lora_name is an {unknown_name('adapter', name, [*self._folders] or ['none'])}")
            raise RequestError(
                f"lora_task_id {task_id} is unknown, or was evicted; send it with lora_weights and lora_config"
            )
        folder = self._folders[name]
        if folder is None:
            return name, self._entries[name]
        return name, self._current_entry(name, folder)

    def _find_by_path(self, path: str) -> tuple[str, _Entry]:
        """There is one refusal for every cause, so that a client learns nothing about the server's other files."""
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            folder = Path(path).resolve()
            for name, known_folder in self._folders.items():
                # A frontend knows an adapter's own vocabulary only by the adapter's name.
                if known_folder and known_folder.resolve() == folder and name not in self.bank.info.vocabularies:
                    return name, self._current_entry(name, known_folder)
            if any(map(folder.is_relative_to, self._roots)) and holds_adapter(folder):
                return str(folder), self._current_entry(str(folder), folder)
        raise RequestError(f"the path {show(path)} holds no adapter of the engine's lora or lora_folders")

    def _current_entry(self, name: str, folder: Path) -> _Entry:
        """Returns the cached entry, or a new one if there is none or the folder's files have changed."""
        known = self._entries.get(name)
        fresh = self._entry_for(folder)
        return known if known and known.stamp == fresh.stamp else fresh

    def _checked_size(self, key: _Key, weights: AdapterWeights) -> int:
        with self._lock:
            permanent = [entry for other, entry in self._entries.items() if other != key and self._is_permanent(other)]
            available = self._capacity - sum(entry.size for entry in permanent)
        size = self.bank.bytes_for(weights)
        if size > available:
            raise RequestError(
                f"the adapter takes {size} bytes; lora_cache_bytes leaves {available} beside pinned ones"
            )
        return size

    def _load(self, key: _Key, entry: _Entry, pinned: bool) -> Adapter:
        with entry.lock:
            if entry.adapter is None and entry.read is not None:
                source = self.source
                try:
                    weights = entry.read(source)
                    check_vocabulary(key if isinstance(key, str) else None, weights, self.bank.info, source.model)
                    entry.size = self._checked_size(key, weights)
                except HeadraceError as error:
                    name = key if isinstance(key, str) else key.task_id
                    raise RequestError(f"the adapter {name!r} cannot be used: {error}") from None
                entry.adapter = self.bank.pack(weights, str(key) if pinned else None)
                if weights.depends_on_model:
                    entry.source = weakref.ref(source)
                else:
                    entry.read = None
                self._evict()
        assert entry.adapter is not None
        return entry.adapter

    def _evict(self) -> None:
        with self._lock:
            while sum(entry.size for entry in self._entries.values()) > self._capacity:
                victim = self._choose_victim()
                if victim is None:
                    return
                del self._entries[victim]

    def _choose_victim(self) -> _Key | None:
        """Returns the least recently used among the operator's adapters and those of the tenant that has most bytes."""
        bytes_by_tenant = Counter[str]()
        for key, entry in self._entries.items():
            if isinstance(key, _ClientId):
                bytes_by_tenant[key.tenant] += entry.size
        max_bytes = max(bytes_by_tenant.values(), default=0)
        candidates = (key for key in self._entries if isinstance(key, str) or bytes_by_tenant[key.tenant] == max_bytes)
        return next((key for key in candidates if not self._is_permanent(key)), None)

    def close(self) -> None:
        self._entries.clear()
        del self.source
        self.bank.close()

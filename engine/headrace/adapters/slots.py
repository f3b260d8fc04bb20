"""Tracks which adapter is in which of the device's slots. It imports no torch, since the scheduler uses it."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from headrace.adapters.adapter import Adapter


@dataclass(slots=True)
class _Slot:
    number: int
    """Slots are numbered from 1, since 0 means no adapter."""
    ref_count: int = 0
    pinned_as: str | None = None


class SlotCache:
    """Running sequences hold references to slots. Of the other slots, the least recently used is filled anew."""

    def __init__(self, count: int, load: Callable[[int, Adapter], Future[None]]) -> None:
        self.count = count
        # A cachetools cache will not do, since eviction must skip slots that are referenced, pinned or being filled.
        self.resident: dict[bytes, _Slot] = {}
        """The slots by their adapter's digest, from the least recently used to the most."""
        self.loading: dict[bytes, Future[None]] = {}
        self.num_refs = 0
        self.num_loads = 0
        self._load = load

    def begin_step(self) -> None:
        """Copies count as done only here, so that no adapter is evicted before its request has had its turn."""
        for digest in [digest for digest, copy in self.loading.items() if copy.done()]:
            self.loading.pop(digest).result()

    @property
    def num_spare(self) -> int:
        """How many slots are neither referenced nor pinned."""
        return self.count - sum(1 for slot in self.resident.values() if slot.ref_count or slot.pinned_as)

    def needs_spare(self, adapter: Adapter) -> bool:
        """Whether a request with this adapter would take one of the spare slots."""
        slot = self.resident.get(adapter.digest)
        return slot is None or not (slot.ref_count or slot.pinned_as)

    def fetch(self, adapter: Adapter) -> bool:
        """Returns whether the adapter is ready on the device. If it is not, starts its copy once a slot is free."""
        if adapter.digest in self.resident:
            return adapter.digest not in self.loading
        number = self._allocate(adapter)
        if number is not None:
            self.loading[adapter.digest] = self._load(number, adapter)
            self.resident[adapter.digest] = _Slot(number)
            self.num_loads += 1
        return False

    def _allocate(self, adapter: Adapter) -> int | None:
        """Returns the number of a slot for this adapter, and evicts the adapter that was in it."""
        if len(self.resident) < self.count:
            return len(self.resident) + 1
        for digest, slot in self.resident.items():
            if not slot.ref_count and digest not in self.loading and slot.pinned_as in (None, adapter.pinned_as):
                return self.resident.pop(digest).number
        # Requests that outlast an unloaded name may leave its pin behind, and pins must never fill all slots.
        if all(slot.pinned_as for slot in self.resident.values()):
            self.unpin(next(iter(self.resident.values())).pinned_as)
        return None

    def acquire(self, adapter: Adapter) -> int:
        """Takes a reference to a resident adapter, and returns the number of its slot."""
        slot = self.resident.pop(adapter.digest)
        self.resident[adapter.digest] = slot
        if adapter.pinned_as not in (None, slot.pinned_as):
            # The pin moves here from the adapter that had this name before.
            self.unpin(adapter.pinned_as)
            slot.pinned_as = adapter.pinned_as
        slot.ref_count += 1
        self.num_refs += 1
        return slot.number

    def release(self, adapter: Adapter) -> None:
        self.resident[adapter.digest].ref_count -= 1
        self.num_refs -= 1

    def unpin(self, name: str | None) -> None:
        for slot in self.resident.values():
            if slot.pinned_as == name:
                slot.pinned_as = None

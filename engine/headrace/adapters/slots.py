"""Which adapter lies in which of the device's slots. No torch."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from headrace.adapters.adapter import Adapter


@dataclass(slots=True)
class _Slot:
    number: int
    holders: int = 0
    pinned_as: str | None = None


class SlotCache:
    """Running sequences hold slots. Of the others, the least recently used is filled anew."""

    def __init__(self, count: int, load: Callable[[int, Adapter], Future[None]]) -> None:
        self.count, self._load = count, load
        self.resident: dict[bytes, _Slot] = {}
        self.loading: dict[bytes, Future[None]] = {}
        self.num_refs = self.num_loads = 0

    def begin_step(self) -> None:
        """Copies count as done only here, so that none is evicted before its request has had its turn."""
        for digest in [digest for digest, copy in self.loading.items() if copy.done()]:
            self.loading.pop(digest).result()

    @property
    def num_spare(self) -> int:
        """How many slots are neither held nor pinned."""
        return self.count - sum(1 for slot in self.resident.values() if slot.holders or slot.pinned_as)

    def needs_spare(self, adapter: Adapter) -> bool:
        """Whether a request with this adapter would take one of the spare slots."""
        slot = self.resident.get(adapter.digest)
        return slot is None or not (slot.holders or slot.pinned_as)

    def fetch(self, adapter: Adapter) -> bool:
        """Says whether it is ready. If not, starts its copy as soon as a slot can be had."""
        if adapter.digest in self.resident:
            return adapter.digest not in self.loading
        if (number := self._vacant(adapter)) is not None:
            self.resident[adapter.digest], self.loading[adapter.digest] = _Slot(number), self._load(number, adapter)
            self.num_loads += 1
        return False

    def _vacant(self, adapter: Adapter) -> int | None:
        if len(self.resident) < self.count:
            return len(self.resident) + 1
        for digest, slot in self.resident.items():
            if not slot.holders and digest not in self.loading and slot.pinned_as in (None, adapter.pinned_as):
                return self.resident.pop(digest).number
        # Requests that outlast an unloaded name may leave its pin behind, and pins must never fill all slots.
        if all(slot.pinned_as for slot in self.resident.values()):
            self.unpin(next(iter(self.resident.values())).pinned_as)
        return None

    def hold(self, adapter: Adapter) -> int:
        slot = self.resident[adapter.digest] = self.resident.pop(adapter.digest)
        if adapter.pinned_as not in (None, slot.pinned_as):
            self.unpin(adapter.pinned_as)  # the pin passes from the name's earlier content
            slot.pinned_as = adapter.pinned_as
        slot.holders += 1
        self.num_refs += 1
        return slot.number

    def unpin(self, name: str | None) -> None:
        for slot in self.resident.values():
            slot.pinned_as = None if slot.pinned_as == name else slot.pinned_as

    def release(self, adapter: Adapter) -> None:
        self.resident[adapter.digest].holders -= 1
        self.num_refs -= 1

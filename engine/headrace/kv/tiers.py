"""Where a named block lies: on the device, in host memory, or in storage. Decides which copies to make."""

import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

from headrace.kv.pages import BlockTransfers, HostBlock
from headrace.kv.pool import BlockPool
from headrace.kv.retention import EvictionOrder, RetentionClaims
from headrace.kv.storage.tier import Storage, Tally
from headrace.protocol.request import DEFAULT_RETENTION, Retention

DEVICE, HOST, STORAGE, PEER = range(4)
_LOWEST_OFFLOADED = 30  # blocks of a lower priority are dropped, as in TensorRT-LLM


@dataclass(frozen=True)
class HostTier:
    capacity: int = 0
    onboards: bool = True
    """Whether it takes the blocks of requests that have ended."""
    swaps: bool = True
    """And those of preempted ones."""


class Tiers:
    def __init__(self, num_blocks: int, host: HostTier | None = None, storage: Storage | None = None) -> None:
        self.pool, self.host, self.storage = BlockPool(num_blocks), host or HostTier(), storage
        self.retention = RetentionClaims()
        self.pages: dict[bytes, HostBlock] = {}
        """The host tier. A page stays when its block returns to the device, so that it need not be copied again."""
        self._page_order = EvictionOrder[bytes]()
        self.received = weakref.WeakValueDictionary[bytes, HostBlock]()
        """From peers, for requests that have yet to start."""
        self.dropped = weakref.WeakSet[HostBlock]()
        """Pages whose copy from the device was called off, so that nobody should wait for them."""
        self._offloads = [False] * num_blocks
        self._unsaved: list[bytes] = []
        self._transfers = BlockTransfers()
        self.num_offloaded = self.num_onboarded = 0
        self.storage_tally = storage.tally if storage else Tally()
        """Each storage adds to the same one, since a total that is reported must never fall."""

    @property
    def has_work(self) -> bool:
        return bool(self._unsaved or self._transfers)

    def begin_step(self) -> None:
        """Blocks that earlier steps named are whole by the time that this one runs."""
        self._rank_again(self.retention.lapse(time.monotonic()))
        for name in self._unsaved:
            self._save(name, self.pool.blocks_by_hash.get(name), self.pages.get(name))
        self._unsaved.clear()

    def take_transfers(self) -> BlockTransfers:
        transfers, self._transfers = self._transfers, BlockTransfers()
        return transfers

    def take_reads(self) -> BlockTransfers:
        """Takes only the copies from the device, which may be made at any time between two steps."""
        reads = self._transfers.reads
        self._transfers.reads = []
        return BlockTransfers(reads=reads)

    def find(self, name: bytes) -> tuple[int, int | HostBlock] | None:
        """The nearest tier that has it at hand, and its block or page there. May be called from another thread."""
        if (block := self.pool.blocks_by_hash.get(name)) is not None:
            return DEVICE, block
        if page := self.pages.get(name):
            return HOST, page
        if page := self.received.get(name):
            return PEER, page
        page = self.storage.fetched.get(name) if self.storage else None
        return (STORAGE, page) if page else None

    def allocate(self) -> int:
        block, evicted = self.pool.allocate()
        if evicted is not None:
            self._evict(evicted, block)
        return block

    def onboard(self, name: bytes | None, page: HostBlock) -> int:
        block = self.allocate()
        if name is not None:
            self.pool.publish(block, name)
        self._transfers.writes.append((block, page))
        self.num_onboarded += 1
        return block

    def publish(self, block: int, name: bytes) -> None:
        if self.pool.publish(block, name) and self.storage and self.storage.write_policy == "write_through":
            self._unsaved.append(name)

    def note_hit(self, name: bytes) -> None:
        if self.storage and self.storage.write_policy != "write_back":
            self._unsaved.append(name)

    def release(self, block: int, preempted: bool = False) -> None:
        name = self.pool.block_hashes[block]
        self._offloads[block] = self.host.swaps if preempted else self.host.onboards
        self.pool.release(block, DEFAULT_RETENTION if name is None else self.retention.priority(name))

    def discard(self, block: int) -> None:
        """Releases a block that is unlikely to be asked for again."""
        if self.pool.ref_counts[block] == 1 and (name := self.pool.remove_hash(block)) and name not in self.pages:
            self.retention.forget(name)
        self.release(block)

    def claim(self, name: bytes, keeps: Iterable[Retention]) -> None:
        if name in self.pool.blocks_by_hash or name in self.pages:
            for keep in keeps:
                self.retention.claim(name, keep, time.monotonic())
            self._rank_again([name])

    def withdraw(self, session: str) -> None:
        self._rank_again(self.retention.withdraw(session))

    def _rank_again(self, names: Iterable[bytes]) -> None:
        for name in names:
            if (block := self.pool.blocks_by_hash.get(name, -1)) in self.pool.cached:
                self.pool.cached.put(block, self.retention.priority(name))
            if name in self.pages:
                self._page_order.put(name, self.retention.priority(name))

    def _evict(self, name: bytes, block: int) -> None:
        priority = self.retention.priority(name)
        if name in self.pages:
            return self._page_order.put(name, priority)
        if not (self.host.capacity and self._offloads[block] and priority >= _LOWEST_OFFLOADED):
            return self._leave_memory(name, block, None)
        self._page_order.put(name, priority)
        if len(self._page_order) > self.host.capacity:
            if (loser := self._page_order.pop()) == name:
                return self._leave_memory(name, block, None)
            page = self.pages.pop(loser)
            if loser not in self.pool.blocks_by_hash:
                self._leave_memory(loser, None, page)
        self.pages[name] = self.read(block)
        self.num_offloaded += 1

    def _leave_memory(self, name: bytes, block: int | None, page: HostBlock | None) -> None:
        self.retention.forget(name)
        if self.storage and self.storage.write_policy == "write_back":
            self._save(name, block, page)

    def _save(self, name: bytes, block: int | None, page: HostBlock | None) -> None:
        if (page or block is not None) and self.storage and self.storage.reserve(name):
            self._transfers.saves.append((name, page or self.read(block or 0)))

    def read(self, block: int) -> HostBlock:
        self._transfers.reads.append((block, page := HostBlock()))
        return page

    def flush(self) -> int:
        """Takes every name in memory away, and says how many there were. Blocks that are held stay held."""
        pool, count = self.pool, len(self.pool.blocks_by_hash.keys() | self.pages.keys())
        for block in list(pool.blocks_by_hash.values()):
            pool.remove_hash(block)
        while pool.cached:
            pool.free_blocks.append(pool.cached.pop())
        self.pages.clear()
        self.received = weakref.WeakValueDictionary()
        self._page_order, self.retention, self._unsaved = EvictionOrder(), RetentionClaims(), []
        self.drop_saves(self.take_transfers())
        return count

    def drop_saves(self, transfers: BlockTransfers) -> None:
        """Calls off the copies that would leave the device, for storage or for a peer."""
        self.dropped.update(page for _, page in transfers.reads)
        self._release_reservations(transfers)

    def _release_reservations(self, transfers: BlockTransfers) -> None:
        while transfers.saves and self.storage:
            self.storage.settle(transfers.saves.pop()[0], is_stored=False)

    def replace_storage(self, storage: Storage | None) -> Storage | None:
        """Returns the old one."""
        self._release_reservations(self._transfers)
        if storage:
            storage.tally = self.storage_tally
        old, self.storage, self._unsaved = self.storage, storage, []
        return old

    def save_later(self, names: Iterable[bytes]) -> None:
        self._unsaved += names

    def owed_to_storage(self) -> list[bytes]:
        """What a stop would lose under write-back, the most valuable first."""
        if not (self.storage and self.storage.write_policy == "write_back"):
            return []
        on_device = [self.pool.block_hashes[block] or b"" for block in self.pool.cached]
        return list(dict.fromkeys(reversed([*self._page_order, *on_device])))

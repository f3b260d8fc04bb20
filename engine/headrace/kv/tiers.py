"""Tracks where each hashed block lies: on the device, in host memory or in storage. Plans the copies between them."""

import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

from headrace.kv.host_blocks import BlockTransfers, HostBlock
from headrace.kv.pool import BlockPool
from headrace.kv.retention import EvictionOrder, RetentionClaims
from headrace.kv.storage.tier import StorageStats, StorageTier
from headrace.protocol.request import DEFAULT_RETENTION, Retention

# These are the tiers that a cached block can come from. They index `protocol.load.TIERS`.
DEVICE, HOST, STORAGE, PEER = range(4)

_MIN_OFFLOAD_PRIORITY = 30
"""A block of a lower priority is dropped and not offloaded, as in TensorRT-LLM."""


@dataclass(frozen=True)
class HostTier:
    """The settings of the cache in host memory."""

    capacity: int = 0
    onboards: bool = True
    """Whether it takes the evicted blocks of finished requests."""
    swaps: bool = True
    """Whether it takes the evicted blocks of preempted requests."""


class KvTiers:
    """The device's block pool with the caches behind it. The copies that it plans are made with the next step."""

    def __init__(self, num_blocks: int, host: HostTier | None = None, storage: StorageTier | None = None) -> None:
        self.pool = BlockPool(num_blocks)
        self.host = host or HostTier()
        self.storage = storage
        self.retention = RetentionClaims()
        self.host_blocks: dict[bytes, HostBlock] = {}
        """The host tier. A block stays here when it returns to the device, so that it need not be copied again."""
        self.received = weakref.WeakValueDictionary[bytes, HostBlock]()
        """The blocks that peers have sent for requests that have yet to start."""
        self.canceled = weakref.WeakSet[HostBlock]()
        """The host blocks whose copy from the device was called off, so that nobody should wait for them."""
        self.num_offloaded = 0
        self.num_onboarded = 0
        self.storage_stats = storage.stats if storage else StorageStats()
        """Every storage that is attached adds to these same counters, since a reported total must never fall."""
        self._host_order = EvictionOrder[bytes]()
        self._may_offload = [False] * num_blocks
        self._hashes_to_save: list[bytes] = []
        self._transfers = BlockTransfers()

    @property
    def has_work(self) -> bool:
        """Whether there are copies that need a step, even if no request does."""
        return bool(self._hashes_to_save or self._transfers)

    def begin_step(self) -> None:
        """Expires claims, and plans the saves of the blocks that earlier steps fill, which end before this one runs."""
        self._update_priorities(self.retention.expire(time.monotonic()))
        for block_hash in self._hashes_to_save:
            self._save(block_hash, self.pool.blocks_by_hash.get(block_hash), self.host_blocks.get(block_hash))
        self._hashes_to_save.clear()

    def take_transfers(self) -> BlockTransfers:
        transfers = self._transfers
        self._transfers = BlockTransfers()
        return transfers

    def take_reads(self) -> BlockTransfers:
        """Takes only the copies from the device, which may be made at any time between two steps."""
        reads = self._transfers.reads
        self._transfers.reads = []
        return BlockTransfers(reads=reads)

    def find(self, block_hash: bytes) -> tuple[int, int | HostBlock] | None:
        """Returns the nearest tier that has the block in memory, and the block there. Any thread may call it."""
        if (block := self.pool.blocks_by_hash.get(block_hash)) is not None:
            return DEVICE, block
        if host_block := self.host_blocks.get(block_hash):
            return HOST, host_block
        if host_block := self.received.get(block_hash):
            return PEER, host_block
        host_block = self.storage.fetched.get(block_hash) if self.storage else None
        return (STORAGE, host_block) if host_block else None

    def allocate(self) -> int:
        """Takes a device block. If that evicts a cached one, its content may move on to a lower tier."""
        block, evicted_hash = self.pool.allocate()
        if evicted_hash is not None:
            self._evict(evicted_hash, block)
        return block

    def onboard(self, block_hash: bytes | None, host_block: HostBlock) -> int:
        """Allocates a device block, and plans to fill it from the host block."""
        block = self.allocate()
        if block_hash is not None:
            self.pool.publish(block, block_hash)
        self._transfers.writes.append((block, host_block))
        self.num_onboarded += 1
        return block

    def read(self, block: int) -> HostBlock:
        """Plans to copy a device block to the host. The result is empty until the next step is launched."""
        host_block = HostBlock()
        self._transfers.reads.append((block, host_block))
        return host_block

    def publish(self, block: int, block_hash: bytes) -> None:
        """Enters a full block into the prefix cache."""
        is_new = self.pool.publish(block, block_hash)
        if is_new and self.storage and self.storage.write_policy == "write_through":
            self._hashes_to_save.append(block_hash)

    def record_hit(self, block_hash: bytes) -> None:
        if self.storage and self.storage.write_policy != "write_back":
            self._hashes_to_save.append(block_hash)

    def release(self, block: int, preempted: bool = False) -> None:
        block_hash = self.pool.content_hash(block)
        self._may_offload[block] = self.host.swaps if preempted else self.host.onboards
        self.pool.release(block, DEFAULT_RETENTION if block_hash is None else self.retention.priority(block_hash))

    def discard(self, block: int) -> None:
        """Releases a block that is unlikely to be asked for again, so that it does not stay cached."""
        if self.pool.ref_counts[block] == 1:
            block_hash = self.pool.remove_hash(block)
            if block_hash and block_hash not in self.host_blocks:
                self.retention.forget(block_hash)
        self.release(block)

    def claim(self, block_hash: bytes, retentions: Iterable[Retention]) -> None:
        """Adds retention claims to a block, if it is on the device or in the host tier."""
        if block_hash in self.pool.blocks_by_hash or block_hash in self.host_blocks:
            for retention in retentions:
                self.retention.claim(block_hash, retention, time.monotonic())
            self._update_priorities([block_hash])

    def withdraw_session(self, session: str) -> None:
        """Removes all retention claims of a session."""
        self._update_priorities(self.retention.withdraw(session))

    def flush(self) -> int:
        """Forgets every block hash in memory, and says how many there were. Blocks that are in use stay in use."""
        num_hashes = len(self.pool.blocks_by_hash.keys() | self.host_blocks.keys())
        self.pool.flush()
        self.host_blocks.clear()
        self.received = weakref.WeakValueDictionary()
        self.retention = RetentionClaims()
        self._host_order = EvictionOrder()
        self._hashes_to_save = []
        self.cancel_transfers(self.take_transfers())
        return num_hashes

    def cancel_transfers(self, transfers: BlockTransfers) -> None:
        """Calls off the copies that would leave the device, for storage or for a peer."""
        self.canceled.update(host_block for _, host_block in transfers.reads)
        self._release_reservations(transfers)

    def replace_storage(self, storage: StorageTier | None) -> StorageTier | None:
        """Returns the storage that was attached before. The saves that were planned for it are called off."""
        self._release_reservations(self._transfers)
        if storage:
            storage.stats = self.storage_stats
        old_storage = self.storage
        self.storage = storage
        self._hashes_to_save = []
        return old_storage

    def save_later(self, block_hashes: Iterable[bytes]) -> None:
        """Has the next step save these blocks to storage."""
        self._hashes_to_save += block_hashes

    def unsaved_block_hashes(self) -> list[bytes]:
        """Lists the blocks that a shutdown would lose under write-back, the most valuable first."""
        if not (self.storage and self.storage.write_policy == "write_back"):
            return []
        on_device = [self.pool.block_hashes[block] or b"" for block in self.pool.cached]
        return list(dict.fromkeys(reversed([*self._host_order, *on_device])))

    def _update_priorities(self, block_hashes: Iterable[bytes]) -> None:
        """Moves blocks whose claims have changed to their new positions in the eviction orders."""
        for block_hash in block_hashes:
            block = self.pool.blocks_by_hash.get(block_hash)
            if block is not None and block in self.pool.cached:
                self.pool.cached.put(block, self.retention.priority(block_hash))
            if block_hash in self.host_blocks:
                self._host_order.put(block_hash, self.retention.priority(block_hash))

    def _evict(self, block_hash: bytes, block: int) -> None:
        """Offloads a block that the device has evicted, unless the host tier has it or does not want it."""
        priority = self.retention.priority(block_hash)
        if block_hash in self.host_blocks:
            self._host_order.put(block_hash, priority)
        elif self.host.capacity and self._may_offload[block] and priority >= _MIN_OFFLOAD_PRIORITY:
            self._offload(block_hash, block, priority)
        else:
            self._drop_from_memory(block_hash, block, None)

    def _offload(self, block_hash: bytes, block: int, priority: int) -> None:
        self._host_order.put(block_hash, priority)
        if len(self._host_order) > self.host.capacity:
            evicted_hash = self._host_order.pop()
            if evicted_hash == block_hash:  # Every block of the host tier has a higher priority.
                self._drop_from_memory(block_hash, block, None)
                return
            host_block = self.host_blocks.pop(evicted_hash)
            if evicted_hash not in self.pool.blocks_by_hash:
                self._drop_from_memory(evicted_hash, None, host_block)
        self.host_blocks[block_hash] = self.read(block)
        self.num_offloaded += 1

    def _drop_from_memory(self, block_hash: bytes, block: int | None, host_block: HostBlock | None) -> None:
        self.retention.forget(block_hash)
        if self.storage and self.storage.write_policy == "write_back":
            self._save(block_hash, block, host_block)

    def _save(self, block_hash: bytes, block: int | None, host_block: HostBlock | None) -> None:
        """Plans to write a block to storage, from its host block if there is one, and else from the device."""
        if host_block is None and block is None:
            return
        if self.storage is None or not self.storage.reserve(block_hash):
            return
        if host_block is None:
            assert block is not None
            host_block = self.read(block)
        self._transfers.saves.append((block_hash, host_block))

    def _release_reservations(self, transfers: BlockTransfers) -> None:
        while transfers.saves and self.storage:
            block_hash, _ = transfers.saves.pop()
            self.storage.end_reservation(block_hash, is_stored=False)

"""The KV blocks of the device: their ref counts, their hashes, and the order in which they are evicted."""

from headrace.kv.retention import EvictionOrder


class BlockPool:
    """Counts the references to each block of the device, and finds full blocks by their hashes.

    A block is in use, cached (unreferenced and evictable, but still hashed) or free. Every operation takes constant
    time.

    A sequence may compute a block that the cache has already, as a repeated answer does. Such a duplicate stands in
    for the original, which would otherwise be evicted from the middle of a chain that is in use.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.ref_counts = [0] * capacity
        self.num_refs = 0
        """The sum of all ref counts."""
        self.block_hashes: list[bytes | None] = [None] * capacity
        self.blocks_by_hash: dict[bytes, int] = {}
        self.duplicate_hashes: dict[int, bytes] = {}
        """The blocks in use whose content another block has the hash of. Each hash has at most one entry."""
        self._duplicates_by_hash: dict[bytes, int] = {}
        self.cached = EvictionOrder[int]()
        # This is a stack, so that memory which was touched before is used again first.
        self.free_blocks = list(reversed(range(capacity)))

    @property
    def num_free(self) -> int:
        """How many blocks can be allocated, which includes the cached ones."""
        return len(self.free_blocks) + len(self.cached)

    def allocate(self) -> tuple[int, bytes | None]:
        """Returns a block, and the hash that leaves the device if the block had to be evicted."""
        block = self.free_blocks.pop() if self.free_blocks else self.cached.pop()
        self.touch(block)
        return block, self.remove_hash(block)

    def touch(self, block: int) -> None:
        """Adds a reference to the block, which protects it from eviction."""
        self.cached.discard(block)
        self.ref_counts[block] += 1
        self.num_refs += 1

    def release(self, block: int, priority: int) -> None:
        """Removes a reference. After the last one, a block that has a hash stays cached with this priority."""
        self.ref_counts[block] -= 1
        self.num_refs -= 1
        if self.ref_counts[block]:
            return
        if self.block_hashes[block] is not None:
            self.cached.put(block, priority)
            return
        self.free_blocks.append(block)
        if block_hash := self.duplicate_hashes.pop(block, None):
            del self._duplicates_by_hash[block_hash]
            original = self.blocks_by_hash[block_hash]
            if original in self.cached:
                self.cached.put(original, priority)

    def content_hash(self, block: int) -> bytes | None:
        """Returns the hash of a block that is published or is a duplicate. Such a block must not be written to."""
        return self.block_hashes[block] or self.duplicate_hashes.get(block)

    def publish(self, block: int, block_hash: bytes) -> bool:
        """Gives a block its hash. Returns False if another block with the same content has it already."""
        if (original := self.blocks_by_hash.get(block_hash)) is not None:
            if block != original and block_hash not in self._duplicates_by_hash:
                self._duplicates_by_hash[block_hash] = block
                self.duplicate_hashes[block] = block_hash
            return False
        self.blocks_by_hash[block_hash] = block
        self.block_hashes[block] = block_hash
        return True

    def remove_hash(self, block: int) -> bytes | None:
        """Returns the hash that the block had, unless a duplicate takes it. The block is not taken out of `cached`."""
        block_hash = self.block_hashes[block]
        if block_hash is None:
            return None
        self.block_hashes[block] = None
        del self.blocks_by_hash[block_hash]
        duplicate = self._duplicates_by_hash.pop(block_hash, None)
        if duplicate is None:
            return block_hash
        del self.duplicate_hashes[duplicate]
        self.publish(duplicate, block_hash)
        return None

    def flush(self) -> None:
        """Forgets every hash, and frees the cached blocks."""
        self.duplicate_hashes.clear()
        self._duplicates_by_hash.clear()
        for block in list(self.blocks_by_hash.values()):
            self.remove_hash(block)
        while self.cached:
            self.free_blocks.append(self.cached.pop())

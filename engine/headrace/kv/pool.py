"""The KV blocks of the device: their ref counts, their hashes, and the order in which they are evicted."""

from headrace.kv.retention import EvictionOrder


class BlockPool:
    """Counts the references to each block of the device, and finds full blocks by their hashes.

    A block is in use, cached (unreferenced and evictable, but still hashed) or free. Every operation takes constant
    time.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.ref_counts = [0] * capacity
        self.num_refs = 0
        """The sum of all ref counts."""
        self.block_hashes: list[bytes | None] = [None] * capacity
        self.blocks_by_hash: dict[bytes, int] = {}
        self.cached = EvictionOrder[int]()
        # This is a stack, so that memory which was touched before is used again first.
        self.free_blocks = list(reversed(range(capacity)))

    @property
    def num_free(self) -> int:
        """How many blocks can be allocated, which includes the cached ones."""
        return len(self.free_blocks) + len(self.cached)

    def allocate(self) -> tuple[int, bytes | None]:
        """Returns a block, and the hash that it loses if it had to be evicted."""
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
        if self.block_hashes[block] is None:
            self.free_blocks.append(block)
        else:
            self.cached.put(block, priority)

    def publish(self, block: int, block_hash: bytes) -> bool:
        """Gives a block its hash. Returns False if another block with the same content has it already."""
        if block_hash in self.blocks_by_hash:
            return False
        self.blocks_by_hash[block_hash] = block
        self.block_hashes[block] = block_hash
        return True

    def remove_hash(self, block: int) -> bytes | None:
        """Returns the hash that the block had. It does not take the block out of `cached`."""
        block_hash = self.block_hashes[block]
        if block_hash is not None:
            self.block_hashes[block] = None
            del self.blocks_by_hash[block_hash]
        return block_hash

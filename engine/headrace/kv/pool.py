from headrace.kv.retention import EvictionOrder


class BlockPool:
    """Counts who holds each block of the device, and finds full blocks by name.

    A block is held, cached (named, and evictable) or blank. Every operation takes constant time.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.ref_counts = [0] * capacity
        self.num_refs = 0
        self.block_hashes: list[bytes | None] = [None] * capacity
        self.blocks_by_hash: dict[bytes, int] = {}
        self.cached = EvictionOrder[int]()
        # A stack, so that memory which was touched before is used again first.
        self.free_blocks = list(reversed(range(capacity)))

    @property
    def num_free(self) -> int:
        return len(self.free_blocks) + len(self.cached)

    def allocate(self) -> tuple[int, bytes | None]:
        """Also returns the name that the block loses."""
        block = self.free_blocks.pop() if self.free_blocks else self.cached.pop()
        self.touch(block)
        return block, self.remove_hash(block)

    def touch(self, block: int) -> None:
        self.cached.discard(block)
        self.ref_counts[block] += 1
        self.num_refs += 1

    def release(self, block: int, priority: int) -> None:
        self.ref_counts[block] -= 1
        self.num_refs -= 1
        if self.ref_counts[block]:
            return
        if self.block_hashes[block] is None:
            self.free_blocks.append(block)
        else:
            self.cached.put(block, priority)

    def publish(self, block: int, name: bytes) -> bool:
        """If two sequences filled blocks with the same content, the first keeps the name."""
        if name in self.blocks_by_hash:
            return False
        self.blocks_by_hash[name], self.block_hashes[block] = block, name
        return True

    def remove_hash(self, block: int) -> bytes | None:
        """Of a block that is held."""
        name, self.block_hashes[block] = self.block_hashes[block], None
        if name is not None:
            del self.blocks_by_hash[name]
        return name

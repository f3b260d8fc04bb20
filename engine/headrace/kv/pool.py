from headrace.kv.retention import EvictionOrder


class BlockPool:
    """Counts who holds each block of the device, and finds full blocks by name.

    A block is held, cached (named, and evictable) or blank. Every operation takes constant time.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.holders = [0] * capacity
        self.num_holds = 0
        self.names: list[bytes | None] = [None] * capacity
        self.by_name: dict[bytes, int] = {}
        self.cached = EvictionOrder[int]()
        # A stack, so that memory which was touched before is used again first.
        self.blank = list(reversed(range(capacity)))

    @property
    def num_free(self) -> int:
        return len(self.blank) + len(self.cached)

    def allocate(self) -> tuple[int, bytes | None]:
        """Also returns the name that the block loses."""
        block = self.blank.pop() if self.blank else self.cached.pop()
        self.hold(block)
        return block, self.unname(block)

    def hold(self, block: int) -> None:
        self.cached.discard(block)
        self.holders[block] += 1
        self.num_holds += 1

    def release(self, block: int, priority: int) -> None:
        self.holders[block] -= 1
        self.num_holds -= 1
        if self.holders[block]:
            return
        if self.names[block] is None:
            self.blank.append(block)
        else:
            self.cached.put(block, priority)

    def publish(self, block: int, name: bytes) -> bool:
        """If two sequences filled blocks with the same content, the first keeps the name."""
        if name in self.by_name:
            return False
        self.by_name[name], self.names[block] = block, name
        return True

    def unname(self, block: int) -> bytes | None:
        """Of a block that is held."""
        name, self.names[block] = self.names[block], None
        if name is not None:
            del self.by_name[name]
        return name

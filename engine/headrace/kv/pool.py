from collections import OrderedDict


class BlockPool:
    """Counts who holds each block, and finds full blocks by name.

    A block is held, cached (named, and evictable oldest first) or blank. Every operation takes constant time.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.holders = [0] * capacity
        self.names: list[bytes | None] = [None] * capacity
        self.by_name: dict[bytes, int] = {}
        self.cached: OrderedDict[int, None] = OrderedDict()
        # A stack, so that memory which was touched before is used again first.
        self.blank = list(reversed(range(capacity)))

    @property
    def num_free(self) -> int:
        return len(self.blank) + len(self.cached)

    def allocate(self) -> int:
        block = self.blank.pop() if self.blank else self.cached.popitem(last=False)[0]
        if (name := self.names[block]) is not None:
            del self.by_name[name]
            self.names[block] = None
        self.holders[block] = 1
        return block

    def hold(self, block: int) -> None:
        self.cached.pop(block, None)
        self.holders[block] += 1

    def release(self, block: int) -> None:
        self.holders[block] -= 1
        if self.holders[block]:
            return
        if self.names[block] is None:
            self.blank.append(block)
        else:
            self.cached[block] = None

    def publish(self, block: int, name: bytes) -> None:
        """If two sequences filled blocks with the same content, the first keeps the name."""
        if self.by_name.setdefault(name, block) == block:
            self.names[block] = name

"""The pool of cross-attention blocks, which hold the keys and values of encoder inputs."""

from collections import OrderedDict
from dataclasses import dataclass

from headrace_kernels import BLOCK_TOKENS


@dataclass(slots=True)
class _Entry:
    blocks: tuple[int, ...]
    ref_count: int = 0


class CrossAttentionPool:
    """An encoder input gets all its blocks at once. They stay cached under its key until another input needs them."""

    def __init__(self, capacity: int) -> None:
        self._free_blocks = list(reversed(range(capacity)))
        self._entries: dict[bytes, _Entry] = {}
        # These are the keys without references, oldest first. A cachetools cache does not fit, since it would evict
        # entries that are in use, and would not hand back the blocks of those that it evicts.
        self._evictable: OrderedDict[bytes, None] = OrderedDict()
        self._disposable: dict[bytes, None] = {}
        """Those of the evictable keys that are unlikely to come again."""
        self.num_free = capacity
        """How many blocks can be allocated, which includes the cached ones."""

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    def is_held(self, key: bytes) -> bool:
        return key in self._entries and key not in self._evictable

    def has_room(self, length: int) -> bool:
        return length <= self.num_free * BLOCK_TOKENS

    def hold(self, key: bytes, length: int) -> tuple[int, ...]:
        """Adds a reference to an input, and returns its blocks. If the key is new, the caller must have them filled."""
        if key not in self._entries:
            num_blocks = -(-length // BLOCK_TOKENS)
            if self._disposable:
                # Its blocks go on top of the stack. So a stream of such inputs keeps to the same memory.
                self._evict(next(iter(self._disposable)))
            while len(self._free_blocks) < num_blocks:
                self._evict(next(iter(self._evictable)))
            self._entries[key] = _Entry(tuple(self._free_blocks.pop() for _ in range(num_blocks)))
        entry = self._entries[key]
        if not entry.ref_count:
            self._evictable.pop(key, None)
            self._disposable.pop(key, None)
            self.num_free -= len(entry.blocks)
        entry.ref_count += 1
        return entry.blocks

    def release(self, key: bytes, is_disposable: bool = False) -> None:
        """A disposable input stays cached only until a new one comes."""
        entry = self._entries[key]
        entry.ref_count -= 1
        if not entry.ref_count:
            self._evictable[key] = None
            self.num_free += len(entry.blocks)
            if is_disposable:
                self._disposable[key] = None

    def flush(self) -> None:
        """Forgets every input that is not in use."""
        for key in list(self._evictable):
            self._evict(key)

    def _evict(self, key: bytes) -> None:
        del self._evictable[key]
        self._disposable.pop(key, None)
        self._free_blocks += self._entries.pop(key).blocks

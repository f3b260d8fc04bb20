"""The pool for cross-attention. An encoder's input has its blocks whole, and keeps them until they are needed."""

from dataclasses import dataclass

from headrace_kernels import BLOCK_TOKENS


@dataclass(slots=True)
class _Entry:
    blocks: tuple[int, ...]
    holders: int = 0


class CrossAttentionPool:
    def __init__(self, capacity: int) -> None:
        self._blank = list(reversed(range(capacity)))
        self._entries: dict[bytes, _Entry] = {}
        self._unheld: dict[bytes, None] = {}
        self.num_free = capacity

    def __contains__(self, name: bytes) -> bool:
        return name in self._entries

    def is_held(self, name: bytes) -> bool:
        return name in self._entries and name not in self._unheld

    def has_room(self, length: int) -> bool:
        return length <= self.num_free * BLOCK_TOKENS

    def hold(self, name: bytes, length: int) -> tuple[int, ...]:
        """If the name is new, the caller must have its blocks filled."""
        if name not in self._entries:
            count = -(-length // BLOCK_TOKENS)
            while len(self._blank) < count:
                del self._unheld[oldest := next(iter(self._unheld))]
                self._blank += self._entries.pop(oldest).blocks
            self._entries[name] = _Entry(tuple(self._blank.pop() for _ in range(count)))
        entry = self._entries[name]
        self._unheld.pop(name, None)
        self.num_free -= 0 if entry.holders else len(entry.blocks)
        entry.holders += 1
        return entry.blocks

    def release(self, name: bytes) -> None:
        entry = self._entries[name]
        entry.holders -= 1
        if not entry.holders:
            self._unheld[name] = None
            self.num_free += len(entry.blocks)

    def flush(self) -> None:
        for name in self._unheld:
            self._blank += self._entries.pop(name).blocks
        self._unheld.clear()

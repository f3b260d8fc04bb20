"""Gives sequences their blocks, and names full blocks so that later sequences can reuse them."""

import hashlib
from array import array
from dataclasses import dataclass, field

from headrace.kv.pool import BlockPool


@dataclass(slots=True)
class SequenceBlocks:
    tables: list[list[int]]
    """One for each layer group."""
    digests: list[bytes] = field(default_factory=list)
    """A hash chain: each covers a block's tokens and all before them."""
    num_published: int = 0

    def __len__(self) -> int:
        return len(self.tables[0])


class KvManager:
    def __init__(self, num_blocks: int, block_tokens: int, reuse: bool, layer_groups: int = 1) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_tokens = block_tokens
        self.layer_groups = layer_groups
        self._reuse = reuse
        self.num_allocated = self.num_reused = self.num_missed = 0

    def no_blocks(self) -> SequenceBlocks:
        return SequenceBlocks([[] for _ in range(self.layer_groups)])

    def shortfall(self, blocks: SequenceBlocks, num_tokens: int) -> int:
        """How many more blocks a sequence needs to hold this many tokens."""
        return max(0, -(-num_tokens // self.block_tokens) - len(blocks)) * self.layer_groups

    def fork(self, blocks: SequenceBlocks, num_tokens: int) -> SequenceBlocks:
        """Shares the blocks of the first tokens. Whoever writes into a shared one must `unshare` it first."""
        count, num_full = -(-num_tokens // self.block_tokens), num_tokens // self.block_tokens
        tables = [table[:count] for table in blocks.tables]
        for table in tables:
            for block in table:
                self.pool.hold(block)
        return SequenceBlocks(tables, blocks.digests[:num_full], min(blocks.num_published, num_full))

    def is_shared(self, blocks: SequenceBlocks, position: int) -> bool:
        """Or named, which promises its content to others."""
        index = position // self.block_tokens
        if index >= len(blocks):
            return False
        block = blocks.tables[0][index]
        return self.pool.holders[block] > 1 or self.pool.names[block] is not None

    def unshare(self, blocks: SequenceBlocks, position: int) -> list[tuple[int, int]]:
        """Returns the copies to make, as (source, target)."""
        index, copies = position // self.block_tokens, []
        for table in blocks.tables:
            source, table[index] = table[index], self.pool.allocate()
            self.pool.release(source)
            copies.append((source, table[index]))
        self.num_allocated += self.layer_groups
        return copies

    def grow(self, blocks: SequenceBlocks, num_tokens: int) -> None:
        while self.shortfall(blocks, num_tokens):
            for table in blocks.tables:
                table.append(self.pool.allocate())
            self.num_allocated += self.layer_groups

    def find_prefix(self, blocks: SequenceBlocks, token_ids: list[int], most_tokens: int) -> list[list[int]]:
        """The known blocks that start these tokens, as one block for each group at each index."""
        count = most_tokens // self.block_tokens if self._reuse else 0
        prefix = []
        for index in range(count):
            names = self._names(blocks, token_ids, index)
            if not all(name in self.pool.by_name for name in names):
                break
            prefix.append([self.pool.by_name[name] for name in names])
        return prefix

    def start(self, blocks: SequenceBlocks, num_tokens: int, prefix: list[list[int]], spare: int = 0) -> bool:
        """Takes the prefix and room for the other tokens. Takes nothing if they and `spare` blocks do not fit."""
        shared = [block for found in prefix for block in found]
        missing = self.shortfall(blocks, num_tokens) - len(shared)
        if missing + spare + sum(block in self.pool.cached for block in shared) > self.pool.num_free:
            return False
        for found in prefix:
            for table, block in zip(blocks.tables, found, strict=True):
                self.pool.hold(block)
                table.append(block)
        blocks.num_published = len(prefix)
        self.grow(blocks, num_tokens)
        self.num_reused += len(shared)
        self.num_missed += missing
        return True

    def publish(self, blocks: SequenceBlocks, token_ids: list[int], num_computed: int) -> None:
        """Names the blocks that are full, or will be once the steps planned so far have run."""
        num_full = min(num_computed, len(token_ids)) // self.block_tokens if self._reuse else 0
        while blocks.num_published < num_full:
            for table, name in zip(blocks.tables, self._names(blocks, token_ids, blocks.num_published), strict=True):
                self.pool.publish(table[blocks.num_published], name)
            blocks.num_published += 1

    def release(self, blocks: SequenceBlocks) -> None:
        # Tails first: they are evicted first, and are of no use without their heads.
        while len(blocks):
            for table in blocks.tables:
                self.pool.release(table.pop())
        blocks.num_published = 0

    def _names(self, blocks: SequenceBlocks, token_ids: list[int], index: int) -> list[bytes]:
        """Asked for in rising order. Matches are not checked again, so the hash is a cryptographic one."""
        if index == len(blocks.digests):
            content = array("i", token_ids[index * self.block_tokens : (index + 1) * self.block_tokens])
            parent = blocks.digests[-1] if index else bytes(32)
            blocks.digests.append(hashlib.sha256(parent + content.tobytes()).digest())
        return [blocks.digests[index] + bytes([group]) for group in range(self.layer_groups)]

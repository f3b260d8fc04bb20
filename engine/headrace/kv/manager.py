"""Gives sequences their KV blocks, and hashes full blocks so that later sequences can reuse them.

Layers with the same attention window form a layer group, and a sequence has a block table for each group. So a block
of a sequence is addressed by (group, index in the block table).
"""

import hashlib
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter

from headrace.base.tenants import Tenant
from headrace.kv.host_blocks import HostBlock
from headrace.kv.retention import retentions_by_block
from headrace.kv.storage.tier import StorageFetch
from headrace.kv.tiers import DEVICE, KvTiers
from headrace.protocol.kv_layout import KvLayout
from headrace.protocol.request import DEFAULT_RETENTION, Retention

NULL_BLOCK = -1
"""Stands in a block table for a block that the sliding window has left behind, so that indices never move."""


@dataclass(slots=True)
class SequenceBlocks:
    """A sequence's block tables and block hashes. Its length is that of each block table."""

    block_tables: list[list[int]]
    """There is one block table for each layer group."""
    root_hash: bytes = bytes(32)
    """The start of the hash chain. It covers the cache salt, the adapter and the encoder input."""
    block_hashes: list[bytes] = field(default_factory=list)
    """The hash chain, as far as it has been needed. Each hash covers a block's tokens and all before them."""
    num_published: int = 0
    """How many of the first blocks have been offered to the prefix cache."""
    window_position: int = 0
    """The sliding windows hold what the tokens after this many full blocks attend to."""
    embedding_digests: Mapping[int, bytes] = field(default_factory=dict)
    """By block index, a digest of the prompt embeddings that the block's token ids stand for."""
    adopted_snapshot: Sequence[int] = ()
    """The blocks of the snapshot that came with a prefix hit. Whoever takes them from here must release them."""

    def __len__(self) -> int:
        return len(self.block_tables[0])


@dataclass(slots=True)
class PrefixHit:
    """The blocks that the prefix cache has for a sequence."""

    num_full_blocks: int
    """How many full blocks the sequence has once it has adopted these."""
    blocks: list[tuple[int, int, int, int | HostBlock]]
    """Each entry is (layer group, index in the block table, tier, device block or host block)."""
    num_in_use: int
    """How many of the blocks other sequences use already. Those cost the pool nothing."""
    num_kv_blocks: int = 0
    """How many full blocks the hit would have if a recurrent state needed no snapshot."""


class KvCacheManager:
    """Allocates, shares and frees the blocks of sequences. Unless a method says otherwise, the step loop calls it."""

    def __init__(self, tiers: KvTiers, layout: KvLayout, reuse: bool) -> None:
        self.tiers = tiers
        self.pool = tiers.pool
        self.layout = layout
        self.prefix_caching = reuse
        self.block_tokens = layout.block_tokens
        self.num_layer_groups = len(layout.windows)
        self.has_windows = any(layout.windows)
        self.num_allocated = 0
        self.num_reused = 0
        self.num_missed = 0
        self.version = b""
        """The version of the weights, which ends each block hash. It is empty for the first version."""
        self._max_blocks_by_group = [layout.max_blocks_held(group) for group in range(self.num_layer_groups)]
        # By tenant, these are the hashes whose priority it has raised, oldest first. A cachetools cache does not fit,
        # since its size is fixed, while a tenant's share changes with the number of tenants.
        self._raised_hashes = defaultdict[str, OrderedDict[bytes, None]](OrderedDict)

    def empty_blocks(
        self, salt: str | None = None, context: bytes = b"", marks: Mapping[int, bytes] | None = None
    ) -> SequenceBlocks:
        """Starts a sequence. `context` digests what changes all of its blocks: an adapter, or an encoder input."""
        # The root has another hash function than the chain, so that no salt can stand for a block.
        root = hashlib.blake2s(salt.encode()).digest() if salt else bytes(32)
        if context:
            root = hashlib.blake2s(root + context, person=b"context").digest()
        return SequenceBlocks([[] for _ in range(self.num_layer_groups)], root, embedding_digests=marks or {})

    def num_blocks_to_allocate(self, blocks: SequenceBlocks, num_tokens: int) -> int:
        """Says how many more blocks a sequence needs to reach this many tokens in one step."""
        return max(0, -(-num_tokens // self.block_tokens) - len(blocks)) * self.num_layer_groups

    def num_blocks_to_reserve(self, blocks: SequenceBlocks, num_tokens: int, num_shared: int = 0) -> int:
        """Says how many more blocks a sequence needs to reach this many tokens over many steps, as its windows slide.

        It will get its first `num_shared` tokens by a fork, so those need no blocks.
        """
        num_present = max(len(blocks), num_shared // self.block_tokens)
        growth = max(0, -(-num_tokens // self.block_tokens) - num_present)
        if not (growth and self.has_windows):
            return growth * self.num_layer_groups
        total = 0
        for group, max_blocks in enumerate(self._max_blocks_by_group):
            num_in_use = len(blocks) - len(self.layout.outside_window(group, blocks.window_position))
            total += min(growth, max_blocks - num_in_use)
        return total

    def allocate_slots(self, blocks: SequenceBlocks, num_tokens: int) -> None:
        """Grows the block tables until they have room for this many tokens. The pool must have enough free blocks."""
        for _ in range(len(blocks), -(-num_tokens // self.block_tokens)):
            for table in blocks.block_tables:
                table.append(self.tiers.allocate())
            self.num_allocated += self.num_layer_groups

    def remove_skipped_blocks(self, blocks: SequenceBlocks, num_computed: int, prompt_length: int) -> None:
        """Frees the blocks that the sliding windows have left behind.

        Only those of the prompt stay cached, since a long output would otherwise evict everything else.
        """
        num_full = num_computed // self.block_tokens
        if num_full <= blocks.window_position:
            return
        for group, table in enumerate(blocks.block_tables):
            start = self.layout.outside_window(group, blocks.window_position).stop
            end = min(self.layout.outside_window(group, num_full).stop, len(table))
            for index in range(start, end):
                block = table[index]
                table[index] = NULL_BLOCK
                if index * self.block_tokens < prompt_length:
                    self.tiers.release(block)
                else:
                    self.tiers.discard(block)
        blocks.window_position = num_full

    def free(self, blocks: SequenceBlocks, preempted: bool = False, keep: bool = True) -> None:
        """Empties the block tables. With `keep`, the blocks that have hashes stay cached."""
        # The last blocks go first, so that they are evicted first. They are of no use without those before them.
        for _ in range(len(blocks)):
            for table in blocks.block_tables:
                block = table.pop()
                if block == NULL_BLOCK:
                    continue
                if keep:
                    self.tiers.release(block, preempted)
                else:
                    self.tiers.discard(block)
        blocks.num_published = 0
        blocks.window_position = 0

    def fork(self, blocks: SequenceBlocks, num_tokens: int, num_inherited: int = 0) -> SequenceBlocks:
        """Shares the blocks of the first tokens. Whoever writes into a shared block must `unshare` it first.

        The caller passes on its own references to the first `num_inherited` blocks of each block table.
        """
        num_full = num_tokens // self.block_tokens
        tables = [table[: self.layout.blocks_for(num_tokens)] for table in blocks.block_tables]
        for table in tables:
            for block in table[num_inherited:]:
                if block != NULL_BLOCK:
                    self.pool.touch(block)
        num_published = min(blocks.num_published, num_full)
        return replace(
            blocks, block_tables=tables, block_hashes=blocks.block_hashes[:num_full], num_published=num_published
        )

    def is_shared(self, blocks: SequenceBlocks, position: int) -> bool:
        """Whether this position's block has another reference, or a hash, which promises its content to others."""
        index = position // self.block_tokens
        pool = self.pool
        return index < len(blocks) and any(
            pool.ref_counts[table[index]] > 1 or pool.content_hash(table[index]) for table in blocks.block_tables
        )

    def unshare(self, blocks: SequenceBlocks, position: int) -> list[tuple[int, int]]:
        """Gives the sequence its own block at this position. Returns the copies to make, as (source, target)."""
        index = position // self.block_tokens
        copies = []
        for table in blocks.block_tables:
            source = table[index]
            table[index] = self.tiers.allocate()
            self.tiers.release(source)
            copies.append((source, table[index]))
        self.num_allocated += self.num_layer_groups
        return copies

    def cache_blocks(self, blocks: SequenceBlocks, token_ids: list[int], num_computed: int) -> None:
        """Enters into the prefix cache the blocks that are full, or will be once the steps planned so far have run."""
        for index in range(blocks.num_published, min(num_computed, len(token_ids)) // self.block_tokens):
            for group, table in enumerate(blocks.block_tables):
                if table[index] != NULL_BLOCK:
                    self.tiers.publish(table[index], self._block_hash(blocks, token_ids, group, index))
            blocks.num_published = index + 1

    def find_prefix(self, blocks: SequenceBlocks, token_ids: list[int], max_tokens: int) -> PrefixHit:
        """Finds the longest cached prefix. It goes on from the blocks that the sequence has, which must be full."""
        locations = {}

        def exists(group: int, index: int) -> bool:
            location = self.tiers.find(self._block_hash(blocks, token_ids, group, index))
            if location is None:
                return False
            locations[group, index] = location
            return True

        num_full = self.layout.longest_prefix(len(blocks), max_tokens // self.block_tokens, exists)
        found = [
            (group, index, *locations[group, index])
            for group, index in self.layout.needed_blocks(len(blocks), num_full)
        ]
        kv_blocks = (block for group, _, _, block in found if group < self.num_layer_groups)
        num_held = sum(1 for block in kv_blocks if isinstance(block, int) and self.pool.ref_counts[block])
        if not self.layout.has_state:
            return PrefixHit(num_full, found, num_held)
        num_kv_blocks = self.layout.longest_kv_prefix(len(blocks), max_tokens // self.block_tokens, exists)
        # Admission does not count a snapshot's blocks, since they are held for only one step.
        if len(found) - num_held + self.num_layer_groups > self.pool.num_free:
            return PrefixHit(len(blocks), [], 0, num_kv_blocks)
        return PrefixHit(num_full, found, num_held, num_kv_blocks)

    def adopt(self, blocks: SequenceBlocks, token_ids: list[int], prefix: PrefixHit, prompt_length: int) -> list[int]:
        """Adds a prefix hit to the block tables. Returns for each new index the farthest tier among its groups."""
        first_index = len(blocks)
        self.remove_skipped_blocks(blocks, prefix.num_full_blocks * self.block_tokens, prompt_length)
        for table in blocks.block_tables:
            table += [NULL_BLOCK] * (prefix.num_full_blocks - first_index)
        tiers: dict[int, int] = {}
        snapshot: dict[int, int] = {}
        # The blocks are sorted by tier. So making room for those that are not on the device cannot evict the others.
        for group, index, tier, block in sorted(prefix.blocks, key=itemgetter(2)):
            block_hash = self._block_hash(blocks, token_ids, group, index)
            tiers[index] = tier
            if isinstance(block, int):
                self.pool.touch(block)
            else:
                block = self.tiers.onboard(block_hash, block)
            if group < self.num_layer_groups:
                blocks.block_tables[group][index] = block
            else:
                snapshot[group] = block
            self.tiers.record_hit(block_hash)
        blocks.adopted_snapshot = [snapshot[group] for group in sorted(snapshot)]
        if blocks.num_published == first_index:
            blocks.num_published = prefix.num_full_blocks
        self.num_reused += len(prefix.blocks)
        # An index that every window has skipped counts for the tier of the last block.
        last_tier = tiers.get(prefix.num_full_blocks - 1, DEVICE)
        return [tiers.get(index, last_tier) for index in range(first_index, prefix.num_full_blocks)]

    def prefetch(self, blocks: SequenceBlocks, token_ids: list[int], max_tokens: int) -> StorageFetch:
        """Starts to read from storage the blocks that `find_prefix` would miss."""
        assert self.tiers.storage is not None
        num_blocks = max_tokens // self.block_tokens
        # A snapshot's blocks are saved in order, so storage is asked only about the last.
        asked_groups = [*range(self.num_layer_groups), *self.layout.snapshot_groups[-1:]]
        hashes = [
            [self._block_hash(blocks, token_ids, group, index) for index in range(num_blocks)] for group in asked_groups
        ]
        chain = replace(blocks, block_hashes=blocks.block_hashes[:num_blocks])

        def choose(stored: set[bytes]) -> list[bytes]:
            def is_stored(group: int, index: int) -> bool:
                return hashes[min(group, self.num_layer_groups)][index] in stored

            def exists(group: int, index: int) -> bool:
                return is_stored(group, index) or bool(self.tiers.find(self._block_hash(chain, [], group, index)))

            needed = self._needed_in_token_order(self.layout.longest_prefix(0, num_blocks, exists))
            return [self._block_hash(chain, [], group, index) for group, index in needed if is_stored(group, index)]

        missing = [
            block_hash
            for group_hashes in hashes
            for block_hash in group_hashes
            if block_hash not in self.pool.blocks_by_hash and block_hash not in self.tiers.host_blocks
        ]
        return self.tiers.storage.fetch(missing, choose)

    def blocks_to_transfer(self, blocks: SequenceBlocks, prompt: list[int]) -> list[tuple[int, int, bytes]]:
        """Lists the blocks that leave only a prompt's last token to compute, as (group, index, block hash).

        These are what a KV transfer sends. The thread that receives one calls this too.
        """
        num_full = (len(prompt) - 1) // self.block_tokens
        full_blocks = [
            (group, index, self._block_hash(blocks, prompt, group, index))
            for group, index in self._needed_in_token_order(num_full)
        ]
        tail_hashes = self._tail_hashes(blocks, prompt)
        return full_blocks + [(group, num_full, block_hash) for group, block_hash in enumerate(tail_hashes)]

    def read_for_transfer(self, blocks: SequenceBlocks, prompt: list[int], max_blocks: int) -> dict[bytes, HostBlock]:
        """Plans to copy the first of a sequence's `blocks_to_transfer` to the host, and returns them by hash."""
        host_blocks = {}
        for group, index, block_hash in self.blocks_to_transfer(blocks, prompt)[:max_blocks]:
            if group < self.num_layer_groups:
                host_blocks[block_hash] = self.tiers.read(blocks.block_tables[group][index])
            elif location := self.tiers.find(block_hash):  # No sequence holds a snapshot, so it may have been evicted.
                _, block = location
                host_blocks[block_hash] = self.tiers.read(block) if isinstance(block, int) else block
        return host_blocks

    def snapshot_hashes(self, blocks: SequenceBlocks, token_ids: list[int], num_full: int) -> list[bytes]:
        """Returns the hashes of the blocks of the recurrent state after this many full blocks of tokens."""
        return [self._block_hash(blocks, token_ids, group, num_full - 1) for group in self.layout.snapshot_groups]

    def adopt_tail(self, blocks: SequenceBlocks, prompt: list[int]) -> bool:
        """Adds a prompt's partial last block, if a peer has sent it and the sequence has all blocks before it."""
        if len(blocks) != (len(prompt) - 1) // self.block_tokens:
            return False
        host_blocks = []
        for block_hash in self._tail_hashes(blocks, prompt):
            if host_block := self.tiers.received.get(block_hash):
                host_blocks.append(host_block)
        if len(host_blocks) != self.num_layer_groups or self.pool.num_free < self.num_layer_groups:
            return False
        for table, host_block in zip(blocks.block_tables, host_blocks, strict=True):
            table.append(self.tiers.onboard(None, host_block))
        self.num_allocated += self.num_layer_groups
        return True

    def retain(self, blocks: SequenceBlocks, ranges: Sequence[Retention], tenant: Tenant) -> None:
        """Applies a request's retention priorities to its cached blocks."""
        num_blocks = min(blocks.num_published, len(blocks.block_hashes))
        retentions = retentions_by_block(ranges, num_blocks, self.block_tokens)
        for index in reversed(range(num_blocks)):
            if not retentions[index]:
                continue
            for group, table in enumerate(blocks.block_tables):
                claims = retentions[index]
                if table[index] == NULL_BLOCK:
                    # A session needs only the blocks that its last tokens attend to.
                    claims = [claim for claim in claims if not claim.session]
                self.claim(blocks.block_hashes[index] + bytes([group]) + self.version, claims, tenant)

    def claim(self, block_hash: bytes, claims: Sequence[Retention], tenant: Tenant) -> None:
        self.tiers.claim(block_hash, claims)
        if tenant.num_tenants > 1 and any(claim.priority > DEFAULT_RETENTION for claim in claims):
            self._limit_claims(tenant, block_hash)

    def _limit_claims(self, tenant: Tenant, block_hash: bytes) -> None:
        """Only a tenant's share of the cache can have a raised priority. Its oldest claims beyond that lapse."""
        raised = self._raised_hashes[tenant.name]
        raised[block_hash] = None
        raised.move_to_end(block_hash)
        if len(raised) > tenant.share_of(self.pool.capacity + self.tiers.host.capacity):
            oldest, _ = raised.popitem(last=False)
            self.tiers.retention.forget(oldest)
            self.tiers.claim(oldest, ())  # This gives the block its new position in the eviction order.

    def _needed_in_token_order(self, num_full: int) -> list[tuple[int, int]]:
        """Lists (group, index) of the blocks with which a sequence can go on after this many full ones."""
        return sorted(self.layout.needed_blocks(0, num_full), key=itemgetter(1))

    def _tail_hashes(self, blocks: SequenceBlocks, prompt: list[int]) -> list[bytes]:
        """Returns by group the hash of the partial block before a prompt's last token, if there is such a block.

        The chain goes on over the tokens that there are. A suffix tells these hashes from those of full blocks. A
        recurrent state has no snapshot within a block, so such a model computes those tokens again.
        """
        num_full, num_tail_tokens = divmod(len(prompt) - 1, self.block_tokens)
        if not num_tail_tokens or self.layout.has_state:
            return []
        chain = replace(blocks, block_hashes=blocks.block_hashes[:num_full])
        return [
            self._block_hash(chain, prompt[:-1], group, num_full) + b"\0tail" for group in range(self.num_layer_groups)
        ]

    def _block_hash(self, blocks: SequenceBlocks, token_ids: list[int], group: int, index: int) -> bytes:
        """Extends the sequence's hash chain as far as this block, and returns the block's hash.

        A match is not checked against the tokens, so the hash is a cryptographic one. Storage keeps these hashes, so
        they must not change between releases.
        """
        chain = blocks.block_hashes
        for next_index in range(len(chain), index + 1):
            tokens = array("i", token_ids[next_index * self.block_tokens : (next_index + 1) * self.block_tokens])
            parent_hash = chain[-1] if next_index else blocks.root_hash
            embedding_digest = blocks.embedding_digests.get(next_index, b"")
            chain.append(hashlib.sha256(parent_hash + tokens.tobytes() + embedding_digest).digest())
        if group >= self.num_layer_groups:
            return chain[index] + b"\0state" + (group - self.num_layer_groups).to_bytes(4) + self.version
        return chain[index] + bytes([group]) + self.version

"""Gives sequences their blocks, and names full blocks so that later sequences can reuse them."""

import hashlib
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from headrace.base.tenants import Tenant
from headrace.kv.pages import HostBlock
from headrace.kv.retention import keeps_by_block
from headrace.kv.storage.tier import Fetch
from headrace.kv.tiers import DEVICE, Tiers
from headrace.protocol.kv_layout import KvLayout
from headrace.protocol.request import DEFAULT_RETENTION, Retention

NULL_BLOCK = -1
"""In a table, stands for a block that the window has left behind. So indices never move."""


@dataclass(slots=True)
class SequenceBlocks:
    tables: list[list[int]]
    """One for each layer group."""
    root: bytes = bytes(32)
    block_hashes: list[bytes] = field(default_factory=list)
    """A hash chain from the root: each covers a block's tokens and all before them."""
    num_published: int = 0
    slid_to: int = 0
    """The windows hold what the tokens after so many full blocks need."""
    marks: Mapping[int, bytes] = field(default_factory=dict)
    """By index, a digest of the embeddings that a block's ids stand for."""

    def __len__(self) -> int:
        return len(self.tables[0])


@dataclass(slots=True)
class PrefixHit:
    """Known blocks that bring a sequence up to `num_full` full ones."""

    num_full: int
    found: list[tuple[int, int, int, int | HostBlock]]
    """(group, index, tier, block or page)"""
    num_held: int
    """Those that others hold already, and that so cost the pool nothing."""


class KvCacheManager:
    def __init__(self, tiers: Tiers, layout: KvLayout, reuse: bool) -> None:
        self.tiers, self.pool, self.layout, self.prefix_caching = tiers, tiers.pool, layout, reuse
        self.block_tokens, self.num_layer_groups = layout.block_tokens, len(layout.windows)
        self.has_windows = any(layout.windows)
        self._most_held = [layout.max_held(group) for group in range(self.num_layer_groups)]
        self.num_allocated = self.num_reused = self.num_missed = 0
        self._raised = defaultdict[str, OrderedDict[bytes, None]](OrderedDict)
        self.version = b""
        """Of the weights, unless it is the first."""

    def empty_blocks(
        self, salt: str | None = None, context: bytes = b"", marks: Mapping[int, bytes] | None = None
    ) -> SequenceBlocks:
        """`context` digests what changes all blocks: an adapter, or an encoder's input."""
        # Other hashes than the chain's, so that no salt can stand for a block.
        root = hashlib.blake2s(salt.encode()).digest() if salt else bytes(32)
        root = hashlib.blake2s(root + context, person=b"context").digest() if context else root
        return SequenceBlocks([[] for _ in range(self.num_layer_groups)], root, marks=marks or {})

    def num_blocks_to_allocate(self, blocks: SequenceBlocks, num_tokens: int) -> int:
        """How many more blocks a sequence needs to reach this many tokens in one step."""
        return max(0, -(-num_tokens // self.block_tokens) - len(blocks)) * self.num_layer_groups

    def outstanding(self, blocks: SequenceBlocks, num_tokens: int, num_shared: int = 0) -> int:
        """The same over many steps, while its windows slide. It will get its first `num_shared` tokens by a fork."""
        growth = max(0, -(-num_tokens // self.block_tokens) - max(len(blocks), num_shared // self.block_tokens))
        if not (growth and self.has_windows):
            return growth * self.num_layer_groups
        return sum(
            min(growth, most - len(blocks) + len(self.layout.passed(group, blocks.slid_to)))
            for group, most in enumerate(self._most_held)
        )

    def fork(self, blocks: SequenceBlocks, num_tokens: int, num_inherited: int = 0) -> SequenceBlocks:
        """Shares the blocks of the first tokens. Whoever writes into a shared one must `unshare` it first.

        The caller passes on its own holds for the first `num_inherited` blocks of each table.
        """
        num_full = num_tokens // self.block_tokens
        tables = [table[: self.layout.blocks_for(num_tokens)] for table in blocks.tables]
        for table in tables:
            for block in table[num_inherited:]:
                if block != NULL_BLOCK:
                    self.pool.touch(block)
        published = min(blocks.num_published, num_full)
        return replace(blocks, tables=tables, block_hashes=blocks.block_hashes[:num_full], num_published=published)

    def is_shared(self, blocks: SequenceBlocks, position: int) -> bool:
        """Or named, which promises its content to others."""
        index, pool = position // self.block_tokens, self.pool
        return index < len(blocks) and any(
            pool.ref_counts[table[index]] > 1 or pool.block_hashes[table[index]] for table in blocks.tables
        )

    def unshare(self, blocks: SequenceBlocks, position: int) -> list[tuple[int, int]]:
        """Returns the copies to make, as (source, target)."""
        index, copies = position // self.block_tokens, []
        for table in blocks.tables:
            source, table[index] = table[index], self.tiers.allocate()
            self.tiers.release(source)
            copies.append((source, table[index]))
        self.num_allocated += self.num_layer_groups
        return copies

    def allocate_slots(self, blocks: SequenceBlocks, num_tokens: int) -> None:
        while self.num_blocks_to_allocate(blocks, num_tokens):
            for table in blocks.tables:
                table.append(self.tiers.allocate())
            self.num_allocated += self.num_layer_groups

    def remove_skipped_blocks(self, blocks: SequenceBlocks, num_computed: int, prompt_length: int) -> None:
        """Frees what the windows have left. Only the prompt's blocks stay cached, or a long answer would flush all."""
        if (num_full := num_computed // self.block_tokens) <= blocks.slid_to:
            return
        for group, table in enumerate(blocks.tables):
            before, now = (self.layout.passed(group, count) for count in (blocks.slid_to, num_full))
            for index in range(before.stop, min(now.stop, len(table))):
                block, table[index] = table[index], NULL_BLOCK
                (self.tiers.release if index * self.block_tokens < prompt_length else self.tiers.discard)(block)
        blocks.slid_to = num_full

    def find_prefix(self, blocks: SequenceBlocks, token_ids: list[int], most_tokens: int) -> PrefixHit:
        """Goes on from the blocks that the sequence has, which must be full."""
        seen = {}

        def exists(group: int, index: int) -> bool:
            if place := self.tiers.find(self._name(blocks, token_ids, group, index)):
                seen[group, index] = place
            return place is not None

        num_full = self.layout.reach(len(blocks), most_tokens // self.block_tokens, exists)
        found = [(*needed, *seen[needed]) for needed in self.layout.needed(len(blocks), num_full)]
        return PrefixHit(
            num_full, found, sum(isinstance(one, int) and self.pool.ref_counts[one] > 0 for *_, one in found)
        )

    def adopt(self, blocks: SequenceBlocks, token_ids: list[int], prefix: PrefixHit, prompt_length: int) -> list[int]:
        """Returns the tier that each stretch of a block's tokens came from: the farthest of its groups'."""
        first, tiers = len(blocks), dict[int, int]()
        self.remove_skipped_blocks(blocks, prefix.num_full * self.block_tokens, prompt_length)
        for table in blocks.tables:
            table += [NULL_BLOCK] * (prefix.num_full - first)
        # Those on the device go first, so that making room for the others cannot evict them.
        for group, index, tier, place in sorted(prefix.found, key=lambda found: found[2]):
            name, tiers[index] = self._name(blocks, token_ids, group, index), tier
            if isinstance(place, int):
                self.pool.touch(place)
            blocks.tables[group][index] = place if isinstance(place, int) else self.tiers.onboard(name, place)
            self.tiers.note_hit(name)
        blocks.num_published = prefix.num_full if blocks.num_published == first else blocks.num_published
        self.num_reused += len(prefix.found)
        return [tiers.get(index, tiers.get(prefix.num_full - 1, DEVICE)) for index in range(first, prefix.num_full)]

    def before_last_token(self, blocks: SequenceBlocks, prompt: list[int]) -> list[tuple[int, int, bytes]]:
        """(group, index, name) of the blocks with which only a prompt's last token is left to compute."""
        num_full = (len(prompt) - 1) // self.block_tokens
        needed = sorted(self.layout.needed(0, num_full), key=lambda place: place[1])
        full = [(*place, self._name(blocks, prompt, *place)) for place in needed]
        return full + [(group, num_full, name) for group, name in enumerate(self._tail_names(blocks, prompt))]

    def adopt_tail(self, blocks: SequenceBlocks, prompt: list[int]) -> bool:
        """The partial one of those, if a peer has sent it and the sequence has all the others."""
        pages = [page for name in self._tail_names(blocks, prompt) if (page := self.tiers.received.get(name))]
        if (
            len(blocks) != (len(prompt) - 1) // self.block_tokens
            or not self.num_layer_groups == len(pages) <= self.pool.num_free
        ):
            return False
        for table, page in zip(blocks.tables, pages, strict=True):
            table.append(self.tiers.onboard(None, page))
        self.num_allocated += self.num_layer_groups
        return True

    def _tail_names(self, blocks: SequenceBlocks, prompt: list[int]) -> list[bytes]:
        """By group. The chain goes on over the tokens that there are, and no full block's name ends as these do."""
        num_full, rest = divmod(len(prompt) - 1, self.block_tokens)
        chain = replace(blocks, block_hashes=blocks.block_hashes[:num_full])
        return [
            self._name(chain, prompt[:-1], group, num_full) + b"\0tail"
            for group in range(self.num_layer_groups * bool(rest))
        ]

    def prefetch(self, blocks: SequenceBlocks, token_ids: list[int], most_tokens: int) -> Fetch:
        """Starts to read from storage what `find_prefix` would miss."""
        assert self.tiers.storage is not None
        count, groups = most_tokens // self.block_tokens, range(self.num_layer_groups)
        names = [[self._name(blocks, token_ids, group, index) for index in range(count)] for group in groups]

        def choose(stored: set[bytes]) -> list[bytes]:
            def exists(group: int, index: int) -> bool:
                return names[group][index] in stored or self.tiers.find(names[group][index]) is not None

            needed = sorted(self.layout.needed(0, self.layout.reach(0, count, exists)), key=lambda one: one[1])
            return [names[group][index] for group, index in needed if names[group][index] in stored]

        missing = [
            name
            for own in names
            for name in own
            if name not in self.pool.blocks_by_hash and name not in self.tiers.pages
        ]
        return self.tiers.storage.fetch(missing, choose)

    def cache_blocks(self, blocks: SequenceBlocks, token_ids: list[int], num_computed: int) -> None:
        """Names the blocks that are full, or will be once the steps planned so far have run."""
        for index in range(blocks.num_published, min(num_computed, len(token_ids)) // self.block_tokens):
            for group, table in enumerate(blocks.tables):
                if table[index] != NULL_BLOCK:
                    self.tiers.publish(table[index], self._name(blocks, token_ids, group, index))
            blocks.num_published = index + 1

    def retain(self, blocks: SequenceBlocks, ranges: Sequence[Retention], tenant: Tenant) -> None:
        keeps = keeps_by_block(ranges, min(blocks.num_published, len(blocks.block_hashes)), self.block_tokens)
        for index in reversed(range(len(keeps))):
            for group in range(self.num_layer_groups if keeps[index] else 0):
                # A session needs only what its last tokens attend to.
                is_passed = blocks.tables[group][index] == NULL_BLOCK
                claims = [keep for keep in keeps[index] if not (is_passed and keep.session)]
                name = blocks.block_hashes[index] + bytes([group]) + self.version
                self.tiers.claim(name, claims)
                if tenant.num_tenants > 1 and any(keep.priority > DEFAULT_RETENTION for keep in claims):
                    self._limit_claims(tenant, name)

    def _limit_claims(self, tenant: Tenant, name: bytes) -> None:
        """Only a tenant's share of the cache can have a raised priority. Its oldest claims beyond that lapse."""
        raised = self._raised[tenant.name]
        raised[name] = None
        raised.move_to_end(name)
        if len(raised) > tenant.share_of(self.pool.capacity + self.tiers.host.capacity):
            oldest, _ = raised.popitem(last=False)
            self.tiers.retention.forget(oldest)
            self.tiers.claim(oldest, ())  # This gives the block its new place in the order of eviction.

    def free(self, blocks: SequenceBlocks, preempted: bool = False, keep: bool = True) -> None:
        # Tails first: they are evicted first, and are of no use without their heads.
        while len(blocks):
            for table in blocks.tables:
                if (block := table.pop()) != NULL_BLOCK:
                    self.tiers.release(block, preempted) if keep else self.tiers.discard(block)
        blocks.num_published = blocks.slid_to = 0

    def _name(self, blocks: SequenceBlocks, token_ids: list[int], group: int, index: int) -> bytes:
        """Matches are not checked again, so the hash is a cryptographic one. Storage keeps these names."""
        digests = blocks.block_hashes
        for known in range(len(digests), index + 1):
            content = array("i", token_ids[known * self.block_tokens : (known + 1) * self.block_tokens])
            earlier, mark = digests[-1] if known else blocks.root, blocks.marks.get(known, b"")
            digests.append(hashlib.sha256(earlier + content.tobytes() + mark).digest())
        return digests[index] + bytes([group]) + self.version

"""Decides which cached blocks are worth keeping, on the device and in host memory alike."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, TypeVar

from headrace.base.timers import Timers
from headrace.protocol.request import DEFAULT_RETENTION, Retention

_Key = TypeVar("_Key", bound=Hashable)

_Claims = dict[tuple[int, str | None], float]
"""The claims on one block. For each (priority, session), it has the time at which the claim expires."""


class EvictionOrder(Generic[_Key]):
    """Evicts the lowest priority first, and within a priority the key that was put longest ago.

    No cache of cachetools knows priorities, so this keeps an LRU queue for each.
    """

    def __init__(self) -> None:
        self._queues: dict[int, OrderedDict[_Key, None]] = defaultdict(OrderedDict)
        self._priorities: dict[_Key, int] = {}

    def __len__(self) -> int:
        return len(self._priorities)

    def __contains__(self, key: _Key) -> bool:
        return key in self._priorities

    def __iter__(self) -> Iterator[_Key]:
        """Yields the keys in the order in which they would be evicted."""
        return (key for priority in sorted(self._queues) for key in self._queues[priority])

    def put(self, key: _Key, priority: int) -> None:
        self.discard(key)
        self._priorities[key] = priority
        self._queues[priority][key] = None

    def discard(self, key: _Key) -> None:
        priority = self._priorities.pop(key, None)
        if priority is not None:
            del self._queues[priority][key]
            if not self._queues[priority]:
                del self._queues[priority]

    def pop(self) -> _Key:
        key = next(iter(self._queues[min(self._queues)]))
        self.discard(key)
        return key


class RetentionClaims:
    """The priorities that requests and sessions have claimed for blocks. The highest that has not expired counts."""

    def __init__(self) -> None:
        self.claims: dict[bytes, _Claims] = {}
        self._hashes_by_session: dict[str, dict[bytes, None]] = defaultdict(dict)
        self._timers = Timers[bytes]()

    def priority(self, block_hash: bytes) -> int:
        if block_hash not in self.claims:
            return DEFAULT_RETENTION
        return max(priority for priority, _ in self.claims[block_hash])

    def claim(self, block_hash: bytes, retention: Retention, now: float) -> None:
        claims = self.claims.get(block_hash, {})
        key = (retention.priority, retention.session)
        expires_at = math.inf if retention.seconds is None else now + retention.seconds
        if retention.session is not None:
            self._hashes_by_session[retention.session][block_hash] = None
        self._replace(block_hash, claims | {key: max(expires_at, claims.get(key, expires_at))})

    def forget(self, block_hash: bytes) -> None:
        if block_hash in self.claims:
            self._replace(block_hash, {})

    def expire(self, now: float) -> list[bytes]:
        """Removes the claims whose time is up, and returns the hashes of their blocks."""
        block_hashes = self._timers.take_due(now)
        for block_hash in block_hashes:
            claims = self.claims[block_hash]
            self._replace(block_hash, {key: expires_at for key, expires_at in claims.items() if expires_at > now})
        return block_hashes

    def withdraw(self, session: str) -> list[bytes]:
        """Removes a session's claims, and returns the hashes of their blocks."""
        block_hashes = list(self._hashes_by_session.get(session, ()))
        for block_hash in block_hashes:
            claims = self.claims[block_hash]
            self._replace(block_hash, {key: expires_at for key, expires_at in claims.items() if key[1] != session})
        return block_hashes

    def _replace(self, block_hash: bytes, claims: _Claims) -> None:
        old_claims = self.claims.pop(block_hash, {})
        for _, session in old_claims.keys() - claims.keys():
            if session is not None:
                del self._hashes_by_session[session][block_hash]
                if not self._hashes_by_session[session]:
                    del self._hashes_by_session[session]
        self._timers.cancel(block_hash)
        if claims:
            self.claims[block_hash] = claims
            next_expiry = min(claims.values())
            if next_expiry < math.inf:
                self._timers.set(block_hash, next_expiry)


def retentions_by_block(ranges: Sequence[Retention], num_blocks: int, block_tokens: int) -> list[list[Retention]]:
    """Says which of a request's token ranges apply to each of its blocks.

    A block is of no use without those before it. So a high priority spreads back to the first block, and a low one
    spreads forward over the blocks that have no range of their own.
    """
    retentions: list[list[Retention]] = [[] for _ in range(num_blocks)]
    for retention in ranges:
        if retention.start >= num_blocks * block_tokens:
            continue
        start = 0 if retention.priority > DEFAULT_RETENTION else retention.start // block_tokens
        end = num_blocks if retention.end is None else min(-(-retention.end // block_tokens), num_blocks)
        for index in range(start, end):
            retentions[index].append(retention)
    for index in range(1, num_blocks):
        if not retentions[index]:
            retentions[index] = [earlier for earlier in retentions[index - 1] if earlier.priority < DEFAULT_RETENTION]
    return retentions

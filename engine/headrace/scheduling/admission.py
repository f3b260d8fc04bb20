"""Decides which waiting request may start, and who must make way for it."""

import itertools
from collections.abc import Collection, Iterable, Iterator

from headrace.kv.manager import NULL_BLOCK, KvCacheManager, PrefixHit
from headrace.kv.storage.tier import StorageTier
from headrace.scheduling.limits import Limits
from headrace.scheduling.policy import Policy
from headrace.scheduling.residency import Residency
from headrace.scheduling.state import RequestState
from headrace.scheduling.waiting import WaitingQueue

_LOOKAHEAD = 16
"""So many requests at the head of a lane may start. This also bounds the memory of prefetched blocks."""
_BLOCKS_PER_FORK = 2
"""A forked sequence needs a partial block of its own, and one more while that is being copied."""


class Admission:
    def __init__(
        self, kv: KvCacheManager, residency: Residency, waiting: WaitingQueue, policy: Policy, limits: Limits
    ) -> None:
        self._limits = limits
        self._kv = kv
        self._residency = residency
        self._waiting = waiting
        self._policy = policy
        self._prefetching: dict[str, list[RequestState]] = {}
        # A shared block that one window leaves may stay in another, so a guarantee cannot count on sharing.
        self._counts_on_sharing = not (policy.no_evict and kv.has_windows)

    def ready(self, lane: str) -> list[RequestState]:
        """Returns a lane's next requests, without those that wait for a mask, for storage or for their adapter."""
        limits = self._limits
        storage = self._kv.tiers.storage
        if suspect := limits.on_trial:
            waits_here = suspect.lane == lane and self._waiting.get(suspect.params.id) and not suspect.is_blocked
            ready = [suspect] if waits_here else []
        else:
            queued = (
                request
                for request in self._waiting.in_lane(lane)
                if not (request.is_blocked or request in limits.suspects)
            )
            if limits.is_draining:
                ready = [request for request in queued if request.num_preemptions]
            else:
                ready = list(itertools.islice(queued, _LOOKAHEAD))
                if storage is not None:
                    ready = self._prefetch(storage, lane, ready)
        return [request for request in ready if not self._residency.attachments.is_loading(request)]

    def heads(self) -> list[RequestState]:
        """Returns the next request of each lane that has one."""
        return [head for lane in self._waiting.lanes for head in self.ready(lane)[:1]]

    def _prefetch(self, storage: StorageTier, lane: str, requests: list[RequestState]) -> list[RequestState]:
        """Starts to read the requests' prefixes from storage, and returns those that need not wait for that."""
        kv = self._kv
        requests = requests[: max(_LOOKAHEAD // max(len(self._waiting.lanes), 1), 1)]
        for request in self._prefetching.get(lane, ()):
            if request not in requests and self._waiting.get(request.params.id):
                request.fetch = None
        self._prefetching[lane] = requests
        for request in requests:
            if request.fetch is None:
                first = request.unfinished[0]
                request.fetch = kv.prefetch(first.blocks, first.token_ids, self._residency.max_cached_tokens(request))
        return [request for request in requests if not (request.fetch and storage.should_wait_for(request.fetch))]

    def has_rows(self, request: RequestState) -> bool:
        rows = self._residency.rows
        return rows.num_owned(request) <= len(rows.free)

    def spare_blocks(self, running: Collection[RequestState]) -> int:
        """Says how many blocks are free, and not promised to a running request."""
        pool = self._kv.pool
        free = pool.num_free if self._counts_on_sharing else pool.capacity - pool.num_refs
        if not self._policy.no_evict:
            # A request on the fast path, as most are, has the block for its next token already.
            running = [
                request
                for request in running
                if (first := request.sequences[0]).num_computed_tokens >= first.fast_decode_until
            ]
        return free - sum(map(self._outstanding, running))

    def blocks_needed(self, request: RequestState, prefix: PrefixHit) -> int:
        """Says how many spare blocks the request needs to start."""
        num_blocks = self._outstanding(request)
        if self._counts_on_sharing:
            num_blocks -= prefix.num_in_use
        # A request that runs alone always fits, though the estimate for forks may say otherwise.
        return min(num_blocks, self._kv.pool.capacity)

    def _outstanding(self, request: RequestState) -> int:
        """Says how many more blocks the policy promises to the request."""
        params = request.params
        total = 0
        num_shared = 0
        for sequence in request.sequences:
            if sequence.finish is None:
                length = sequence.length
                if self._policy.no_evict:
                    length = len(params.prompt_token_ids) + params.stopping.max_tokens
                total += self._kv.num_blocks_to_reserve(sequence.blocks, length, num_shared)
                num_shared = request.fork_at or 0
        if self._policy.no_evict and params.num_sequences > 1:
            total += _BLOCKS_PER_FORK * params.num_sequences * self._kv.num_layer_groups
        return total

    def may_be_passed(self, request: RequestState, prefix: PrefixHit, running: Collection[RequestState]) -> bool:
        """A costly request that lacks blocks lets others pass, until only those that passed it are in its way."""
        if request.pace is None:
            return False
        passers = [
            other for other in running if other.lane == request.lane and other.arrival_index > request.arrival_index
        ]
        room = self.spare_blocks(running) + sum(self.blocks_freed(passers, prefix))
        return room < self.blocks_needed(request, prefix)

    def blocks_freed(self, victims: Iterable[RequestState], prefix: PrefixHit) -> Iterator[int]:
        """Yields how many spare blocks a request with `prefix` would gain as each further victim is preempted."""
        ref_counts = self._kv.pool.ref_counts
        # The new request would hold the blocks of its prefix itself, so those never become free.
        num_released = {block: -1 for *_, block in prefix.blocks}
        for victim in victims:
            count = self._outstanding(victim)
            tables = (table for sequence in victim.unfinished for table in sequence.blocks.block_tables)
            for block in itertools.chain.from_iterable(tables):
                num_released[block] = num_released.get(block, 0) + 1
                if block != NULL_BLOCK and num_released[block] == ref_counts[block]:
                    count += 1
            yield count

    def victims(self, request: RequestState, running: Collection[RequestState]) -> list[RequestState]:
        """Returns the less urgent requests of its lane whose preemption would let it start, or none if none would."""
        if self._policy.no_evict or request.is_promoted:
            return []
        less_urgent = [
            other
            for other in running
            if other.params.priority > request.params.priority and not other.is_promoted and other.lane == request.lane
        ]
        if not less_urgent:
            return []
        less_urgent.sort(key=lambda other: other.sort_key, reverse=True)
        prefix = self._residency.find_prefix(request)
        row_pool = self._residency.rows
        missing_rows = row_pool.num_owned(request) - len(row_pool.free) - len(row_pool.borrowers(running))
        missing_blocks = self.blocks_needed(request, prefix) - self.spare_blocks(running)
        freed = self.blocks_freed(less_urgent, prefix)
        victims = []
        for victim in less_urgent:
            if missing_rows <= 0 and missing_blocks <= 0:
                break
            victims.append(victim)
            missing_rows -= row_pool.num_owned(victim)
            missing_blocks -= next(freed)
        return victims if missing_rows <= 0 and missing_blocks <= 0 else []

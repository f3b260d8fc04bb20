"""Decides which waiting request may start, and who must make way for it."""

from collections.abc import Collection

from headrace.kv.manager import KvManager, Prefix
from headrace.scheduling.limits import Limits
from headrace.scheduling.policy import Policy
from headrace.scheduling.residency import Residency
from headrace.scheduling.state import RequestState
from headrace.scheduling.waiting import WaitingQueue
from headrace.storage.storage import Storage

_PREFETCHED = 16  # requests at the queue's head, which bounds the memory that their pages take
_COPIES = 2  # a fork's own partial block, and one more while it is being copied


class Admission:
    def __init__(
        self, kv: KvManager, residency: Residency, waiting: WaitingQueue, policy: Policy, limits: Limits
    ) -> None:
        self._limits = limits
        self._kv, self._residency, self._waiting, self._policy = kv, residency, waiting, policy
        self._prefetching: list[RequestState] = []
        # A shared block that one window leaves may stay in another, so a guarantee cannot count on sharing.
        self._counts_on_sharing = not (policy.no_evict and kv.has_windows)

    def next_in_line(self) -> RequestState | None:
        """Those that wait for storage, or for their adapter's copy, let the others pass."""
        attachments, storage = self._residency.attachments, self._kv.tiers.storage
        if suspects := self._limits.suspects:
            ready = [one for one in suspects[:1] if self._waiting.get(one.job.id)]
        elif self._limits.is_draining:
            ready = [one for one in self._waiting if one.num_preemptions]
        else:
            ready = self._waiting.first(_PREFETCHED) if storage is None else self._prefetch(storage)
        return next((one for one in ready if not (one.is_blocked or attachments.is_loading(one))), None)

    def _prefetch(self, storage: Storage) -> list[RequestState]:
        kv = self._kv
        earlier, self._prefetching = self._prefetching, self._waiting.first(_PREFETCHED)
        for request in earlier:
            if request not in self._prefetching and self._waiting.get(request.job.id):
                request.fetch = None
        for request in self._prefetching:
            if request.fetch is None:
                first = request.unfinished[0]
                request.fetch = kv.prefetch(first.blocks, first.token_ids, self._residency.reusable(request))
        return [one for one in self._prefetching if not (one.fetch and storage.holds_back(one.fetch))]

    def has_rows(self, request: RequestState) -> bool:
        return len(request.unfinished) <= len(self._residency.free_rows)

    def spare_blocks(self, running: Collection[RequestState]) -> int:
        """Free, and not promised to a running request."""
        pool = self._kv.pool
        free = pool.num_free if self._counts_on_sharing else pool.capacity - pool.num_holds
        return free - sum(map(self._outstanding, running))

    def blocks_needed(self, request: RequestState, prefix: Prefix) -> int:
        # A request that runs alone always fits, though the estimate for forks may say otherwise.
        return min(self._outstanding(request) - prefix.num_held * self._counts_on_sharing, self._kv.pool.capacity)

    def _outstanding(self, request: RequestState) -> int:
        job, total, num_shared = request.job, 0, 0
        for sequence in request.sequences:
            if sequence.ending is None:
                length = len(job.prompt) + job.stopping.max_tokens if self._policy.no_evict else sequence.length
                total += self._kv.outstanding(sequence.blocks, length, num_shared)
                num_shared = request.fork_at or 0
        if self._policy.no_evict and job.num_sequences > 1:
            total += _COPIES * job.num_sequences * self._kv.layer_groups
        return total

    def victims(self, running: Collection[RequestState]) -> list[RequestState]:
        """Requests of a lower priority whose places would let the next in line start. None if they would not do."""
        if self._policy.no_evict or (request := self.next_in_line()) is None or request.is_promoted:
            return []
        lower = [one for one in running if one.job.priority > request.job.priority and not one.is_promoted]
        if not lower:
            return []
        prefix, pool = self._residency.find_prefix(request), self._kv.pool
        rows = len(request.unfinished) - len(self._residency.free_rows)
        blocks, victims = self.blocks_needed(request, prefix) - self.spare_blocks(running), []
        let_go = {place: -1 for *_, place in prefix.found}  # the newcomer would hold these
        for victim in sorted(lower, key=lambda one: one.rank, reverse=True):
            if rows <= 0 and blocks <= 0:
                break
            victims.append(victim)
            rows, blocks = rows - len(victim.unfinished), blocks - self._outstanding(victim)
            for block in (block for one in victim.unfinished for table in one.blocks.tables for block in table):
                let_go[block] = let_go.get(block, 0) + 1
                blocks -= block >= 0 and let_go[block] == pool.holders[block]
        return victims if rows <= 0 and blocks <= 0 else []

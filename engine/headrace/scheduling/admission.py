"""Decides which waiting request may start, and who must make way for it."""

import itertools
from collections.abc import Collection, Iterable, Iterator

from headrace.kv.manager import KvCacheManager, PrefixHit
from headrace.kv.storage.tier import Storage
from headrace.scheduling.limits import Limits
from headrace.scheduling.policy import Policy
from headrace.scheduling.residency import Residency
from headrace.scheduling.state import RequestState
from headrace.scheduling.waiting import WaitingQueue

_LOOKAHEAD = 16  # Requests at the head of a lane that may start. This also bounds the memory of prefetched pages.
_COPIES = 2  # a fork's own partial block, and one more while it is being copied


class Admission:
    def __init__(
        self, kv: KvCacheManager, residency: Residency, waiting: WaitingQueue, policy: Policy, limits: Limits
    ) -> None:
        self._limits = limits
        self._kv, self._residency, self._waiting, self._policy = kv, residency, waiting, policy
        self._prefetching: dict[str, list[RequestState]] = {}
        # A shared block that one window leaves may stay in another, so a guarantee cannot count on sharing.
        self._counts_on_sharing = not (policy.no_evict and kv.has_windows)

    def ready(self, lane: str) -> list[RequestState]:
        """A lane's next requests. Those that wait for a mask, for storage or for their adapter's copy are left out."""
        limits = self._limits
        storage = self._kv.tiers.storage
        if suspect := limits.on_trial:
            waits_here = suspect.lane == lane and self._waiting.get(suspect.params.id) and not suspect.is_blocked
            ready = [suspect] if waits_here else []
        else:
            queued = (one for one in self._waiting.in_lane(lane) if not (one.is_blocked or one in limits.suspects))
            if limits.is_draining:
                ready = [one for one in queued if one.num_preemptions]
            else:
                ready = list(itertools.islice(queued, _LOOKAHEAD))
                ready = ready if storage is None else self._prefetch(storage, lane, ready)
        return [one for one in ready if not self._residency.attachments.is_loading(one)]

    def heads(self) -> list[RequestState]:
        """The next request of each lane that has one."""
        return [head for lane in self._waiting.lanes for head in self.ready(lane)[:1]]

    def _prefetch(self, storage: Storage, lane: str, requests: list[RequestState]) -> list[RequestState]:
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
        return [one for one in requests if not (one.fetch and storage.holds_back(one.fetch))]

    def has_rows(self, request: RequestState) -> bool:
        rows = self._residency.rows
        return rows.num_owned(request) <= len(rows.free)

    def spare_blocks(self, running: Collection[RequestState]) -> int:
        """Free, and not promised to a running request."""
        pool = self._kv.pool
        free = pool.num_free if self._counts_on_sharing else pool.capacity - pool.num_refs
        return free - sum(map(self._outstanding, running))

    def blocks_needed(self, request: RequestState, prefix: PrefixHit) -> int:
        # A request that runs alone always fits, though the estimate for forks may say otherwise.
        return min(self._outstanding(request) - prefix.num_held * self._counts_on_sharing, self._kv.pool.capacity)

    def _outstanding(self, request: RequestState) -> int:
        engine_request, total, num_shared = request.params, 0, 0
        for sequence in request.sequences:
            if sequence.finish is None:
                length = (
                    len(engine_request.prompt_token_ids) + engine_request.stopping.max_tokens
                    if self._policy.no_evict
                    else sequence.length
                )
                total += self._kv.outstanding(sequence.blocks, length, num_shared)
                num_shared = request.fork_at or 0
        if self._policy.no_evict and engine_request.num_sequences > 1:
            total += _COPIES * engine_request.num_sequences * self._kv.num_layer_groups
        return total

    def may_be_passed(self, request: RequestState, prefix: PrefixHit, running: Collection[RequestState]) -> bool:
        """A costly request that lacks blocks lets others pass, until only those that passed it are in its way."""
        if request.pace is None:
            return False
        passers = [one for one in running if one.lane == request.lane and one.arrival_index > request.arrival_index]
        room = self.spare_blocks(running) + sum(self.blocks_freed(passers, prefix))
        return room < self.blocks_needed(request, prefix)

    def blocks_freed(self, victims: Iterable[RequestState], prefix: PrefixHit) -> Iterator[int]:
        """How many blocks each further victim's preemption would add to the spare ones of a request with `prefix`."""
        holders = self._kv.pool.ref_counts
        let_go = {place: -1 for *_, place in prefix.found}  # the newcomer would hold these
        for victim in victims:
            count = self._outstanding(victim)
            for block in (block for one in victim.unfinished for table in one.blocks.tables for block in table):
                let_go[block] = let_go.get(block, 0) + 1
                count += block >= 0 and let_go[block] == holders[block]
            yield count

    def victims(self, request: RequestState, running: Collection[RequestState]) -> list[RequestState]:
        """Requests of its lane and a lower priority whose places would let it start. Empty if they would not do."""
        if self._policy.no_evict or request.is_promoted:
            return []
        lower = [one for one in running if one.params.priority > request.params.priority and not one.is_promoted]
        lower = sorted((one for one in lower if one.lane == request.lane), key=lambda one: one.sort_key, reverse=True)
        if not lower:
            return []
        prefix = self._residency.find_prefix(request)
        row_pool = self._residency.rows
        rows = row_pool.num_owned(request) - len(row_pool.free) - len(row_pool.borrowers(running))
        blocks = self.blocks_needed(request, prefix) - self.spare_blocks(running)
        freed = self.blocks_freed(lower, prefix)
        victims = []
        for victim in lower:
            if rows <= 0 and blocks <= 0:
                break
            victims.append(victim)
            rows -= row_pool.num_owned(victim)
            blocks -= next(freed)
        return victims if rows <= 0 and blocks <= 0 else []

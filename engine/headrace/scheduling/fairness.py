"""Shares the running places, rows, blocks, adapter slots and encoder blocks between the lanes of tenants.

One rule covers them all. A lane gives way to another's next request if it holds at least as much of what that request
lacks as the other lane would hold with it.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from operator import attrgetter

from headrace.kv.manager import KvCacheManager
from headrace.scheduling.admission import Admission
from headrace.scheduling.attachments import encoder_input_key
from headrace.scheduling.limits import Limits
from headrace.scheduling.policy import Policy
from headrace.scheduling.residency import Residency
from headrace.scheduling.state import RequestState
from headrace.scheduling.waiting import WaitingQueue

TURN_TOKENS = 256
"""Between equals, and for a request that was preempted itself, a request gives way only after so many new tokens."""

_RETRY_STEPS = 8  # A search for victims looks at all running requests, so a fruitless one is not repeated at once.
_PLACES = "places"
_ROWS = "rows"
_BLOCKS = "blocks"
_SLOTS = "adapter slots"
_CROSS_BLOCKS = "cross-attention blocks"


class Fairness:
    def __init__(
        self,
        kv: KvCacheManager,
        residency: Residency,
        admission: Admission,
        waiting: WaitingQueue,
        running: Collection[RequestState],
        policy: Policy,
        limits: Limits,
    ) -> None:
        """`running` is a live view of the scheduler's running requests."""
        self._kv = kv
        self._residency = residency
        self._attachments = residency.attachments
        self._admission = admission
        self._waiting = waiting
        self._running = running
        self._policy = policy
        self._limits = limits
        self._open_by_lane = Counter[str]()
        self._claimant_id: int | None = None
        self._retry_steps: dict[int, int] = {}

    @property
    def is_needed(self) -> bool:
        """The scheduler consults the other methods only while requests of several lanes are open."""
        return len(self._open_by_lane) > 1

    def count_open(self, lane: str, change: int) -> None:
        self._open_by_lane[lane] += change
        if not self._open_by_lane[lane]:
            del self._open_by_lane[lane]

    def richest_lane(self) -> list[RequestState]:
        """Returns the running requests of the lane that holds the most blocks."""
        blocks = self._holdings(_BLOCKS, self._running)
        lane = max(blocks, key=blocks.__getitem__)
        return [request for request in self._running if request.lane == lane]

    def note_start(self, request: RequestState) -> None:
        if request.params.id == self._claimant_id:
            self._claimant_id = None

    def must_yield(self, request: RequestState, spare_blocks: int) -> bool:
        """Whether its start would take what the waiting requests of other lanes are entitled to."""
        needs = self._needs(request)
        if needs[_BLOCKS] > spare_blocks and not needs[_SLOTS]:
            return False  # It can take nothing anyway.
        rivals = {head: self._needs(head) for head in self._admission.heads() if head.lane != request.lane}
        if not rivals:
            return False
        free = self._free(spare_blocks)
        for resource, need in needs.items():
            # A request whose adapter is in use needs no slot, but would keep that one from becoming free.
            if self._size(resource, request):
                reserved = self._reserved(resource, request.lane, rivals, free)
                if reserved and need + reserved > free[resource]:
                    return True
        return False

    def _reserved(
        self, resource: str, lane: str, rivals: dict[RequestState, dict[str, int]], free: Counter[str]
    ) -> int:
        """Says how much the lane must leave to its rivals, which are given with their needs."""
        held = self._holdings(resource, self._running)
        reserved = 0
        for rival, needs in rivals.items():
            lead = max(held[lane] - held[rival.lane], 0)
            count = min(lead // max(self._size(resource, rival), 1), self._waiting.count(rival.lane))
            # The requests behind the rival count only if it could start, and may well share its adapter.
            if resource == _SLOTS or any(need > free[other] for other, need in needs.items()):
                count = min(count, 1)
            if rival.params.id == self._claimant_id:
                count = max(count, 1)
            reserved += count * needs[resource]
        return reserved

    def find_victims(self, heads: list[RequestState]) -> tuple[RequestState, list[RequestState]] | None:
        """Returns one of the lanes' next requests, with those of other lanes that must be preempted for it."""
        self._retry_steps = {request_id: steps - 1 for request_id, steps in self._retry_steps.items() if steps > 1}
        heads = [head for head in heads if head.params.id not in self._retry_steps]
        if self._policy.no_evict or not self._running or not heads:
            return None
        free = self._free(self._admission.spare_blocks(self._running))
        for head in sorted(heads, key=attrgetter("arrival_index")):
            victims = self._victims_for(head, free)
            if victims:
                return head, victims
            if victims is None:
                self._retry_steps[head.params.id] = _RETRY_STEPS
        return None

    def reserve_for(self, request: RequestState) -> None:
        """Keeps the room that preemption has made for this request, until it starts."""
        self._claimant_id = request.params.id

    def _victims_for(self, head: RequestState, free: Counter[str]) -> list[RequestState] | None:
        """Returns None if those that must give way to the request would not make enough room."""
        victims: list[RequestState] = []
        for resource, need in self._needs(head).items():
            while free[resource] + self._freed(resource, head, victims) < need:
                staying = [request for request in self._running if request not in victims]
                if not (more := self._next_victims(resource, head, staying)):
                    return None
                victims += more
        return victims

    def _next_victims(self, resource: str, head: RequestState, staying: list[RequestState]) -> list[RequestState]:
        held = self._holdings(resource, staying)
        entitled = self._held_with(resource, head, held)

        def gives_way(request: RequestState) -> bool:
            if request.lane == head.lane or held[request.lane] < entitled:
                return False
            if held[request.lane] > entitled and not head.num_preemptions:
                return True
            return request.num_output_tokens - request.output_tokens_at_start >= TURN_TOKENS

        # An adapter's slot and an encoder input become free only when all who share them have gone.
        sharers = defaultdict[object, list[RequestState]](list)
        for request in staying:
            if self._size(resource, request):
                sharers[self._shared_as(resource, request)].append(request)
        willing = [group for group in sharers.values() if all(map(gives_way, group))]
        return max(willing, key=lambda group: (held[group[0].lane], -len(group), group[0].sort_key), default=[])

    def _size(self, resource: str, request: RequestState) -> int:
        """Says how much of a resource the request counts for, whether it runs or waits. Shared blocks count in full."""
        params = request.params
        if resource == _PLACES:
            return 1
        if resource == _ROWS:
            return self._residency.rows.num_owned(request)
        if resource == _SLOTS:
            adapter = request.attachments.adapter
            return int(adapter is not None and adapter.pinned_as is None)
        if resource == _CROSS_BLOCKS:
            return self._attachments.cross_blocks(request)
        layout = self._kv.layout
        answers = [
            params.stopping.max_tokens if self._policy.no_evict else sequence.num_output_tokens
            for sequence in request.unfinished
        ]
        return layout.peak_blocks(len(params.prompt_token_ids) + answers[0]) + sum(map(layout.peak_blocks, answers[1:]))

    def _shared_as(self, resource: str, request: RequestState) -> object:
        if resource == _SLOTS and request.attachments.adapter is not None:
            return request.attachments.adapter.digest
        return encoder_input_key(request) if resource == _CROSS_BLOCKS else request

    def _holdings(self, resource: str, requests: Iterable[RequestState]) -> Counter[str]:
        """Says how much of a resource each lane's requests hold."""
        sizes = {
            (request.lane, self._shared_as(resource, request)): self._size(resource, request) for request in requests
        }
        held = Counter[str]()
        for (lane, _), size in sizes.items():
            held[lane] += size
        return held

    def _held_with(self, resource: str, request: RequestState, held: Counter[str]) -> int:
        return held[request.lane] + max(self._size(resource, request), 1)

    def _needs(self, request: RequestState) -> dict[str, int]:
        """Says how much of each free resource the request's start would take."""
        return {
            _SLOTS: int(self._attachments.needs_slot(request)),
            _CROSS_BLOCKS: self._attachments.cross_blocks_needed(request),
            _BLOCKS: self._admission.blocks_needed(request, self._residency.find_prefix(request)),
            _ROWS: self._residency.rows.num_owned(request),
            _PLACES: 1,
        }

    def _free(self, spare_blocks: int) -> Counter[str]:
        slots = self._attachments.slots
        cross_pool = self._attachments.cross_pool
        rows = self._residency.rows
        return Counter(
            {
                _SLOTS: slots.num_spare if slots else 0,
                _CROSS_BLOCKS: cross_pool.num_free if cross_pool else 0,
                _BLOCKS: spare_blocks,
                _ROWS: len(rows.free) + len(rows.borrowers(self._running)),
                _PLACES: self._limits.running - len(self._running),
            }
        )

    def _freed(self, resource: str, head: RequestState, victims: list[RequestState]) -> int:
        if not victims:
            return 0
        if resource == _BLOCKS:
            return sum(self._admission.blocks_freed(victims, self._residency.find_prefix(head)))
        sizes = {self._shared_as(resource, victim): self._size(resource, victim) for victim in victims}
        kept = {self._shared_as(resource, request) for request in self._running if request not in victims}
        return sum(size for key, size in sizes.items() if key not in kept)

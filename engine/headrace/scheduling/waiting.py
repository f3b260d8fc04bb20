"""The queue. Each lane goes by priority and then by arrival, with a way past for whoever has waited longest."""

import bisect
import itertools
from collections.abc import Iterator
from operator import attrgetter

from headrace.scheduling.state import RequestState

MAX_OVERTAKES = 16
_SORT_KEY = attrgetter("sort_key")
_ARRIVAL_INDEX = attrgetter("arrival_index")


class _Lane:
    def __init__(self) -> None:
        self.by_rank: list[RequestState] = []
        self.by_age: list[RequestState] = []


class WaitingQueue:
    def __init__(self) -> None:
        self._by_id: dict[int, RequestState] = {}
        self.lanes: dict[str, _Lane] = {}
        """By `RequestState.lane`. None of them is empty."""

    def __len__(self) -> int:
        return len(self._by_id)

    def __iter__(self) -> Iterator[RequestState]:
        return itertools.chain.from_iterable(lane.by_rank for lane in self.lanes.values())

    def get(self, request_id: int) -> RequestState | None:
        return self._by_id.get(request_id)

    def oldest(self) -> RequestState | None:
        """May be called from another thread."""
        heads = [request for lane in list(self.lanes.values()) for request in lane.by_age[:1]]
        return min(heads, key=_ARRIVAL_INDEX, default=None)

    def first(self, count: int) -> list[RequestState]:
        """The heads of all lanes, then their second requests, and so on."""
        ranks = itertools.zip_longest(*(lane.by_rank for lane in self.lanes.values()))
        return list(itertools.islice(filter(None, itertools.chain.from_iterable(ranks)), count))

    def count(self, lane: str) -> int:
        return len(self.lanes[lane].by_rank)

    def in_lane(self, name: str) -> Iterator[RequestState]:
        return iter(self.lanes[name].by_rank if name in self.lanes else ())

    def add(self, request: RequestState) -> None:
        self._by_id[request.params.id] = request
        lane = self.lanes.setdefault(request.lane, _Lane())
        bisect.insort(lane.by_rank, request, key=_SORT_KEY)
        bisect.insort(lane.by_age, request, key=_ARRIVAL_INDEX)

    def discard(self, request: RequestState) -> None:
        if self._by_id.pop(request.params.id, None):
            lane = self.lanes[request.lane]
            del lane.by_rank[bisect.bisect_left(lane.by_rank, request.sort_key, key=_SORT_KEY)]
            del lane.by_age[bisect.bisect_left(lane.by_age, request.arrival_index, key=_ARRIVAL_INDEX)]
            if not lane.by_rank:
                del self.lanes[request.lane]

    def serve(self, request: RequestState) -> None:
        """Removes a request that starts. If too many have passed its lane's oldest, that one outranks all the lane."""
        oldest = self.lanes[request.lane].by_age[0]
        self.discard(request)
        oldest.num_overtakes += request.params.priority < oldest.params.priority
        if oldest.num_overtakes >= MAX_OVERTAKES and oldest is not request:
            self.discard(oldest)
            oldest.is_promoted = True
            self.add(oldest)

"""The waiting queue. Each lane is ordered by priority and then by arrival, and its oldest request cannot starve."""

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
        self.by_priority: list[RequestState] = []
        self.by_age: list[RequestState] = []


class WaitingQueue:
    def __init__(self) -> None:
        self._by_id: dict[int, RequestState] = {}
        self.lanes: dict[str, _Lane] = {}
        """The lanes that have a waiting request, by `RequestState.lane`."""

    def __len__(self) -> int:
        return len(self._by_id)

    def __iter__(self) -> Iterator[RequestState]:
        return itertools.chain.from_iterable(lane.by_priority for lane in self.lanes.values())

    def get(self, request_id: int) -> RequestState | None:
        return self._by_id.get(request_id)

    def oldest(self) -> RequestState | None:
        """Returns the request that has waited longest. It may be called from another thread."""
        heads = [request for lane in list(self.lanes.values()) for request in lane.by_age[:1]]
        return min(heads, key=_ARRIVAL_INDEX, default=None)

    def first(self, count: int) -> list[RequestState]:
        """Returns the heads of all lanes, then their second requests, and so on, up to `count` requests."""
        ranks = itertools.zip_longest(*(lane.by_priority for lane in self.lanes.values()))
        return list(itertools.islice(filter(None, itertools.chain.from_iterable(ranks)), count))

    def count(self, lane: str) -> int:
        return len(self.lanes[lane].by_priority)

    def in_lane(self, name: str) -> Iterator[RequestState]:
        return iter(self.lanes[name].by_priority if name in self.lanes else ())

    def add(self, request: RequestState) -> None:
        self._by_id[request.params.id] = request
        lane = self.lanes.setdefault(request.lane, _Lane())
        bisect.insort(lane.by_priority, request, key=_SORT_KEY)
        bisect.insort(lane.by_age, request, key=_ARRIVAL_INDEX)

    def discard(self, request: RequestState) -> None:
        if self._by_id.pop(request.params.id, None):
            lane = self.lanes[request.lane]
            del lane.by_priority[bisect.bisect_left(lane.by_priority, request.sort_key, key=_SORT_KEY)]
            del lane.by_age[bisect.bisect_left(lane.by_age, request.arrival_index, key=_ARRIVAL_INDEX)]
            if not lane.by_priority:
                del self.lanes[request.lane]

    def serve(self, request: RequestState) -> None:
        """Removes a request that starts. If too many have passed its lane's oldest, that one outranks all the lane."""
        oldest = self.lanes[request.lane].by_age[0]
        self.discard(request)
        if request.params.priority < oldest.params.priority:
            oldest.num_overtakes += 1
        if oldest.num_overtakes >= MAX_OVERTAKES and oldest is not request:
            self.discard(oldest)
            oldest.is_promoted = True
            self.add(oldest)

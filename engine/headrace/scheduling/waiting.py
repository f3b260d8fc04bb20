"""The queue: by priority and then by arrival, with a way past for whoever has waited longest."""

import bisect
import itertools
from collections.abc import Iterator
from operator import attrgetter

from headrace.scheduling.state import RequestState

MOST_OVERTAKES = 16
_RANK, _SERIAL = attrgetter("rank"), attrgetter("serial")


class WaitingQueue:
    def __init__(self) -> None:
        self._by_id: dict[int, RequestState] = {}
        self._by_rank: list[RequestState] = []
        self._by_age: list[RequestState] = []

    def __len__(self) -> int:
        return len(self._by_id)

    def __iter__(self) -> Iterator[RequestState]:
        return iter(self._by_rank)

    def get(self, job_id: int) -> RequestState | None:
        return self._by_id.get(job_id)

    def oldest(self) -> RequestState | None:
        """May be called from another thread."""
        return next(iter(self._by_age[:1]), None)

    def first(self, count: int) -> list[RequestState]:
        """The next requests to start. Blocked ones keep their places, and let the others pass."""
        return list(itertools.islice((one for one in self._by_rank if not one.is_blocked), count))

    def add(self, request: RequestState) -> None:
        self._by_id[request.job.id] = request
        bisect.insort(self._by_rank, request, key=_RANK)
        bisect.insort(self._by_age, request, key=_SERIAL)

    def discard(self, request: RequestState) -> None:
        if self._by_id.pop(request.job.id, None):
            del self._by_rank[bisect.bisect_left(self._by_rank, request.rank, key=_RANK)]
            del self._by_age[bisect.bisect_left(self._by_age, request.serial, key=_SERIAL)]

    def serve(self, request: RequestState) -> None:
        """Removes a request that starts. If too many have passed the oldest, that one outranks all from now on."""
        oldest = self._by_age[0]
        self.discard(request)
        oldest.num_overtakes += request.job.priority < oldest.job.priority
        if oldest.num_overtakes >= MOST_OVERTAKES and oldest is not request:
            self.discard(oldest)
            oldest.is_promoted = True
            self.add(oldest)

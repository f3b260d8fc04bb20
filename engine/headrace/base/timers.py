import heapq
import itertools
from collections.abc import Hashable
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_SLACK = 64


class Timers(Generic[_Key]):
    """At most one moment for each key. Memory follows the keys that are set, however many were cancelled."""

    def __init__(self) -> None:
        self._entries: dict[_Key, tuple[float, int, _Key]] = {}
        self._heap: list[tuple[float, int, _Key]] = []
        self._serials = itertools.count()

    def set(self, key: _Key, moment: float) -> None:
        self._entries[key] = entry = moment, next(self._serials), key
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._entries) + _SLACK:
            self._heap = sorted(self._entries.values())

    def cancel(self, key: _Key) -> None:
        self._entries.pop(key, None)

    def take_due(self, now: float) -> list[_Key]:
        due = []
        while self._heap and self._heap[0][0] <= now:
            entry = heapq.heappop(self._heap)
            if self._entries.get(entry[2]) is entry:
                due.append(self._entries.pop(entry[2])[2])
        return due

"""A heap of deadlines that can be replaced or canceled."""

import heapq
import itertools
from collections.abc import Hashable
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_SLACK = 64


class Timers(Generic[_Key]):
    """Holds at most one deadline for each key. Its memory follows the live keys, however many were canceled."""

    def __init__(self) -> None:
        self._entries: dict[_Key, tuple[float, int, _Key]] = {}
        self._heap: list[tuple[float, int, _Key]] = []
        self._serials = itertools.count()

    def set(self, key: _Key, moment: float) -> None:
        entry = (moment, next(self._serials), key)
        self._entries[key] = entry
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._entries) + _SLACK:
            self._heap = sorted(self._entries.values())

    def cancel(self, key: _Key) -> None:
        self._entries.pop(key, None)

    def take_due(self, now: float) -> list[_Key]:
        """Removes and returns the keys whose deadline has come, earliest first."""
        due = []
        while self._heap and self._heap[0][0] <= now:
            entry = heapq.heappop(self._heap)
            _, _, key = entry
            if self._entries.get(key) is entry:
                del self._entries[key]
                due.append(key)
        return due

"""Which named blocks are worth keeping, in whatever memory they lie."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, TypeVar

from headrace.base.timers import Timers
from headrace.protocol.request import DEFAULT_RETENTION, Retention

_Key = TypeVar("_Key", bound=Hashable)


class EvictionOrder(Generic[_Key]):
    """The lowest priority goes first, and within it the oldest."""

    def __init__(self) -> None:
        self._queues: dict[int, OrderedDict[_Key, None]] = defaultdict(OrderedDict)
        self._priorities: dict[_Key, int] = {}

    def __len__(self) -> int:
        return len(self._priorities)

    def __contains__(self, key: _Key) -> bool:
        return key in self._priorities

    def __iter__(self) -> Iterator[_Key]:
        return (key for priority in sorted(self._queues) for key in self._queues[priority])

    def put(self, key: _Key, priority: int) -> None:
        self.discard(key)
        self._priorities[key], self._queues[priority][key] = priority, None

    def discard(self, key: _Key) -> None:
        if (priority := self._priorities.pop(key, None)) is not None:
            del self._queues[priority][key]
            if not self._queues[priority]:
                del self._queues[priority]

    def pop(self) -> _Key:
        self.discard(key := next(iter(self._queues[min(self._queues)])))
        return key


class RetentionClaims:
    """Requests and sessions lay claims on names. The highest that has not lapsed counts."""

    def __init__(self) -> None:
        self.claims: dict[bytes, dict[tuple[int, str | None], float]] = {}
        """When each (priority, session) lapses."""
        self._of_sessions: dict[str, dict[bytes, None]] = defaultdict(dict)
        self._timers = Timers[bytes]()

    def priority(self, name: bytes) -> int:
        return max(priority for priority, _ in self.claims[name]) if name in self.claims else DEFAULT_RETENTION

    def claim(self, name: bytes, keep: Retention, now: float) -> None:
        claims, key = self.claims.get(name, {}), (keep.priority, keep.session)
        until = math.inf if keep.seconds is None else now + keep.seconds
        if keep.session is not None:
            self._of_sessions[keep.session][name] = None
        self._replace(name, claims | {key: max(until, claims.get(key, until))})

    def forget(self, name: bytes) -> None:
        if name in self.claims:
            self._replace(name, {})

    def lapse(self, now: float) -> list[bytes]:
        """Returns the names that have lost a claim, like `withdraw`."""
        names = self._timers.take_due(now)
        for name in names:
            self._replace(name, {key: until for key, until in self.claims[name].items() if until > now})
        return names

    def withdraw(self, session: str) -> list[bytes]:
        names = list(self._of_sessions.get(session, ()))
        for name in names:
            self._replace(name, {key: until for key, until in self.claims[name].items() if key[1] != session})
        return names

    def _replace(self, name: bytes, claims: dict[tuple[int, str | None], float]) -> None:
        for _, session in self.claims.pop(name, {}).keys() - claims.keys():
            if session is not None:
                del self._of_sessions[session][name]
                if not self._of_sessions[session]:
                    del self._of_sessions[session]
        self._timers.cancel(name)
        if claims:
            self.claims[name] = claims
            if (soonest := min(claims.values())) < math.inf:
                self._timers.set(name, soonest)


def keeps_by_block(ranges: Sequence[Retention], num_blocks: int, block_tokens: int) -> list[list[Retention]]:
    """A block is of no use without those before it. So a high priority spreads back, and a low one forward."""
    keeps: list[list[Retention]] = [[] for _ in range(num_blocks)]
    for keep in ranges:
        first = 0 if keep.priority > DEFAULT_RETENTION else keep.start // block_tokens
        end = num_blocks if keep.end is None else min(-(-keep.end // block_tokens), num_blocks)
        for index in range(first, end if keep.start < num_blocks * block_tokens else 0):
            keeps[index].append(keep)
    for index in range(1, num_blocks):
        keeps[index] = keeps[index] or [keep for keep in keeps[index - 1] if keep.priority < DEFAULT_RETENTION]
    return keeps

"""Adds up the loads of all replicas. Counters go on growing when a replica restarts or leaves."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

from headrace.protocol.load import LOAD_TOTALS, EngineLoad
from headrace.service.replicas.connection import ReplicaConnection

_COUNTERS = (*LOAD_TOTALS, "expert_tokens")
_SUMMED = [field.name for field in dataclasses.fields(EngineLoad) if field.name not in ("expert_tokens", "replicas")]
# A prefill replica's prompt tokens are left out of the sum, since the decode replica counts the same prompt again.
_NO_PROMPT_TOKENS: dict[str, Any] = {
    name: 0 for name in LOAD_TOTALS if name == "prompt_tokens" or name.startswith("cached_")
}


def _sum_loads(loads: Sequence[EngineLoad]) -> EngineLoad:
    expert_tokens = tuple(map(sum, zip_longest(*(load.expert_tokens for load in loads), fillvalue=0)))
    sums: dict[str, Any] = {name: sum(getattr(load, name) for load in loads) for name in _SUMMED}
    return EngineLoad(**sums, expert_tokens=expert_tokens)


class LoadAggregator:
    def __init__(self) -> None:
        self._past = defaultdict[str, EngineLoad](EngineLoad)
        """By the name of a replica, the counters of its processes that have ended."""
        self._reporting: set[ReplicaConnection] = set()

    def update(self, connection: ReplicaConnection, load: EngineLoad) -> None:
        connection.load = load
        self._reporting.add(connection)

    def retire(self, connection: ReplicaConnection) -> None:
        """Keeps the counters of a process that has ended, and drops its gauges."""
        counters = EngineLoad(**{name: getattr(connection.load, name) for name in _COUNTERS})
        self._past[connection.name] = _sum_loads([self._past[connection.name], counters])
        connection.load = EngineLoad()
        self._reporting.discard(connection)

    def total(self, serving: Sequence[ReplicaConnection], names: Iterable[str]) -> EngineLoad:
        """`names` has all replicas, also those that are still starting."""
        current = {
            connection.name: dataclasses.replace(connection.load, replicas_ready=int(connection in serving))
            for connection in self._reporting
        }
        by_name = {
            name: _sum_loads([self._past[name], current.get(name, EngineLoad())]) for name in [*names, *self._past]
        }
        # Only the names of decode replicas are plain numbers.
        counted = [
            load if name.isdecimal() else dataclasses.replace(load, **_NO_PROMPT_TOKENS)
            for name, load in by_name.items()
        ]
        return dataclasses.replace(_sum_loads(counted), replicas=by_name)

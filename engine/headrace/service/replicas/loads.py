"""The load of all replicas as one. Totals go on growing when a replica restarts or leaves."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

from headrace.protocol.load import LOAD_TOTALS, EngineLoad
from headrace.service.replicas.link import ReplicaConnection

_TOTALS = (*LOAD_TOTALS, "expert_tokens")
_SUMMED = [field.name for field in dataclasses.fields(EngineLoad) if field.name not in ("expert_tokens", "replicas")]
# The replica that answers counts the same prompt again.
_OF_PROMPTS: dict[str, Any] = {name: 0 for name in LOAD_TOTALS if name == "prompt_tokens" or name.startswith("cached_")}


def _added(loads: Iterable[EngineLoad]) -> EngineLoad:
    each = list(loads)
    experts = tuple(map(sum, zip_longest(*(load.expert_tokens for load in each), fillvalue=0)))
    sums: dict[str, Any] = {name: sum(getattr(load, name) for load in each) for name in _SUMMED}
    return EngineLoad(**sums, expert_tokens=experts)


class Loads:
    def __init__(self) -> None:
        self._past = defaultdict[str, EngineLoad](EngineLoad)
        self._heard: set[ReplicaConnection] = set()

    def note(self, link: ReplicaConnection, load: EngineLoad) -> None:
        link.load = load
        self._heard.add(link)

    def bury(self, link: ReplicaConnection) -> None:
        totals = EngineLoad(**{name: getattr(link.load, name) for name in _TOTALS})
        self._past[link.name], link.load = _added([self._past[link.name], totals]), EngineLoad()
        self._heard.discard(link)

    def combined(self, serving: Sequence[ReplicaConnection], names: Iterable[str]) -> EngineLoad:
        """`names` has those that are starting too."""
        now = {link.name: dataclasses.replace(link.load, replicas_ready=int(link in serving)) for link in self._heard}
        each = {name: _added([self._past[name], now.get(name, EngineLoad())]) for name in (*names, *list(self._past))}
        counted = (
            load if name.isdecimal() else dataclasses.replace(load, **_OF_PROMPTS) for name, load in each.items()
        )
        return dataclasses.replace(_added(counted), replicas=each)

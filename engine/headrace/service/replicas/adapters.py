"""A client sends an adapter's weights once, and then only its id. So the router takes them to each replica."""

import weakref
from collections import Counter, OrderedDict
from dataclasses import replace

from headrace.protocol.request import EngineRequest, LoraRequest
from headrace.service.replicas.link import ReplicaConnection


class ClientAdapters:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._sizes = Counter[str]()
        self._known: OrderedDict[tuple[str, int | None], tuple[LoraRequest, weakref.WeakSet[ReplicaConnection]]] = (
            OrderedDict()
        )

    def note(self, request: EngineRequest) -> None:
        """In the order of arrival."""
        if (use := request.lora) is None or use.task_id is None or use.weights is None:
            return
        self._forget((use.tenant, use.task_id))
        self._known[use.tenant, use.task_id] = use, weakref.WeakSet()
        self._sizes[use.tenant] += use.weights.nbytes
        while self._sizes.total() > self._capacity:
            largest = max(self._sizes, key=self._sizes.__getitem__)
            self._forget(next(key for key in self._known if key[0] == largest))

    def _forget(self, key: tuple[str, int | None]) -> None:
        if (entry := self._known.pop(key, None)) and (weights := entry[0].weights) is not None:
            self._sizes[key[0]] -= weights.nbytes

    def complete(self, request: EngineRequest, link: ReplicaConnection) -> EngineRequest:
        if request.lora is None or (key := (request.lora.tenant, request.lora.task_id)) not in self._known:
            return request
        self._known.move_to_end(key)
        use, holders = self._known[key]
        if request.lora.weights is not None and request.lora is not use:  # it has moved, and brings older ones along
            holders.discard(link)
            return request
        is_new = link not in holders
        holders.add(link)
        if is_new and request.lora.weights is None:
            return replace(request, lora=replace(use, is_resent=True))
        return request

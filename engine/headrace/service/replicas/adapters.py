"""A client sends a LoRA adapter's weights once, and then only its id. The router resends them to each replica."""

import weakref
from collections import Counter, OrderedDict
from dataclasses import dataclass, field, replace

from headrace.protocol.request import EngineRequest, LoraRequest
from headrace.service.replicas.connection import ReplicaConnection

_Key = tuple[str, int | None]
"""An adapter's tenant and its task id."""


@dataclass(frozen=True)
class _Entry:
    lora: LoraRequest
    sent_to: weakref.WeakSet[ReplicaConnection] = field(default_factory=weakref.WeakSet)


class ClientAdapters:
    """When it is full, it evicts the least recently used adapter of the tenant that holds the most bytes.

    That order is why it is not a `cachetools.LRUCache`, with which one tenant could evict the adapters of all others.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._bytes_by_tenant = Counter[str]()
        self._entries: OrderedDict[_Key, _Entry] = OrderedDict()

    def remember(self, request: EngineRequest) -> None:
        """Keeps the weights that a request brings. Call it in the order of arrival."""
        lora = request.lora
        if lora is None or lora.task_id is None or lora.weights is None:
            return
        key = (lora.tenant, lora.task_id)
        self._forget(key)
        self._entries[key] = _Entry(lora)
        self._bytes_by_tenant[lora.tenant] += lora.weights.nbytes
        while self._bytes_by_tenant.total() > self._capacity_bytes:
            largest_tenant = max(self._bytes_by_tenant, key=lambda tenant: self._bytes_by_tenant[tenant])
            self._forget(next(known for known, entry in self._entries.items() if entry.lora.tenant == largest_tenant))

    def _forget(self, key: _Key) -> None:
        entry = self._entries.pop(key, None)
        if entry is not None and entry.lora.weights is not None:
            self._bytes_by_tenant[entry.lora.tenant] -= entry.lora.weights.nbytes

    def with_weights(self, request: EngineRequest, connection: ReplicaConnection) -> EngineRequest:
        """Adds the adapter's weights to a request that has only the id, if the replica has not been sent them yet."""
        lora = request.lora
        if lora is None:
            return request
        key = (lora.tenant, lora.task_id)
        entry = self._entries.get(key)
        if entry is None:
            return request
        self._entries.move_to_end(key)
        if lora.weights is not None and lora is not entry.lora:
            # The request has moved from another replica, and its older weights replace the latest ones on this one.
            entry.sent_to.discard(connection)
            return request
        is_new = connection not in entry.sent_to
        entry.sent_to.add(connection)
        if is_new and lora.weights is None:
            return replace(request, lora=replace(entry.lora, is_resent=True))
        return request

"""A client sends an adapter's weights once, and then only its id. So the router takes them to each replica."""

import weakref
from collections import Counter, OrderedDict
from dataclasses import replace

from headrace.protocol.request import AdapterUse, Job
from headrace.service.replicas.link import Link


class ClientAdapters:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._sizes = Counter[str]()
        self._known: OrderedDict[tuple[str, int | None], tuple[AdapterUse, weakref.WeakSet[Link]]] = OrderedDict()

    def note(self, job: Job) -> None:
        """In the order of arrival."""
        if (use := job.adapter) is None or use.task_id is None or use.weights is None:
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

    def complete(self, job: Job, link: Link) -> Job:
        if job.adapter is None or (key := (job.adapter.tenant, job.adapter.task_id)) not in self._known:
            return job
        self._known.move_to_end(key)
        use, holders = self._known[key]
        if job.adapter.weights is not None and job.adapter is not use:  # it has moved, and brings older ones along
            holders.discard(link)
            return job
        is_new = link not in holders
        holders.add(link)
        if is_new and job.adapter.weights is None:
            return replace(job, adapter=replace(use, is_resent=True))
        return job

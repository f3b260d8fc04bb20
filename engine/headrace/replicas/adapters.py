"""A client sends an adapter's weights once, and then only its id. So the router takes them to each replica."""

import weakref
from collections import OrderedDict
from dataclasses import replace

from headrace.core.protocol import AdapterUse, Job
from headrace.replicas.link import Link


class ClientAdapters:
    def __init__(self, capacity: int) -> None:
        self._capacity, self._size = capacity, 0
        self._known: OrderedDict[int, tuple[AdapterUse, weakref.WeakSet[Link]]] = OrderedDict()

    def note(self, job: Job) -> None:
        """In the order of arrival."""
        if (use := job.adapter) is None or use.task_id is None or use.weights is None:
            return
        self._forget(use.task_id)
        self._known[use.task_id], self._size = (use, weakref.WeakSet()), self._size + use.weights.nbytes
        while self._size > self._capacity:
            self._forget(next(iter(self._known)))

    def _forget(self, task_id: int) -> None:
        if (entry := self._known.pop(task_id, None)) and (weights := entry[0].weights) is not None:
            self._size -= weights.nbytes

    def complete(self, job: Job, link: Link) -> Job:
        if job.adapter is None or (task_id := job.adapter.task_id) is None or task_id not in self._known:
            return job
        self._known.move_to_end(task_id)
        use, holders = self._known[task_id]
        if job.adapter.weights is not None and job.adapter is not use:  # it has moved, and brings older ones along
            holders.discard(link)
            return job
        is_new = link not in holders
        holders.add(link)
        return replace(job, adapter=use) if is_new else job

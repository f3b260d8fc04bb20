"""A pool of threads for the slow work on single requests, so that no other request waits for it."""

import heapq
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable

from headrace.base.tenants import Tenant

logger = logging.getLogger(__name__)


class FairThreadPool:
    """Starts each tenant's tasks in the order of their arrival. Tenants take turns by the cost of their tasks."""

    def __init__(self, num_threads: int, name: str) -> None:
        self._changed = threading.Condition()
        self._queue: list[tuple[float, int, Callable[[], None]]] = []
        self._serials = itertools.count()
        self._due: dict[Tenant, float] = {}
        """When each tenant's last task would end if the tenant had a thread to itself."""
        self._is_closed = False
        self._threads = [threading.Thread(target=self._work, name=name, daemon=True) for _ in range(num_threads)]
        for thread in self._threads:
            thread.start()

    def submit(self, tenant: Tenant, seconds: float, task: Callable[[], None]) -> None:
        """`seconds` is a guess at how long the task takes. The task must not raise."""
        with self._changed:
            due = max(time.monotonic(), self._due.get(tenant, 0.0)) + seconds
            self._due[tenant] = due
            heapq.heappush(self._queue, (due, next(self._serials), task))
            self._changed.notify()

    def close(self) -> None:
        """Waits for the tasks that have been submitted."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        try:
            while self._run_next():
                pass
        except Exception:
            # The task's request would never be answered. Triton notices a dead process.
            logger.exception("a worker thread failed")
            os._exit(1)

    def _run_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._is_closed)
            if not self._queue:
                return False
            task = heapq.heappop(self._queue)[2]
            if not self._queue:
                self._due.clear()  # Nobody is waiting, so no tenant is ahead of another.
        task()
        return True

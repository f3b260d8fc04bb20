"""Decides which grammars compile, so that slow ones cannot hold up ordinary ones.

Each grammar first gets a short turn. One that needs longer moves to one of a few places for slow compiles, or, if those
are taken, is stopped and waits for one.
"""

from collections import Counter

from headrace.guides.workers.worker import Worker

_MAX_QUICK_COMPILES = 4
_MAX_SLOW_COMPILES = 2


class _Lane:
    def __init__(self, size: int) -> None:
        self._size = size
        self.running: set[Worker] = set()
        self.waiting: dict[str, dict[Worker, None]] = {}
        """By tenant, in the order in which the tenants get their turns."""
        self._num_started = 0

    @property
    def has_room(self) -> bool:
        return len(self.running) < self._size

    def add(self, worker: Worker) -> None:
        self.waiting.setdefault(worker.tenant, {})[worker] = None

    def discard(self, worker: Worker) -> None:
        self.running.discard(worker)
        if worker.tenant in self.waiting:
            self.waiting[worker.tenant].pop(worker, None)
            if not self.waiting[worker.tenant]:
                del self.waiting[worker.tenant]

    def take(self) -> Worker | None:
        if not (self.waiting and self.has_room):
            return None
        num_running = Counter(worker.tenant for worker in self.running)
        tenant = min(self.waiting, key=num_running.__getitem__)
        waiting = self.waiting.pop(tenant)
        # The newest and the oldest go by turns, so that nobody waits for all of an earlier burst, and nobody starves.
        self._num_started += 1
        worker = next(iter(waiting) if self._num_started % 2 else reversed(waiting))
        del waiting[worker]
        if waiting:
            self.waiting[tenant] = waiting
        self.running.add(worker)
        return worker


class CompileQueue:
    def __init__(self) -> None:
        self._quick = _Lane(_MAX_QUICK_COMPILES)
        self._slow = _Lane(_MAX_SLOW_COMPILES)

    @property
    def has_waiting(self) -> bool:
        return bool(self._quick.waiting or self._slow.waiting)

    def add(self, worker: Worker) -> None:
        (self._slow if worker.compiles_slowly else self._quick).add(worker)

    def take(self) -> Worker | None:
        """A worker that may start now. It holds its place until it is discarded."""
        return self._quick.take() or self._slow.take()

    def demote(self, worker: Worker) -> bool:
        """Notes that a running compile is slow, and returns whether it may go on."""
        self.discard(worker)
        worker.compiles_slowly = True
        if not self._slow.has_room:
            return False
        self._slow.running.add(worker)
        return True

    def discard(self, worker: Worker) -> None:
        self._quick.discard(worker)
        self._slow.discard(worker)

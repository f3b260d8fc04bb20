"""Decides which grammars compile, so that slow ones cannot hold up ordinary ones.

Each grammar first gets a short turn. One that needs longer moves to a lane for slower compiles. If the few slots there
are taken, it is stopped, and starts again when one is free.
"""

from collections import Counter

from headrace.decoding.grammar_workers.worker import GrammarWorker

_LANE_SIZES = (4, 2, 2)
"""How many grammars may compile at once, by the number of turns that they have outlasted."""


class _Lane:
    """Shares a few compile slots fairly among tenants."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.running: set[GrammarWorker] = set()
        self._waiting: dict[str, dict[GrammarWorker, None]] = {}
        """The waiting workers of each tenant. The tenants are in the order in which they get their turns."""
        self._num_started = 0

    @property
    def has_room(self) -> bool:
        return len(self.running) < self._size

    def add(self, worker: GrammarWorker) -> None:
        self._waiting.setdefault(worker.tenant, {})[worker] = None

    def discard(self, worker: GrammarWorker) -> None:
        self.running.discard(worker)
        if worker.tenant in self._waiting:
            self._waiting[worker.tenant].pop(worker, None)
            if not self._waiting[worker.tenant]:
                del self._waiting[worker.tenant]

    def take(self) -> GrammarWorker | None:
        if not (self._waiting and self.has_room):
            return None
        num_running = Counter(worker.tenant for worker in self.running)
        tenant = min(self._waiting, key=num_running.__getitem__)
        waiting = self._waiting.pop(tenant)
        # The newest and the oldest go by turns, so that nobody waits for all of an earlier burst, and nobody starves.
        self._num_started += 1
        worker = next(iter(waiting) if self._num_started % 2 else reversed(waiting))
        del waiting[worker]
        if waiting:
            self._waiting[tenant] = waiting
        self.running.add(worker)
        return worker


class CompileQueue:
    def __init__(self) -> None:
        self._lanes = [_Lane(size) for size in _LANE_SIZES]
        self._waiting: set[GrammarWorker] = set()

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def add(self, worker: GrammarWorker) -> None:
        self._lanes[worker.num_turns].add(worker)
        self._waiting.add(worker)

    def take(self) -> GrammarWorker | None:
        """Returns a worker that may start compiling, if there is one. It holds its slot until it is discarded."""
        if not self._waiting:
            return None
        for lane in self._lanes:
            worker = lane.take()
            if worker is not None:
                self._waiting.remove(worker)
                return worker
        return None

    def demote(self, worker: GrammarWorker, num_turns: int) -> bool:
        """Notes that a running compile has outlasted so many turns, and returns whether it may go on."""
        if num_turns <= worker.num_turns:
            return True
        self.discard(worker)
        worker.num_turns = num_turns
        if not self._lanes[num_turns].has_room:
            return False
        self._lanes[num_turns].running.add(worker)
        return True

    def discard(self, worker: GrammarWorker) -> None:
        self._lanes[worker.num_turns].discard(worker)
        self._waiting.discard(worker)

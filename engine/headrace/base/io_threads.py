"""Threads that talk to a store, and what they do when it fails."""

import logging
import queue
import threading
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)

_REST_SECONDS = 5.0

Task = Callable[[], None]


class IoThreads:
    """Daemons, unlike those of a ThreadPoolExecutor: a disk that hangs must not keep the process from exiting."""

    def __init__(self, count: int, name: str) -> None:
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._count = count
        for _ in range(count):
            threading.Thread(target=self._work, name=name, daemon=True).start()

    def _work(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # and with it, its pages

    def submit(self, task: Task) -> None:
        self._tasks.put(task)

    def close(self) -> None:
        for _ in range(self._count):
            self._tasks.put(None)


class Health:
    """Of reading, or of writing. A fault is logged once, however long it lasts."""

    def __init__(self, consequence: str, count_fault: Callable[[], None] = lambda: None) -> None:
        self._consequence, self._count_fault = consequence, count_fault
        self._lock = threading.Lock()
        self._is_failing, self._resting_until = False, 0.0

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._resting_until

    def succeed(self) -> None:
        self._is_failing = False

    def fail(self, cause: str, rest: bool = True) -> None:
        with self._lock:
            if not self._is_failing:
                logger.warning("%s: %s", self._consequence, cause)
            self._is_failing = True
            self._count_fault()
            if rest:
                self._resting_until = time.monotonic() + _REST_SECONDS

"""Threads for blocking I/O, and a record of whether that I/O is failing."""

import logging
import queue
import threading
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)

_BACKOFF_SECONDS = 5.0

Task = Callable[[], None]


class IoThreads:
    """A pool of daemon threads. With a ThreadPoolExecutor, a disk that hangs would keep the process from exiting."""

    def __init__(self, count: int, name: str) -> None:
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._count = count
        for _ in range(count):
            threading.Thread(target=self._work, name=name, daemon=True).start()

    def _work(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # An idle thread must not keep the task's host blocks alive.

    def submit(self, task: Task) -> None:
        self._tasks.put(task)

    def close(self) -> None:
        for _ in range(self._count):
            self._tasks.put(None)


class IoHealth:
    """Tracks the faults of one kind of I/O, such as reading. A fault is logged once, however long it lasts."""

    def __init__(self, consequence: str, count_fault: Callable[[], None] = lambda: None) -> None:
        self._consequence = consequence
        self._count_fault = count_fault
        self._lock = threading.Lock()
        self._is_failing = False
        self._backoff_until = 0.0

    @property
    def is_backing_off(self) -> bool:
        """Whether a fault is so recent that callers should not try again yet."""
        return time.monotonic() < self._backoff_until

    def succeed(self) -> None:
        self._is_failing = False

    def fail(self, cause: str, rest: bool = True) -> None:
        with self._lock:
            if not self._is_failing:
                logger.warning("%s: %s", self._consequence, cause)
            self._is_failing = True
            self._count_fault()
            if rest:
                self._backoff_until = time.monotonic() + _BACKOFF_SECONDS

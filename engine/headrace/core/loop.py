"""Runs an engine in one thread, for callers in others."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from headrace.core.engine import Engine
from headrace.core.protocol import Delta, Job
from headrace.errors import UnavailableError, first_line

logger = logging.getLogger(__name__)


class EngineLoop:
    """Bounds the open requests, and hands jobs and cancellations to the engine between steps."""

    def __init__(self, engine: Engine, max_queue_size: int, deliver: Callable[[list[Delta]], None]) -> None:
        self._engine = engine
        self._max_queue_size = max_queue_size
        self._deliver = deliver
        self._changed = threading.Condition()
        self._arrivals: list[tuple[Job, float]] = []
        self._cancellations: list[int] = []
        self._open: set[int] = set()
        self.closed_because: str | None = None

    @property
    def has_room(self) -> bool:
        limit = self._engine.scheduler.max_batch_size + self._max_queue_size
        return self.closed_because is None and len(self._open) < limit

    def submit(self, jobs: Sequence[Job]) -> dict[int, UnavailableError]:
        """Takes the jobs into the same step, and returns the refusals by id. Never waits for a step."""
        refusals = {}
        with self._changed:
            for job in jobs:
                if self.has_room:
                    self._open.add(job.id)
                    self._arrivals.append((job, time.monotonic()))
                else:
                    refusals[job.id] = UnavailableError(self.closed_because or self._queue_is_full())
            self._changed.notify()
        return refusals

    def _queue_is_full(self) -> str:
        return (
            f"the queue is full: {len(self._open)} requests are open, the limit for max_batch_size "
            f"{self._engine.scheduler.max_batch_size} and max_queue_size {self._max_queue_size}"
        )

    def cancel(self, job_id: int) -> None:
        with self._changed:
            self._cancellations.append(job_id)
            self._changed.notify()

    def close(self) -> None:
        """Aborts what is open, and makes `run` return."""
        with self._changed:
            self.closed_because = self.closed_because or "the engine has been shut down"
            self._cancellations += self._open
            self._changed.notify()

    def run(self) -> bool:
        """Returns False if a step failed. The engine's state is then unknown, and open jobs get no more deltas."""
        try:
            while self._turn():
                pass
        except Exception as error:
            logger.exception("a step failed")
            with self._changed:
                self.closed_because = f"the engine failed: {first_line(error)}"
            return False
        finally:
            self._engine.runner.close()
        return True

    def _turn(self) -> bool:
        engine = self._engine
        with self._changed:
            self._changed.wait_for(lambda: engine.busy or self._arrivals or self._cancellations or self.closed_because)
            arrivals, cancellations, closed = self._arrivals, self._cancellations, self.closed_because
            self._arrivals, self._cancellations = [], []
        for job, arrived_at in arrivals:
            engine.add(job, arrived_at)
        if cancellations:
            self._report([delta for job_id in cancellations for delta in engine.cancel(job_id)])
        if engine.busy:
            self._report(engine.step())
        return closed is None or engine.busy

    def _report(self, deltas: list[Delta]) -> None:
        with self._changed:
            self._open.difference_update(delta.job_id for delta in deltas if delta.summary is not None)
        self._deliver(deltas)

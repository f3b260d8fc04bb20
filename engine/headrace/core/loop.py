"""Runs an engine in one thread, for callers in others."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from headrace.core.engine import Engine
from headrace.core.protocol import Delta, Ending, Job, Summary
from headrace.errors import RequestError, UnavailableError, first_line
from headrace.guides.guides import Guides

logger = logging.getLogger(__name__)

_PREPARING_THREADS = 2  # so that one slow grammar does not hold up all others


@dataclass(frozen=True)
class _Arrival:
    job: Job
    at: float
    guides: list[Guides] | None = None
    ending: Ending | None = None


class EngineLoop:
    """Bounds the open requests, and hands jobs and cancellations to the engine between steps."""

    def __init__(self, engine: Engine, max_queue_size: int, deliver: Callable[[list[Delta]], None]) -> None:
        self._engine = engine
        self._max_queue_size = max_queue_size
        self._deliver = deliver
        self._changed = threading.Condition()
        self._arrivals: list[_Arrival] = []
        self._preparing: set[int] = set()
        self._preparer = ThreadPoolExecutor(_PREPARING_THREADS, "headrace-guides")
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
                    self._arrive(job, time.monotonic())
                else:
                    refusals[job.id] = UnavailableError(self.closed_because or self._queue_is_full())
            self._changed.notify()
        return refusals

    def _arrive(self, job: Job, arrived_at: float) -> None:
        if self._engine.guides.is_slow(job):
            self._preparing.add(job.id)
            self._preparer.submit(self._prepare, job, arrived_at)
        else:
            self._arrivals.append(_Arrival(job, arrived_at))

    def _prepare(self, job: Job, arrived_at: float) -> None:
        if job.id not in self._preparing:
            return
        try:
            arrival = _Arrival(job, arrived_at, self._engine.guides.make(job))
        except BaseException as error:  # a panic in a Rust library is no Exception, and must fail only this request
            ending = Ending("error", error=first_line(error), refused=isinstance(error, RequestError))
            arrival = _Arrival(job, arrived_at, ending=ending)
        with self._changed:
            if job.id in self._preparing:
                self._preparing.remove(job.id)
                self._arrivals.append(arrival)
                self._changed.notify()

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
            self._preparer.shutdown(wait=False, cancel_futures=True)
            self._engine.close()
        return True

    def _turn(self) -> bool:
        engine = self._engine
        with self._changed:
            self._changed.wait_for(lambda: engine.busy or self._arrivals or self._cancellations or self.closed_because)
            arrivals, cancellations, closed = self._arrivals, self._cancellations, self.closed_because
            self._arrivals, self._cancellations = [], []
            unstarted = dict.fromkeys(self._preparing.intersection(cancellations), Ending("abort"))
            self._preparing -= unstarted.keys()
        for arrival in arrivals:
            if arrival.ending is None:
                engine.add(arrival.job, arrival.at, arrival.guides)
            else:
                unstarted[arrival.job.id] = arrival.ending
        ended = [Delta(job_id, 0, [], ending, Summary()) for job_id, ending in unstarted.items()]
        if ended := ended + [delta for job_id in cancellations for delta in engine.cancel(job_id)]:
            self._report(ended)
        if engine.busy:
            self._report(engine.step())
        return closed is None or engine.busy

    def _report(self, deltas: list[Delta]) -> None:
        with self._changed:
            self._open.difference_update(delta.job_id for delta in deltas if delta.summary is not None)
        self._deliver(deltas)

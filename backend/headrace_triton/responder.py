"""The one thread that turns the engine's news into Triton responses."""

import itertools
import logging
import os
import threading
import time
from dataclasses import dataclass

from headrace.core.protocol import Delta, Job
from headrace.errors import HeadraceError, RequestError, UnavailableError
from headrace.frontend import Answer
from headrace.service.client import EngineClient, EngineLost
from headrace.service.messages import Refusal, Report
from headrace_triton.dialects.dialect import Parsed
from headrace_triton.exchange import Exchange
from headrace_triton.metrics import Metrics, Outcome

logger = logging.getLogger(__name__)

# A cancel check or a metric update is a round trip to the server, so both wait for a timer.
_TICK_SECONDS = 0.1
_CANCEL_CHECKS_PER_TICK = 256


@dataclass(slots=True)
class _Open:
    exchange: Exchange
    answer: Answer
    last_token_at: float | None = None
    checked_at: float = 0.0
    cancelled: bool = False


class Responder:
    """Takes all waiting news before it sends. So when it is behind, a request's tokens merge into one response."""

    def __init__(self, client: EngineClient, metrics: Metrics) -> None:
        self._client = client
        self._metrics = metrics
        self._ids = itertools.count()
        self._open: dict[int, _Open] = {}
        self._closing = self._idle = False
        self._thread = threading.Thread(target=self._run, name="headrace-responder", daemon=True)
        self._thread.start()

    def adopt(self, exchange: Exchange, parsed: Parsed) -> Job:
        """From here on, this thread alone answers the exchange. The caller submits the job."""
        answer = self._client.frontend.prepare(next(self._ids), parsed.request, parsed.prompt_name)
        self._open[answer.job.id] = _Open(exchange, answer)
        self._rouse()
        return answer.job

    def refuse(self, exchange: Exchange, error: Exception) -> None:
        self._fail(exchange, error)
        self._rouse()

    def close(self) -> None:
        self._closing = True
        self._client.wake()
        self._thread.join()

    def _rouse(self) -> None:
        if self._idle:
            self._client.wake()

    def _run(self) -> None:
        try:
            self._serve()
            self._fail_all(UnavailableError("the model is being unloaded"))
        except Exception:
            # Without this thread every request would hang. Triton notices a dead process.
            logger.exception("the responder failed")
            os._exit(1)

    def _serve(self) -> None:
        next_tick = 0.0
        while not self._closing:
            self._idle = True  # before looking, so that work which arrives meanwhile wakes the thread
            self._idle = not (self._open or self._metrics.has_news)
            self._handle(None if self._idle else max(next_tick - time.monotonic(), 0))
            if time.monotonic() >= next_tick:
                self._check_cancellations()
                self._metrics.flush()
                next_tick = time.monotonic() + _TICK_SECONDS

    def _handle(self, timeout: float | None) -> None:
        news: dict[int, _Open] = {}
        lost = None
        for event in self._client.receive(timeout):
            match event:
                case Report(deltas, load):
                    self._metrics.note_load(load)
                    news |= {delta.job_id: self._add(delta) for delta in deltas}
                case Refusal(job_id, reason) if job_id in self._open:
                    self._fail(self._open.pop(job_id).exchange, UnavailableError(reason))
                case EngineLost():
                    lost = event
        # First tokens go first.
        for request in sorted(news.values(), key=lambda request: request.answer.has_results):
            self._respond(request)
        if lost is not None:
            self._metrics.note_engine_lost()
            self._fail_all(UnavailableError(lost.reason))

    def _add(self, delta: Delta) -> _Open:
        request, now = self._open[delta.job_id], time.monotonic()
        request.answer.add(delta)
        if delta.token_ids:
            if request.last_token_at is None:
                self._metrics.observe("time_to_first_token_seconds", now - request.exchange.arrived_at)
            else:
                self._metrics.note_token_gap(now - request.last_token_at)
            request.last_token_at = now
        return request

    def _respond(self, request: _Open) -> None:
        answer, exchange = request.answer, request.exchange
        if answer.summary is not None:
            del self._open[answer.job.id]
            if answer.error is not None:
                return self._fail(exchange, HeadraceError(answer.error))
            outcome: Outcome = "cancelled" if request.cancelled else "success"
            self._metrics.note_ended(outcome, time.monotonic() - exchange.arrived_at, answer.summary.queue_seconds)
        if result := answer.take():
            exchange.send(result)

    def _check_cancellations(self) -> None:
        now = time.monotonic()
        candidates = [request for request in list(self._open.values()) if not request.cancelled]
        # Running requests cost the most, so they are checked every tick, and the queued ones in turn.
        running = [request for request in candidates if request.last_token_at is not None]
        queued = [request for request in candidates if request.last_token_at is None]
        for group in (running, queued):
            for request in sorted(group, key=lambda request: request.checked_at)[:_CANCEL_CHECKS_PER_TICK]:
                request.checked_at = now
                if request.exchange.is_cancelled():
                    request.cancelled = True
                    self._client.cancel(request.answer.job.id)

    def _fail_all(self, error: HeadraceError) -> None:
        for job_id in list(self._open):
            self._fail(self._open.pop(job_id).exchange, error)

    def _fail(self, exchange: Exchange, error: Exception) -> None:
        if not isinstance(error, RequestError | UnavailableError):
            logger.error("a request failed: %s", error, exc_info=None if isinstance(error, HeadraceError) else error)
        self._metrics.note_ended("unavailable" if isinstance(error, UnavailableError) else "error")
        exchange.fail(error)

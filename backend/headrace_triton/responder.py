"""The one thread that turns the engine's news into Triton responses."""

import itertools
import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from headrace.answer import Answer
from headrace.core.protocol import Delta
from headrace.errors import HeadraceError, RequestError, UnavailableError, first_line
from headrace.service.client import EngineClient, EngineLost
from headrace.service.messages import ERRORS, Control, LoadReport, Refusal, Reply, Report
from headrace_triton.dialects.dialect import Row, Times
from headrace_triton.draining import Draining
from headrace_triton.exchange import CancelledError, Exchange
from headrace_triton.metrics.families import LABELLED
from headrace_triton.metrics.reporter import Reporter

logger = logging.getLogger(__name__)

# A cancel check or a metric update is a round trip to the server, so both wait for a timer.
_TICK_SECONDS = 0.1
# Up to this many requests are checked every tick. More take turns, so that each is checked within `_MOST_TICKS`.
_FEWEST_CHECKS, _MOST_CHECKS, _MOST_TICKS = 8, 256, 5


def _unnoted(event: str, value: float = 1) -> None:
    pass


@dataclass(slots=True)
class Accepted:
    """One row of a request, while the engine has it."""

    exchange: Exchange
    index: int
    row: Row
    answer: Answer
    times: Times = field(init=False)
    first_sequence_at: float = 0.0
    checked_at: float = 0.0
    cancelled: bool = False

    def __post_init__(self) -> None:
        self.times, self.first_sequence_at = Times(self.exchange.arrived_at), self.exchange.arrived_at


class Responder:
    """Takes all waiting news before it sends. So when it is behind, a request's tokens merge into one response."""

    def __init__(self, client: EngineClient, metrics: Reporter, draining: Draining) -> None:
        self._draining, self._controls = draining, dict[int, Exchange]()
        self._client = client
        self._metrics = metrics
        self.next_id = itertools.count().__next__
        self._open: dict[int, Accepted] = {}
        self._closing = self._idle = False
        self.num_replicas = 0
        """As last reported."""
        self._thread = threading.Thread(target=self._run, name="headrace-responder", daemon=True)
        self._thread.start()

    def submit(self, rows: list[Accepted]) -> None:
        """From here on, this thread alone answers their exchange."""
        self._open |= {row.answer.job.id: row for row in rows}
        self._client.submit([row.answer.job for row in rows])
        self._rouse()

    @property
    def num_open(self) -> int:
        return len(self._open)

    def control(self, exchange: Exchange, message: Control) -> None:
        self._controls[message.id] = exchange
        self._client.control(message)
        self._rouse()

    def refuse(self, exchange: Exchange, index: int, error: Exception) -> None:
        self._fail(exchange, index, error)
        self._rouse()

    def cancel(self, request_id: str) -> None:
        """All rows of the newest open request with this id."""
        rows = [row for row in list(self._open.values()) if row.exchange.id == request_id]
        for row in rows:
            if row.exchange is rows[-1].exchange:
                self._cancel(row)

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
            self._idle = not (self._open or self._controls or self._metrics.has_news)
            self._handle(None if self._idle else max(next_tick - time.monotonic(), 0))
            if time.monotonic() >= next_tick:
                self._check_cancellations()
                if (self._open or self._controls) and self._draining.is_over(time.monotonic()):
                    self._give_up()
                self._metrics.flush()
                next_tick = time.monotonic() + _TICK_SECONDS

    def _give_up(self) -> None:
        for job_id in list(self._open):
            self._client.cancel(job_id)
        seconds = self._draining.seconds
        self._fail_all(
            UnavailableError(f"the model is stopping, and the request outlasted {seconds:g} s (drain_timeout)")
        )

    def _handle(self, timeout: float | None) -> None:
        news: dict[int, Accepted] = {}
        bare, lost = defaultdict[int, list[int]](list), None
        for event in self._client.receive(timeout):
            match event:
                case Report(deltas, tokens):
                    for job_id, token_id in tokens.items():
                        bare[job_id].append(token_id)
                    for delta in (delta for delta in deltas if delta.job_id in self._open):
                        if delta.job_id in bare:
                            self._add(Delta(delta.job_id, 0, bare.pop(delta.job_id)))
                        news[delta.job_id] = self._add(delta)
                case LoadReport(load, growth):
                    self._metrics.note_load(load, growth)
                    self.num_replicas = len(load.replicas)
                case Refusal(job_id, reason) if job_id in self._open:
                    refused = self._open.pop(job_id)
                    self._fail(refused.exchange, refused.index, UnavailableError(reason), refused)
                case Reply(control_id, text, error) if control_id in self._controls:
                    if error is None:
                        self._controls.pop(control_id).send(0, [{"response": [text]}], ends_row=True)
                    else:
                        self._controls.pop(control_id).fail(0, ERRORS[error](text))
                case EngineLost():
                    lost = event
        news |= {
            job_id: self._add(Delta(job_id, 0, token_ids)) for job_id, token_ids in bare.items() if job_id in self._open
        }
        # First tokens go first. A fixed order of the rest keeps each stream's gaps even.
        for row in sorted(news.values(), key=lambda row: (row.answer.has_results, row.answer.job.id)):
            self._respond(row)
        if lost is not None:
            self._metrics.note_engine_lost()
            self._fail_all(UnavailableError(lost.reason))

    def _note_for(self, row: Accepted | None) -> Callable[..., None]:
        return _unnoted if row and row.row.request.sampling_config.no_metrics else self._metrics.note

    def _add(self, delta: Delta) -> Accepted:
        row, now = self._open[delta.job_id], time.monotonic()
        answer, times, note = row.answer, row.times, self._note_for(row)
        answer.add(delta)
        if delta.verified is not None:
            note("drafted", delta.verified[0])
            note("accepted", delta.verified[1])
        if delta.token_ids:
            note("tokens", len(delta.token_ids) if delta.beam is None or delta.ending else 0)
            if times.last_token is None:
                times.first_token, times.queue_seconds = now, answer.facts.queue_seconds or 0.0
                note("first token", now - times.arrived)
                note("queue time", times.queue_seconds)
                note("prompt length", answer.facts.num_input_tokens or answer.job.num_input_tokens)
            elif delta.index == 0:
                note("token gap", (now - row.first_sequence_at) / (1 if delta.beam else len(delta.token_ids)))
            times.last_token = now
            row.first_sequence_at = now if delta.index == 0 else row.first_sequence_at
        return row

    def _respond(self, row: Accepted) -> None:
        answer, exchange, note = row.answer, row.exchange, self._note_for(row)
        if answer.summary is not None:
            del self._open[answer.job.id]
            if answer.error is not None:
                return self._fail(exchange, row.index, answer.error, row)
            note("timeout" if answer.timed_out else "cancelled" if row.cancelled or answer.was_cut else "success")
            for name, value in (row.row.request.sampling_config.labels or {}).items():
                counts = 1, answer.facts.num_input_tokens or 0, answer.num_output_tokens
                for what, count in zip(LABELLED, counts, strict=True):
                    note(f"{what} {name}={value}", count)
            note("answer length", answer.num_output_tokens)
            note("sequences", answer.job.num_sequences)
            if answer.timed_out and not row.row.reports_timeout:
                return exchange.fail(row.index, CancelledError(f"the request timed out after {answer.job.timeout:g} s"))
            if answer.was_cut and not row.row.reports_timeout:
                return exchange.fail(row.index, CancelledError("the server's operator aborted the request"))
            if not (row.cancelled or answer.timed_out or answer.was_cut):
                note("duration", time.monotonic() - exchange.arrived_at)
        if result := answer.take():
            if row.row.cancel_is_error and any(one.finish_reason == "abort" for one in result.completions):
                return exchange.fail(row.index, CancelledError("the request was cancelled"))
            try:
                exchange.send(row.index, row.row.render(result, row.times), result.is_final)
            except Exception as error:  # one request's outputs must not end this thread
                logger.error("cannot send a response: %s", first_line(error))
                exchange.abandon(error)

    def _check_cancellations(self) -> None:
        now = time.monotonic()
        candidates = [row for row in list(self._open.values()) if not row.cancelled]
        # Running requests cost the most, so a long queue must not take their turns.
        running = [row for row in candidates if row.times.last_token is not None]
        queued = [row for row in candidates if row.times.last_token is None]
        for group in (running, queued):
            count = min(max(_FEWEST_CHECKS, len(group) // _MOST_TICKS + 1), _MOST_CHECKS)
            for row in sorted(group, key=lambda row: row.checked_at)[:count]:
                row.checked_at = now
                if row.exchange.is_cancelled():
                    self._cancel(row)

    def _cancel(self, row: Accepted) -> None:
        row.cancelled = True
        self._client.cancel(row.answer.job.id)

    def _fail_all(self, error: HeadraceError) -> None:
        for job_id in list(self._open):
            row = self._open.pop(job_id)
            self._fail(row.exchange, row.index, error, row)
        for control_id in list(self._controls):
            self._controls.pop(control_id).fail(0, error)

    def _fail(self, exchange: Exchange, index: int, error: Exception, row: Accepted | None = None) -> None:
        if not isinstance(error, RequestError | UnavailableError):
            logger.error("a request failed: %s", error, exc_info=None if isinstance(error, HeadraceError) else error)
        self._note_for(row)("unavailable" if isinstance(error, UnavailableError) else "error")
        exchange.fail(index, error)

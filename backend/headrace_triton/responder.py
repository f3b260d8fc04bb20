"""The thread that turns the engine's news into Triton responses. It leaves large responses to workers."""

import itertools
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable

from headrace.api.config import ExecutorConfig
from headrace.base.errors import HeadraceError, RequestError, UnavailableError, first_line
from headrace.base.tenants import Tenant
from headrace.integration import (
    ERRORS,
    Control,
    EngineClient,
    EngineLost,
    LoadReport,
    Refusal,
    Reply,
    Report,
    unpack_reports,
)
from headrace.protocol.output import EngineOutput
from headrace_triton.draining import Draining
from headrace_triton.exchange import CancelledError, Exchange
from headrace_triton.metrics.families import label_event
from headrace_triton.metrics.reporter import MetricsReporter
from headrace_triton.open_rows import Accepted, OpenRows
from headrace_triton.workers import FairWorkers

logger = logging.getLogger(__name__)

# A cancel check or a metric update is a round trip to the server, so both wait for a timer.
_TICK_SECONDS = 0.1
# Up to this many requests are checked every tick. More take turns, so that each is checked within `_MOST_TICKS`.
_FEWEST_CHECKS, _MOST_CHECKS, _MOST_TICKS = 8, 256, 5
_NUM_WORKERS = 2
# These two are in the unit of `Answer.pending_cost`.
_INLINE_COST = 4096
_COST_PER_SECOND = 2_000_000


def _unnoted(event: str, value: float = 1) -> None:
    pass


class Responder:
    """Takes all waiting news before it sends. So when it is behind, a request's tokens merge into one response."""

    def __init__(
        self, client: EngineClient, config: ExecutorConfig, metrics: MetricsReporter, draining: Draining
    ) -> None:
        self._client = client
        self._config = config
        self._metrics = metrics
        self._draining = draining
        self.next_id = itertools.count().__next__
        self._rows = OpenRows()
        self._open = self._rows.by_job_id
        self.begin_preparing = self._rows.begin_preparing
        self.end_preparing = self._rows.end_preparing
        self._controls: dict[int, Exchange] = {}
        self._workers = FairWorkers(_NUM_WORKERS, "headrace-responses")
        self._rendered: deque[Accepted] = deque()
        """Streams that workers have handed back."""
        self._closing = False
        self._idle = False
        self._num_replicas = config.num_replicas
        self._thread = threading.Thread(target=self._run, name="headrace-responder", daemon=True)
        self._thread.start()

    def check_room(self, tenant: Tenant) -> None:
        """The engine would refuse a request for a full queue too, but only after the work of tokenising."""
        max_batch_size = self._client.input_processor.model.max_batch_size * self._num_replicas
        self._rows.check_room(tenant, max_batch_size, self._config.max_queue_size * self._num_replicas)

    def submit(self, rows: list[Accepted]) -> None:
        """Takes the rows of one request, and answers them from here on."""
        if not rows:
            return
        self._rows.add(rows)
        try:
            self._client.submit([row.answer.request for row in rows])
        except Exception:
            for row in rows:
                self._rows.remove(row.answer.request.id)
            raise
        exchange = rows[0].exchange
        if exchange.is_stopped or self._rows.has_departed(exchange):
            self._cancel(rows)
        self._rouse()

    def control(self, exchange: Exchange, message: Control) -> None:
        self._controls[message.id] = exchange
        self._client.control(message)
        self._rouse()

    def refuse(self, exchange: Exchange, index: int, error: Exception) -> None:
        self._note_failure(error, None)
        exchange.fail(index, error)
        self._rouse()

    def refuse_whole(self, exchange: Exchange, error: Exception) -> None:
        self._note_failure(error, None)
        exchange.abandon(error)
        self._rouse()

    def is_abandoned(self, exchange: Exchange) -> bool:
        return self._rows.has_departed(exchange) or exchange.is_cancelled()

    def stop(self, tenant: Tenant, request_id: str) -> None:
        """Cancels all rows of the tenant's open request with this id. Raises `RequestError` if there are several."""
        self._cancel(self._rows.stop(tenant, request_id))

    def note_disconnect(self, client: str) -> None:
        self._cancel(self._rows.depart(client))

    def cancel_by_handle(self, handle: str) -> None:
        self._client.cancel_by_handle(handle)

    def close(self) -> None:
        self._closing = True
        self._client.wake()
        self._thread.join()
        self._workers.close()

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
            self._idle = not (self._open or self._controls or self._metrics.needs_flush)
            self._handle(None if self._idle else max(next_tick - time.monotonic(), 0))
            if time.monotonic() >= next_tick:
                self._check_cancellations()
                if (self._open or self._controls) and self._draining.is_over(time.monotonic()):
                    self._give_up()
                self._metrics.flush()
                next_tick = time.monotonic() + _TICK_SECONDS

    def _give_up(self) -> None:
        self._cancel(self._rows.rows())
        seconds = self._draining.seconds
        self._fail_all(
            UnavailableError(f"the model is stopping, and the request outlasted {seconds:g} s (drain_timeout)")
        )

    def _handle(self, timeout: float | None) -> None:
        reports: list[Report] = []
        lost = None
        for event in self._client.receive(timeout):
            match event:
                case Report():
                    reports.append(event)
                case LoadReport(load, growth):
                    self._metrics.record_load(load, growth)
                    self._num_replicas = max(self._config.num_replicas, len(load.replicas))
                case Refusal(request_id, reason) if request_id in self._open:
                    self._fail(self._rows.remove(request_id), UnavailableError(reason))
                case Reply() if event.control_id in self._controls:
                    self._reply(self._controls.pop(event.control_id), event)
                case EngineLost():
                    lost = event
        news = {self._add(output) for output in unpack_reports(reports) if output.request_id in self._open}
        if self._rendered:
            news.update(self._take_back())
        # First tokens go first. A fixed order of the rest keeps each stream's gaps even.
        for row in sorted(news, key=lambda row: (row.answer.has_results, row.answer.request.id)):
            if row.backlog is None:
                self._respond(row)
        if lost is not None:
            self._metrics.record_engine_lost()
            self._fail_all(UnavailableError(lost.reason))

    def _reply(self, exchange: Exchange, reply: Reply) -> None:
        if reply.error is not None:
            exchange.fail(0, ERRORS[reply.error](reply.text))
            return
        try:
            exchange.send(0, [{"response": [reply.text]}], ends_row=True)
        except Exception as error:
            exchange.abandon(error)

    def _note_for(self, row: Accepted | None) -> Callable[..., None]:
        return _unnoted if row and row.row.request.sampling_config.no_metrics else self._metrics.record

    def _add(self, output: EngineOutput) -> Accepted:
        row = self._open[output.request_id]
        if row.backlog is not None:
            row.backlog.append(output)
            return row
        answer, times, note, now = row.answer, row.times, self._note_for(row), time.monotonic()
        answer.add(output)
        if output.verified is not None:
            note("drafted", output.verified[0])
            note("accepted", output.verified[1])
        if output.token_ids:
            note("tokens", len(output.token_ids) if output.beam is None or output.finish else 0)
            if times.last_token is None:
                times.first_token, times.queue_seconds = now, answer.facts.queue_seconds or 0.0
                note("first token", now - times.arrived)
                note("queue time", times.queue_seconds)
                note("prompt length", answer.facts.num_input_tokens or answer.request.num_input_tokens)
            elif output.index == 0:
                note("token gap", (now - row.first_sequence_at) / (1 if output.beam else len(output.token_ids)))
            times.last_token = now
            row.first_sequence_at = now if output.index == 0 else row.first_sequence_at
        return row

    def _respond(self, row: Accepted) -> None:
        answer = row.answer
        exchange = row.exchange
        is_final = answer.summary is not None
        if is_final:
            self._rows.remove(answer.request.id)
            if error := self._conclude(row):
                self._send_error(row, error)
                return
        elif not row.row.request.streaming:
            return
        if answer.pending_cost <= _INLINE_COST and not exchange.has_large_responses:
            self._send(row)
            return
        # From now on, a worker may hold the request's lock, so its other rows must not be sent from this thread.
        exchange.has_large_responses = True
        row.backlog = []
        self._workers.submit(exchange.tenant, answer.pending_cost / _COST_PER_SECOND, lambda: self._send_aside(row))

    def _conclude(self, row: Accepted) -> HeadraceError | None:
        """Counts a row that has ended. Returns the error that it gets in place of a last response, if there is one."""
        answer = row.answer
        note = self._note_for(row)
        if answer.error is not None:
            self._note_failure(answer.error, row)
            return answer.error
        note("timeout" if answer.timed_out else "cancelled" if row.cancelled or answer.was_aborted else "success")
        for name, value in (row.row.request.sampling_config.labels or {}).items():
            counts = 1, answer.facts.num_input_tokens or 0, answer.num_output_tokens
            for what, count in zip(("requests", "prompt_tokens", "generation_tokens"), counts, strict=True):
                note(label_event(what, name, value), count)
        note("answer length", answer.num_output_tokens)
        note("sequences", answer.request.num_sequences)
        if answer.timed_out and not row.row.reports_timeout:
            return CancelledError(f"the request timed out after {answer.request.timeout:g} s")
        if answer.was_cut and not row.row.reports_timeout:
            return CancelledError("the server's operator aborted the request")
        if answer.was_aborted and row.row.cancel_is_error:
            return CancelledError("the request was cancelled")
        if not (row.cancelled or answer.was_aborted):
            note("duration", time.monotonic() - row.exchange.arrived_at)
        return None

    def _send(self, row: Accepted) -> None:
        try:
            if result := row.answer.take():
                row.exchange.send(row.index, row.row.render(result, row.times), result.is_final)
        except Exception as error:  # one request's outputs must not end this thread
            logger.error("cannot send a response: %s", first_line(error))
            row.exchange.abandon(error)

    def _send_aside(self, row: Accepted) -> None:
        """Runs on a worker. A stream then rests for as long as this took, while its next tokens merge."""
        began = time.monotonic()
        self._send(row)
        ended = time.monotonic()
        if row.answer.summary is None:
            row.rests_until = ended + min(ended - began, _TICK_SECONDS)
            self._rendered.append(row)
            if row.backlog:
                self._client.wake()

    def _take_back(self) -> list[Accepted]:
        """Returns the streams that have rested and have news. Each tick and each step of the engine looks for them."""
        now = time.monotonic()
        resumed = []
        for _ in range(len(self._rendered)):
            row = self._rendered.popleft()
            has_ended = bool(row.backlog and row.backlog[-1].summary)
            if row.rests_until > now and not has_ended:
                self._rendered.append(row)
            elif row.answer.request.id in self._open:
                backlog = row.backlog or []
                row.backlog = None
                resumed += [self._add(output) for output in backlog]
        return resumed

    def _check_cancellations(self) -> None:
        now = time.monotonic()
        candidates = [row for row in self._rows.rows() if not row.cancelled]
        # Running requests cost the most, so a long queue must not take their turns.
        running = [row for row in candidates if row.times.last_token is not None]
        queued = [row for row in candidates if row.times.last_token is None]
        for group in (running, queued):
            count = min(max(_FEWEST_CHECKS, len(group) // _MOST_TICKS + 1), _MOST_CHECKS)
            for row in sorted(group, key=lambda row: row.checked_at)[:count]:
                row.checked_at = now
                if row.exchange.is_cancelled():
                    self._cancel([row])

    def _cancel(self, rows: list[Accepted]) -> None:
        for row in rows:
            row.cancelled = True
            self._client.cancel(row.answer.request.id)

    def _fail_all(self, error: HeadraceError) -> None:
        for request_id in list(self._open):
            self._fail(self._rows.remove(request_id), error)
        for control_id in list(self._controls):
            self._controls.pop(control_id).fail(0, error)

    def _fail(self, row: Accepted, error: HeadraceError) -> None:
        self._note_failure(error, row)
        self._send_error(row, error)

    def _send_error(self, row: Accepted, error: HeadraceError) -> None:
        exchange = row.exchange
        if exchange.has_large_responses:
            self._workers.submit(exchange.tenant, 0.0, lambda: exchange.fail(row.index, error))
        else:
            exchange.fail(row.index, error)

    def _note_failure(self, error: Exception, row: Accepted | None) -> None:
        if not isinstance(error, RequestError | UnavailableError):
            logger.error("a request failed: %s", error, exc_info=None if isinstance(error, HeadraceError) else error)
        self._note_for(row)("unavailable" if isinstance(error, UnavailableError) else "error")

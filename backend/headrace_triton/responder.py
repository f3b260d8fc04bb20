"""The thread that turns the engine's outputs into Triton responses. It leaves large responses to worker threads."""

import itertools
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable

from headrace.api.config import ExecutorConfig
from headrace.base.errors import HeadraceError, RequestError, UnavailableError, first_line
from headrace.base.logs import log_request
from headrace.base.tenants import Tenant
from headrace.integration import (
    ERRORS,
    Control,
    EngineClient,
    EngineLost,
    LoadReport,
    Refusal,
    Reply,
    StepOutputs,
    list_window,
    unpack_outputs,
)
from headrace.protocol.load import EngineLoad
from headrace.protocol.output import EngineOutput
from headrace_triton.draining import DrainTimer
from headrace_triton.exchange import CancelledError, Exchange
from headrace_triton.metrics.families import label_event
from headrace_triton.metrics.reporter import MetricsReporter
from headrace_triton.open_rows import OpenRow, OpenRows
from headrace_triton.workers import FairThreadPool

logger = logging.getLogger(__name__)

# A cancel check or a metric update is a round trip to the server, so both wait for a timer.
_TICK_SECONDS = 0.1
# A few requests are checked for a cancel in every tick. More take turns, so that each is checked within a few ticks.
_MIN_CHECKS_PER_TICK = 8
_MAX_CHECKS_PER_TICK = 256
_MAX_TICKS_BETWEEN_CHECKS = 5
_NUM_THREADS = 2
# These two are in the unit of `OutputCollector.pending_cost`.
_MAX_INLINE_COST = 4096
_COST_PER_SECOND = 2_000_000


def _record_nothing(event: str, value: float = 1) -> None:
    """Takes the events of a request with `no_metrics`."""


def _log_refusal(exchange: Exchange, error: Exception) -> None:
    """The engine logs only the requests that it has taken and seen to their end."""
    if exchange.is_logged and not exchange.closed:
        log_request(logger, {"id": exchange.id, "finish_reason": "error", "error": str(error)})


class Responder:
    """Takes all waiting outputs before it sends. So when it is behind, a request's tokens merge into one response.

    Any thread may call its public methods.
    """

    def __init__(
        self, client: EngineClient, config: ExecutorConfig, metrics: MetricsReporter, drain_timer: DrainTimer
    ) -> None:
        self._client = client
        self._config = config
        self._metrics = metrics
        self._drain_timer = drain_timer
        self._ids = itertools.count()
        self._rows = OpenRows()
        self._open = self._rows.by_request_id
        self._controls: dict[int, Callable[[str | HeadraceError], None]] = {}
        self._pool = FairThreadPool(_NUM_THREADS, "headrace-responses")
        self._resting: deque[OpenRow] = deque()
        """The streams whose large response a worker has sent, and that have yet to resume."""
        self.load = EngineLoad()
        """The engine's latest report."""
        self._is_closing = False
        self._is_idle = False
        self._num_replicas = config.num_replicas
        self._thread = threading.Thread(target=self._run, name="headrace-responder", daemon=True)
        self._thread.start()

    def next_id(self) -> int:
        """Returns a fresh id for an engine request or a control message."""
        return next(self._ids)

    def check_room(self, tenant: Tenant) -> None:
        """The engine would refuse a request for a full queue too, but only after the work of tokenizing."""
        max_batch_size = self._client.input_processor.model.max_batch_size * self._num_replicas
        self._rows.check_room(tenant, max_batch_size, self._config.max_queue_size * self._num_replicas)

    def list_window(self, tenant: Tenant) -> int:
        max_batch_size = self._client.input_processor.model.max_batch_size
        return list_window(tenant, max_batch_size, self._config.max_queue_size) * self._num_replicas

    def begin_preparing(self, exchange: Exchange) -> None:
        """Until `end_preparing`, the request counts against its tenant's share of the queue, and can be stopped."""
        self._rows.begin_preparing(exchange)

    def end_preparing(self, exchange: Exchange) -> None:
        self._rows.end_preparing(exchange)

    def submit(self, rows: list[OpenRow]) -> None:
        """Sends the rows of one Triton request to the engine, and answers them from here on."""
        if not rows:
            return
        self._rows.add(rows)
        try:
            self._client.submit([row.collector.request for row in rows])
        except Exception:
            for row in rows:
                self._rows.remove(row.collector.request.id)
            raise
        exchange = rows[0].exchange
        if exchange.is_stopped or self._rows.is_disconnected(exchange):
            self._cancel(rows)
        self._wake_if_idle()

    def control(self, message: Control, on_reply: Callable[[str | HeadraceError], None]) -> None:
        """`on_reply` gets the report as JSON, or the error. It runs on the responder's thread."""
        self._controls[message.id] = on_reply
        self._client.control(message)
        self._wake_if_idle()

    def refuse_row(self, exchange: Exchange, index: int, error: Exception) -> None:
        self._record_failure(error, None)
        _log_refusal(exchange, error)
        exchange.fail(index, error)
        self._wake_if_idle()

    def refuse_request(self, exchange: Exchange, error: Exception) -> None:
        self._record_failure(error, None)
        _log_refusal(exchange, error)
        exchange.fail_all_rows(error)
        self._wake_if_idle()

    def is_abandoned(self, exchange: Exchange) -> bool:
        return self._rows.is_disconnected(exchange) or exchange.is_cancelled()

    def stop(self, tenant: Tenant, triton_id: str) -> None:
        """Cancels all rows of the tenant's open request with this id. Raises `RequestError` if there are several."""
        self._cancel(self._rows.stop(tenant, triton_id))

    def on_disconnect(self, client: str) -> None:
        self._cancel(self._rows.disconnect(client))

    def cancel_by_handle(self, handle: str) -> None:
        self._client.cancel_by_handle(handle)

    def close(self) -> None:
        self._is_closing = True
        self._client.wake()
        self._thread.join()
        self._pool.close()

    def _wake_if_idle(self) -> None:
        if self._is_idle:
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
        while not self._is_closing:
            # The flag is set before looking for work, so that work which arrives meanwhile wakes the thread.
            self._is_idle = True
            self._is_idle = not (self._open or self._controls or self._metrics.needs_flush)
            self._handle_events(None if self._is_idle else max(next_tick - time.monotonic(), 0))
            if time.monotonic() >= next_tick:
                self._check_cancellations()
                if (self._open or self._controls) and self._drain_timer.has_expired(time.monotonic()):
                    self._end_draining()
                self._metrics.flush()
                next_tick = time.monotonic() + _TICK_SECONDS

    def _end_draining(self) -> None:
        self._cancel(self._rows.snapshot())
        seconds = self._drain_timer.timeout
        self._fail_all(
            UnavailableError(f"the model is stopping, and the request outlasted {seconds:g} s (drain_timeout)")
        )

    def _handle_events(self, timeout: float | None) -> None:
        reports: list[StepOutputs] = []
        engine_lost = None
        for event in self._client.receive(timeout):
            match event:
                case StepOutputs():
                    reports.append(event)
                case LoadReport(load, growth):
                    self.load = load
                    self._metrics.record_load(load, growth)
                    self._num_replicas = max(self._config.num_replicas, len(load.replicas))
                case Refusal(request_id, reason) if request_id in self._open:
                    self._fail(self._rows.remove(request_id), UnavailableError(reason))
                case Reply() if event.control_id in self._controls:
                    on_reply = self._controls.pop(event.control_id)
                    on_reply(event.text if event.error is None else ERRORS[event.error](event.text))
                case EngineLost():
                    engine_lost = event
        updated = {self._add_output(output) for output in unpack_outputs(reports) if output.request_id in self._open}
        if self._resting:
            updated.update(self._resume_rested())
        # First tokens go first. A fixed order of the rest keeps each stream's gaps even.
        for row in sorted(updated, key=lambda row: (row.collector.has_results, row.times.arrived, row.index)):
            if row.backlog is None:
                self._respond(row)
        if engine_lost is not None:
            self._metrics.record_engine_lost()
            self._fail_all(UnavailableError(engine_lost.reason))

    def _recorder_for(self, row: OpenRow | None) -> Callable[..., None]:
        return _record_nothing if row and row.parsed.request.sampling_config.no_metrics else self._metrics.record

    def _add_output(self, output: EngineOutput) -> OpenRow:
        """Gives an output to its row's collector, records its metrics, and returns the row."""
        row = self._open[output.request_id]
        if row.backlog is not None:
            row.backlog.append(output)
            return row
        collector = row.collector
        times = row.times
        record = self._recorder_for(row)
        now = time.monotonic()
        collector.add(output)
        if output.draft_counts is not None:
            num_drafted, num_accepted = output.draft_counts
            record("drafted", num_drafted)
            record("accepted", num_accepted)
        if not output.token_ids:
            return row
        # A beam is sent whole each time, so its tokens count only at its finish.
        if output.beam_scores is None or output.finish:
            record("tokens", len(output.token_ids))
        num_new_tokens = 1 if output.beam_scores else len(output.token_ids)
        if times.last_token is None:
            times.first_token = now
            times.queue_seconds = collector.latest_summary.queue_seconds or 0.0
            record("first token", now - times.arrived)
            record("queue time", times.queue_seconds)
            record("prompt length", collector.latest_summary.num_input_tokens or collector.request.num_input_tokens)
            # Drafts that the prefill has accepted arrive together with the first token.
            for _ in range(num_new_tokens - 1):
                record("token gap", 0.0)
        elif output.index == 0:
            gap = (now - row.first_sequence_token_at) / num_new_tokens
            for _ in range(num_new_tokens):
                record("token gap", gap)
        times.last_token = now
        if output.index == 0:
            row.first_sequence_token_at = now
        return row

    def _respond(self, row: OpenRow) -> None:
        collector = row.collector
        exchange = row.exchange
        is_final = collector.summary is not None
        if is_final:
            self._rows.remove(collector.request.id)
            if error := self._finish(row):
                self._send_error(row, error)
                return
            if row.successor is not None and not exchange.closed:
                self.submit([row.successor])
        elif not row.parsed.request.streaming:
            return
        if collector.pending_cost <= _MAX_INLINE_COST and not exchange.has_large_responses:
            self._send(row)
            return
        # From here on a worker may hold the request's lock, so its other rows must not be sent from this thread.
        exchange.has_large_responses = True
        row.backlog = []
        self._pool.submit(exchange.tenant, collector.pending_cost / _COST_PER_SECOND, lambda: self._send_large(row))

    def _finish(self, row: OpenRow) -> HeadraceError | None:
        """Counts a row that has ended. Returns the error that it gets in place of a last response, if there is one."""
        collector = row.collector
        if collector.error is not None:
            self._record_failure(collector.error, row)
            return collector.error
        record = self._recorder_for(row)
        was_cancelled = row.cancelled or collector.was_aborted
        if collector.timed_out:
            record("timeout")
        else:
            record("cancelled" if was_cancelled else "success")
        for label, value in (row.parsed.request.sampling_config.labels or {}).items():
            record(label_event("requests", label, value))
            record(label_event("prompt_tokens", label, value), collector.latest_summary.num_input_tokens or 0)
            record(label_event("generation_tokens", label, value), collector.num_output_tokens)
        record("answer length", collector.num_output_tokens)
        record("sequences", collector.request.num_sequences)
        if collector.timed_out and not row.parsed.reports_timeout:
            return CancelledError(f"the request timed out after {collector.request.timeout:g} s")
        if collector.aborted_by_operator and not row.parsed.reports_timeout:
            return CancelledError("the server's operator aborted the request")
        if collector.was_aborted and row.parsed.cancel_is_error:
            return CancelledError("the request was cancelled")
        if not was_cancelled:
            record("duration", time.monotonic() - row.exchange.arrived_at)
        return None

    def _send(self, row: OpenRow) -> None:
        try:
            if result := row.collector.take():
                row.exchange.send(row.index, row.parsed.render(result, row.times), result.is_final)
        except Exception as error:  # One request's outputs must not end this thread.
            logger.error("cannot send a response: %s", first_line(error))
            row.exchange.fail_all_rows(error)

    def _send_large(self, row: OpenRow) -> None:
        """Runs on a worker. A stream then rests for as long as this took, while its next tokens merge."""
        began = time.monotonic()
        self._send(row)
        ended = time.monotonic()
        if row.collector.summary is None:
            row.rests_until = ended + min(ended - began, _TICK_SECONDS)
            self._resting.append(row)
            if row.backlog:
                self._client.wake()

    def _resume_rested(self) -> list[OpenRow]:
        """Returns the streams that have rested and have new outputs. It runs in each tick and after each step."""
        now = time.monotonic()
        resumed = []
        for _ in range(len(self._resting)):
            row = self._resting.popleft()
            has_ended = bool(row.backlog and row.backlog[-1].summary)
            if row.rests_until > now and not has_ended:
                self._resting.append(row)
            elif row.collector.request.id in self._open:
                backlog = row.backlog or []
                row.backlog = None
                resumed += [self._add_output(output) for output in backlog]
        return resumed

    def _check_cancellations(self) -> None:
        now = time.monotonic()
        candidates = [row for row in self._rows.snapshot() if not row.cancelled]
        # Running requests cost the most, so a long queue must not take their turns.
        running = [row for row in candidates if row.times.last_token is not None]
        queued = [row for row in candidates if row.times.last_token is None]
        for group in (running, queued):
            count = min(max(_MIN_CHECKS_PER_TICK, len(group) // _MAX_TICKS_BETWEEN_CHECKS + 1), _MAX_CHECKS_PER_TICK)
            for row in sorted(group, key=lambda row: row.cancel_checked_at)[:count]:
                row.cancel_checked_at = now
                if row.exchange.is_cancelled():
                    self._cancel([row])

    def _cancel(self, rows: list[OpenRow]) -> None:
        for row in rows:
            row.cancelled = True
            self._client.cancel(row.collector.request.id)

    def _fail_all(self, error: HeadraceError) -> None:
        for request_id in list(self._open):
            self._fail(self._rows.remove(request_id), error)
        for control_id in list(self._controls):
            self._controls.pop(control_id)(error)

    def _fail(self, row: OpenRow, error: HeadraceError) -> None:
        self._record_failure(error, row)
        _log_refusal(row.exchange, error)
        self._send_error(row, error)

    def _send_error(self, row: OpenRow, error: HeadraceError) -> None:
        exchange = row.exchange
        if exchange.has_large_responses:
            self._pool.submit(exchange.tenant, 0.0, lambda: exchange.fail(row.index, error))
        else:
            exchange.fail(row.index, error)

    def _record_failure(self, error: Exception, row: OpenRow | None) -> None:
        if not isinstance(error, RequestError | UnavailableError):
            logger.error("a request failed: %s", error, exc_info=None if isinstance(error, HeadraceError) else error)
        record = self._recorder_for(row)
        record("unavailable" if isinstance(error, UnavailableError) else "error")

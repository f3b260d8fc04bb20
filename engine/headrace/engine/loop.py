"""Runs an engine on one thread, for callers on other threads."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import TypeVar

from headrace.api.layer_configs import ObservabilityConfig, SchedulerConfig, SessionConfig
from headrace.api.result import OPERATOR, TIMEOUT
from headrace.base.errors import UnavailableError, first_line
from headrace.base.tenants import ANONYMOUS, OpenRequests
from headrace.base.timers import Timers
from headrace.engine.calls import Call
from headrace.engine.core import ABORTED, EngineCore
from headrace.engine.intake import PreparedRequest, RequestIntake
from headrace.engine.request_logger import RequestLogger
from headrace.engine.sessions import SessionLimits, Sessions
from headrace.protocol.output import EngineOutput, Finish, RequestSummary
from headrace.protocol.request import EngineRequest

logger = logging.getLogger(__name__)

_STORAGE_POLL_SECONDS = 0.001
_DEADLINE_POLL_SECONDS = 0.05
_TIMED_OUT = Finish("abort", TIMEOUT)
_ABORTED_BY_OPERATOR = Finish("abort", OPERATOR)
_Result = TypeVar("_Result")


class EngineLoop:
    """Passes requests, cancellations and calls to the engine between steps, and enforces queue limits and timeouts.

    One thread calls `run`. Any thread may call `submit`, `cancel`, `call` and `close`.
    """

    def __init__(
        self,
        engine: EngineCore,
        scheduler_config: SchedulerConfig,
        session_config: SessionConfig,
        observability_config: ObservabilityConfig,
        deliver: Callable[[list[EngineOutput]], None],
    ) -> None:
        self.engine = engine
        self.step = engine.step
        """The profiler replaces this function while it runs."""
        vocabulary = engine.processor_factory.vocabulary
        self.request_logger = RequestLogger(observability_config, vocabulary.text if vocabulary else lambda _: "")
        engine.on_failure = self._dump_crash
        self.max_queue_size = scheduler_config.max_queue_size
        self.is_paused = False
        self.min_step_seconds = 0.0
        """The least time from the start of one step to that of the next, as the operation `slow_down` has set it."""
        self.working_since: float | None = None
        """When the loop began work that should soon end, or None while it does none. A watchdog may read this."""
        self.closed_because: str | None = None
        self._deliver = deliver
        self._stepped_at = 0.0
        self._calls_after_running: list[Call] = []
        """The calls that wait for the running requests to finish. Only the loop's thread uses this list."""
        self._is_polling = False
        """Whether the loop's thread waits on the grammar workers' sockets rather than on the condition."""

        # The condition guards all that follows.
        self._changed = threading.Condition()
        session_tokens = session_config.max_session_tokens or 2 * engine.model.max_model_len
        self.sessions = Sessions(
            engine.model, SessionLimits(session_config.max_sessions, session_tokens, session_config.session_timeout)
        )
        self._intake = RequestIntake(engine, self._changed, self._notify)
        self._calls: list[Call] = []
        self._deadlines = Timers[int]()
        self._cancellations: dict[int, Finish] = {}
        self._open: dict[int, EngineRequest] = {}
        self._open_by_tenant = OpenRequests()

    @property
    def has_room(self) -> bool:
        max_batch_size = self.engine.scheduler.max_batch_size
        with self._changed:
            has_room = self._open_by_tenant.has_room(ANONYMOUS, max_batch_size, self.max_queue_size)
        return has_room and self.closed_because is None

    def submit(self, requests: Sequence[EngineRequest]) -> dict[int, UnavailableError]:
        """Takes the requests into the same step, and returns the refusals by id. It never waits for a step."""
        refusals = {}
        with self._changed:
            for request in requests:
                try:
                    self._accept(request, time.monotonic())
                except UnavailableError as error:
                    refusals[request.id] = error
            self._notify()
        return refusals

    def _notify(self) -> None:
        self._changed.notify()
        if self._is_polling:
            self._is_polling = False
            self.engine.grammar_workers.wake()

    def _accept(self, request: EngineRequest, now: float) -> None:
        if self.closed_because is not None:
            raise UnavailableError(self.closed_because)
        self._open_by_tenant.check_room(request.tenant, self.engine.scheduler.max_batch_size, self.max_queue_size)
        if request.session is None:
            self._intake.add(request, now)
        else:
            self.sessions.add(request, request.session, now)
            self._take_from_sessions()
        self._open[request.id] = request
        self._open_by_tenant.add(request.tenant)
        if request.timeout is not None:
            self._deadlines.set(request.id, now + request.timeout)

    def _take_from_sessions(self) -> None:
        for request, arrived_at in self.sessions.ready:
            self._intake.add(request, arrived_at)
        self.sessions.ready.clear()

    @property
    def num_open(self) -> int:
        return len(self._open)

    def call(
        self,
        function: Callable[[], _Result],
        after_running: bool = False,
        timeout: float | None = None,
        is_slow: bool = False,
    ) -> _Result:
        """Runs the function on the loop's thread with no step in flight, and returns its result. See `Call`."""
        with self._changed:
            if self.closed_because:
                raise UnavailableError(self.closed_because)
            call = Call(function, after_running, is_slow)
            self._calls.append(call)
            self._notify()
        # The function may raise a TimeoutError of its own, so the wait is kept apart from the result.
        if not wait([call.result], timeout).done:
            call.result.cancel()
            raise UnavailableError(f"the engine did not answer within {timeout:g} s")
        result: _Result = call.result.result()
        return result

    def abort(self, matches: Callable[[EngineRequest], bool]) -> int:
        """Aborts the open requests that match, and returns their number. Use it only inside `call`."""
        with self._changed:
            request_ids = [request_id for request_id, request in self._open.items() if matches(request)]
            self._cancellations |= dict.fromkeys(request_ids, _ABORTED_BY_OPERATOR)
        self._handle_input()
        return len(request_ids)

    def cancel(self, request_id: int) -> None:
        with self._changed:
            self._cancellations[request_id] = ABORTED
            self._notify()

    def close(self) -> None:
        """Aborts the open requests, and makes `run` return."""
        with self._changed:
            self.closed_because = self.closed_because or "the engine has been shut down"
            self._cancellations |= dict.fromkeys(sorted(self._open), ABORTED)
            self._notify()

    def run(self) -> bool:
        """Runs until the loop is closed.

        Returns False if a step has failed. The engine's state is then unknown, and open requests get no more outputs.
        """
        try:
            while self.turn():
                pass
            self.engine.save_cache()
        except Exception as error:
            logger.exception("a step failed")
            self._dump_crash(error)
            with self._changed:
                self.closed_because = f"the engine failed: {first_line(error)}"
            return False
        finally:
            self._shut_down()
        return True

    def _shut_down(self) -> None:
        for call in self._calls + self._calls_after_running:
            call.refuse(UnavailableError(self.closed_because))
        self.request_logger.close()
        if kv_connector := self.engine.preparer.kv_connector:
            kv_connector.close()
        self._intake.close()
        self.engine.close()

    def _dump_crash(self, error: Exception) -> None:
        with self._changed:
            requests = list(self._open.values())
        self.request_logger.dump_crash(error, requests)

    @property
    def _has_steps(self) -> bool:
        return self.engine.busy and not self.is_paused and self.engine.has_memory

    def turn(self) -> bool:
        """Waits for work, and runs at most one step. Returns False once the loop is closed and nothing is open."""
        self.working_since = None
        self._wait_for_work()
        self.working_since = time.monotonic()
        self._handle_input()
        if self._calls or self._calls_after_running:
            self._run_calls()
        if self._has_steps:
            now = time.monotonic()
            if now >= self._stepped_at + self.min_step_seconds:
                self._stepped_at = now
                self._report(self.step())
        return self.closed_because is None or bool(self._open) or self._has_steps

    def _wait_for_work(self) -> None:
        with self._changed:
            if not (self._has_steps or self._calls_after_running):
                self._changed.wait_for(self._has_input, _DEADLINE_POLL_SECONDS if self._open else None)
            elif self.engine.is_stalled and self.engine.grammar_workers.is_busy and not self.min_step_seconds:
                self._is_polling = not self._has_input()
            elif self.engine.is_stalled or self.min_step_seconds:
                seconds_left = min(self._stepped_at + self.min_step_seconds - time.monotonic(), _DEADLINE_POLL_SECONDS)
                self._changed.wait_for(self._has_input, max(seconds_left, _STORAGE_POLL_SECONDS))
        if self._is_polling:
            self.engine.grammar_workers.wait(
                _DEADLINE_POLL_SECONDS if self.engine.awaits_only_masks else _STORAGE_POLL_SECONDS
            )
            self._is_polling = False

    def _run_calls(self) -> None:
        with self._changed:
            calls = self._calls
            self._calls = []
        self._calls_after_running += [call for call in calls if call.after_running]
        self._run_each([call for call in calls if not call.after_running])
        scheduler = self.engine.scheduler
        if self._calls_after_running and not (self._has_steps and scheduler.has_started_requests):
            calls = self._calls_after_running
            self._calls_after_running = []
            self._run_each(calls)
        scheduler.limits.is_draining = bool(self._calls_after_running)

    def _run_each(self, calls: list[Call]) -> None:
        with self._changed:
            # The calls stay listed until they have run, so that they are refused if the step in flight is fatal.
            self._calls[:0] = calls
        for call in calls:
            self._report(self.engine.settle())
            self.working_since = None if call.is_slow else time.monotonic()
            call.run()
            self.working_since = time.monotonic()
            with self._changed:
                self._calls.remove(call)

    def _handle_input(self) -> None:
        """Passes the prepared requests, the cancellations and the closed sessions on to the engine."""
        engine = self.engine
        with self._changed:
            arrivals, cancellations, outputs = self._take_input()
            closed_sessions = self.sessions.closed
            self.sessions.closed = []
        for session_id in closed_sessions:
            engine.scheduler.kv.tiers.withdraw_session(session_id)
        for arrival in arrivals:
            if arrival.failure is None:
                engine.add(arrival.request, arrival.arrived_at, arrival.processors, arrival.attachments)
            else:
                outputs.append(EngineOutput(arrival.request.id, 0, [], arrival.failure, RequestSummary()))
        for request_id, finish in cancellations.items():
            outputs += engine.cancel(request_id, finish)
        if outputs:
            self._report(outputs)

    def _has_input(self) -> bool:
        sessions = self.sessions
        of_sessions = sessions.ready or sessions.ended or sessions.replaced or sessions.closed
        return bool(self._intake.prepared or self._cancellations or self._calls or self.closed_because or of_sessions)

    def _take_input(self) -> tuple[list[PreparedRequest], dict[int, Finish], list[EngineOutput]]:
        """Returns the requests to add to the engine, those to cancel, and the outputs of those that ended before it."""
        sessions = self.sessions
        cancellations = dict.fromkeys(self._deadlines.take_due(time.monotonic()), _TIMED_OUT)
        cancellations |= self._cancellations | dict.fromkeys(sessions.replaced, ABORTED)
        self._cancellations = {}
        sessions.replaced = []
        # The latest goes first, so that a turn is aborted rather than failed by the one that it waits for.
        for request_id in reversed(list(cancellations)):
            sessions.cancel(request_id, cancellations[request_id])
        self._take_from_sessions()
        outputs = sessions.ended
        sessions.ended = []
        for request_id in self._intake.cancel(cancellations):
            outputs.append(EngineOutput(request_id, 0, [], cancellations[request_id], RequestSummary()))
        arrivals = self._intake.prepared
        self._intake.prepared = []
        return arrivals, cancellations, outputs

    def _report(self, outputs: list[EngineOutput]) -> None:
        with self._changed:
            outputs = self._intake.follow_transcriptions(outputs)
            self.sessions.observe(outputs)
            ended = [(self._open.pop(output.request_id), output) for output in outputs if output.summary is not None]
            for request, _ in ended:
                self._deadlines.cancel(request.id)
                self._open_by_tenant.remove(request.tenant)
        if self.request_logger.is_enabled:
            self.request_logger.add_outputs(outputs)
            for request, last_output in ended:
                self.request_logger.log_finished(request, last_output)
        self._deliver(outputs)

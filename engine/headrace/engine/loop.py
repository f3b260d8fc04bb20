"""Runs an engine in one thread, for callers in others."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TypeVar

from headrace.api.layer_configs import (
    ObservabilityConfig,
    SchedulerConfig,
    SessionConfig,
)
from headrace.api.result import OPERATOR, TIMEOUT
from headrace.base.errors import RequestError, UnavailableError, first_line
from headrace.base.tenants import ANONYMOUS, OpenRequests
from headrace.base.timers import Timers
from headrace.decoding.logits_processors.chain import ProcessorChain
from headrace.engine.calls import Call
from headrace.engine.core import ABORTED, EngineCore
from headrace.engine.preparation import Preparation
from headrace.engine.request_logger import RequestLogger
from headrace.engine.sessions import SessionLimits, Sessions
from headrace.protocol.output import EngineOutput, Finish, RequestSummary
from headrace.protocol.request import EngineRequest
from headrace.scheduling.state import NO_ATTACHMENTS, RequestAttachments

logger = logging.getLogger(__name__)

# Guides have lanes by their size, so that large word lists hold up no small ones. A tower takes all the cores.
_PREPARING_THREADS = {
    "small-guides": 1,
    "medium-guides": 1,
    "large-guides": 1,
    "tensors": 2,
    "tower": 1,
    "transfers": 4,
}
_STORAGE_POLL_SECONDS = 0.001
_DEADLINE_POLL_SECONDS = 0.05
_TIMED_OUT, _CUT = Finish("abort", TIMEOUT), Finish("abort", OPERATOR)
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class _Arrival:
    job: EngineRequest
    at: float
    guides: ProcessorChain | None = None
    ending: Finish | None = None
    attached: RequestAttachments = NO_ATTACHMENTS


class EngineLoop:
    """Bounds the open requests in number and time, and hands jobs and cancellations to the engine between steps."""

    def __init__(
        self,
        engine: EngineCore,
        scheduler_config: SchedulerConfig,
        session_config: SessionConfig,
        observability_config: ObservabilityConfig,
        deliver: Callable[[list[EngineOutput]], None],
    ) -> None:
        self.engine, self.step = engine, engine.step
        self.request_logger = RequestLogger(
            observability_config,
            engine.processor_factory.vocabulary.text if engine.processor_factory.vocabulary else lambda _: "",
        )
        engine.on_failure = self._dump_crash
        self.is_paused, self.delay, self._stepped_at = False, 0.0, 0.0
        self.working_since: float | None = None
        """While it does something that should soon end. A watchdog may read this."""
        self._calls: list[Call] = []
        self._after_running: list[Call] = []
        self.max_queue_size = scheduler_config.max_queue_size
        session_tokens = session_config.max_session_tokens or 2 * engine.model.max_model_len
        self.sessions = Sessions(
            engine.model, SessionLimits(session_config.max_sessions, session_tokens, session_config.session_timeout)
        )
        self._deadlines = Timers[int]()
        self._deliver = deliver
        self._changed = threading.Condition()
        self._is_polling = False
        """The loop's thread waits on the grammar workers' sockets rather than on the condition."""
        self._arrivals: list[_Arrival] = []
        self._preparing: set[int] = set()
        self._lanes = {lane: ThreadPoolExecutor(size, f"headrace-{lane}") for lane, size in _PREPARING_THREADS.items()}
        self._cancellations: dict[int, Finish] = {}
        self._open: dict[int, EngineRequest] = {}
        self._open_by_tenant = OpenRequests()
        self.closed_because: str | None = None

    @property
    def has_room(self) -> bool:
        max_batch_size = self.engine.scheduler.max_batch_size
        with self._changed:
            has_room = self._open_by_tenant.has_room(ANONYMOUS, max_batch_size, self.max_queue_size)
        return has_room and self.closed_because is None

    def submit(self, requests: Sequence[EngineRequest]) -> dict[int, UnavailableError]:
        """Takes the jobs into the same step, and returns the refusals by id. Never waits for a step."""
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
            self._arrive(request, now)
        else:
            self.sessions.add(request, request.session, now)
            self._take_from_sessions()
        self._open[request.id] = request
        self._open_by_tenant.add(request.tenant)
        if request.timeout is not None:
            self._deadlines.set(request.id, now + request.timeout)

    def _take_from_sessions(self) -> None:
        for request, arrived_at in self.sessions.ready:
            self._arrive(request, arrived_at)
        self.sessions.ready.clear()

    def _arrive(self, request: EngineRequest, arrived_at: float) -> None:
        preparation = self.engine.preparer.begin(request)
        if lane := preparation.lane or self.engine.processor_factory.lane(request):
            self._preparing.add(request.id)
            self._lanes[lane].submit(self._prepare_aside, request, arrived_at, preparation)
        else:
            self._arrivals.append(self._prepare(request, arrived_at, preparation))

    def _prepare(self, request: EngineRequest, arrived_at: float, preparation: Preparation) -> _Arrival:
        try:
            request, attached = preparation.finish()
            return _Arrival(request, arrived_at, self.engine.processor_factory.make(request), attached=attached)
        except BaseException as error:  # a panic in a Rust library is no Exception, and must fail only this request
            finish = Finish("error", error=first_line(error), refused=isinstance(error, RequestError))
            return _Arrival(request, arrived_at, ending=finish)

    def _prepare_aside(self, request: EngineRequest, arrived_at: float, preparation: Preparation) -> None:
        if request.id not in self._preparing:
            return
        arrival = self._prepare(request, arrived_at, preparation)
        with self._changed:
            if request.id in self._preparing:
                self._preparing.remove(request.id)
                self._arrivals.append(arrival)
                self._notify()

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
        """Runs it on the loop's thread with no step in flight, and waits for it."""
        with self._changed:
            if self.closed_because:
                raise UnavailableError(self.closed_because)
            self._calls.append(call := Call(function, after_running, is_slow))
            self._notify()
        # The function may raise a TimeoutError of its own, so the wait is kept apart from the result.
        if not wait([call.result], timeout).done:
            call.result.cancel()
            raise UnavailableError(f"the engine did not answer within {timeout:g} s")
        result: _Result = call.result.result()
        return result

    def abort(self, is_meant: Callable[[EngineRequest], bool]) -> int:
        """Inside `call`. Says how many open jobs it ended."""
        with self._changed:
            meant = [request_id for request_id, request in self._open.items() if is_meant(request)]
            self._cancellations |= dict.fromkeys(meant, _CUT)
        self._handle_news()
        return len(meant)

    def cancel(self, request_id: int) -> None:
        with self._changed:
            self._cancellations[request_id] = ABORTED
            self._notify()

    def close(self) -> None:
        """Aborts what is open, and makes `run` return."""
        with self._changed:
            self.closed_because = self.closed_because or "the engine has been shut down"
            self._cancellations |= dict.fromkeys(sorted(self._open), ABORTED)
            self._notify()

    def run(self) -> bool:
        """Returns False if a step failed. The engine's state is then unknown, and open jobs get no more deltas."""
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
            for call in self._calls + self._after_running:
                call.refuse(UnavailableError(self.closed_because))
            self.request_logger.close()
            if kv_connector := self.engine.preparer.kv_connector:
                kv_connector.close()
            for name, lane in self._lanes.items():
                # Torch must not run while Python exits.
                lane.shutdown(wait=not name.endswith("guides"), cancel_futures=True)
            self.engine.close()
        return True

    def _dump_crash(self, error: Exception) -> None:
        with self._changed:
            requests = list(self._open.values())
        self.request_logger.dump_crash(error, requests)

    @property
    def _has_steps(self) -> bool:
        return self.engine.busy and not self.is_paused and self.engine.has_memory

    def turn(self) -> bool:
        """Waits for work, and does one step of it. False once the loop is closed and nothing is open."""
        self.working_since = None
        with self._changed:
            if not (self._has_steps or self._after_running):
                self._changed.wait_for(self._has_news, _DEADLINE_POLL_SECONDS if self._open else None)
            elif self.engine.is_stalled and self.engine.grammar_workers.is_busy and not self.delay:
                self._is_polling = not self._has_news()
            elif self.engine.is_stalled or self.delay:
                rest = min(self._stepped_at + self.delay - time.monotonic(), _DEADLINE_POLL_SECONDS)
                self._changed.wait_for(self._has_news, max(rest, _STORAGE_POLL_SECONDS))
        if self._is_polling:
            self.engine.grammar_workers.wait(
                _DEADLINE_POLL_SECONDS if self.engine.awaits_only_masks else _STORAGE_POLL_SECONDS
            )
            self._is_polling = False
        self.working_since = time.monotonic()
        self._handle_news()
        if self._calls or self._after_running:
            self._run_calls()
        if self._has_steps and (now := time.monotonic()) >= self._stepped_at + self.delay:
            self._stepped_at = now
            self._report(self.step())
        return self.closed_because is None or bool(self._open) or self._has_steps

    def _run_calls(self) -> None:
        with self._changed:
            calls, self._calls = self._calls, []
        self._after_running += [call for call in calls if call.after_running]
        self._run([call for call in calls if not call.after_running])
        scheduler = self.engine.scheduler
        if self._after_running and not (self._has_steps and scheduler.has_started_requests):
            calls, self._after_running = self._after_running, []
            self._run(calls)
        scheduler.limits.is_draining = bool(self._after_running)

    def _run(self, calls: list[Call]) -> None:
        with self._changed:
            self._calls[:0] = calls  # so that they are refused if the step in flight takes the engine down
        for call in calls:
            self._report(self.engine.settle())
            self.working_since = None if call.is_slow else time.monotonic()
            call.run()
            self.working_since = time.monotonic()
            with self._changed:
                self._calls.remove(call)

    def _handle_news(self) -> None:
        engine = self.engine
        with self._changed:
            arrivals, endings, ended = self._take_news()
            closed_sessions, self.sessions.closed = self.sessions.closed, []
        for session_id in closed_sessions:
            engine.scheduler.kv.tiers.withdraw(session_id)
        for arrival in arrivals:
            if arrival.ending is None:
                engine.add(arrival.job, arrival.at, arrival.guides, arrival.attached)
            else:
                ended.append(EngineOutput(arrival.job.id, 0, [], arrival.ending, RequestSummary()))
        if ended := ended + [
            output for request_id, finish in endings.items() for output in engine.cancel(request_id, finish)
        ]:
            self._report(ended)

    def _has_news(self) -> bool:
        of_sessions = self.sessions.ready or self.sessions.ended or self.sessions.replaced or self.sessions.closed
        return bool(self._arrivals or self._cancellations or self._calls or self.closed_because or of_sessions)

    def _take_news(self) -> tuple[list[_Arrival], dict[int, Finish], list[EngineOutput]]:
        """The jobs to add, those to end in the engine, and the last deltas of those that never reached it."""
        sessions = self.sessions
        endings = dict.fromkeys(self._deadlines.take_due(time.monotonic()), _TIMED_OUT)
        endings |= self._cancellations | dict.fromkeys(sessions.replaced, ABORTED)
        self._cancellations, sessions.replaced = {}, []
        # The latest first, so that a turn is aborted rather than failed by the one that it waits for.
        for request_id in reversed(list(endings)):
            sessions.cancel(request_id, endings[request_id])
        self._take_from_sessions()
        unstarted = self._preparing.intersection(endings)
        self._preparing -= unstarted
        ended = sessions.ended + [
            EngineOutput(request_id, 0, [], endings[request_id], RequestSummary()) for request_id in unstarted
        ]
        arrivals, self._arrivals, sessions.ended = self._arrivals, [], []
        return arrivals, endings, ended

    def _report(self, outputs: list[EngineOutput]) -> None:
        with self._changed:
            self.sessions.observe(outputs)
            ended = [(self._open.pop(output.request_id), output) for output in outputs if output.summary is not None]
            for request, _ in ended:
                self._deadlines.cancel(request.id)
                self._open_by_tenant.remove(request.tenant)
        if self.request_logger.follows_tokens:
            self.request_logger.follow(outputs)
            for request, last in ended:
                self.request_logger.close_entry(request, last)
        self._deliver(outputs)

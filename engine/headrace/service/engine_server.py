"""Serves the frontends that attach to a socket, from an engine or from a router of replicas."""

import dataclasses
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import zmq

from headrace.api.control_methods import Report
from headrace.api.operations import Operation
from headrace.base.errors import UnavailableError
from headrace.ipc.channel import Channel
from headrace.ipc.codec import encode
from headrace.protocol.load import EngineLoad
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.output import EngineOutput
from headrace.protocol.request import EngineRequest
from headrace.service import messages
from headrace.service.control_dispatcher import ControlDispatcher

_LOAD_SECONDS = 0.1
_STEADY_LOAD_SECONDS = 1.0  # The load is reported only this often while the numbers of requests stay the same.
_HEARTBEAT_SECONDS = 0.5

Deliver = Callable[[list[EngineOutput]], None]


class Service(Protocol):
    """An engine or a router, which any thread may call.

    Each request that it does not refuse ends with an output that has a summary.
    """

    model: ModelInfo

    @property
    def working_since(self) -> float | None:
        """When it began work that should soon end, or None while it does none."""

    def submit(self, requests: Sequence[EngineRequest]) -> Mapping[int, UnavailableError]: ...

    def cancel(self, request_id: int) -> None: ...

    def load(self) -> EngineLoad: ...

    def perform(self, operation: Operation) -> Report: ...

    def run(self) -> object: ...

    def close(self) -> None:
        """Makes `run` return."""


class EngineServer:
    """The service runs on one thread. Another listens, so that a full queue is answered during a long step."""

    def __init__(self, start: Callable[[Deliver], Service], takes_operations: bool, secret: str | None = None) -> None:
        self._lock = threading.RLock()
        self._ids = itertools.count()
        # Frontends number their requests independently, so each request gets another id for the service.
        self._frontends: dict[bytes, dict[int, int]] = {}
        """For each frontend, the service's ids of its open requests, by its own ids."""
        self._origins: dict[int, tuple[bytes, int]] = {}
        """By the service's id of a request, its frontend and its id there."""
        self._by_handle: dict[str, int] = {}
        self._handles: dict[int, str] = {}
        self._ranks: dict[bytes, int] = {}
        """The `Hello.rank` of each frontend that wants load reports."""
        self._counted_load = EngineLoad()
        """The load up to which the growth of the counters has been reported."""
        self._reported_load = EngineLoad()
        self._reported_to: list[bytes] = []
        self._reported_at = 0.0
        self.channel = Channel(zmq.ROUTER, copies=False, secret=secret)
        self.service = start(self._deliver)
        self._dispatcher = ControlDispatcher(self.service.perform if takes_operations else None, self._reply)

    def listen(self, send_heartbeat: Callable[[], object]) -> None:
        """Handles messages forever. It calls `send_heartbeat` regularly, as long as the service makes progress."""
        load_due = 0.0
        heartbeat_due = 0.0
        while True:
            for frontend, payload in self.channel.receive(max(load_due - time.monotonic(), 0)):
                with self._lock:
                    self._handle(frontend.bytes, messages.decode_to_engine(payload.buffer))
            if time.monotonic() >= load_due:
                load = self.service.load()
                with self._lock:
                    self._report_load(load)
                load_due = time.monotonic() + _LOAD_SECONDS
            now = time.monotonic()
            if now >= heartbeat_due:
                working_since = self.service.working_since
                if working_since is None or now - working_since < _HEARTBEAT_SECONDS:
                    send_heartbeat()
                self._ping_frontends(now)
                heartbeat_due = now + _HEARTBEAT_SECONDS

    def _ping_frontends(self, now: float) -> None:
        """A frontend whose requests only wait or are paused is sent nothing else, so its death would go unseen."""
        if self._reported_load.requests_waiting or self._reported_at < now - 2 * _STEADY_LOAD_SECONDS:
            with self._lock:
                with_requests = [frontend for frontend, requests in self._frontends.items() if requests]
                for frontend in with_requests:
                    self._send(frontend, messages.Ping())

    def broadcast_heartbeat(self) -> None:
        """A replica's heartbeat goes to its frontend, which is the router that watches it."""
        with self._lock:
            for frontend in list(self._frontends):
                self._send(frontend, messages.Heartbeat())

    def _reply(self, frontend: bytes, reply: messages.Reply) -> None:
        with self._lock:
            self._send(frontend, reply)

    def _handle(self, frontend: bytes, message: messages.ToEngine) -> None:
        match message:
            case messages.Hello(rank):
                self._frontends[frontend] = {}
                if rank is not None:
                    self._ranks[frontend] = rank
                self._send(frontend, messages.Welcome(self.service.model))
            case messages.Submit(requests) if frontend in self._frontends:
                self._submit(frontend, requests)
            case messages.Cancel(request_id) if request_id in self._frontends.get(frontend, {}):
                self.service.cancel(self._frontends[frontend][request_id])
            case messages.CancelByHandle(handle) if handle in self._by_handle:
                self.service.cancel(self._by_handle[handle])
            case messages.Control():
                self._dispatcher.dispatch(frontend, message)
            case messages.Goodbye():
                self._drop(frontend)

    def _submit(self, frontend: bytes, requests: list[EngineRequest]) -> None:
        renumbered = [dataclasses.replace(request, id=next(self._ids)) for request in requests]
        refusals = self.service.submit(renumbered)
        service_ids = [request.id for request in renumbered]
        for request, service_id in zip(requests, service_ids, strict=True):
            if service_id not in refusals:
                self._frontends[frontend][request.id] = service_id
                self._origins[service_id] = (frontend, request.id)
                if request.cancel_handle is not None:
                    self._by_handle[request.cancel_handle] = service_id
                    self._handles[service_id] = request.cancel_handle
        # The refusals are sent last, since a send that fails drops the frontend.
        for request, service_id in zip(requests, service_ids, strict=True):
            if service_id in refusals:
                self._send(frontend, messages.Refusal(request.id, str(refusals[service_id])))

    def _deliver(self, outputs: list[EngineOutput]) -> None:
        """Sends each frontend its share of the outputs, under its own request ids."""
        by_frontend: dict[bytes, messages.StepOutputs] = defaultdict(messages.StepOutputs)
        with self._lock:
            for output in outputs:
                service_id = output.request_id
                frontend, output.request_id = self._origins[service_id]
                if output.summary:
                    del self._origins[service_id]
                    if service_id in self._handles:
                        self._by_handle.pop(self._handles.pop(service_id), None)
                if frontend in self._frontends:
                    by_frontend[frontend].add(output)
                    if output.summary:
                        del self._frontends[frontend][output.request_id]
            for frontend, message in by_frontend.items():
                self._send(frontend, message)

    def _report_load(self, load: EngineLoad) -> None:
        """It runs on a timer, since waking every frontend at every step would take cores from the kernels."""
        recipients = sorted(self._ranks, key=lambda frontend: self._ranks[frontend])
        now = time.monotonic()
        is_steady = load.requests_running and _request_counts(load) == _request_counts(self._reported_load)
        can_wait = load == self._reported_load or (is_steady and now < self._reported_at + _STEADY_LOAD_SECONDS)
        if recipients == self._reported_to and can_wait:
            return
        self._reported_load = load
        self._reported_to = recipients
        self._reported_at = now
        growth: EngineLoad | None = load.since(self._counted_load)
        for frontend in recipients:
            if self._send(frontend, messages.LoadReport(load, growth)):
                growth = None
                self._counted_load = load

    def _send(self, frontend: bytes, message: messages.FromEngine) -> bool:
        try:
            self.channel.send(frontend, encode(message))
        except zmq.ZMQError:  # The frontend's process has died.
            self._drop(frontend)
            return False
        return True

    def _drop(self, frontend: bytes) -> None:
        self._ranks.pop(frontend, None)
        for request_id in self._frontends.pop(frontend, {}).values():
            self.service.cancel(request_id)


def _request_counts(load: EngineLoad) -> tuple[int, ...]:
    return load.requests_running, load.requests_waiting, load.context_requests

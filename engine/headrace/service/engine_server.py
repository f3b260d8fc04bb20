"""Serves the front ends that attach to a socket, from an engine or from a router of replicas."""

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

_LOAD_SECONDS, _STEADY_LOAD_SECONDS, _PULSE_SECONDS = 0.1, 1.0, 0.5

Deliver = Callable[[list[EngineOutput]], None]


class Service(Protocol):
    """Any thread may call it. Each job that it does not refuse ends with a delta that has a summary."""

    model: ModelInfo

    @property
    def working_since(self) -> float | None:
        """While it does something that should soon end."""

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
        # Front ends number their jobs independently, so the engine has numbers of its own.
        self._front_ends: dict[bytes, dict[int, int]] = {}
        self._origins: dict[int, tuple[bytes, int]] = {}
        self._by_handle: dict[str, int] = {}
        self._handles: dict[int, str] = {}
        self._ranks: dict[bytes, int] = {}
        self._counted = EngineLoad()
        self._announced: tuple[EngineLoad, list[bytes]] = EngineLoad(), []
        self._announced_at = 0.0
        self.channel = Channel(zmq.ROUTER, copies=False, secret=secret)
        self.service = start(self._deliver)
        self._desk = ControlDispatcher(self.service.perform if takes_operations else None, self._reply)

    def listen(self, beat: Callable[[], object]) -> None:
        due, pulse_due = 0.0, 0.0
        while True:
            for front_end, payload in self.channel.receive(max(due - time.monotonic(), 0)):
                with self._lock:
                    self._handle(front_end.bytes, messages.decode_to_engine(payload.buffer))
            if time.monotonic() >= due:
                load = self.service.load()
                with self._lock:
                    self._announce(load)
                due = time.monotonic() + _LOAD_SECONDS
            if (now := time.monotonic()) >= pulse_due:
                self._pulse(now, beat)
                pulse_due = now + _PULSE_SECONDS

    def _pulse(self, now: float, beat: Callable[[], object]) -> None:
        if (since := self.service.working_since) is None or now - since < _PULSE_SECONDS:
            beat()
        # A front end whose jobs only wait or are paused is sent nothing else, so its death would go unseen.
        if self._announced[0].requests_waiting or self._announced_at < now - 2 * _STEADY_LOAD_SECONDS:
            with self._lock:
                for front_end in [one for one, requests in self._front_ends.items() if requests]:
                    self._send(front_end, messages.Ping())

    def beat(self) -> None:
        """For a replica, whose router watches it."""
        with self._lock:
            for front_end in list(self._front_ends):
                self._send(front_end, messages.Beat())

    def _reply(self, front_end: bytes, reply: messages.Reply) -> None:
        with self._lock:
            self._send(front_end, reply)

    def _handle(self, front_end: bytes, message: messages.ToEngine) -> None:
        match message:
            case messages.Hello(rank):
                self._front_ends[front_end] = {}
                if rank is not None:
                    self._ranks[front_end] = rank
                self._send(front_end, messages.Welcome(self.service.model))
            case messages.Submit(requests) if front_end in self._front_ends:
                self._submit(front_end, requests)
            case messages.Cancel(request_id) if request_id in self._front_ends.get(front_end, {}):
                self.service.cancel(self._front_ends[front_end][request_id])
            case messages.CancelByHandle(handle) if handle in self._by_handle:
                self.service.cancel(self._by_handle[handle])
            case messages.Control():
                self._desk.take(front_end, message)
            case messages.Goodbye():
                self._drop(front_end)

    def _submit(self, front_end: bytes, requests: list[EngineRequest]) -> None:
        renumbered = [dataclasses.replace(request, id=next(self._ids)) for request in requests]
        refusals = self.service.submit(renumbered)
        for request, own in zip(requests, renumbered, strict=True):
            if own.id not in refusals:
                self._front_ends[front_end][request.id] = own.id
                self._origins[own.id] = front_end, request.id
                if request.cancel_handle is not None:
                    self._by_handle[request.cancel_handle] = own.id
                    self._handles[own.id] = request.cancel_handle
        for request, own in zip(requests, renumbered, strict=True):
            if own.id in refusals:
                self._send(front_end, messages.Refusal(request.id, str(refusals[own.id])))

    def _deliver(self, outputs: list[EngineOutput]) -> None:
        news: dict[bytes, messages.Report] = defaultdict(messages.Report)
        with self._lock:
            for output in outputs:
                origin = self._origins.pop(output.request_id) if output.summary else self._origins[output.request_id]
                if output.summary and output.request_id in self._handles:
                    self._by_handle.pop(self._handles.pop(output.request_id), None)
                front_end, output.request_id = origin
                if front_end in self._front_ends:
                    news[front_end].add(output)
                    if output.summary:
                        del self._front_ends[front_end][output.request_id]
            for front_end, report in news.items():
                self._send(front_end, report)

    def _announce(self, load: EngineLoad) -> None:
        """On a timer, since waking every front end at every step would take cores from the kernels."""
        audience = sorted(self._ranks, key=self._ranks.__getitem__)
        (earlier, told), now = self._announced, time.monotonic()
        is_steady = load.requests_running and _requests_of(load) == _requests_of(earlier)
        if told == audience and (load == earlier or (is_steady and now < self._announced_at + _STEADY_LOAD_SECONDS)):
            return
        self._announced, self._announced_at = (load, audience), now
        growth: EngineLoad | None = load.since(self._counted)
        for front_end in audience:
            if self._send(front_end, messages.LoadReport(load, growth)):
                growth, self._counted = None, load

    def _send(self, front_end: bytes, message: messages.FromEngine) -> bool:
        try:
            self.channel.send(front_end, encode(message))
        except zmq.ZMQError:  # its process has died
            self._drop(front_end)
            return False
        return True

    def _drop(self, front_end: bytes) -> None:
        self._ranks.pop(front_end, None)
        for request_id in self._front_ends.pop(front_end, {}).values():
            self.service.cancel(request_id)


def _requests_of(load: EngineLoad) -> tuple[int, ...]:
    return load.requests_running, load.requests_waiting, load.context_requests

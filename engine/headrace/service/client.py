"""A frontend's connection to the engine process that its deployment shares."""

import dataclasses
import subprocess
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import zmq

from headrace.api.config import ExecutorConfig
from headrace.base.errors import StartupError
from headrace.frontend.input_processor import InputProcessor
from headrace.ipc.channel import Channel
from headrace.ipc.codec import encode
from headrace.models.checkpoint.files import find_checkpoint
from headrace.protocol.request import EngineRequest
from headrace.service import messages
from headrace.service.rendezvous import Registration, engine_address, registry_name
from headrace.service.supervisor import start_supervisor

_ATTACH_POLL_SECONDS = 0.1
_RESTARTING = "the engine is restarting; try again shortly"


@dataclass(frozen=True)
class EngineLost:
    """The engine has stopped. No request that was open gets any more outputs."""

    reason: str = "the engine stopped while the request was open, and is restarting"


Event = (
    messages.StepOutputs
    | messages.LoadReport
    | messages.Refusal
    | messages.Reply
    | messages.Ping
    | messages.Heartbeat
    | EngineLost
)


class EngineClient:
    """One thread calls `receive`. Any may call `submit`, `control`, `cancel` and `wake`."""

    input_processor: InputProcessor

    def __init__(self, model: str, config: ExecutorConfig, owner: int, rank: int | None = None) -> None:
        """Starts an engine or attaches to one with the same `owner`, files and options. Waits until it serves."""
        self._hello = messages.Hello(rank)
        self._checkpoint = find_checkpoint(model, config.revision, config.trust_remote_code, config.allow_pickle)
        self._config = dataclasses.replace(config, revision=None)
        self._registration = Registration(registry_name(owner, self._checkpoint, self._config))
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._pending_events: list[Event] = []
        self.ready = False
        self._channel = self._connect()
        try:
            self._await_engine()
        except BaseException:
            self.close()
            raise

    def _await_engine(self) -> None:
        while not self.ready:
            self._pending_events = self.receive(_ATTACH_POLL_SECONDS)
            if failure := self._registration.failure:
                raise StartupError(failure)
            if self._supervisor is not None and self._supervisor.poll() is not None:
                raise StartupError(f"the engine's supervisor exited with status {self._supervisor.returncode}")

    def _connect(self) -> Channel:
        channel = Channel(zmq.DEALER)
        channel.socket.handshake_ivl = 0  # The connection waits in the socket's backlog while the engine starts.
        channel.connect(engine_address(self._registration.descriptors.engine))
        channel.send(encode(self._hello))
        return channel

    def _why_unready(self) -> str:
        failure = self._registration.failure
        return f"the engine is restarting, and its last start failed: {failure}" if failure else _RESTARTING

    def submit(self, requests: Sequence[EngineRequest]) -> None:
        """Each request ends with one of three events: an output with its summary, a `Refusal`, or `EngineLost`."""
        with self._lock:
            if self.ready:
                self._channel.send(encode(messages.Submit(list(requests))))
            else:
                self._pending_events += [messages.Refusal(request.id, self._why_unready()) for request in requests]
                self._channel.wake()

    def control(self, message: messages.Control) -> None:
        """Sends an operation. It ends with a `Reply` or with `EngineLost`."""
        with self._lock:
            if self.ready:
                self._channel.send(encode(message))
            else:
                self._pending_events.append(messages.Reply(message.id, self._why_unready(), "unavailable"))
                self._channel.wake()

    def cancel(self, request_id: int) -> None:
        with self._lock:
            if self.ready:
                self._channel.send(encode(messages.Cancel(request_id)))

    def cancel_by_handle(self, handle: str) -> None:
        with self._lock:
            if self.ready:
                self._channel.send(encode(messages.CancelByHandle(handle)))

    def wake(self) -> None:
        """Makes `receive` return."""
        with self._lock:
            self._channel.wake()

    def receive(self, timeout: float | None) -> list[Event]:
        """Returns the events since the last call. It may return none before the timeout has passed."""
        if not self.ready:
            self._ensure_supervisor()
            timeout = _ATTACH_POLL_SECONDS
        events: list[Event] = []
        for (payload,) in self._channel.receive(0 if self._pending_events else timeout):
            message = messages.decode_from_engine(payload)
            if isinstance(message, messages.Welcome):
                self.input_processor = InputProcessor(message.model)
                self.ready = True
                self._registration.poll()
                self._registration.failure = None
            else:
                events.append(message)
        with self._lock:
            events = self._pending_events + events
            self._pending_events = []
            if self._channel.is_broken:
                # The socket is replaced, so that nothing meant for the old engine reaches the next.
                self._channel.close()
                self._channel = self._connect()
                self.ready = False
                events.append(EngineLost())
        return events

    def _ensure_supervisor(self) -> None:
        self._registration.poll()
        if lock := self._registration.claim_supervision():
            with lock:
                self._supervisor = start_supervisor(
                    self._registration.descriptors, lock, self._checkpoint, self._config
                )

    def close(self) -> None:
        """Cancels this frontend's requests. The engine ends if no other is attached."""
        with self._lock:
            was_ready = self.ready
            self.ready = False
            self._channel.send(encode(messages.Goodbye()))
            self._channel.close(linger_seconds=1 if was_ready else 0)
        self._registration.close()

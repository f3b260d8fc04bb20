"""The router's connection to a replica's process. A replica that restarts gets a new one."""

import itertools
import json
import threading
from concurrent.futures import Future
from typing import Any

import numpy as np
import zmq

from headrace.api.control_methods import Report
from headrace.api.operations import Operation
from headrace.base.errors import UnavailableError
from headrace.ipc.channel import Channel
from headrace.ipc.codec import encode
from headrace.protocol.load import EngineLoad
from headrace.protocol.model_info import ModelInfo
from headrace.service import messages
from headrace.service.replicas.placement import RankHost


class ReplicaConnection:
    """One thread receives, and any may send."""

    model: ModelInfo

    def __init__(self, name: str, is_prefill: bool, host: RankHost, address: str, secret: str) -> None:
        self.name = name
        self.is_prefill = is_prefill
        self.host = host
        self.is_draining = False
        """Whether the replica is being removed. It then gets no new requests, except for those of its sessions."""
        self.restart_reason: str | None = None
        """Setting this makes the replica's thread end the process and start another."""
        self.lost_weights: str | None = None
        """Why the replica takes operations but no requests, until its weights are set again."""
        # Only the router's thread changes these two.
        self.open_requests: set[int] = set()
        self.load = EngineLoad()
        self._lock = threading.Lock()
        self._control_ids = itertools.count()
        self._replies: dict[int, Future[Report]] = {}
        self.is_closed = False
        self.channel = Channel(zmq.DEALER, copies=False, secret=secret)
        self.channel.connect(address)
        self.send(messages.Hello(0))

    def send(self, message: messages.ToEngine) -> None:
        with self._lock:
            if not self.is_closed:
                self.channel.send(encode(message))

    def send_operation(self, op: str, **arguments: Any) -> Future[Report]:
        """Sends an operation without waiting for it."""
        tensors = None
        # Tensors that came inside the request's JSON stay among the arguments.
        if isinstance(arguments.get("tensors"), np.ndarray):
            tensors = arguments.pop("tensors")
        reply = Future[Report]()
        with self._lock:
            if self.is_closed:
                reply.set_exception(self._stopped_error())
            else:
                control_id = next(self._control_ids)
                self._replies[control_id] = reply
                self.channel.send(encode(messages.Control(control_id, op, json.dumps(arguments), tensors)))
        return reply

    def perform(self, operation: Operation) -> Report:
        return self.send_operation(operation.op, **operation.changed()).result()

    def handle_reply(self, reply: messages.Reply) -> None:
        if reply.error is None:
            self._replies.pop(reply.control_id).set_result(json.loads(reply.text))
        else:
            self._replies.pop(reply.control_id).set_exception(messages.ERRORS[reply.error](reply.text))

    def _stopped_error(self) -> UnavailableError:
        return UnavailableError(f"replica {self.name} has stopped")

    def close(self) -> None:
        with self._lock:
            if self.is_closed:
                return
            self.is_closed = True
            self.channel.close()
        for reply in self._replies.values():
            reply.set_exception(self._stopped_error())

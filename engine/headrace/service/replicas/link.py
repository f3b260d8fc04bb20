"""The router's connection to one life of a replica."""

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
from headrace.service.replicas.placement import Place


class ReplicaConnection:
    """One thread receives, and any may send."""

    model: ModelInfo

    def __init__(self, name: str, is_prefill: bool, place: Place, address: str, secret: str) -> None:
        self.name, self.is_prefill, self.place = name, is_prefill, place
        self.is_leaving = False
        """It gets no new requests, but for its sessions'."""
        self.verdict: str | None = None
        """Why it must end."""
        self.lost_weights: str | None = None
        """Why it takes operations but no requests, until the weights are set again."""
        self.open_jobs, self.load = set[int](), EngineLoad()
        """The router's thread keeps these."""
        self._lock, self._ids, self._replies = threading.Lock(), itertools.count(), dict[int, Future[Report]]()
        self.is_closed = False
        self.channel = Channel(zmq.DEALER, copies=False, secret=secret)
        self.channel.connect(address)
        self.send(messages.Hello(0))

    def send(self, message: messages.ToEngine) -> None:
        with self._lock:
            if not self.is_closed:
                self.channel.send(encode(message))

    def ask(self, op: str, **arguments: Any) -> Future[Report]:
        # Tensors that came inside the request's JSON stay among the arguments.
        tensors = arguments.pop("tensors") if isinstance(arguments.get("tensors"), np.ndarray) else None
        reply = Future[Report]()
        with self._lock:
            if self.is_closed:
                reply.set_exception(self._lost())
            else:
                self._replies[control_id := next(self._ids)] = reply
                self.channel.send(encode(messages.Control(control_id, op, json.dumps(arguments), tensors)))
        return reply

    def perform(self, operation: Operation) -> Report:
        return self.ask(operation.op, **operation.changed()).result()

    def note_reply(self, reply: messages.Reply) -> None:
        if reply.error is None:
            self._replies.pop(reply.control_id).set_result(json.loads(reply.text))
        else:
            self._replies.pop(reply.control_id).set_exception(messages.ERRORS[reply.error](reply.text))

    def _lost(self) -> UnavailableError:
        return UnavailableError(f"replica {self.name} has stopped")

    def close(self) -> None:
        with self._lock:
            if self.is_closed:
                return
            self.is_closed = True
            self.channel.close()
        for reply in self._replies.values():
            reply.set_exception(self._lost())

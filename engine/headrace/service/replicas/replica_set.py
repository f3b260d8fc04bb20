"""Adds and removes replicas, and knows which of them are serving."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait

from headrace.api.config import ExecutorConfig
from headrace.base.errors import RequestError
from headrace.control.operation_log import OperationLog
from headrace.service import messages
from headrace.service.replicas.connection import ReplicaConnection
from headrace.service.replicas.placement import Placement
from headrace.service.replicas.replica import ExpertGroup, Replica

_POLL_SECONDS = 0.05

MessageHandler = Callable[[ReplicaConnection, messages.FromEngine | None], None]
"""It is called with None in host of a message when the replica's process has gone."""


class ReplicaSet:
    def __init__(
        self, checkpoint: str, config: ExecutorConfig, operation_log: OperationLog, on_message: MessageHandler
    ) -> None:
        self.checkpoint = checkpoint
        self.config = config
        self.operation_log = operation_log
        self.placement = _open_placement(config, operation_log.spool)
        self.admit: Callable[[ReplicaConnection], None] = self.start_serving
        """It is called for a replica that has started. `ReplicaController` replaces it, to restore the state first."""
        self.replicas: tuple[Replica, ...] = ()
        self.connections: tuple[ReplicaConnection, ...] = ()
        """The connections of the serving replicas, in order. Like `replicas`, it can be read without the lock."""
        self._on_message = on_message
        self._lock = threading.Lock()
        self._scaling_lock = threading.Lock()
        self._expert_group = ExpertGroup()

    def expert_group(self) -> ExpertGroup:
        """Returns the group for a replica that is about to start. Without expert parallelism, each gets its own."""
        with self._lock:
            if self._expert_group.has_ended or not self.config.expert_parallel:
                self._expert_group = ExpertGroup()
            return self._expert_group

    def start_serving(self, connection: ReplicaConnection) -> None:
        with self._lock:
            if not connection.is_closed:
                order = [replica.name for replica in self.replicas]
                self.connections = tuple(
                    sorted([*self.connections, connection], key=lambda other: order.index(other.name))
                )

    def handle_message(self, connection: ReplicaConnection, message: messages.FromEngine) -> None:
        self._on_message(connection, message)

    def handle_loss(self, connection: ReplicaConnection) -> None:
        with self._lock:
            self.connections = tuple(other for other in self.connections if other is not connection)
        self._on_message(connection, None)

    def why_unready(self) -> str:
        """Says why no replica takes requests."""
        for connection in self.connections:
            if connection.lost_weights:
                return connection.lost_weights
        for replica in self.replicas:
            if replica.failure:
                return f"no replica is ready, and the last start of replica {replica.name} failed: {replica.failure}"
        return "no replica is ready; try again"

    def count(self, is_prefill: bool) -> int:
        return sum(1 for replica in self.replicas if replica.is_prefill == is_prefill)

    def scale(self, num_decode: int | None, num_prefill: int | None) -> None:
        """Sets the numbers of replicas, where None keeps a number as it is.

        It returns when the new replicas serve and the surplus ones have gone. If one cannot start, none is added.
        """
        with self._scaling_lock:
            if num_decode is None:
                num_decode = self.count(is_prefill=False)
            if num_prefill is None:
                num_prefill = self.count(is_prefill=True)
            gpus_needed = (num_decode + num_prefill) * self.config.num_ranks
            gpus_listed = len(self.config.device_ids)
            if 0 < gpus_listed < gpus_needed:
                raise RequestError(f"that takes {gpus_needed} GPUs, but device_ids has {gpus_listed}")
            wanted = {False: num_decode, True: num_prefill}
            self._drain_and_retire(
                [replica for replica in self.replicas if replica.index >= wanted[replica.is_prefill]]
            )
            missing = [
                (index, is_prefill)
                for is_prefill, count in wanted.items()
                for index in range(self.count(is_prefill), count)
            ]
            self._add(missing)

    def _add(self, missing: Sequence[tuple[int, bool]]) -> None:
        """Starts a replica for each pair of an index and `is_prefill`, and waits until all of them serve."""
        taken_slots = {replica.slot for replica in self.replicas}
        free_slots = (slot for slot in itertools.count() if slot not in taken_slots)
        with self._lock:
            added = [Replica(index, is_prefill, next(free_slots), self) for index, is_prefill in missing]
            replicas = [*self.replicas, *added]
            self.replicas = tuple(sorted(replicas, key=lambda replica: (replica.is_prefill, replica.index)))
        for started in wait([replica.started for replica in added], return_when=FIRST_EXCEPTION).done:
            if error := started.exception():
                self._drain_and_retire(added)
                raise error

    def _drain_and_retire(self, leaving: Sequence[Replica]) -> None:
        """The requests that are still open after `drain_timeout` move to the other replicas."""
        deadline = time.monotonic() + self.config.drain_timeout
        connections = [replica.connection for replica in leaving if replica.connection]
        for connection in connections:
            connection.is_draining = True
        while any(connection.open_requests for connection in connections) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        self.retire(leaving)

    def retire(self, leaving: Sequence[Replica]) -> None:
        for replica in leaving:
            replica.retire()
        for replica in leaving:
            replica.await_end()
        with self._lock:
            self.replicas = tuple(replica for replica in self.replicas if replica not in leaving)


def _open_placement(config: ExecutorConfig, spool: int) -> Placement:
    if config.workers == "local":
        return Placement(spool)
    from headrace.service.replicas.ray_placement import RayPlacement

    return RayPlacement(config)

"""Sends requests to replicas, and passes their outputs back. One thread does all of it, so nothing here has a lock."""

import dataclasses
import queue
import time
from collections.abc import Callable, Sequence
from functools import partial

from headrace.api.config import LORA_CACHE_BYTES, ExecutorConfig
from headrace.api.control_methods import Report
from headrace.api.operations import Operation
from headrace.base.errors import RequestError, StartupError, UnavailableError
from headrace.control.operation_log import OperationLog
from headrace.protocol.load import EngineLoad
from headrace.protocol.output import EngineOutput, Finish
from headrace.protocol.request import EngineRequest, KvTransferTicket
from headrace.service import messages
from headrace.service.engine_server import Deliver
from headrace.service.replicas.adapters import ClientAdapters
from headrace.service.replicas.connection import ReplicaConnection
from headrace.service.replicas.control import ReplicaController
from headrace.service.replicas.loads import LoadAggregator
from headrace.service.replicas.replica_set import ReplicaSet
from headrace.service.replicas.routed_request import RoutedRequest, split_session_id
from headrace.service.replicas.routing import ReplicaSelector

_MAX_MOVES = 2  # A request that itself kills replicas must not reach them all.


def _unavailable(reason: str) -> Finish:
    return Finish("error", error=reason, is_retryable=True)


class Router:
    """A `Service`. Other threads queue tasks, which the thread that calls `run` executes in order."""

    def __init__(self, checkpoint: str, config: ExecutorConfig, operation_log: OperationLog, deliver: Deliver) -> None:
        if config.prefill_replicas and config.transfer_port:
            raise StartupError("transfer_port cannot go with prefill_replicas, which the router pairs by itself")
        if config.workers == "ray" and "cluster_address" in config.changed():
            raise StartupError("cluster_address cannot go with Ray, where each replica has its machine's address")
        self._deliver = deliver
        self._tasks = queue.SimpleQueue[Callable[[], None] | None]()
        self._requests: dict[int, RoutedRequest] = {}
        self._selector = ReplicaSelector(config)
        self._adapters = ClientAdapters(config.lora_cache_bytes or LORA_CACHE_BYTES)
        self._loads = LoadAggregator()
        self._total_load = EngineLoad()
        self.working_since: float | None = None
        self._replica_set = ReplicaSet(checkpoint, config, operation_log, self._queue_message)
        self._controller = ReplicaController(self._replica_set)
        self._replica_set.scale(*operation_log.replica_counts())
        connections = self._replica_set.connections
        if not connections:
            raise StartupError("every replica ended just after its start")
        smallest = min((connection.model for connection in connections), key=lambda model: model.num_blocks)
        self.model = dataclasses.replace(smallest, is_routed=True, exports_kv=config.transfer_port is not None)

    def submit(self, requests: Sequence[EngineRequest]) -> dict[int, UnavailableError]:
        for request in requests:
            self._tasks.put(partial(self._route, RoutedRequest(request)))
        return {}

    def cancel(self, request_id: int) -> None:
        self._tasks.put(partial(self._cancel, request_id))

    def load(self) -> EngineLoad:
        """Returns the last total, and has the router's thread compute the next."""
        self._tasks.put(self._update_total_load)
        return self._total_load

    def perform(self, operation: Operation) -> Report:
        return self._controller.perform(operation)

    def close(self) -> None:
        self._tasks.put(None)

    def run(self) -> None:
        while task := self._tasks.get():
            self.working_since = time.monotonic()
            task()
            self.working_since = None
        self._replica_set.retire(self._replica_set.replicas)

    def _queue_message(self, connection: ReplicaConnection, message: messages.FromEngine | None) -> None:
        self._tasks.put(partial(self._handle_message, connection, message))

    def _update_total_load(self) -> None:
        names = [replica.name for replica in self._replica_set.replicas]
        self._total_load = self._loads.total(self._replica_set.connections, names)

    def _route(self, routed: RoutedRequest) -> None:
        request = routed.request
        self._requests[request.id] = routed
        self._adapters.remember(request)
        prefill_replicas = self._candidates(request, is_prefill=True) if routed.can_prefill_elsewhere else []
        if prefill_replicas:
            self._send(routed, self._selector.choose(request, prefill_replicas), routed.for_prefill())
        else:
            self._send_to_decode(routed)

    def _candidates(self, request: EngineRequest, is_prefill: bool) -> list[ReplicaConnection]:
        return [
            connection
            for connection in self._replica_set.connections
            if connection.is_prefill == is_prefill
            and not (connection.is_draining or connection.lost_weights)
            and (connection.model.num_blocks >= self.model.num_blocks or _fits(request, connection))
        ]

    def _send_to_decode(
        self, routed: RoutedRequest, ticket: KvTransferTicket | None = None, has_moved: bool = False
    ) -> None:
        if routed.is_cancelled:
            self._end(routed, Finish("abort"))
            return
        try:
            self._send(routed, self._decode_replica(routed.request, has_moved), routed.for_decode(ticket))
        except RequestError as error:
            self._end(routed, Finish("error", error=str(error), is_request_error=True))
        except UnavailableError as error:
            self._end(routed, _unavailable(str(error)))

    def _decode_replica(self, request: EngineRequest, has_moved: bool) -> ReplicaConnection:
        """A session's replica comes first, and then the one that the client asks for, unless the request has moved."""
        candidates = self._candidates(request, is_prefill=False)
        dp_rank = None if has_moved else request.routing.replica
        if dp_rank is not None:
            dp_size = self._replica_set.count(is_prefill=False)
            if dp_rank >= dp_size:
                raise RequestError(f"data_parallel_rank is {dp_rank}, but the replicas are 0 to {dp_size - 1}")
            candidates = [connection for connection in candidates if connection.name == str(dp_rank)]
        if connection := self._session_replica(request):
            if dp_rank is not None and str(dp_rank) != connection.name:
                raise RequestError(f"data_parallel_rank is {dp_rank}, but the session is on replica {connection.name}")
            return connection
        if not candidates:
            raise UnavailableError(self._why_unready(dp_rank))
        return self._selector.choose(request, candidates)

    def _session_replica(self, request: EngineRequest) -> ReplicaConnection | None:
        if not (request.session and request.session.id):
            return None
        name, _ = split_session_id(request.session.id)
        return next(
            (
                connection
                for connection in self._replica_set.connections
                if connection.name == name and not connection.is_prefill
            ),
            None,
        )

    def _why_unready(self, dp_rank: int | None) -> str:
        if dp_rank is None:
            return self._replica_set.why_unready()
        reasons = (
            connection.lost_weights for connection in self._replica_set.connections if connection.name == str(dp_rank)
        )
        return next(reasons, None) or f"replica {dp_rank} is not ready; try again"

    def _send(self, routed: RoutedRequest, connection: ReplicaConnection, request: EngineRequest) -> None:
        routed.connection = connection
        connection.open_requests.add(request.id)
        connection.send(messages.Submit([self._adapters.with_weights(request, connection)]))

    def _cancel(self, request_id: int) -> None:
        routed = self._requests.get(request_id)
        if routed and routed.connection:
            routed.is_cancelled = True
            routed.connection.send(messages.Cancel(request_id))

    def _end(self, routed: RoutedRequest, finish: Finish) -> None:
        del self._requests[routed.request.id]
        self._deliver(routed.end(finish))

    def _handle_message(self, connection: ReplicaConnection, message: messages.FromEngine | None) -> None:
        match message:
            case messages.StepOutputs():
                outputs = messages.unpack_outputs([message])
                if connection.is_prefill:
                    self._handle_prefill_outputs(connection, outputs)
                else:
                    self._handle_decode_outputs(connection, outputs)
            case messages.LoadReport(load):
                self._loads.update(connection, load)
            case messages.Refusal(request_id, reason):
                connection.open_requests.remove(request_id)
                routed = self._requests[request_id]
                if connection.is_prefill:
                    self._send_to_decode(routed)
                else:
                    self._end(routed, _unavailable(reason))
            case None:
                self._handle_lost_replica(connection)

    def _handle_decode_outputs(self, connection: ReplicaConnection, outputs: list[EngineOutput]) -> None:
        client_outputs: list[EngineOutput] = []
        for output in outputs:
            routed = self._requests[output.request_id]
            client_outputs += routed.add_output(output)
            if output.summary is not None:
                connection.open_requests.remove(output.request_id)
                del self._requests[output.request_id]
                self._selector.note_finished(connection, routed.request, routed.first_output_token_ids)
        self._deliver(client_outputs)

    def _handle_prefill_outputs(self, connection: ReplicaConnection, outputs: list[EngineOutput]) -> None:
        """A request whose prefill has failed goes on too. The decode replica computes its prompt, or refuses it."""
        for output in outputs:
            if output.summary is None or output.finish is None:
                continue
            connection.open_requests.remove(output.request_id)
            routed = self._requests[output.request_id]
            if output.finish.reason == "abort":
                self._end(routed, output.finish)
            else:
                self._send_to_decode(routed, output.summary.kv_ticket)

    def _handle_lost_replica(self, connection: ReplicaConnection) -> None:
        """Moves the replica's open requests to others."""
        self._loads.retire(connection)
        request_ids = sorted(connection.open_requests)
        connection.open_requests = set()
        for request_id in request_ids:
            routed = self._requests[request_id]
            if not connection.is_draining:
                routed.num_losses += 1
            if routed.request.session is not None:
                self._end(routed, _unavailable(f"replica {connection.name} has stopped, and its sessions with it"))
            elif routed.num_losses > _MAX_MOVES:
                self._end(routed, _unavailable(f"{routed.num_losses} replicas stopped while they had the request"))
            else:
                self._send_to_decode(routed, has_moved=not connection.is_prefill)


def _fits(request: EngineRequest, connection: ReplicaConnection) -> bool:
    """A replica that started later may have found less memory than the first ones, and so have lower limits."""
    model = connection.model
    length = len(request.prompt_token_ids)
    return length <= model.max_prompt_len and request.stopping.max_tokens <= model.max_new_tokens(
        length, request.num_sequences
    )

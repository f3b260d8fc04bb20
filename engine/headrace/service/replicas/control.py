"""Applies operations to all replicas. A replica that starts later is brought to the same state before it serves."""

import contextlib
import logging
import secrets
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from headrace.api import operations as ops
from headrace.api.control_methods import Report
from headrace.base.errors import HeadraceError, RequestError, StartupError, UnavailableError
from headrace.control.operation_log import Perform, is_lasting
from headrace.protocol.internal_operations import InspectWeights
from headrace.service.replicas.connection import ReplicaConnection
from headrace.service.replicas.replica_set import ReplicaSet
from headrace.service.replicas.reports import merge_reports

logger = logging.getLogger(__name__)

_GROUP_OPERATIONS = (ops.InitWeightsGroup, ops.UpdateWeightsFromGroup, ops.SendWeights, ops.DestroyWeightsGroup)
_REBUILDING_OPERATIONS = (*ops.WEIGHT_UPDATES, ops.ReleaseMemory, ops.Scale)
_COPYING_SECONDS = 600


class ReplicaController:
    def __init__(self, replica_set: ReplicaSet) -> None:
        self._replica_set = replica_set
        replica_set.admit = self._admit
        self._operation_log = replica_set.operation_log
        self._group_members: dict[str, ReplicaConnection] = {}
        """By the name of a trainer's group, the replica that has joined it."""

    def perform(self, operation: ops.Operation) -> Report:
        if self._replica_set.config.expert_parallel and isinstance(operation, _REBUILDING_OPERATIONS):
            raise RequestError(f"{operation.op} cannot be applied to replicas that share experts")
        is_nccl_group = isinstance(operation, ops.InitWeightsGroup) and operation.backend == "nccl"
        if self._replica_set.config.expert_parallel and is_nccl_group:
            raise RequestError("backend is nccl, which replicas that share experts use for their steps; use gloo")
        with self._operation_log.performing(operation):
            if isinstance(operation, ops.Scale):
                return self._scale(operation)
            if isinstance(operation, ops.WEIGHT_UPDATES):
                return self._update_weights(operation)
            if isinstance(operation, (*_GROUP_OPERATIONS, ops.GetWeights)):
                return self._single_replica(operation).perform(operation)
            return self._perform_on_all(operation)

    def _serving_connections(self) -> Sequence[ReplicaConnection]:
        connections = self._replica_set.connections
        if not connections:
            raise UnavailableError(self._replica_set.why_unready())
        return connections

    def _single_replica(self, operation: ops.Operation) -> ReplicaConnection:
        """Picks the one replica for an operation. To a trainer's group, the whole deployment is a single rank."""
        name = operation.group if isinstance(operation, _GROUP_OPERATIONS) else ""
        first = min(self._serving_connections(), key=lambda connection: connection.lost_weights is not None)
        self._group_members = {
            group: connection for group, connection in self._group_members.items() if not connection.is_closed
        }
        if isinstance(operation, ops.DestroyWeightsGroup):
            return self._group_members.pop(name, first)
        if isinstance(operation, ops.InitWeightsGroup):
            return self._group_members.setdefault(name, first)
        return self._group_members.get(name, first)

    def _perform_on(
        self, connections: Sequence[ReplicaConnection], op: str, **arguments: Any
    ) -> tuple[dict[ReplicaConnection, Report], dict[ReplicaConnection, Exception]]:
        """Performs an operation on these replicas at once, and returns the reports and errors. Raises if all fail."""
        replies = {connection: connection.send_operation(op, **arguments) for connection in connections}
        reports = {}
        errors = {}
        for connection, reply in replies.items():
            error = reply.exception()
            if isinstance(error, Exception):
                errors[connection] = error
            else:
                reports[connection] = reply.result()
        if not reports:
            raise errors[connections[0]]
        return reports, errors

    def _merge(self, reports: dict[ReplicaConnection, Report]) -> Report:
        by_name = {connection.name: report for connection, report in reports.items()}
        return merge_reports(by_name, [replica.name for replica in self._replica_set.replicas])

    @contextlib.contextmanager
    def _recording(self, connections: Collection[ReplicaConnection]) -> Iterator[Perform]:
        """Lets the operation log ask the replicas that have applied an operation. They restart if recording fails."""

        def perform(operation: ops.Operation) -> Report:
            for connection in connections:
                with contextlib.suppress(UnavailableError):
                    return connection.perform(operation)
            raise UnavailableError("the replicas stopped during the operation; send it again")

        try:
            yield perform
        except HeadraceError as error:
            for connection in connections:
                connection.restart_reason = f"an operation on replica {connection.name} could not be recorded: {error}"
            raise

    def _perform_on_all(self, operation: ops.Operation) -> Report:
        reports, errors = self._perform_on(self._serving_connections(), operation.op, **operation.changed())
        with self._recording(reports) as perform:
            self._operation_log.record(operation, perform)
        if is_lasting(operation):
            for connection, error in errors.items():
                connection.restart_reason = f"{operation.op} failed on replica {connection.name} alone: {error}"
        for connection, error in errors.items():
            if not connection.is_closed:
                raise type(error)(f"on replica {connection.name}, {error}")
        return self._merge(reports)

    def _update_weights(self, operation: Any) -> Report:
        """Replicas that cannot get the weights as the operation says get them from one that could."""
        connections = self._serving_connections()
        targets = [self._single_replica(operation)] if isinstance(operation, _GROUP_OPERATIONS) else connections
        with self._operation_log.versioning(operation) as update:
            reports, _ = self._perform_on(targets, update.op, **update.changed())
        with self._recording(reports) as perform:
            self._operation_log.record_update(update, perform)
        behind = [connection for connection in connections if connection not in reports and not connection.is_closed]
        if behind:
            source = next(iter(reports))
            reports |= self._copy_weights(source, behind, running=operation.running, stay_paused=operation.stay_paused)
        for connection in reports:
            if connection.lost_weights:
                connection.lost_weights = _inspect(connection)["lost"]
        return self._merge(reports)

    def _copy_weights(
        self, source: ReplicaConnection, targets: Sequence[ReplicaConnection], **update_options: Any
    ) -> dict[ReplicaConnection, Report]:
        """Sends one replica's weights to others. A target that does not get them is restarted."""
        members = [source, *targets]
        group = secrets.token_hex(8)
        reports: dict[ReplicaConnection, Report] = {}
        try:
            if not source.perform(InspectWeights())["can_send"]:
                raise UnavailableError("it does not have them whole")
            _join_weights_group(members, group)
            source.send_operation(ops.SendWeights.op, group=group)
            version = self._operation_log.weight_version
            reports, errors = self._perform_on(
                targets, ops.UpdateWeightsFromGroup.op, weight_version=version, group=group, **update_options
            )
        except HeadraceError as error:
            errors = dict.fromkeys(targets, error)
        for connection in members:
            connection.send_operation(ops.DestroyWeightsGroup.op, group=group)
        for connection, cause in errors.items():
            connection.restart_reason = (
                f"replica {connection.name} did not get the weights of replica {source.name}: {cause}"
            )
        return reports

    def _admit(self, connection: ReplicaConnection) -> None:
        """A replica that cannot restore the weights by itself gets them from one that still has them."""
        with self._operation_log.restoring_weights(connection.perform):
            connection.lost_weights = _inspect(connection)["lost"]
            if connection.lost_weights and not self._replica_set.config.expert_parallel:
                self._copy_from_peer(connection)
            if connection.lost_weights and not self._replica_set.config.enable_control:
                # Nobody can set the weights, but a later start may find the files again.
                raise UnavailableError(connection.lost_weights)
            with self._operation_log.restoring_settings(connection.perform):
                self._replica_set.start_serving(connection)

    def _copy_from_peer(self, connection: ReplicaConnection) -> None:
        source = next((peer for peer in self._replica_set.connections if _inspect(peer)["can_send"]), None)
        if source is None:
            return
        if not self._copy_weights(source, [connection]):
            raise UnavailableError(connection.restart_reason)
        connection.lost_weights = None
        logger.info("restored the weights of replica %s from replica %s", connection.name, source.name)

    def _scale(self, operation: ops.Scale) -> Report:
        if operation.prefill_replicas and not self._replica_set.config.prefill_replicas:
            raise RequestError("prefill_replicas cannot be raised in a deployment that started with none")
        try:
            self._replica_set.scale(operation.data_parallel, operation.prefill_replicas)
        except StartupError as error:
            raise HeadraceError(f"a new replica did not start, so none was added: {error}") from None
        self._operation_log.record(operation, lambda _: {})
        return {
            "op": operation.op,
            "data_parallel": self._replica_set.count(is_prefill=False),
            "prefill_replicas": self._replica_set.count(is_prefill=True),
        }


def _join_weights_group(members: Sequence[ReplicaConnection], group: str) -> None:
    """The first member is rank 0, and listens for the others."""
    address = members[0].host.address()
    (port,) = members[0].host.free_ports(1)
    replies = [
        member.send_operation(
            ops.InitWeightsGroup.op,
            rank=rank,
            address=address,
            port=port,
            world_size=len(members),
            timeout=_COPYING_SECONDS,
            group=group,
        )
        for rank, member in enumerate(members)
    ]
    for reply in replies:
        reply.result()


def _inspect(connection: ReplicaConnection) -> Report:
    try:
        return connection.perform(InspectWeights())
    except UnavailableError as error:
        return {"lost": str(error), "can_send": False}

"""Operations on all replicas. One that starts later is brought to the same state before it serves."""

import contextlib
import logging
import secrets
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from headrace.api import operations as ops
from headrace.api.control_methods import Report
from headrace.base.errors import HeadraceError, RequestError, StartupError, UnavailableError
from headrace.control.keeper import Ask, is_lasting
from headrace.protocol.internal_operations import InspectWeights
from headrace.service.replicas.fleet import Fleet
from headrace.service.replicas.link import ReplicaConnection
from headrace.service.replicas.reports import merged

logger = logging.getLogger(__name__)

_OF_GROUPS = (ops.InitWeightsGroup, ops.UpdateWeightsFromGroup, ops.SendWeights, ops.DestroyWeightsGroup)
_REBUILDING = (*ops.WEIGHT_UPDATES, ops.ReleaseMemory, ops.Scale)
_COPYING_SECONDS = 600


class FleetControl:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, fleet.admit = fleet, self._admit
        self._keeper = fleet.keeper
        self._members: dict[str, ReplicaConnection] = {}

    def perform(self, operation: ops.Operation) -> Report:
        if self._fleet.config.expert_parallel and isinstance(operation, _REBUILDING):
            raise RequestError(f"{operation.op} cannot be applied to replicas that share experts")
        with self._keeper.performing(operation):
            if isinstance(operation, ops.Scale):
                return self._scale(operation)
            if isinstance(operation, ops.WEIGHT_UPDATES):
                return self._update(operation)
            if isinstance(operation, (*_OF_GROUPS, ops.GetWeights)):
                return self._one(operation).perform(operation)
            return self._tell_all(operation)

    def _links(self) -> Sequence[ReplicaConnection]:
        if not (links := self._fleet.links):
            raise UnavailableError(self._fleet.why_unready())
        return links

    def _one(self, operation: ops.Operation) -> ReplicaConnection:
        """To a trainer's group, the deployment is one rank."""
        name = getattr(operation, "group", "")
        first = min(self._links(), key=lambda link: link.lost_weights is not None)
        self._members = {group: link for group, link in self._members.items() if not link.is_closed}
        if isinstance(operation, ops.DestroyWeightsGroup):
            return self._members.pop(name, first)
        is_new = isinstance(operation, ops.InitWeightsGroup)
        return self._members.setdefault(name, first) if is_new else self._members.get(name, first)

    def _ask(
        self, links: Sequence[ReplicaConnection], op: str, **arguments: Any
    ) -> tuple[dict[ReplicaConnection, Report], dict[ReplicaConnection, Exception]]:
        """Raises if all fail."""
        replies = {link: link.ask(op, **arguments) for link in links}
        errors = {link: error for link, reply in replies.items() if isinstance(error := reply.exception(), Exception)}
        if len(errors) == len(links):
            raise errors[links[0]]
        return {link: reply.result() for link, reply in replies.items() if link not in errors}, errors

    def _merged(self, reports: dict[ReplicaConnection, Report]) -> Report:
        return merged({link.name: one for link, one in reports.items()}, [one.name for one in self._fleet.replicas])

    @contextlib.contextmanager
    def _recording(self, links: Collection[ReplicaConnection]) -> Iterator[Ask]:
        """Gives the keeper a way to ask any of the replicas that have applied an operation."""

        def ask(operation: ops.Operation) -> Report:
            for link in links:
                with contextlib.suppress(UnavailableError):
                    return link.perform(operation)
            raise UnavailableError("the replicas stopped during the operation; send it again")

        try:
            yield ask
        except HeadraceError as error:
            for link in links:
                link.verdict = f"an operation on replica {link.name} could not be recorded: {error}"
            raise

    def _tell_all(self, operation: ops.Operation) -> Report:
        reports, errors = self._ask(self._links(), operation.op, **operation.changed())
        with self._recording(reports) as ask:
            self._keeper.record(operation, ask)
        for link, error in errors.items():
            if is_lasting(operation):
                link.verdict = f"{operation.op} failed on replica {link.name} alone: {error}"
        for link, error in errors.items():
            if not link.is_closed:
                raise type(error)(f"on replica {link.name}, {error}")
        return self._merged(reports)

    def _update(self, operation: Any) -> Report:
        """Those that cannot get the weights as the operation says get them from one that could."""
        links = self._links()
        takers = [self._one(operation)] if isinstance(operation, _OF_GROUPS) else links
        with self._keeper.versioning(operation) as update:
            reports, _ = self._ask(takers, update.op, **update.changed())
        with self._recording(reports) as ask:
            self._keeper.record_update(update, ask)
        if behind := [link for link in links if link not in reports and not link.is_closed]:
            manner = {"running": operation.running, "stay_paused": operation.stay_paused}
            reports |= self._copy_weights(next(iter(reports)), behind, **manner)
        for link in reports:
            if link.lost_weights:
                link.lost_weights = _inspect(link)["lost"]
        return self._merged(reports)

    def _copy_weights(
        self, source: ReplicaConnection, targets: Sequence[ReplicaConnection], **manner: Any
    ) -> dict[ReplicaConnection, Report]:
        """A target that does not get them is restarted."""
        members, group, reports = [source, *targets], {"group": secrets.token_hex(8)}, dict[ReplicaConnection, Report]()
        try:
            if not source.perform(InspectWeights())["can_send"]:
                raise UnavailableError("it does not have them whole")
            meeting = {"address": source.place.address(), "port": source.place.free_ports(1)[0]}
            meeting |= {"world_size": len(members), "timeout": _COPYING_SECONDS, **group}
            for joining in [link.ask("init_weights_group", rank=rank, **meeting) for rank, link in enumerate(members)]:
                joining.result()
            source.ask("send_weights", **group)
            reports, errors = self._ask(
                targets, "update_weights_from_group", weight_version=self._keeper.weight_version, **group, **manner
            )
        except HeadraceError as error:
            errors = dict.fromkeys(targets, error)
        for link in members:
            link.ask("destroy_weights_group", **group)
        for link, cause in errors.items():
            link.verdict = f"replica {link.name} did not get the weights of replica {source.name}: {cause}"
        return reports

    def _admit(self, link: ReplicaConnection) -> None:
        """A replica that cannot restore the weights by itself gets them from one that still has them."""
        with self._keeper.restoring_weights(link.perform):
            link.lost_weights = _inspect(link)["lost"]
            if link.lost_weights and not self._fleet.config.expert_parallel:
                self._copy_from_peer(link)
            if link.lost_weights and not self._fleet.config.enable_control:
                # Nobody can set the weights, but a later start may find the files again.
                raise UnavailableError(link.lost_weights)
            with self._keeper.restoring_settings(link.perform):
                self._fleet.enlist(link)

    def _copy_from_peer(self, link: ReplicaConnection) -> None:
        source = next((peer for peer in self._fleet.links if _inspect(peer)["can_send"]), None)
        if source is None:
            return
        if not self._copy_weights(source, [link]):
            raise UnavailableError(link.verdict)
        link.lost_weights = None
        logger.info("restored the weights of replica %s from replica %s", link.name, source.name)

    def _scale(self, operation: ops.Scale) -> Report:
        if operation.prefill_replicas and not self._fleet.config.prefill_replicas:
            raise RequestError("prefill_replicas cannot be raised in a deployment that started with none")
        try:
            self._fleet.scale(operation.data_parallel, operation.prefill_replicas)
        except StartupError as error:
            raise HeadraceError(f"a new replica did not start, so none was added: {error}") from None
        self._keeper.record(operation, lambda _: {})
        counts = {"data_parallel": self._fleet.count(False), "prefill_replicas": self._fleet.count(True)}
        return {"op": operation.op} | counts


def _inspect(link: ReplicaConnection) -> Report:
    try:
        return link.perform(InspectWeights())
    except UnavailableError as error:
        return {"lost": str(error), "can_send": False}

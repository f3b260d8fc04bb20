"""Operations on all replicas. One that starts later is brought to the same state before it serves."""

import contextlib
import logging
import secrets
import threading
from collections.abc import Hashable, Sequence
from typing import Any

from headrace.control import operations as ops
from headrace.control.methods import Report
from headrace.errors import HeadraceError, RequestError, StartupError, UnavailableError
from headrace.replicas.fleet import Fleet
from headrace.replicas.link import Link
from headrace.replicas.reports import merged

logger = logging.getLogger(__name__)

_UPDATES = (ops.UpdateWeightsFromDisk, ops.UpdateWeightsFromTensors, ops.UpdateWeightsFromHandles)
_OF_GROUPS = (ops.InitWeightsGroup, ops.UpdateWeightsFromGroup, ops.SendWeights, ops.DestroyWeightsGroup)
_UNDOING = (ops.DetachStorage, ops.UnloadAdapter)
_LASTING = (
    *(ops.Pause, ops.Resume, ops.AttachStorage, ops.LoadAdapter, ops.ReleaseMemory, ops.ResumeMemory, *_UNDOING),
    *(ops.SetState, ops.ConfigureLogging, ops.SlowDown, ops.SetWeightVersion),
)
_REBUILDING = (*_UPDATES, ops.UpdateWeightsFromGroup, ops.ReleaseMemory, ops.Scale)
_COPYING_SECONDS = 600


class FleetControl:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, fleet.admit = fleet, self._admit
        self._of_weights, self._of_settings = threading.Lock(), threading.Lock()
        self._lasting: dict[Hashable, ops.Operation] = {}
        self._version: str | None = None
        """Of the last update, while a replica has its weights."""
        self._num_updates, self._members = 0, dict[str, Link]()

    def perform(self, operation: ops.Operation) -> Report:
        if self._fleet.config.expert_parallel and isinstance(operation, _REBUILDING):
            raise RequestError(f"{operation.op} cannot be applied to replicas that share experts")
        if isinstance(operation, ops.Scale):
            return self._scale(operation)
        if isinstance(operation, (*_UPDATES, ops.UpdateWeightsFromGroup)):
            with self._of_weights:
                return self._update(operation)
        if isinstance(operation, (*_OF_GROUPS, ops.GetWeights)):
            return self._one(operation).ask(operation.op, **operation.changed()).result()
        with self._of_settings if isinstance(operation, _LASTING) else contextlib.nullcontext():
            return self._tell_all(operation)

    def _links(self) -> Sequence[Link]:
        if not (links := self._fleet.links):
            raise UnavailableError("no replica is ready; try again")
        return links

    def _one(self, operation: ops.Operation) -> Link:
        """To a trainer's group, the deployment is one rank."""
        name, first = getattr(operation, "group", ""), self._links()[0]
        self._members = {group: link for group, link in self._members.items() if not link.is_closed}
        if isinstance(operation, ops.DestroyWeightsGroup):
            return self._members.pop(name, first)
        is_new = isinstance(operation, ops.InitWeightsGroup)
        return self._members.setdefault(name, first) if is_new else self._members.get(name, first)

    def _ask(
        self, links: Sequence[Link], op: str, **arguments: Any
    ) -> tuple[dict[Link, Report], dict[Link, Exception]]:
        """Raises if all fail."""
        replies = {link: link.ask(op, **arguments) for link in links}
        errors = {link: error for link, reply in replies.items() if isinstance(error := reply.exception(), Exception)}
        if len(errors) == len(links):
            raise errors[links[0]]
        return {link: reply.result() for link, reply in replies.items() if link not in errors}, errors

    def _merged(self, reports: dict[Link, Report]) -> Report:
        return merged({link.name: one for link, one in reports.items()}, [one.name for one in self._fleet.replicas])

    def _tell_all(self, operation: ops.Operation) -> Report:
        reports, errors = self._ask(self._links(), operation.op, **operation.changed())
        if isinstance(operation, _LASTING):
            self._lasting.pop(subject := _subject(operation), None)
            self._lasting[subject] = operation
        for link, error in errors.items():
            if isinstance(operation, _LASTING):
                link.verdict = f"{operation.op} failed on replica {link.name} alone: {error}"
        for link, error in errors.items():
            if not link.is_closed:
                raise type(error)(f"on replica {link.name}, {error}")
        return self._merged(reports)

    def _update(self, operation: Any) -> Report:
        """Those that cannot get the weights as the operation says get them from one that could."""
        links, version = self._links(), operation.weight_version or str(self._num_updates + 1)
        takers = [self._one(operation)] if isinstance(operation, _OF_GROUPS) else links
        reports, _ = self._ask(takers, operation.op, **operation.changed() | {"weight_version": version})
        self._num_updates, self._version = self._num_updates + 1, version
        with self._of_settings:
            self._lasting.pop(_subject(ops.SetWeightVersion(weight_version=version)), None)
            if operation.stay_paused:
                self._lasting.pop(subject := _subject(pause := ops.Pause(mode="in_place")), None)
                self._lasting[subject] = pause
        if behind := [link for link in links if link not in reports and not link.is_closed]:
            manner = {"running": operation.running, "stay_paused": operation.stay_paused}
            reports |= self._copy_weights(next(iter(reports)), behind, **manner)
        return self._merged(reports)

    def _copy_weights(self, source: Link, targets: Sequence[Link], **manner: Any) -> dict[Link, Report]:
        """A target that does not get them is restarted."""
        members, group, reports = [source, *targets], {"group": secrets.token_hex(8)}, dict[Link, Report]()
        try:
            meeting = {"address": source.place.address(), "port": source.place.free_ports(1)[0]}
            meeting |= {"world_size": len(members), "timeout": _COPYING_SECONDS, **group}
            for joining in [link.ask("init_weights_group", rank=rank, **meeting) for rank, link in enumerate(members)]:
                joining.result()
            source.ask("send_weights", **group)
            reports, errors = self._ask(
                targets, "update_weights_from_group", weight_version=self._version, **group, **manner
            )
        except HeadraceError as error:
            errors = dict.fromkeys(targets, error)
        for link in members:
            link.ask("destroy_weights_group", **group)
        for link, cause in errors.items():
            link.verdict = f"replica {link.name} did not get the weights of replica {source.name}: {cause}"
        return reports

    def _admit(self, link: Link) -> None:
        with self._of_weights:
            if self._version is not None and not self._fleet.links:
                logger.warning("no replica has the weights of version %s any more", self._version)
                self._version = None
                self._lasting.pop(_subject(ops.SetWeightVersion(weight_version="any")), None)
            if self._version is not None and not self._copy_weights(self._fleet.links[0], [link]):
                raise UnavailableError(link.verdict)
            with self._of_settings:
                for operation in self._lasting.values():
                    with contextlib.suppress(*[RequestError] * isinstance(operation, _UNDOING)):
                        link.ask(operation.op, **operation.changed()).result()
                self._fleet.enlist(link)

    def _scale(self, operation: ops.Scale) -> Report:
        if operation.prefill_replicas and not self._fleet.config.prefill_replicas:
            raise RequestError("prefill_replicas cannot be raised in a deployment that started with none")
        try:
            self._fleet.scale(operation.data_parallel, operation.prefill_replicas)
        except StartupError as error:
            raise HeadraceError(f"a new replica did not start, so none was added: {error}") from None
        counts = {"data_parallel": self._fleet.count(False), "prefill_replicas": self._fleet.count(True)}
        return {"op": operation.op} | counts


def _subject(operation: ops.Operation) -> Hashable:
    """A later operation on the same one replaces an earlier."""
    if isinstance(operation, ops.LoadAdapter | ops.UnloadAdapter):
        return "adapter", operation.name
    if isinstance(operation, ops.SetState | ops.ConfigureLogging):
        return operation.op, *operation.changed()
    return "pause" if isinstance(operation, ops.Pause | ops.Resume) else (operation.op, getattr(operation, "tags", ()))

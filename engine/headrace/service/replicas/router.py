"""Hands jobs to replicas and their deltas back. One thread does all of it, so nothing here has a lock."""

import dataclasses
import functools
import queue
import time
from collections.abc import Callable, Sequence

from headrace.api.config import LORA_CACHE_BYTES, ExecutorConfig
from headrace.api.control_methods import Report
from headrace.api.operations import Operation
from headrace.base.errors import RequestError, StartupError, UnavailableError
from headrace.control.keeper import Keeper
from headrace.protocol.load import EngineLoad
from headrace.protocol.output import EngineOutput, Finish
from headrace.protocol.request import EngineRequest, KvTransferTicket
from headrace.service import messages
from headrace.service.engine_server import Deliver
from headrace.service.replicas.adapters import ClientAdapters
from headrace.service.replicas.control import FleetControl
from headrace.service.replicas.fleet import Fleet
from headrace.service.replicas.link import ReplicaConnection
from headrace.service.replicas.loads import Loads
from headrace.service.replicas.routed_request import RoutedRequest
from headrace.service.replicas.routing import ReplicaSelector

_MOST_MOVES = 2  # a request that itself kills replicas must not reach them all


def _unavailable(reason: str) -> Finish:
    return Finish("error", error=reason, unavailable=True)


class Router:
    def __init__(self, checkpoint: str, config: ExecutorConfig, keeper: Keeper, deliver: Deliver) -> None:
        if config.prefill_replicas and config.transfer_port:
            raise StartupError("transfer_port cannot go with prefill_replicas, which the router pairs by itself")
        if config.workers == "ray" and "cluster_address" in config.changed():
            raise StartupError("cluster_address cannot go with Ray, where each replica has its machine's address")
        self._deliver, self._errands = deliver, queue.SimpleQueue[Callable[[], None] | None]()
        self._trips: dict[int, RoutedRequest] = {}
        self._chooser, self._adapters = (
            ReplicaSelector(config),
            ClientAdapters(config.lora_cache_bytes or LORA_CACHE_BYTES),
        )
        self._loads, self._load = Loads(), EngineLoad()
        self.working_since: float | None = None
        self._fleet = Fleet(checkpoint, config, keeper, lambda link, message: self._post(self._hear, link, message))
        self._control = FleetControl(self._fleet)
        self._fleet.scale(*keeper.replica_counts())
        if not (links := self._fleet.links):
            raise StartupError("every replica ended just after its start")
        smallest = min((link.model for link in links), key=lambda model: model.num_blocks)
        self.model = dataclasses.replace(smallest, is_routed=True, exports_kv=config.transfer_port is not None)

    def _post(self, errand: Callable[..., None], *arguments: object) -> None:
        self._errands.put(functools.partial(errand, *arguments))

    def submit(self, requests: Sequence[EngineRequest]) -> dict[int, UnavailableError]:
        for request in requests:
            self._post(self._begin, RoutedRequest(request))
        return {}

    def cancel(self, request_id: int) -> None:
        self._post(self._cancel, request_id)

    def load(self) -> EngineLoad:
        self._post(self._add_up_loads)
        return self._load

    def perform(self, operation: Operation) -> Report:
        return self._control.perform(operation)

    def close(self) -> None:
        self._errands.put(None)

    def run(self) -> None:
        while errand := self._errands.get():
            self.working_since = time.monotonic()
            errand()
            self.working_since = None
        self._fleet.retire(self._fleet.replicas)

    def _add_up_loads(self) -> None:
        self._load = self._loads.combined(self._fleet.links, [replica.name for replica in self._fleet.replicas])

    def _begin(self, trip: RoutedRequest) -> None:
        self._trips[trip.job.id] = trip
        self._adapters.note(trip.job)
        if trip.may_be_split and (links := self._candidates(trip.job, is_prefill=True)):
            self._send(trip, self._chooser.choose(trip.job, links), trip.for_prefill())
        else:
            self._answer(trip)

    def _candidates(self, request: EngineRequest, is_prefill: bool) -> list[ReplicaConnection]:
        links = [link for link in self._fleet.links if link.is_prefill == is_prefill and not link.is_leaving]
        links = [link for link in links if not link.lost_weights]
        return [link for link in links if link.model.num_blocks >= self.model.num_blocks or _fits(request, link)]

    def _answer(self, trip: RoutedRequest, ticket: KvTransferTicket | None = None, has_moved: bool = False) -> None:
        if trip.is_cancelled:
            return self._end(trip, Finish("abort"))
        try:
            self._send(trip, self._destination(trip.job, has_moved), trip.for_answering(ticket))
        except RequestError as error:
            self._end(trip, Finish("error", error=str(error), refused=True))
        except UnavailableError as error:
            self._end(trip, _unavailable(str(error)))

    def _destination(self, request: EngineRequest, has_moved: bool) -> ReplicaConnection:
        links, rank = self._candidates(request, is_prefill=False), None if has_moved else request.routing.replica
        if rank is not None and rank >= (count := self._fleet.count(is_prefill=False)):
            raise RequestError(f"data_parallel_rank is {rank}, but the replicas are 0 to {count - 1}")
        home = request.session.id.rpartition("-")[0] if request.session and request.session.id else None
        for link in (link for link in self._fleet.links if link.name == home and not link.is_prefill):
            if rank is not None and str(rank) != home:
                raise RequestError(f"data_parallel_rank is {rank}, but the session is on replica {home}")
            return link
        if not (links := [link for link in links if rank is None or link.name == str(rank)]):
            raise UnavailableError(self._why_unready(rank))
        return self._chooser.choose(request, links)

    def _why_unready(self, rank: int | None) -> str:
        if rank is None:
            return self._fleet.why_unready()
        reasons = (link.lost_weights for link in self._fleet.links if link.name == str(rank))
        return next(reasons, None) or f"replica {rank} is not ready; try again"

    def _send(self, trip: RoutedRequest, link: ReplicaConnection, request: EngineRequest) -> None:
        trip.link = link
        link.open_jobs.add(request.id)
        link.send(messages.Submit([self._adapters.complete(request, link)]))

    def _cancel(self, request_id: int) -> None:
        if (trip := self._trips.get(request_id)) and trip.link:
            trip.is_cancelled = True
            trip.link.send(messages.Cancel(request_id))

    def _end(self, trip: RoutedRequest, finish: Finish) -> None:
        self._deliver(self._trips.pop(trip.job.id).end(finish))

    def _hear(self, link: ReplicaConnection, message: messages.FromEngine | None) -> None:
        match message:
            case messages.Report() as report:
                outputs = messages.unpack_reports([report])
                (self._take_tickets if link.is_prefill else self._pass_on)(link, outputs)
            case messages.LoadReport(load):
                self._loads.note(link, load)
            case messages.Refusal(request_id, reason):
                link.open_jobs.remove(request_id)
                trip = self._trips[request_id]
                self._answer(trip) if link.is_prefill else self._end(trip, _unavailable(reason))
            case None:
                self._move_on(link)

    def _pass_on(self, link: ReplicaConnection, outputs: list[EngineOutput]) -> None:
        passed: list[EngineOutput] = []
        for output in outputs:
            passed += (trip := self._trips[output.request_id]).follow(output)
            if output.summary is not None:
                link.open_jobs.remove(output.request_id)
                del self._trips[output.request_id]
                self._chooser.note_answer(link, trip.job, trip.first_answer or ())
        self._deliver(passed)

    def _take_tickets(self, link: ReplicaConnection, outputs: list[EngineOutput]) -> None:
        """After an error too, the replica that answers computes the prompt, or refuses it in turn."""
        for output in outputs:
            if output.summary is not None and output.finish is not None:
                link.open_jobs.remove(output.request_id)
                trip = self._trips[output.request_id]
                is_over = output.finish.reason == "abort"
                self._end(trip, output.finish) if is_over else self._answer(trip, output.summary.ticket)

    def _move_on(self, link: ReplicaConnection) -> None:
        self._loads.bury(link)
        request_ids, link.open_jobs = sorted(link.open_jobs), set()
        for trip in (self._trips[request_id] for request_id in request_ids):
            trip.num_losses += not link.is_leaving
            if trip.job.session is not None:
                self._end(trip, _unavailable(f"replica {link.name} has stopped, and its sessions with it"))
            elif trip.num_losses > _MOST_MOVES:
                self._end(trip, _unavailable(f"{trip.num_losses} replicas stopped while they had the request"))
            else:
                self._answer(trip, has_moved=not link.is_prefill)


def _fits(request: EngineRequest, link: ReplicaConnection) -> bool:
    """For a replica that came later, and found less memory than the first ones."""
    model, length = link.model, len(request.prompt_token_ids)
    return length <= model.max_prompt_len and request.stopping.max_tokens <= model.room(length, request.num_sequences)

"""Keeps one replica running: starts its processes, listens to it, and restarts it if it dies or hangs."""

import contextlib
import json
import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

from headrace.api.config import ExecutorConfig
from headrace.base.errors import HeadraceError, StartupError, first_line
from headrace.control.operation_log import OperationLog
from headrace.ipc.followers import FOLLOWER_MODULE
from headrace.ipc.launch import Launch
from headrace.ipc.processes import STOPPING_SECONDS, Backoff
from headrace.service import messages
from headrace.service.replicas.connection import ReplicaConnection
from headrace.service.replicas.placement import Placement, RankHost

logger = logging.getLogger(__name__)

_REPLICA_MODULE = "headrace.service.replicas.main"
_WATCH_SECONDS = 0.25


@dataclass
class ExpertGroup:
    """The replicas that share experts. They start together, and when one ends, all do."""

    rendezvous: tuple[str, int] | None = None
    """The address and the port on which replica 0 waits for the others."""
    has_ended: bool = False


class Owner(Protocol):
    """What a replica needs of its `ReplicaSet`."""

    checkpoint: str
    config: ExecutorConfig
    operation_log: OperationLog
    placement: Placement

    def expert_group(self) -> ExpertGroup: ...

    def admit(self, connection: ReplicaConnection) -> None:
        """Brings a new replica up to date and lets it serve. It may take long, and may send the replica operations."""

    def handle_message(self, connection: ReplicaConnection, message: messages.FromEngine) -> None: ...

    def handle_loss(self, connection: ReplicaConnection) -> None: ...


@dataclass(eq=False)
class Replica:
    index: int
    is_prefill: bool
    slot: int
    """Its number among the decode and the prefill replicas together, which decides its GPUs."""
    owner: Owner
    connection: ReplicaConnection | None = None
    started: Future[None] = field(default_factory=Future)
    """It is done when the replica first serves. If the first start fails, there is no second."""
    failure: str | None = None
    """Why its last start failed, unless it has served since."""

    def __post_init__(self) -> None:
        self.name = f"prefill-{self.index}" if self.is_prefill else str(self.index)
        self._retired = threading.Event()
        self._has_served = False
        self._thread = threading.Thread(target=self._keep_running, name=f"headrace-replica-{self.name}", daemon=True)
        self._thread.start()

    def retire(self) -> None:
        self._retired.set()

    def await_end(self) -> None:
        self._thread.join()

    def _keep_running(self) -> None:
        backoff = Backoff()
        while not self._retired.is_set():
            expert_group = self.owner.expert_group()
            self._has_served = False
            try:
                cause = self._run_once(expert_group)
            except Exception as error:  # It may also come from the system or from Ray.
                cause = str(error) if isinstance(error, HeadraceError) else first_line(error)
            self.failure = None if self._has_served else cause
            if not self.started.done():
                self.started.set_exception(StartupError(cause))
                self.retire()
            expert_group.has_ended = True
            if not self._retired.is_set():
                pause = backoff.next_pause()
                logger.warning("%s; restarting replica %s in %.1f s", cause, self.name, pause)
                self._retired.wait(pause)

    def _run_once(self, expert_group: ExpertGroup) -> str:
        """Runs the replica's processes once, and says why they ended."""
        with self.owner.placement.reserve_hosts(lambda: not self._retired.is_set()) as hosts:
            connection = self._start(hosts, expert_group)
            self.connection = connection
            try:
                return self._listen(connection, hosts, expert_group)
            finally:
                connection.close()
                self.owner.handle_loss(connection)
                for rank, host in enumerate(hosts):
                    # Only rank 0 of a replica that is removed gets time to save its cache.
                    is_graceful = rank == 0 and self._retired.is_set()
                    with contextlib.suppress(HeadraceError):
                        host.stop(STOPPING_SECONDS if is_graceful else 0)

    def _start(self, hosts: Sequence[RankHost], expert_group: ExpertGroup) -> ReplicaConnection:
        owner = self.owner
        config = owner.config
        leader, *followers = hosts
        address = leader.address()
        secret = owner.placement.secret(address)
        port, ranks_port, transfer_port = leader.free_ports(3)
        # Ray shows each process only its own GPU.
        first_gpu = self.slot * config.num_ranks if config.workers == "local" else 0
        launch = Launch(0, first_gpu, address, ranks_port if followers else None)
        for rank, follower in enumerate(followers, 1):
            follower.start(FOLLOWER_MODULE, [replace(launch, rank=rank).to_json()])
        if config.expert_parallel:
            group_address, group_port = self._find_rendezvous(expert_group, address, ranks_port)
            launch = Launch(self.index, first_gpu, group_address, group_port)
        options = json.dumps(self._options(address, transfer_port))
        restart_info = json.dumps(asdict(replace(owner.operation_log.restart_info(), spool=owner.placement.spool)))
        leader.start(_REPLICA_MODULE, (address, str(port), owner.checkpoint, options, launch.to_json(), restart_info))
        return ReplicaConnection(self.name, self.is_prefill, leader, f"tcp://{address}:{port}", secret)

    def _options(self, address: str, free_port: int) -> dict[str, Any]:
        """Returns the deployment's options, with those that differ for this replica."""
        config = self.owner.config
        options = dict(config.changed())
        if config.workers != "local":
            options["threads"] = config.threads or 1
            options["cluster_address"] = address
        if self.is_prefill:
            options["transfer_port"] = free_port
        elif config.transfer_port:
            options["transfer_port"] = config.transfer_port + self.index
        return options

    def _find_rendezvous(self, expert_group: ExpertGroup, address: str, port: int) -> tuple[str, int]:
        """Replica 0 publishes its address and port, and the others wait for them."""
        if self.index == 0:
            expert_group.rendezvous = (address, port)
        while expert_group.rendezvous is None:
            if self._retired.wait(_WATCH_SECONDS) or expert_group.has_ended:
                raise StartupError("the first of the replicas that share experts did not start")
        return expert_group.rendezvous

    def _listen(self, connection: ReplicaConnection, hosts: Sequence[RankHost], expert_group: ExpertGroup) -> str:
        """Handles the replica's messages and watches it, until it must end. Returns the reason."""
        watchdog_timeout = self.owner.config.watchdog_timeout
        name = f"replica {self.name}"
        # This counts rounds rather than seconds, so that a machine that was frozen as a whole kills nothing.
        missed_rounds = 0
        round_ends_at = 0.0
        is_serving = False
        while not (self._retired.is_set() or connection.restart_reason):
            for (payload,) in connection.channel.receive(_WATCH_SECONDS):
                message = messages.decode_from_engine(payload.buffer)
                match message:
                    case messages.Welcome(model):
                        connection.model = model
                        is_serving = True
                        threading.Thread(target=self._admit, args=[connection], daemon=True).start()
                    case messages.Heartbeat():
                        missed_rounds = 0
                    case messages.Reply():
                        connection.handle_reply(message)
                    case _:
                        self.owner.handle_message(connection, message)
            if connection.channel.is_broken:
                connection.close()
                # The requests move first, since asking a machine that has gone for the reason can take long.
                self.owner.handle_loss(connection)
                time.sleep(_WATCH_SECONDS)
                return hosts[0].exit_reason(name) or f"{name} has fallen silent, or has another secret"
            if expert_group.has_ended:
                return "another of the replicas that share experts has ended"
            now = time.monotonic()
            if now < round_ends_at:
                continue
            round_ends_at = now + _WATCH_SECONDS
            if is_serving:
                missed_rounds += 1
                if missed_rounds * _WATCH_SECONDS > watchdog_timeout:
                    return f"{name} made no progress for {watchdog_timeout:g} s (watchdog_timeout), and was killed"
            else:
                for host in hosts:
                    if reason := host.exit_reason(name):
                        return reason
        return connection.restart_reason or f"{name} was removed"

    def _admit(self, connection: ReplicaConnection) -> None:
        try:
            self.owner.admit(connection)
        except HeadraceError as error:
            connection.restart_reason = f"replica {self.name} could not be brought up to date: {error}"
        else:
            self._has_served = True
            self.failure = None
            with contextlib.suppress(InvalidStateError):
                self.started.set_result(None)

"""Keeps one replica running: places it, starts it, listens to it, and starts it again."""

import contextlib
import json
import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import asdict, dataclass, field, replace
from typing import Protocol

from headrace.api.config import ExecutorConfig
from headrace.base.errors import HeadraceError, StartupError, first_line
from headrace.control.keeper import Keeper
from headrace.ipc.followers import FOLLOWER
from headrace.ipc.launch import Launch
from headrace.ipc.processes import STOPPING_SECONDS, Backoff
from headrace.service import messages
from headrace.service.replicas.link import ReplicaConnection
from headrace.service.replicas.placement import Place, Placer

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.25


@dataclass
class Meeting:
    """Of replicas that share experts. They start together, and when one ends, all do."""

    point: tuple[str, int] | None = None
    is_off: bool = False


class Owner(Protocol):
    checkpoint: str
    config: ExecutorConfig
    keeper: Keeper
    placer: Placer

    def meeting(self) -> Meeting: ...

    def admit(self, link: ReplicaConnection) -> None:
        """May take long, and may ask the replica."""

    def hear(self, link: ReplicaConnection, message: messages.FromEngine) -> None: ...

    def lose(self, link: ReplicaConnection) -> None: ...


@dataclass(eq=False)
class Replica:
    index: int
    is_prefill: bool
    slot: int
    """Among those of both roles. It decides the GPUs."""
    owner: Owner
    link: ReplicaConnection | None = None
    started: Future[None] = field(default_factory=Future)
    """If its first start fails, there is no second."""
    failure: str | None = None
    """Why its last start failed, unless it has served since."""

    def __post_init__(self) -> None:
        self.name = "prefill-" * self.is_prefill + str(self.index)
        self._retired = threading.Event()
        self._has_joined = False
        self._thread = threading.Thread(target=self._keep, name=f"headrace-replica-{self.name}", daemon=True)
        self._thread.start()

    def retire(self) -> None:
        self._retired.set()

    def await_end(self) -> None:
        self._thread.join()

    def _keep(self) -> None:
        backoff = Backoff()
        while not self._retired.is_set():
            meeting = self.owner.meeting()
            self._has_joined = False
            try:
                cause = self._live(meeting)
            except Exception as error:  # of the system or of Ray
                cause = str(error) if isinstance(error, HeadraceError) else first_line(error)
            self.failure = None if self._has_joined else cause
            if not self.started.done():
                self.started.set_exception(StartupError(cause))
                self.retire()
            meeting.is_off = True
            if not self._retired.is_set():
                pause = backoff.next_pause()
                logger.warning("%s; restarting replica %s in %.1f s", cause, self.name, pause)
                self._retired.wait(pause)

    def _live(self, meeting: Meeting) -> str:
        """Says why it ended."""
        with self.owner.placer.places(lambda: not self._retired.is_set()) as places:
            link = self.link = self._start(places, meeting)
            try:
                return self._listen(link, places, meeting)
            finally:
                link.close()
                self.owner.lose(link)
                for place in places:
                    with contextlib.suppress(HeadraceError):
                        place.dismiss(STOPPING_SECONDS * (self._retired.is_set() and place is places[0]))

    def _start(self, places: Sequence[Place], meeting: Meeting) -> ReplicaConnection:
        config, (first, *others), address = self.owner.config, places, places[0].address()
        secret, (port, ranks_port, transfer_port) = self.owner.placer.secret(address), first.free_ports(3)
        is_local = config.workers == "local"
        launch = Launch(0, self.slot * config.num_ranks * is_local, address, ranks_port if others else None)
        for rank, place in enumerate(others, 1):
            place.start(FOLLOWER, [replace(launch, rank=rank).spelled()])
        if config.expert_parallel:
            launch = Launch(self.index, launch.position, *self._meet(meeting, (address, ranks_port)))
        own = config.changed() | ({} if is_local else {"threads": config.threads or 1, "cluster_address": address})
        own |= {"transfer_port": config.transfer_port + self.index} if config.transfer_port else {}
        own |= {"transfer_port": transfer_port} if self.is_prefill else {}
        arguments = address, str(port), self.owner.checkpoint, json.dumps(own), launch.spelled()
        inheritance = replace(self.owner.keeper.inheritance(), spool=self.owner.placer.spool)
        first.start("headrace.service.replicas.main", (*arguments, json.dumps(asdict(inheritance))))
        return ReplicaConnection(self.name, self.is_prefill, first, f"tcp://{address}:{port}", secret)

    def _meet(self, meeting: Meeting, own: tuple[str, int]) -> tuple[str, int]:
        meeting.point = own if self.index == 0 else meeting.point
        while meeting.point is None:
            if self._retired.wait(_WATCH_SECONDS) or meeting.is_off:
                raise StartupError("the first of the replicas that share experts did not start")
        return meeting.point

    def _listen(self, link: ReplicaConnection, places: Sequence[Place], meeting: Meeting) -> str:
        patience, name = self.owner.config.watchdog_timeout, f"replica {self.name}"
        # Counts its own rounds rather than seconds, so that a machine that was frozen as a whole kills nothing.
        missed, round_ends, is_serving = 0, 0.0, False
        while not (self._retired.is_set() or link.verdict):
            for (payload,) in link.channel.receive(_WATCH_SECONDS):
                match message := messages.decode_from_engine(payload.buffer):
                    case messages.Welcome(model):
                        link.model, is_serving = model, True
                        threading.Thread(target=self._join, args=[link], daemon=True).start()
                    case messages.Beat():
                        missed = 0
                    case messages.Reply():
                        link.note_reply(message)
                    case _:
                        self.owner.hear(link, message)
            if link.channel.broken:
                link.close()
                self.owner.lose(link)  # before asking a machine that may have gone
                time.sleep(_WATCH_SECONDS)
                return places[0].ending(name) or f"{name} has fallen silent, or has another secret"
            if meeting.is_off:
                return "another of the replicas that share experts has ended"
            if (now := time.monotonic()) >= round_ends:
                missed, round_ends = missed + is_serving, now + _WATCH_SECONDS
                if missed * _WATCH_SECONDS > patience:
                    return f"{name} made no progress for {patience:g} s (watchdog_timeout), and was killed"
                for finish in () if is_serving else filter(None, (place.ending(name) for place in places)):
                    return finish
        return link.verdict or f"{name} was removed"

    def _join(self, link: ReplicaConnection) -> None:
        try:
            self.owner.admit(link)
        except HeadraceError as error:
            link.verdict = f"replica {self.name} could not be brought up to date: {error}"
        else:
            self._has_joined = True
            self.failure = None
            with contextlib.suppress(InvalidStateError):
                self.started.set_result(None)

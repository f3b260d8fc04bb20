"""The replicas that there are, and those of them that serve."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait

from headrace.api.config import ExecutorConfig
from headrace.base.errors import RequestError
from headrace.control.keeper import Keeper
from headrace.service import messages
from headrace.service.replicas.link import ReplicaConnection
from headrace.service.replicas.placement import Placer
from headrace.service.replicas.replica import Meeting, Replica

_POLL_SECONDS = 0.05

Hear = Callable[[ReplicaConnection, messages.FromEngine | None], None]
"""None says that the replica has gone."""


class Fleet:
    def __init__(self, checkpoint: str, config: ExecutorConfig, keeper: Keeper, hear: Hear) -> None:
        self.checkpoint, self.config, self._hear = checkpoint, config, hear
        self.keeper = keeper
        self.placer = _open_placer(config, keeper.spool)
        self.admit: Callable[[ReplicaConnection], None] = self.enlist
        self.replicas: tuple[Replica, ...] = ()
        self.links: tuple[ReplicaConnection, ...] = ()
        """Of those that serve, in their order. Replaced whole, like `replicas`, so any thread may read it."""
        self._lock, self._scaling, self._meeting = threading.Lock(), threading.Lock(), Meeting()

    def meeting(self) -> Meeting:
        with self._lock:
            if self._meeting.is_off or not self.config.expert_parallel:
                self._meeting = Meeting()
            return self._meeting

    def enlist(self, link: ReplicaConnection) -> None:
        with self._lock:
            if not link.is_closed:
                order = [replica.name for replica in self.replicas]
                self.links = tuple(sorted([*self.links, link], key=lambda one: order.index(one.name)))

    def hear(self, link: ReplicaConnection, message: messages.FromEngine) -> None:
        self._hear(link, message)

    def lose(self, link: ReplicaConnection) -> None:
        with self._lock:
            self.links = tuple(one for one in self.links if one is not link)
        self._hear(link, None)

    def why_unready(self) -> str:
        """Says why no replica takes requests."""
        for link in self.links:
            if link.lost_weights:
                return link.lost_weights
        for replica in self.replicas:
            if replica.failure:
                return f"no replica is ready, and the last start of replica {replica.name} failed: {replica.failure}"
        return "no replica is ready; try again"

    def count(self, is_prefill: bool) -> int:
        return sum(replica.is_prefill == is_prefill for replica in self.replicas)

    def scale(self, decoding: int | None, prefilling: int | None) -> None:
        """Returns when the new ones serve and the surplus ones have gone. If one cannot start, none is added."""
        with self._scaling:
            given = {False: decoding, True: prefilling}
            wanted = {role: self.count(role) if count is None else count for role, count in given.items()}
            needed, known = sum(wanted.values()) * self.config.num_ranks, len(self.config.device_ids)
            if 0 < known < needed:
                raise RequestError(f"that takes {needed} GPUs, but device_ids has {known}")
            self._remove([one for one in self.replicas if one.index >= wanted[one.is_prefill]])
            self._add([(index, role) for role in wanted for index in range(self.count(role), wanted[role])])

    def _add(self, members: Sequence[tuple[int, bool]]) -> None:
        taken = {replica.slot for replica in self.replicas}
        slots = (slot for slot in itertools.count() if slot not in taken)
        with self._lock:
            added = [Replica(*member, slot, self) for member, slot in zip(members, slots, strict=False)]
            self.replicas = tuple(sorted([*self.replicas, *added], key=lambda one: (one.is_prefill, one.index)))
        for start in wait([replica.started for replica in added], return_when=FIRST_EXCEPTION).done:
            if error := start.exception():
                self._remove(added)
                raise error

    def _remove(self, leaving: Sequence[Replica]) -> None:
        """What is still open after `drain_timeout` moves to the others."""
        deadline, links = time.monotonic() + self.config.drain_timeout, [one.link for one in leaving if one.link]
        for link in links:
            link.is_leaving = True
        while any(link.open_jobs for link in links) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        self.retire(leaving)

    def retire(self, leaving: Sequence[Replica]) -> None:
        for replica in leaving:
            replica.retire()
        for replica in leaving:
            replica.await_end()
        with self._lock:
            self.replicas = tuple(replica for replica in self.replicas if replica not in leaving)


def _open_placer(config: ExecutorConfig, spool: int) -> Placer:
    if config.workers == "local":
        return Placer(spool)
    from headrace.service.replicas.ray_placement import RayPlacer

    return RayPlacer(config)

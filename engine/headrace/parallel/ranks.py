"""Rank 0's link to the other ranks."""

import contextlib
import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace

import safetensors.torch
import torch
import zmq

from headrace.api.config import ExecutorConfig
from headrace.base.errors import StartupError, UnavailableError, first_line
from headrace.ipc.auth import inherited_secret, new_family
from headrace.ipc.channel import Channel
from headrace.ipc.codec import encode
from headrace.ipc.followers import FOLLOWER
from headrace.ipc.launch import Launch
from headrace.ipc.processes import ChildProcess
from headrace.models.loading import Model
from headrace.parallel import commands
from headrace.parallel.collectives import LinkedShard
from headrace.parallel.groups import open_store

_WATCH_SECONDS = 0.25
_ARRIVAL_SECONDS = 600
_CAUSE_SECONDS = 1.0  # a collective fails a moment before the reason arrives


class RankLostError(UnavailableError):
    """The ranks are out of step for good."""


class Ranks:
    """Orders that go with collectives come from one thread at a time, and others from any."""

    def __init__(self, config: ExecutorConfig, launch: Launch, on_loss: Callable[[str], object]) -> None:
        self.others, self._config, self._launch, self._on_loss = range(1, config.num_ranks), config, launch, on_loss
        self.read_weight: Callable[[str], torch.Tensor] | None = None
        self._identities: dict[int, bytes] = {}
        self._numbers, self._lock, self._depth = itertools.count(1), threading.Lock(), 0
        self._answers = {(0, rank): Future[commands.Done]() for rank in self.others}
        self._arrivals = list(self._answers.values())
        self._over, self._reason = threading.Event(), "the engine has been shut down"
        secret, environment = (inherited_secret(launch.address), {}) if launch.port else new_family()
        self._channel = Channel(zmq.ROUTER, copies=False, secret=secret)
        port = self._channel.listen(launch.address, launch.port)
        launches = (replace(launch, rank=rank, position=launch.position + rank, port=port) for rank in self.others)
        self._children = (
            {} if launch.port else {one.rank: ChildProcess(FOLLOWER, [one.spelled()], environment) for one in launches}
        )
        self._watcher = threading.Thread(target=self._watch, name="headrace-ranks", daemon=True)
        self._watcher.start()

    def open(self, model: Model) -> None:
        deadline = time.monotonic() + _ARRIVAL_SECONDS
        for rank, arrival in zip(self.others, self._arrivals, strict=True):
            try:
                arrival.result(deadline - time.monotonic())
            except TimeoutError:
                raise StartupError(f"rank {rank} did not come within {_ARRIVAL_SECONDS} s") from None
        self.ask(commands.Open(str(model.folder), json.dumps(self._config.changed())))()

    def join(self, device: torch.device) -> tuple[LinkedShard, Callable[[], int]]:
        """Also gives what waits until the others have loaded, and says the least memory that one has left."""
        self._store = open_store(self._launch.address, 0, hosts=True)
        answers = self.ask(commands.Join(self._store.port))
        return LinkedShard.join(self._store, 0, self._config.parallel_config, device), lambda: min(
            one.value for one in answers()
        )

    def tell(self, rank: int, order: commands.Order, number: int = 0) -> None:
        with self._lock:
            if self._over.is_set():
                raise RankLostError(self._reason)
            with contextlib.suppress(zmq.ZMQError):
                return self._channel.send(self._identities[rank], encode((number, order)))
        raise self._lose(f"rank {rank} has gone")

    def ask(self, order: commands.Order) -> Callable[[], list[commands.Done]]:
        """All of them. Calling the result waits for their answers."""
        number, answers = next(self._numbers), [Future[commands.Done]() for _ in self.others]
        for rank, answer in zip(self.others, answers, strict=True):
            self._answers[number, rank] = answer
            self.tell(rank, order, number)
        return lambda: [answer.result() for answer in answers]

    @contextlib.contextmanager
    def together(self, order: commands.Order) -> Iterator[None]:
        """The others do the same as the block. What that calls in turn is part of it, and needs no order."""
        self._depth += 1
        try:
            with self.in_step():
                answers = self.ask(order) if self._depth == 1 else list
                yield
                answers()
        finally:
            self._depth -= 1

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """An error in the block leaves the others in a collective that will never end."""
        try:
            yield
        except Exception as error:
            self._over.wait(_CAUSE_SECONDS)
            raise self._lose(f"rank 0 failed: {first_line(error)}") from error

    def _lose(self, reason: str) -> RankLostError:
        if self._end(reason, patience=0):
            self._on_loss(reason)
        return RankLostError(self._reason)

    def _end(self, reason: str, patience: float) -> bool:
        """Nobody learns of it before the children have gone, which also ends a collective that waits for them."""
        with self._lock:
            if self._over.is_set():
                return False
            for child in self._children.values():
                child.dismiss(patience)
            self._reason = reason
            self._over.set()
            while self._answers:
                self._answers.popitem()[1].set_exception(RankLostError(reason))
        return True

    def _watch(self) -> None:
        try:
            while not self._over.is_set():
                for identity, payload in self._channel.receive(_WATCH_SECONDS):
                    self._handle(identity.bytes, commands.decode_answer(payload.buffer))
                for rank, child in self._children.items():
                    if finish := child.ending(f"rank {rank}"):
                        self._lose(finish)
                for rank in list(self._identities):
                    self.tell(rank, commands.Ping())
        except Exception as error:
            self._lose(first_line(error))

    def _handle(self, identity: bytes, answer: commands.Answer) -> None:
        if isinstance(answer, commands.Hello):
            if answer.rank not in self.others or self._identities.setdefault(answer.rank, identity) != identity:
                raise RankLostError(f"a second process came as rank {answer.rank}")
            answer = commands.Done(0)
        rank = next(rank for rank, own in self._identities.items() if own == identity)
        match answer:
            case commands.Done(number):
                with self._lock:
                    if waiting := self._answers.pop((number, rank), None):
                        waiting.set_result(answer)
            case commands.Want(name) if self.read_weight:
                self.tell(rank, commands.Weight(safetensors.torch.save({name: self.read_weight(name).contiguous()})))
            case commands.Failed(reason):
                self._lose(f"on rank {rank}, {reason}")

    def close(self) -> None:
        with self._lock:
            for identity in () if self._over.is_set() else self._identities.values():
                with contextlib.suppress(zmq.ZMQError):
                    self._channel.send(identity, encode((0, commands.Stop())))
        self._end(self._reason, patience=1)
        self._watcher.join()
        self._channel.close(linger_seconds=1)
        self.read_weight = None

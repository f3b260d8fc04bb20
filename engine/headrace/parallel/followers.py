"""Rank 0's link to the other ranks of its engine, which are called its followers."""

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
from headrace.ipc.auth import inherited_secret, new_child_secret
from headrace.ipc.channel import Channel
from headrace.ipc.codec import encode
from headrace.ipc.followers import FOLLOWER_MODULE
from headrace.ipc.launch import Launch
from headrace.ipc.processes import ChildProcess
from headrace.models.loading import Model
from headrace.parallel import commands
from headrace.parallel.collectives import DistributedShard
from headrace.parallel.groups import open_store

_WATCH_SECONDS = 0.25
_ARRIVAL_SECONDS = 600
_CAUSE_SECONDS = 1.0
"""How long rank 0 waits for a follower's reason, since a collective fails a moment before that arrives."""
_HELLO_ID = 0
"""No command that gets a reply has this id, so a follower's `Hello` is awaited under it."""


class RankLostError(UnavailableError):
    """The ranks are out of step for good."""


class Followers:
    """Sends commands to the followers, and watches them from a thread of its own.

    Commands that go with collectives must come from one thread at a time. The others may come from any.
    """

    def __init__(self, config: ExecutorConfig, launch: Launch, on_loss: Callable[[str], object]) -> None:
        """Starts the followers as child processes, unless `launch` has a port, at which others will have them call."""
        self.ranks = range(1, config.num_ranks)
        self.read_weight: Callable[[str], torch.Tensor] | None = None
        """Gives the followers the tensors of a weight update."""
        self._config = config
        self._launch = launch
        self._on_loss = on_loss
        self._lock = threading.Lock()
        self._identities: dict[int, bytes] = {}
        """By rank, the ZeroMQ identity of each follower that has arrived."""
        self._command_ids = itertools.count(1)
        self._replies = {(_HELLO_ID, rank): Future[commands.Done]() for rank in self.ranks}
        """The replies that are awaited, by (command id, rank)."""
        self._arrivals = list(self._replies.values())
        self._mirror_depth = 0
        self._shard: DistributedShard | None = None
        self._has_ended = threading.Event()
        self._end_reason = "the engine has been shut down"

        secret, environment = (inherited_secret(launch.address), {}) if launch.port else new_child_secret()
        self._channel = Channel(zmq.ROUTER, copies=False, secret=secret)
        port = self._channel.listen(launch.address, launch.port)
        self._children: dict[int, ChildProcess] = {}
        if not launch.port:
            for rank in self.ranks:
                child_launch = replace(launch, rank=rank, gpu_index=launch.gpu_index + rank, port=port)
                self._children[rank] = ChildProcess(FOLLOWER_MODULE, [child_launch.to_json()], environment)
        self._watcher = threading.Thread(target=self._watch, name="headrace-ranks", daemon=True)
        self._watcher.start()

    def open(self, model: Model) -> None:
        """Waits until all followers have arrived, and have opened the checkpoint and their devices."""
        deadline = time.monotonic() + _ARRIVAL_SECONDS
        for rank, arrival in zip(self.ranks, self._arrivals, strict=True):
            try:
                arrival.result(deadline - time.monotonic())
            except TimeoutError:
                raise StartupError(f"rank {rank} did not come within {_ARRIVAL_SECONDS} s") from None
        wait_for_replies = self.call(commands.Open(str(model.folder), json.dumps(self._config.changed())))
        wait_for_replies()

    def join(self, device: torch.device) -> tuple[DistributedShard, Callable[[], list[commands.Done]]]:
        """Opens the process groups. Returns rank 0's shard, and a function that waits for the replies to `Join`."""
        self._store = open_store(self._launch.address, 0, hosts=True)
        wait_for_replies = self.call(commands.Join(self._store.port))
        self._shard = DistributedShard.open(self._store, 0, self._config.parallel_config, device)
        self._shard.connect(device)
        self.check()
        return self._shard, wait_for_replies

    def check(self) -> None:
        """Raises if the ranks have ended."""
        if self._has_ended.is_set():
            raise RankLostError(self._end_reason)

    def send(self, rank: int, command: commands.Command, command_id: int = 0) -> None:
        """Sends a command to one follower. Without an id, it gets no reply."""
        with self._lock:
            self.check()
            with contextlib.suppress(zmq.ZMQError):
                self._channel.send(self._identities[rank], encode((command_id, command)))
                return
        raise self._report_loss(f"rank {rank} has gone")

    def call(self, command: commands.Command) -> Callable[[], list[commands.Done]]:
        """Sends a command to all followers, and returns a function that waits for their replies."""
        command_id = next(self._command_ids)
        replies = [Future[commands.Done]() for _ in self.ranks]
        for rank, reply in zip(self.ranks, replies, strict=True):
            self._replies[command_id, rank] = reply
            self.send(rank, command, command_id)
        return lambda: [reply.result() for reply in replies]

    @contextlib.contextmanager
    def mirror(self, command: commands.Command) -> Iterator[None]:
        """Has the followers carry out the command while rank 0 does the same in the block.

        A nested use sends nothing, since the followers make the same nested calls by themselves.
        """
        self._mirror_depth += 1
        try:
            with self.lockstep():
                wait_for_replies = self.call(command) if self._mirror_depth == 1 else None
                yield
                if wait_for_replies is not None:
                    wait_for_replies()
        finally:
            self._mirror_depth -= 1

    @contextlib.contextmanager
    def lockstep(self) -> Iterator[None]:
        """Ends all ranks if the block raises, since that leaves the followers in a collective that will never end."""
        try:
            yield
        except Exception as error:
            self._has_ended.wait(_CAUSE_SECONDS)
            raise self._report_loss(f"rank 0 failed: {first_line(error)}") from error

    def close(self) -> None:
        with self._lock:
            if not self._has_ended.is_set():
                for identity in self._identities.values():
                    with contextlib.suppress(zmq.ZMQError):
                        self._channel.send(identity, encode((0, commands.Stop())))
        self._end(self._end_reason, grace_seconds=1)
        self._watcher.join()
        self._channel.close(linger_seconds=1)
        self.read_weight = None

    def _report_loss(self, reason: str) -> RankLostError:
        """Ends all ranks, and returns the error to raise. Only the first reason counts."""
        if self._end(reason, grace_seconds=0):
            self._on_loss(reason)
        return RankLostError(self._end_reason)

    def _end(self, reason: str, grace_seconds: float) -> bool:
        """Ends the children, and fails all awaited replies. Returns False if that has been done before.

        Nobody learns of the end before the children have gone. That also ends a Gloo collective that waits for them,
        whereas NCCL's would wait forever unless its group is aborted.
        """
        with self._lock:
            if self._has_ended.is_set():
                return False
            for child in self._children.values():
                child.stop(grace_seconds)
            self._end_reason = reason
            self._has_ended.set()
            while self._replies:
                _, reply = self._replies.popitem()
                reply.set_exception(RankLostError(reason))
            if self._shard is not None:
                self._shard.abort()
                self._shard = None
        return True

    def _watch(self) -> None:
        try:
            while not self._has_ended.is_set():
                for identity, payload in self._channel.receive(_WATCH_SECONDS):
                    self._handle(identity.bytes, commands.decode_reply(payload.buffer))
                for rank, child in self._children.items():
                    if reason := child.exit_reason(f"rank {rank}"):
                        self._report_loss(reason)
                for rank in list(self._identities):
                    self.send(rank, commands.Ping())
        except Exception as error:
            self._report_loss(first_line(error))

    def _handle(self, identity: bytes, reply: commands.Reply) -> None:
        if isinstance(reply, commands.Hello):
            if reply.rank not in self.ranks or self._identities.setdefault(reply.rank, identity) != identity:
                raise RankLostError(f"a second process came as rank {reply.rank}")
            reply = commands.Done(_HELLO_ID)
        rank = next(rank for rank, known in self._identities.items() if known == identity)
        match reply:
            case commands.Done(command_id):
                with self._lock:
                    if awaited := self._replies.pop((command_id, rank), None):
                        awaited.set_result(reply)
            case commands.WantWeight(name) if self.read_weight:
                self.send(rank, commands.Weight(safetensors.torch.save({name: self.read_weight(name).contiguous()})))
            case commands.Failed(reason):
                self._report_loss(f"on rank {rank}, {reason}")

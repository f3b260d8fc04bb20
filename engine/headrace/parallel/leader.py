"""Starts rank 0 of a sharded engine, and has the followers repeat every change to its worker."""

import functools
import hashlib
from collections.abc import Callable, Collection

from headrace.adapters.bank import MakeBank
from headrace.api.config import ExecutorConfig
from headrace.ipc.launch import Launch
from headrace.models.checkpoint.weight_source import WeightSource
from headrace.models.layers.shard import Shard
from headrace.models.loading import Model
from headrace.parallel import commands
from headrace.parallel.adapter_bank import LeaderBank
from headrace.parallel.followers import Followers
from headrace.parallel.model_runner import LeaderModelRunner
from headrace.runner.model_loader import LoadedModel
from headrace.runner.model_runner import ModelRunner, RunnerSetup
from headrace.runner.sizing import Capacity
from headrace.runner.topology import Topology
from headrace.runner.worker import Worker, WorkerSetup
from headrace_kernels.interface import Kernels


class ShardedTopology(Topology):
    """Rank 0 of an engine with tensor or pipeline parallelism."""

    def __init__(self, config: ExecutorConfig, launch: Launch, on_loss: Callable[[str], object]) -> None:
        self._followers = Followers(config, launch, on_loss)

    def join(self, model: Model, kernels: Kernels) -> Shard:
        self._followers.open(model)
        shard, self._wait_until_loaded = self._followers.join(kernels.device)
        return shard

    def bank_factory(self, loaded: LoadedModel) -> MakeBank:
        return functools.partial(LeaderBank, self._followers, loaded)

    def min_follower_memory(self) -> float:
        return min(reply.value for reply in self._wait_until_loaded())

    def make_worker(self, setup: WorkerSetup, capacity: Capacity) -> Worker:
        with self._followers.mirror(commands.Build(capacity)):
            return LeaderWorker(setup, capacity, self._followers)

    def close(self) -> None:
        self._followers.close()


class LeaderWorker(Worker):
    """Rank 0's worker, which stands for the workers of all ranks."""

    def __init__(self, setup: WorkerSetup, capacity: Capacity, followers: Followers) -> None:
        self._followers = followers  # The base class needs this while it builds the runner.
        super().__init__(setup, capacity)

    def release(self, tags: Collection[str]) -> None:
        with self._followers.mirror(commands.Release(list(tags))):
            super().release(tags)

    def resume(self, tags: Collection[str]) -> None:
        with self._followers.mirror(commands.Resume(list(tags))):
            super().resume(tags)

    def load_weights(self, source: WeightSource) -> None:
        names = [name for name in source.shapes if source.tied_aliases.get(name, name) in source.replaced]
        self._followers.read_weight = lambda name: source.replaced[source.tied_aliases.get(name, name)]
        with self._followers.mirror(commands.UpdateWeights(names)):
            super().load_weights(source)

    def checksum(self) -> str | None:
        wait_for_replies = self._followers.call(commands.Checksum())
        local_checksum = super().checksum()
        checksums = [local_checksum, *(reply.value for reply in wait_for_replies())]
        if local_checksum is None:
            return None
        return hashlib.sha256(repr(checksums).encode()).hexdigest()

    def close(self) -> None:
        self._followers.close()
        super().close()

    def _make_runner(self, setup: RunnerSetup) -> ModelRunner:
        return LeaderModelRunner(setup, self._followers, is_pipeline=self.shard.pp_size > 1)

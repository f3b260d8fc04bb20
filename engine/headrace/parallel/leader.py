"""Rank 0's device, whose every change the other ranks make too."""

import functools
import hashlib
from collections.abc import Callable, Collection
from typing import Any

from headrace.adapters.bank import MakeBank
from headrace.api.config import ExecutorConfig
from headrace.ipc.launch import Launch
from headrace.models.checkpoint.weight_source import WeightSource
from headrace.models.layers.shard import Shard
from headrace.models.loading import Model
from headrace.parallel import commands
from headrace.parallel.adapter_bank import LeadingBank
from headrace.parallel.model_runner import LeaderModelRunner
from headrace.parallel.ranks import Ranks
from headrace.runner.model_loader import LoadedModel
from headrace.runner.model_runner import ModelRunner
from headrace.runner.sizing import Capacity
from headrace.runner.topology import Topology
from headrace.runner.worker import Worker
from headrace_kernels.interface import Kernels


class Sharded(Topology):
    def __init__(self, config: ExecutorConfig, launch: Launch, on_loss: Callable[[str], object]) -> None:
        self._ranks = Ranks(config, launch, on_loss)

    def join(self, model: Model, kernels: Kernels) -> Shard:
        self._ranks.open(model)
        shard, self._least_memory = self._ranks.join(kernels.device)
        return shard

    def bank(self, loaded: LoadedModel) -> MakeBank:
        return functools.partial(LeadingBank, self._ranks, loaded.cuts)

    def memory_elsewhere(self) -> float:
        return self._least_memory()

    def device(self, capacity: Capacity, *parts: Any) -> Worker:
        with self._ranks.together(commands.Build(capacity)):
            return _LeadingDevice(self._ranks, capacity, *parts)

    def close(self) -> None:
        self._ranks.close()


class _LeadingDevice(Worker):
    def __init__(self, ranks: Ranks, *parts: Any) -> None:
        self._ranks = ranks
        super().__init__(*parts)

    def _make_runner(self, *parts: Any) -> ModelRunner:
        return LeaderModelRunner(self._ranks, self.shard.pp_size > 1, *parts)

    def release(self, tags: Collection[str]) -> None:
        with self._ranks.together(commands.Release(list(tags))):
            super().release(tags)

    def resume(self, tags: Collection[str]) -> None:
        with self._ranks.together(commands.Resume(list(tags))):
            super().resume(tags)

    def load_weights(self, source: WeightSource) -> None:
        names = [name for name in source.shapes if source.twins.get(name, name) in source.replaced]
        self._ranks.read_weight = lambda name: source.replaced[source.twins.get(name, name)]
        with self._ranks.together(commands.Update(names)):
            super().load_weights(source)

    def checksum(self) -> str | None:
        answers, own = self._ranks.ask(commands.Checksum()), super().checksum()
        checksums = [own, *(answer.value for answer in answers())]
        return own and hashlib.sha256(repr(checksums).encode()).hexdigest()

    def close(self) -> None:
        self._ranks.close()
        super().close()

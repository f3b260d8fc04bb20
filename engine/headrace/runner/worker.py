"""What an engine keeps on its device, in parts that can be freed and built again."""

import dataclasses
import gc
from collections.abc import Collection, Mapping

import numpy as np
import torch

from headrace.adapters.store import AdapterStore
from headrace.api.layer_configs import LoadConfig, StorageConfig
from headrace.base.host import release_freed_memory
from headrace.kv.storage.entries import EntryFormat
from headrace.kv.storage.tier import StorageTier, Store
from headrace.models.checkpoint.weight_source import WeightSource
from headrace.models.heads.interface import DraftHead
from headrace.models.layers.kv_cache_spec import KvCacheSpec
from headrace.models.layers.network import Network
from headrace.runner.block_copier import pinned_copy
from headrace.runner.checksum import weights_checksum
from headrace.runner.custom_processors import CustomProcessor
from headrace.runner.kv_identity import entry_format
from headrace.runner.model_loader import LoadedModel, load_network
from headrace.runner.model_runner import KvPools, ModelRunner, RunnerSetup
from headrace.runner.sizing import Capacity, NotEnoughMemoryError
from headrace_kernels.interface import Kernels


def cuda_index(device: torch.device) -> int:
    """Returns the argument for `torch.cuda.device` and `set_device`. For a CPU it is -1, which makes them no-ops."""
    return device.index if device.type == "cuda" else -1


@dataclasses.dataclass(frozen=True)
class WorkerSetup:
    """All that a worker is built from, but for its capacity. Whoever keeps this keeps the first weights alive."""

    load_config: LoadConfig
    kernels: Kernels
    loaded: LoadedModel
    adapters: AdapterStore | None
    kv_spec: KvCacheSpec
    processors: Mapping[str, CustomProcessor]
    head: DraftHead | None = None


class Worker:
    """Owns the three parts that have the tags "weights", "kv_cache" and "graphs".

    The model runner holds the graphs and a step's buffers. They point into the weights and the KV pool, so they are
    released with either.
    """

    def __init__(self, setup: WorkerSetup, capacity: Capacity) -> None:
        self.kernels = setup.kernels
        self.adapters = setup.adapters
        self.source = setup.loaded.source
        self.tower = setup.loaded.tower
        self.shard = setup.loaded.shard
        self.runner: ModelRunner | None = None
        self._load_config = setup.load_config
        self._kv_spec = setup.kv_spec
        self._processors = setup.processors
        self._head = setup.head
        self._quantization = setup.loaded.quantization
        self._capacity = capacity
        self._network: Network | None = setup.loaded.network
        self._pools: KvPools | None = None
        self._past_expert_load: np.ndarray | None = None
        """The sum over the runners that have been released."""
        self.resume(["kv_cache", "graphs"])

    @property
    def released(self) -> set[str]:
        parts = {"weights": self._network, "kv_cache": self._pools, "graphs": self.runner}
        return {tag for tag, part in parts.items() if part is None}

    def release(self, tags: Collection[str]) -> None:
        """Frees the parts with these tags, and the graphs in any case."""
        runner = self.runner
        if runner is not None:
            self._past_expert_load = self.expert_load()
            self.runner = None
            runner.free()
        if "weights" in tags:
            self._network = None
        if "kv_cache" in tags:
            self._pools = None
        gc.collect()
        release_freed_memory()
        torch.cuda.empty_cache()

    def resume(self, tags: Collection[str]) -> None:
        """Builds the parts with these tags again. The graphs come back as soon as both other parts are there."""
        with torch.cuda.device(cuda_index(self.kernels.device)):
            if "weights" in tags and self._network is None:
                self._load(self.source)
            if "kv_cache" in tags and self._pools is None:
                self._pools = KvPools.allocate(self.kernels, self._capacity, self._kv_spec)
            if self.runner is None and self._network is not None and self._pools is not None:
                self._start_runner(self._network, self._pools)

    def load_weights(self, source: WeightSource) -> None:
        """Replaces the weights. The KV pool makes room, so that the old ones can stay until the new ones are whole."""
        released = self.released
        if "weights" in released:
            self._use_source(source)
            return
        self.release(["kv_cache"])
        try:
            if not self._try_load(source):
                self.release(["weights"])
                self._load(source)
        finally:
            self.release([])  # This returns the memory of whichever weights are left over.
            self.resume({"weights", "kv_cache"} - released)

    def entry_format(self, weights_digest: str) -> EntryFormat:
        """Returns the format of the blocks that leave the process, for a store or for a peer."""
        weights_digest += self._head.digest if self._head else ""
        return entry_format(weights_digest, self.source.model.spec, self._kv_spec, self.kernels, self._quantization)

    def open_storage(self, store: Store, config: StorageConfig, weights_digest: str) -> StorageTier:
        return StorageTier(
            store,
            self.entry_format(weights_digest),
            config.storage_write_policy,
            config.storage_prefetch_policy,
            config.storage_timeout,
            pinned_copy if self.kernels.device.type == "cuda" else np.asarray,
        )

    def expert_load(self) -> np.ndarray | None:
        """Returns how many tokens each expert has had since the start. Any thread may call it."""
        runner = self.runner
        past = self._past_expert_load
        current = runner.expert_load() if runner else None
        if current is None:
            return past
        return current if past is None else current + past

    def checksum(self) -> str | None:
        """Returns a digest of the weights on the device, or None while they are released."""
        network = self._network
        return None if network is None else weights_checksum(network)

    def close(self) -> None:
        self._network = None
        self._pools = None
        self.runner = None
        self.tower = None
        self._head = None
        model = dataclasses.replace(self.source.model, module=None, reopen=None)
        self.source = WeightSource(model, {}, {}, "the engine has been shut down")

    def _start_runner(self, network: Network, pools: KvPools) -> None:
        adapter_slots = self.adapters.bank.slots if self.adapters else None
        runner = self._make_runner(
            RunnerSetup(
                self.kernels, network, self._capacity, self._processors, self._kv_spec, pools, adapter_slots, self._head
            )
        )
        runner.warm_up()
        self.runner = runner

    def _make_runner(self, setup: RunnerSetup) -> ModelRunner:
        """Rank 0 of a sharded engine overrides this."""
        return ModelRunner(setup)

    def _load(self, source: WeightSource) -> None:
        model = dataclasses.replace(source.model, weights=source.open())
        loaded = load_network(model, self._load_config, self.kernels, self.shard, with_digest=False)
        source.check_restorable()  # The files may have been rewritten while they were read.
        self._network = loaded.network
        self.tower = loaded.tower
        self._use_source(source)

    def _use_source(self, source: WeightSource) -> None:
        self.source = source
        if self.adapters:
            self.adapters.source = source

    def _try_load(self, source: WeightSource) -> bool:
        try:
            self._load(source)
        except (torch.OutOfMemoryError, NotEnoughMemoryError):
            return False
        return True

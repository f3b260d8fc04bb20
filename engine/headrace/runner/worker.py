"""What an engine keeps on its device, in parts that can be freed and built again."""

import dataclasses
import gc
import hashlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from headrace.adapters.store import AdapterStore
from headrace.api.layer_configs import (
    LoadConfig,
    StorageConfig,
)
from headrace.base.host import release_freed_memory
from headrace.kv.storage.entries import EntryFormat
from headrace.kv.storage.tier import Storage, Store
from headrace.models.checkpoint.weight_source import WeightSource
from headrace.models.layers.kv_cache_spec import KvCacheSpec
from headrace.models.layers.network import Network
from headrace.runner.custom_processors import Processor
from headrace.runner.kv_identity import entry_format, open_storage
from headrace.runner.model_loader import LoadedModel, load_network
from headrace.runner.model_runner import ModelRunner, Pools, make_pools
from headrace.runner.sizing import Capacity, NotEnoughMemoryError
from headrace_kernels.interface import Kernels


class Worker:
    """The runner holds the graphs and a step's buffers. They point into the weights and the pool, so go with either."""

    def __init__(
        self,
        capacity: Capacity,
        config: LoadConfig,
        kernels: Kernels,
        loaded: LoadedModel,
        adapters: AdapterStore | None,
        attention: KvCacheSpec,
        processors: Mapping[str, Processor],
    ) -> None:
        self.kernels, self.adapters, self.source, self.tower = kernels, adapters, loaded.source, loaded.tower
        self._config, self._attention, self._capacity, self._processors = config, attention, capacity, processors
        self._quantization, self.shard = loaded.quantization, loaded.shard
        self._network: Network | None = loaded.network
        self._pools: Pools | None = None
        self._earlier_load: np.ndarray | None = None
        self.runner: ModelRunner | None = None
        self.resume(["kv_cache", "graphs"])

    @property
    def released(self) -> set[str]:
        parts = {"weights": self._network, "kv_cache": self._pools, "graphs": self.runner}
        return {tag for tag, part in parts.items() if part is None}

    def release(self, tags: Collection[str]) -> None:
        if (runner := self.runner) is not None:
            self._earlier_load, self.runner = self.expert_load(), None
            runner.free()
        self._network = None if "weights" in tags else self._network
        self._pools = None if "kv_cache" in tags else self._pools
        gc.collect()
        release_freed_memory()
        torch.cuda.empty_cache()

    def resume(self, tags: Collection[str]) -> None:
        """The graphs come back with the last of the other two."""
        with torch.cuda.device(self.kernels.device.index if self.kernels.device.type == "cuda" else -1):
            self._resume(tags)

    def _resume(self, tags: Collection[str]) -> None:
        if "weights" in tags and self._network is None:
            self._load(self.source)
        if "kv_cache" in tags and self._pools is None:
            self._pools = make_pools(self.kernels, self._capacity, self._attention)
        if self.runner is None and self._network is not None and self._pools is not None:
            parts = self._capacity, self._processors, self._attention, self._pools
            slots = self.adapters.bank.slots if self.adapters else None
            runner = self._make_runner(self.kernels, self._network, *parts, slots)
            runner.warm_up()
            self.runner = runner

    def _make_runner(self, *parts: Any) -> ModelRunner:
        return ModelRunner(*parts)

    def _load(self, source: WeightSource) -> None:
        model = dataclasses.replace(source.model, weights=source.open())
        loaded = load_network(model, self._config, self.kernels, self.shard, hashes=False)
        source.check_restorable()  # The files may have been rewritten while they were read.
        self._network, self.tower, self.source = loaded.network, loaded.tower, source

    def load_weights(self, source: WeightSource) -> None:
        """The pool makes room, so that the old weights can stay until the new ones are whole."""
        released = self.released
        if "weights" in released:
            self.source = source
            return
        self.release(["kv_cache"])
        try:
            if not self._try_load(source):
                self.release(["weights"])
                self._load(source)
        finally:
            self.release([])
            self.resume({"weights", "kv_cache"} - released)

    def _try_load(self, source: WeightSource) -> bool:
        try:
            self._load(source)
        except (torch.OutOfMemoryError, NotEnoughMemoryError):
            return False
        return True

    def entry_format(self, weights_digest: str) -> EntryFormat:
        """Of blocks that leave the process."""
        facts = self.source.model.spec, self._attention, self.kernels, self._quantization
        return entry_format(weights_digest, *facts)

    def open_storage(self, store: Store, config: StorageConfig, weights_digest: str) -> Storage:
        return open_storage(store, self.entry_format(weights_digest), config, self.kernels.device.type == "cuda")

    def expert_load(self) -> np.ndarray | None:
        """May be called from another thread."""
        earlier, own = self._earlier_load, runner.expert_load() if (runner := self.runner) else None
        return earlier if own is None else own if earlier is None else own + earlier

    def checksum(self) -> str | None:
        if self._network is None:
            return None
        digest = hashlib.sha256()
        for tensor in _tensors_in(self._network):
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def close(self) -> None:
        self._network = self._pools = self.runner = self.tower = None
        model = dataclasses.replace(self.source.model, module=None, reopen=None)
        self.source = WeightSource(model, {}, {}, "the engine has been shut down")


def _tensors_in(part: object) -> Iterator[torch.Tensor]:
    """A streamed matrix counts by its copy in host memory, since others share its place on the device."""
    if isinstance(part, torch.Tensor):
        yield part
    elif isinstance(part, torch.nn.Module):
        yield from part.state_dict().values()
    elif fetches := getattr(part, "fetches", None):
        yield from (fetch.source for fetch in fetches)
    elif isinstance(part, list | tuple):
        for member in part:
            yield from _tensors_in(member)
    elif type(part).__module__.startswith(("headrace.models.", "headrace_kernels.ops")):
        yield from _tensors_in(list(vars(part).values()))

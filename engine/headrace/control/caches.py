"""Operations on the KV cache's tiers and on adapters."""

import dataclasses
import threading
import time

from headrace.adapters.folders import read_peft
from headrace.adapters.store import AdapterStore
from headrace.api import operations as ops
from headrace.api.control_methods import Report
from headrace.api.layer_configs import StorageConfig
from headrace.base.errors import HeadraceError, RequestError, first_line
from headrace.base.option_types import show
from headrace.control.paths import Paths
from headrace.control.transfer_flush import copy_out_blocks
from headrace.control.transport import as_tensors
from headrace.engine.loop import EngineLoop
from headrace.kv.storage.opening import is_url, open_store
from headrace.kv.storage.tier import Storage
from headrace.models.checkpoint.weights import MemoryWeights

_DRAINING_SECONDS = 10


class CacheControl:
    def __init__(self, loop: EngineLoop, config: StorageConfig, paths: Paths, changing: threading.Lock) -> None:
        self.storage_config = config
        """`changing` keeps the weights as they are, since stored blocks are found by their digest."""
        self._loop, self._paths, self._changing = loop, paths, changing
        self._scheduler, self._tiers = loop.engine.scheduler, loop.engine.scheduler.kv.tiers

    def flush_cache(self, _: ops.FlushCache) -> Report:
        def flush() -> int:
            copy_out_blocks(self._loop.engine)
            return self._scheduler.flush()

        return {"blocks": self._loop.call(flush)}

    def attach_storage(self, operation: ops.AttachStorage) -> None:
        config, device = self.storage_config, self._loop.engine.worker
        assert device is not None
        if not self._scheduler.kv.prefix_caching:
            raise RequestError("storage would have no effect without prefix_caching")
        if operation.storage not in (None, config.storage):
            if is_url(str(operation.storage)):
                raise RequestError("storage must be a folder, unless it is the server that the engine started with")
            config = dataclasses.replace(config, storage=str(self._paths.writable(operation.storage)))
        with self._changing:
            if self._tiers.storage is not None:
                raise RequestError("storage is attached already; detach it first")
            if (store := open_store(config)) is None:
                raise RequestError("attach_storage needs storage, since the engine started with none")
            storage = device.open_storage(store, config, device.source.digest())
            self._loop.call(lambda: self.replace_storage(storage))

    def replace_storage(self, storage: Storage | None) -> None:
        """Between steps. The old one still writes what it was given."""
        self._scheduler.forget_fetches()
        if old := self._tiers.replace_storage(storage):
            old.close()

    def _attached(self) -> Storage:
        if self._tiers.storage is None:
            raise RequestError("no storage is attached")
        return self._tiers.storage

    def detach_storage(self, _: ops.DetachStorage) -> None:
        with self._changing:
            storage = self._attached()
            self._loop.call(lambda: self.replace_storage(None))
        storage.drain(time.monotonic() + _DRAINING_SECONDS)

    def clear_storage(self, _: ops.ClearStorage) -> None:
        storage = self._attached()
        storage.drain(time.monotonic() + _DRAINING_SECONDS)
        try:
            storage.clear()
        except Exception as error:  # of the system or of a client library
            raise HeadraceError(f"storage cannot be cleared: {first_line(error)}") from None

    def _adapters(self) -> AdapterStore:
        device = self._loop.engine.worker
        if device is None or device.adapters is None:
            raise RequestError("this engine has no slots for adapters; see max_loras")
        return device.adapters

    def load_adapter(self, operation: ops.LoadAdapter) -> None:
        store, name = self._adapters(), str(operation.name)
        if operation.config is None:
            store.add_folder(name, self._paths.allowed(operation.path), operation.pinned)
        else:
            weights, settings = MemoryWeights(as_tensors(operation.tensors)), operation.config
            store.add_pairs(
                name, lambda: read_peft(settings, weights, store.bank.info, store.prefixes), operation.pinned
            )
        if not operation.pinned:
            self._unpin(name)

    def unload_adapter(self, operation: ops.UnloadAdapter) -> None:
        if not self._adapters().remove(str(operation.name)):
            raise RequestError(f"there is no adapter {show(operation.name)}")
        self._unpin(str(operation.name))

    def _unpin(self, name: str) -> None:
        if slots := self._scheduler.attachments.slots:
            self._loop.call(lambda: slots.unpin(name))

    def list_adapters(self, _: ops.ListAdapters) -> Report:
        slots = self._scheduler.attachments.slots
        return {"adapters": self._adapters().describe(slots.resident if slots else ())}

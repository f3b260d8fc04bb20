"""Operations on the KV cache's tiers and on LoRA adapters."""

import dataclasses
import threading
import time

from headrace.adapters.peft_weights import read_peft
from headrace.adapters.store import AdapterStore
from headrace.api import operations as ops
from headrace.api.control_methods import Report
from headrace.api.layer_configs import StorageConfig
from headrace.base.errors import HeadraceError, RequestError, first_line
from headrace.base.messages import show
from headrace.control.paths import PathPolicy
from headrace.control.transfer_flush import copy_out_blocks
from headrace.control.transport import as_tensors
from headrace.engine.loop import EngineLoop
from headrace.kv.storage.opening import is_url, open_store
from headrace.kv.storage.tier import StorageTier
from headrace.models.checkpoint.weights import MemoryWeights

_DRAINING_SECONDS = 10


class CacheControl:
    def __init__(
        self, loop: EngineLoop, config: StorageConfig, paths: PathPolicy, weights_lock: threading.Lock
    ) -> None:
        self.storage_config = config
        self._loop = loop
        self._paths = paths
        self._weights_lock = weights_lock
        """It keeps the weights from changing while storage does, since stored blocks are found by their digest."""
        self._scheduler = loop.engine.scheduler
        self._tiers = loop.engine.scheduler.kv.tiers

    def flush_cache(self, _: ops.FlushCache) -> Report:
        def flush() -> int:
            copy_out_blocks(self._loop.engine)
            return self._scheduler.flush()

        return {"blocks": self._loop.call(flush)}

    def attach_storage(self, operation: ops.AttachStorage) -> None:
        config = self.storage_config
        worker = self._loop.engine.worker
        assert worker is not None
        if not self._scheduler.kv.prefix_caching:
            raise RequestError("storage would have no effect without prefix_caching")
        if operation.storage not in (None, config.storage):
            if is_url(str(operation.storage)):
                raise RequestError("storage must be a folder, unless it is the server that the engine started with")
            config = dataclasses.replace(config, storage=str(self._paths.writable(operation.storage)))
        with self._weights_lock:
            if self._tiers.storage is not None:
                raise RequestError("storage is attached already; detach it first")
            store = open_store(config)
            if store is None:
                raise RequestError("attach_storage needs storage, since the engine started with none")
            storage = worker.open_storage(store, config, worker.source.digest())
            self._loop.call(lambda: self.replace_storage(storage))

    def replace_storage(self, storage: StorageTier | None) -> None:
        """Call it between steps. The old storage still finishes the writes that it has been given."""
        self._scheduler.forget_fetches()
        if old := self._tiers.replace_storage(storage):
            old.close()

    def _attached_storage(self) -> StorageTier:
        if self._tiers.storage is None:
            raise RequestError("no storage is attached")
        return self._tiers.storage

    def detach_storage(self, _: ops.DetachStorage) -> None:
        with self._weights_lock:
            storage = self._attached_storage()
            self._loop.call(lambda: self.replace_storage(None))
        storage.drain(time.monotonic() + _DRAINING_SECONDS)

    def clear_storage(self, _: ops.ClearStorage) -> None:
        storage = self._attached_storage()
        storage.drain(time.monotonic() + _DRAINING_SECONDS)
        try:
            storage.clear()
        except Exception as error:  # The system and the client libraries raise errors of many types.
            raise HeadraceError(f"storage cannot be cleared: {first_line(error)}") from None

    def _adapter_store(self) -> AdapterStore:
        worker = self._loop.engine.worker
        if worker is None or worker.adapters is None:
            raise RequestError("this engine has no slots for adapters; see max_loras")
        return worker.adapters

    def load_adapter(self, operation: ops.LoadAdapter) -> None:
        store = self._adapter_store()
        name = str(operation.name)
        if operation.config is None:
            store.add_folder(name, self._paths.allowed(operation.path), operation.pinned)
        else:
            weights = MemoryWeights(as_tensors(operation.tensors))
            peft_config = operation.config
            store.add_tensors(
                name, lambda source: read_peft(peft_config, weights, store.bank.info, source), operation.pinned
            )
        if not operation.pinned:
            self._unpin(name)

    def unload_adapter(self, operation: ops.UnloadAdapter) -> None:
        if not self._adapter_store().remove(str(operation.name)):
            raise RequestError(f"there is no adapter {show(operation.name)}")
        self._unpin(str(operation.name))

    def _unpin(self, name: str) -> None:
        if slots := self._scheduler.attachments.slots:
            self._loop.call(lambda: slots.unpin(name))

    def list_adapters(self, _: ops.ListAdapters) -> Report:
        slots = self._scheduler.attachments.slots
        return {"adapters": self._adapter_store().describe(slots.resident if slots else ())}

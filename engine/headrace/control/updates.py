"""Operations on the weights, and on the device's memory."""

import dataclasses
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from headrace.api import operations as ops
from headrace.api.config import ExecutorConfig
from headrace.api.control_methods import Report
from headrace.base.errors import HeadraceError, RequestError, first_line
from headrace.base.messages import show
from headrace.control.caches import CacheControl
from headrace.control.groups import WeightsGroup
from headrace.control.paths import PathPolicy
from headrace.control.transfer_flush import copy_out_blocks
from headrace.control.transport import as_tensors, parse_tensor_spec, read_handle
from headrace.control.versions import VersionCounter
from headrace.engine.loop import EngineLoop
from headrace.models.checkpoint.fingerprint import Digests
from headrace.models.loading import open_model
from headrace.protocol.request import EngineRequest

_MAX_GROUPS = 16


@dataclasses.dataclass(frozen=True)
class AppliedUpdate:
    """The tensors that an update replaced, and the checkpoint that they came from, if they came from one."""

    names: frozenset[str] = frozenset()
    folder: Path | None = None
    digests: Digests = dataclasses.field(default_factory=list)


class WeightControl:
    def __init__(self, loop: EngineLoop, paths: PathPolicy, weights_lock: threading.Lock, caches: CacheControl) -> None:
        assert loop.engine.worker is not None
        self._loop = loop
        self._engine = loop.engine
        self._worker = loop.engine.worker
        self._paths = paths
        self._weights_lock = weights_lock
        self._caches = caches
        self._groups: dict[str, WeightsGroup] = {}
        self._broadcast_lock = threading.Lock()
        self._versions = VersionCounter()
        self.last_update = AppliedUpdate()

    def update_weights_from_disk(self, operation: ops.UpdateWeightsFromDisk) -> Report:
        folder = self._paths.allowed(operation.path)
        if not folder.is_dir():
            raise RequestError(f"there is no folder {show(operation.path)}")
        staged, digests = self.stage_folder(folder)
        report = self.install(operation, staged)
        self.last_update = AppliedUpdate(frozenset(staged), folder, digests)
        return report

    def stage_folder(self, folder: Path) -> tuple[dict[str, torch.Tensor], Digests]:
        """Returns a checkpoint's tensors, and the digests of the files that held them."""
        model = open_model(str(folder), ExecutorConfig(allow_pickle=False, trust_remote_code=False).load_config)
        staged = self._worker.source.stage_model(model)
        assert model.fingerprint is not None
        digests = model.fingerprint.digests()
        if None in digests or model.fingerprint.has_changed():
            raise RequestError("the checkpoint's files changed while they were read")
        return staged, digests

    def update_weights_from_tensors(self, operation: ops.UpdateWeightsFromTensors) -> Report:
        return self.install(operation, self._worker.source.stage(as_tensors(operation.tensors)))

    def update_weights_from_handles(self, operation: ops.UpdateWeightsFromHandles) -> Report:
        source = self._worker.source
        handles = {parse_tensor_spec(handle): handle for handle in operation.handles or ()}
        for spec in handles:
            source.check(spec.name, spec.shape)
        staged = source.stage({spec.name: read_handle(handle) for spec, handle in handles.items()})
        return self.install(operation, staged)

    def update_weights_from_group(self, operation: ops.UpdateWeightsFromGroup) -> Report:
        source = self._worker.source
        group = self._group(operation.group)
        if operation.source_rank == group.rank or operation.source_rank >= group.world_size:
            raise RequestError(f"source_rank is {operation.source_rank}, which is no other rank of the group")
        try:
            tensors = group.receive(
                operation.source_rank, lambda spec: source.check(spec.name, spec.shape), operation.manifest
            )
        except (HeadraceError, RuntimeError, TypeError) as error:
            # The group's ranks are out of step. Dropping it closes its connections, so the sender does not wait.
            self._groups.pop(operation.group, None)
            raise RequestError(f"{first_line(error)}; the engine has left the group") from None
        finally:
            del group  # A traceback must not keep the group open.
        return self.install(operation, source.stage(tensors))

    def install(self, operation: Any, staged: Mapping[str, torch.Tensor]) -> Report:
        """Makes the engine serve tensors that have been checked."""
        loop = self._loop
        worker = self._worker
        scheduler = self._engine.scheduler
        with self._weights_lock:
            source = worker.source.updated(staged)
            old_storage = scheduler.kv.tiers.storage
            kv_connector = self._engine.preparer.kv_connector
            digest = source.digest() if old_storage or kv_connector else ""
            version = operation.weight_version or self._versions.next_default()

            def swap() -> None:
                copy_out_blocks(self._engine)
                if operation.running == "abort":
                    loop.abort(self._has_started)
                scheduler.retract()
                scheduler.flush()
                self._engine.load_weights(source)
                if kv_connector:
                    kv_connector.entry_format = worker.entry_format(digest)
                    scheduler.flush()  # A peer may have sent blocks of the old weights meanwhile.
                storage = None
                if old_storage is not None:
                    storage = worker.open_storage(old_storage.store, self._caches.storage_config, digest)
                self._caches.replace_storage(storage)
                self._engine.set_weight_version(version)
                if operation.stay_paused:
                    loop.is_paused = True

            loop.call(swap, after_running=operation.running == "wait", is_slow=True)
            self._versions = self._versions.after_update(operation.weight_version)
            self.last_update = AppliedUpdate(frozenset(staged))
        return {"weight_version": version, "tensors": len(staged)}

    def _has_started(self, params: EngineRequest) -> bool:
        request = self._engine.scheduler.find(params.id)
        return request is not None and request.started_at is not None

    def _group(self, name: str) -> WeightsGroup:
        if name not in self._groups:
            raise RequestError(f"there is no group {show(name)}; init_weights_group joins one")
        return self._groups[name]

    def init_weights_group(self, operation: ops.InitWeightsGroup) -> None:
        if operation.group in self._groups or len(self._groups) >= _MAX_GROUPS:
            raise RequestError(
                f"the engine is in the group {show(operation.group)} already, or in {_MAX_GROUPS} others"
            )
        if (operation.rank or 0) >= operation.world_size:
            raise RequestError(f"rank is {operation.rank}, but world_size is {operation.world_size}")
        if operation.backend == "nccl" and self._worker.kernels.device.type != "cuda":
            raise RequestError("backend is nccl, but the engine has no GPU")
        try:
            group = WeightsGroup(**dataclasses.asdict(operation), device=self._worker.kernels.device)
        except (OSError, RuntimeError, ValueError) as error:
            raise RequestError(f"cannot join the group: {first_line(error)}") from None
        group.run_alone = self._run_broadcast
        self._groups[operation.group] = group

    def _run_broadcast(self, broadcast: Callable[[], None]) -> None:
        """Keeps an NCCL broadcast apart from those of other groups, and from the collectives of a sharded step."""
        with self._broadcast_lock:
            if self._worker.shard.num_ranks > 1:
                self._loop.call(broadcast, is_slow=True)
            else:
                broadcast()

    def send_weights(self, operation: ops.SendWeights) -> Report:
        group = self._group(operation.group)
        tensors = self._worker.source.tensors()
        try:
            group.send(tensors)
        except RuntimeError as error:
            self._groups.pop(operation.group, None)
            raise HeadraceError(f"{first_line(error)}; the engine has left the group") from None
        return {"tensors": len(tensors)}

    def destroy_weights_group(self, operation: ops.DestroyWeightsGroup) -> None:
        self._group(operation.group)  # This raises if there is no such group.
        self._groups.pop(operation.group, None)

    def get_weights(self, operation: ops.GetWeights) -> Report:
        tensor = self._worker.source.read(str(operation.name))
        values = tensor.flatten()[: operation.count].float().tolist()
        return {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch."), "values": values}

    def checksum_weights(self, _: ops.ChecksumWeights) -> Report:
        with self._weights_lock:
            return {"checksum": self._worker.source.checksum(), "device_checksum": self._worker.checksum()}

    def set_weight_version(self, operation: ops.SetWeightVersion) -> None:
        version = str(operation.weight_version)
        with self._weights_lock:
            self._loop.call(lambda: self._engine.set_weight_version(version))
            self._versions = self._versions.after_naming(version)

    def release_memory(self, operation: ops.ReleaseMemory) -> Report:
        if "weights" in operation.tags:
            self._worker.source.check_restorable()

        def release() -> None:
            copy_out_blocks(self._engine)
            self._engine.scheduler.retract()
            if "kv_cache" in operation.tags:
                self._engine.scheduler.flush()
            self._worker.release(operation.tags)

        with self._weights_lock:
            self._loop.call(release)
        return {"released": sorted(self._worker.released)}

    def resume_memory(self, operation: ops.ResumeMemory) -> Report:
        with self._weights_lock:
            if "weights" in self._worker.released.intersection(operation.tags):
                self._worker.source.check_restorable()  # A failure between steps would take the other ranks down.
            self._loop.call(lambda: self._engine.resume_memory(operation.tags), is_slow=True)
        return {"released": sorted(self._worker.released)}

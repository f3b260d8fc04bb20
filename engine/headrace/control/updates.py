"""Operations on the weights, and on the device's memory."""

import dataclasses
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from headrace.api import operations as ops
from headrace.api.config import ExecutorConfig
from headrace.api.control_methods import Report
from headrace.base.errors import HeadraceError, RequestError, first_line
from headrace.base.option_types import show
from headrace.control.caches import CacheControl
from headrace.control.groups import WeightsGroup
from headrace.control.paths import Paths
from headrace.control.transfer_flush import copy_out_blocks
from headrace.control.transport import as_tensors, described, read_handle
from headrace.control.versions import VersionCounter
from headrace.engine.loop import EngineLoop
from headrace.models.checkpoint.fingerprint import Digests
from headrace.models.loading import open_model

_MOST_GROUPS = 16


@dataclasses.dataclass(frozen=True)
class Update:
    """The tensors that an update replaced, and the checkpoint that they came from, if they came from one."""

    names: frozenset[str] = frozenset()
    folder: Path | None = None
    digests: Digests = dataclasses.field(default_factory=list)


class WeightControl:
    def __init__(self, loop: EngineLoop, paths: Paths, changing: threading.Lock, caches: CacheControl) -> None:
        assert loop.engine.worker is not None
        self._loop, self._engine, self._device = loop, loop.engine, loop.engine.worker
        self._paths, self._changing, self._caches = paths, changing, caches
        self._groups: dict[str, WeightsGroup] = {}
        self._versions = VersionCounter()
        self.last_update = Update()

    def update_weights_from_disk(self, operation: ops.UpdateWeightsFromDisk) -> Report:
        if not (folder := self._paths.allowed(operation.path)).is_dir():
            raise RequestError(f"there is no folder {show(operation.path)}")
        staged, digests = self.stage_folder(folder)
        report = self.install(operation, staged)
        self.last_update = Update(frozenset(staged), folder, digests)
        return report

    def stage_folder(self, folder: Path) -> tuple[dict[str, torch.Tensor], Digests]:
        """Returns a checkpoint's tensors, and the digests of the files that held them."""
        model = open_model(str(folder), ExecutorConfig(allow_pickle=False, trust_remote_code=False).load_config)
        staged = self._device.source.stage_model(model)
        assert model.fingerprint is not None
        digests = model.fingerprint.digests()
        if None in digests or model.fingerprint.has_changed():
            raise RequestError("the checkpoint's files changed while they were read")
        return staged, digests

    def update_weights_from_tensors(self, operation: ops.UpdateWeightsFromTensors) -> Report:
        return self.install(operation, self._device.source.stage(as_tensors(operation.tensors)))

    def update_weights_from_handles(self, operation: ops.UpdateWeightsFromHandles) -> Report:
        source, handles = self._device.source, {described(handle): handle for handle in operation.handles or ()}
        for name, _, shape in handles:
            source.check(name, shape)
        return self.install(operation, source.stage({entry[0]: read_handle(one) for entry, one in handles.items()}))

    def update_weights_from_group(self, operation: ops.UpdateWeightsFromGroup) -> Report:
        source, group = self._device.source, self._group(operation.group)
        if operation.source_rank == group.rank or operation.source_rank >= group.world_size:
            raise RequestError(f"source_rank is {operation.source_rank}, which is no other rank of the group")
        try:
            tensors = group.receive(operation.source_rank, lambda one: source.check(one[0], one[2]), operation.manifest)
        except (HeadraceError, RuntimeError, TypeError) as error:
            self._groups.pop(operation.group, None)  # its ranks are out of step, and the sender must not wait
            raise RequestError(f"{first_line(error)}; the engine has left the group") from None
        finally:
            del group
        return self.install(operation, source.stage(tensors))

    def install(self, operation: Any, staged: Mapping[str, torch.Tensor]) -> Report:
        """Makes the engine serve tensors that have been checked."""
        loop, device, scheduler = self._loop, self._device, self._engine.scheduler
        with self._changing:
            source, old = device.source.updated(staged), scheduler.kv.tiers.storage
            kv_connector = self._engine.preparer.kv_connector
            digest = source.digest() if old or kv_connector else ""
            version = operation.weight_version or self._versions.next_default()

            def swap() -> None:
                copy_out_blocks(self._engine)
                if operation.running == "abort":
                    loop.abort(
                        lambda engine_request: (
                            (request := scheduler.find(engine_request.id)) is not None
                            and request.started_at is not None
                        )
                    )
                scheduler.retract()
                scheduler.flush()
                self._engine.load_weights(source)
                if kv_connector:
                    kv_connector.entries = device.entry_format(digest)
                    scheduler.flush()  # of what a peer has sent meanwhile
                self._caches.replace_storage(
                    old and device.open_storage(old.store, self._caches.storage_config, digest)
                )
                self._engine.set_weight_version(version)
                loop.is_paused |= operation.stay_paused

            loop.call(swap, after_running=operation.running == "wait", is_slow=True)
            self._versions = self._versions.after_update(operation.weight_version)
            self.last_update = Update(frozenset(staged))
        return {"weight_version": version, "tensors": len(staged)}

    def _group(self, name: str) -> WeightsGroup:
        if name not in self._groups:
            raise RequestError(f"there is no group {show(name)}; init_weights_group joins one")
        return self._groups[name]

    def init_weights_group(self, operation: ops.InitWeightsGroup) -> None:
        if operation.group in self._groups or len(self._groups) >= _MOST_GROUPS:
            raise RequestError(
                f"the engine is in the group {show(operation.group)} already, or in {_MOST_GROUPS} others"
            )
        if (operation.rank or 0) >= operation.world_size:
            raise RequestError(f"rank is {operation.rank}, but world_size is {operation.world_size}")
        if operation.backend == "nccl" and self._device.kernels.device.type != "cuda":
            raise RequestError("backend is nccl, but the engine has no GPU")
        try:
            group = WeightsGroup(**dataclasses.asdict(operation), device=self._device.kernels.device)
        except (OSError, RuntimeError, ValueError) as error:
            raise RequestError(f"cannot join the group: {first_line(error)}") from None
        self._groups[operation.group] = group

    def send_weights(self, operation: ops.SendWeights) -> Report:
        group, tensors = self._group(operation.group), self._device.source.tensors()
        try:
            group.send(tensors)
        except RuntimeError as error:
            self._groups.pop(operation.group, None)
            raise HeadraceError(f"{first_line(error)}; the engine has left the group") from None
        return {"tensors": len(tensors)}

    def destroy_weights_group(self, operation: ops.DestroyWeightsGroup) -> None:
        self._group(operation.group)
        self._groups.pop(operation.group, None)

    def get_weights(self, operation: ops.GetWeights) -> Report:
        tensor = self._device.source.read(str(operation.name))
        values = tensor.flatten()[: operation.count].float().tolist()
        return {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch."), "values": values}

    def checksum_weights(self, _: ops.ChecksumWeights) -> Report:
        with self._changing:
            return {"checksum": self._device.source.checksum(), "device_checksum": self._device.checksum()}

    def set_weight_version(self, operation: ops.SetWeightVersion) -> None:
        version = str(operation.weight_version)
        with self._changing:
            self._loop.call(lambda: self._engine.set_weight_version(version))
            self._versions = self._versions.after_naming(version)

    def release_memory(self, operation: ops.ReleaseMemory) -> Report:
        if "weights" in operation.tags:
            self._device.source.check_restorable()

        def release() -> None:
            copy_out_blocks(self._engine)
            self._engine.scheduler.retract()
            if "kv_cache" in operation.tags:
                self._engine.scheduler.flush()
            self._device.release(operation.tags)

        with self._changing:
            self._loop.call(release)
        return {"released": sorted(self._device.released)}

    def resume_memory(self, operation: ops.ResumeMemory) -> Report:
        with self._changing:
            if "weights" in self._device.released.intersection(operation.tags):
                self._device.source.check_restorable()  # A failure between steps would take the other ranks down.
            self._loop.call(lambda: self._engine.resume_memory(operation.tags), is_slow=True)
        return {"released": sorted(self._device.released)}

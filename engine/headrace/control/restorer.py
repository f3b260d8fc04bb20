"""The engine's side of surviving a restart. It spools and reloads tensors, and tracks what has been lost."""

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec
import torch

from headrace.adapters.store import AdapterStore
from headrace.api import operations as ops
from headrace.api.config import ExecutorConfig
from headrace.api.control_methods import Report
from headrace.base.errors import HeadraceError, RequestError, StartupError, UnavailableError
from headrace.control.controller import Controller
from headrace.control.engine_files import adapter_files, defining_files
from headrace.control.paths import PathPolicy
from headrace.control.saved_state import Extent, Spool, SpooledTensor, WeightRecord
from headrace.engine.loop import EngineLoop
from headrace.models.checkpoint.fingerprint import Digests, Fingerprint
from headrace.protocol import internal_operations
from headrace.protocol.request import EngineRequest

logger = logging.getLogger(__name__)

_NEEDING_WEIGHTS = (ops.Health, ops.SetWeightVersion, ops.GetWeights, ops.ChecksumWeights, ops.SendWeights)
_NO_SPOOL_REASON = "replicas on Ray keep none"


class Restorer:
    """Wraps the controller. While weights are lost, the engine holds others in their place and takes no request."""

    def __init__(
        self,
        loop: EngineLoop,
        config: ExecutorConfig,
        checkpoint: Path,
        definition: Fingerprint,
        spool: int | None,
        has_first_configs: bool,
    ) -> None:
        """`has_first_configs` says that the engine is known to have started with the configs of the first start."""
        self._has_first_configs = has_first_configs
        assert loop.engine.worker is not None
        self._loop = loop
        self._config = config
        self._worker = loop.engine.worker
        self._controller = Controller(loop, config, config.control_folders)
        self._checkpoint = checkpoint
        self._definition = definition
        self._spool = spool
        self._missing: frozenset[str] = frozenset()
        """The tensors that the operator has to set again."""
        self._missing_because = ""
        self.unreadable_because: str | None = None
        """Why the weights that were released could not be loaded again."""
        self._lost_adapters: dict[str, str] = {}

    @property
    def lost_weights(self) -> str | None:
        """The reason why no request can be served, or None if the weights are whole."""
        cause = self._missing_because if self._missing else self.unreadable_because
        if cause is None:
            return None
        version = self._loop.engine.weight_version
        remedy = "update the weights" if self._config.enable_control else "put the files back or restart the server"
        return f"the weights of version {version!r} cannot be restored: {cause}; {remedy}"

    def refusal(self, request: EngineRequest) -> str | None:
        """Says why the request cannot be served, if its weights or its adapter are lost."""
        if reason := self.lost_weights:
            return reason
        if request.lora is None:
            return None
        return self._lost_adapters.get(request.lora.name or str(request.lora.task_id))

    def perform(self, operation: ops.Operation) -> Report:
        match operation:
            case internal_operations.RestoreWeights(record=None):
                return {"record": msgspec.to_builtins(WeightRecord(self._definition.digests(), self._loaded_digests()))}
            case internal_operations.RestoreWeights(record=record):
                self._restore(msgspec.convert(record, WeightRecord))
                return {}
            case internal_operations.SaveWeights(record=record, in_use=in_use):
                saved = self._save(msgspec.convert(record, WeightRecord), msgspec.convert(in_use, list[Extent]))
                return {"record": msgspec.to_builtins(saved)}
            case internal_operations.InspectWeights():
                return {"lost": self.lost_weights, "can_send": not self.lost_weights and self._is_readable()}
            case internal_operations.DigestAdapter(path=path):
                folder = PathPolicy(self._config.control_folders).allowed(path)
                return {"digests": Fingerprint(adapter_files(folder)).digests()}
            case internal_operations.LoseAdapter(name=name, reason=reason):
                self._lose_adapter(str(name), str(reason))
                return {}
            case ops.UnloadAdapter(name=name) if name in self._lost_adapters:
                del self._lost_adapters[str(name)]
                return {"op": operation.op}
            case ops.ResumeMemory():
                return self._resume_memory(operation)
        return self._perform_in_controller(operation)

    def _perform_in_controller(self, operation: ops.Operation) -> Report:
        if isinstance(operation, _NEEDING_WEIGHTS) and (reason := self.lost_weights):
            raise UnavailableError(reason)
        report = self._controller.perform(operation)
        if isinstance(operation, ops.WEIGHT_UPDATES):
            self._missing -= self._controller.weights.last_update.names
            self.unreadable_because = None
        elif isinstance(operation, ops.LoadAdapter):
            self._lost_adapters.pop(str(operation.name), None)
        elif isinstance(operation, ops.GetState | ops.Health):
            report["lost"] = [reason for reason in (self.lost_weights, *self._lost_adapters.values()) if reason]
        return report

    def _is_readable(self) -> bool:
        with contextlib.suppress(StartupError):
            self._worker.source.check_restorable()
            return True
        return False

    def _resume_memory(self, operation: ops.ResumeMemory) -> Report:
        try:
            report = self._controller.perform(operation)
        except RequestError:
            if "weights" in self._worker.released and not self._is_readable():
                self.unreadable_because = "the checkpoint's files changed while the memory was released"
                logger.error("%s", self.lost_weights)
                self._loop.call(lambda: self._loop.abort(lambda request: True))
            raise
        if "weights" not in self._worker.released:
            self.unreadable_because = None
        return report

    def add_startup_adapters(self) -> None:
        """Loads the config's adapters after a restart, one by one, so that a missing folder fails only its requests."""
        config = self._config
        store: AdapterStore | None = self._worker.adapters
        folders = config.lora or {}
        for name in sorted(folders, key=lambda name: name not in config.pinned_loras):
            assert store is not None
            try:
                store.add_folder(name, Path(folders[name]).expanduser().absolute(), name in config.pinned_loras)
            except HeadraceError as error:
                self._lose_adapter(name, str(error))

    def _lose_adapter(self, name: str, cause: str) -> None:
        self._lost_adapters[name] = f"the adapter {name!r} cannot be restored: {cause}; load it again"
        logger.error("%s", self._lost_adapters[name])

    def _loaded_digests(self) -> Digests:
        fingerprint = self._worker.source.model.fingerprint
        assert fingerprint is not None
        return fingerprint.digests()

    def _restore(self, record: WeightRecord) -> None:
        source = self._worker.source
        names = frozenset(source.shapes.keys() - source.tied_aliases.keys())
        staged: dict[str, torch.Tensor] = {}
        if not self._has_first_configs and record.definition != self._definition.digests():
            self._lose_tensors(names, "the first checkpoint's config or code has changed")
        else:
            if names - record.tensors.keys():
                staged = self._read_checkpoint(record, names - record.tensors.keys())
            staged |= self._read_spool(record)
        if staged:
            update = ops.UpdateWeightsFromTensors(tensors=staged, weight_version=record.version)
            self._controller.weights.install(update, staged)
        else:
            self._controller.perform(ops.SetWeightVersion(weight_version=record.version))
        if self._missing:
            logger.error("%s", self.lost_weights)
        elif staged or record.version != WeightRecord.version:
            logger.info("restored the weights of version %r", record.version)

    def _lose_tensors(self, names: frozenset[str], cause: str) -> None:
        self._missing_because = cause
        self._missing |= names

    def _read_checkpoint(self, record: WeightRecord, names: frozenset[str]) -> dict[str, torch.Tensor]:
        """Returns those of the tensors that the engine has not loaded already."""
        if record.folder is None:
            if record.digests != self._loaded_digests():
                self._lose_tensors(names, "the files of the first checkpoint are gone or have changed")
            return {}
        with contextlib.suppress(HeadraceError):
            staged, digests = self._controller.weights.stage_folder(Path(record.folder))
            if digests == record.digests:
                return {name: staged[name] for name in names}
        self._lose_tensors(names, "the files of the checkpoint that they were updated from are gone or have changed")
        return {}

    def _read_spool(self, record: WeightRecord) -> dict[str, torch.Tensor]:
        tensors = {}
        for name, spooled in record.tensors.items():
            if spooled is None or self._spool is None:
                self._lose_tensors(
                    frozenset([name]), f"no copy of the updated tensors was written ({record.spool_error})"
                )
                continue
            try:
                content = Spool(self._spool).read(spooled.extent)
            except OSError as error:
                self._lose_tensors(
                    frozenset([name]), f"the copy of the updated tensors cannot be read ({error.strerror})"
                )
                continue
            tensors[name] = torch.frombuffer(content, dtype=getattr(torch, spooled.dtype)).view(spooled.shape)
        return tensors

    def _save(self, record: WeightRecord, in_use: list[Extent]) -> WeightRecord:
        update = self._controller.weights.last_update
        if update.folder == self._checkpoint:
            # The update has checked that this config describes the model that is running.
            self._definition = Fingerprint(defining_files(self._checkpoint, self._config))
        definition = record.definition if self._missing else self._definition.digests()
        version = self._loop.engine.weight_version
        if update.folder is not None:
            return WeightRecord(definition, update.digests, str(update.folder), version)

        replaced = self._worker.source.replaced
        unwritten = {name for name, spooled in record.tensors.items() if spooled is None and name in replaced}
        tensors = {name: replaced[name] for name in sorted(update.names | (unwritten - self._missing))}
        spooled, error = self._write_spool(tensors, in_use)
        record = replace(record, definition=definition, version=version, tensors=record.tensors | spooled)
        return replace(record, spool_error=error) if error else record

    def _write_spool(
        self, tensors: Mapping[str, torch.Tensor], in_use: list[Extent]
    ) -> tuple[dict[str, SpooledTensor | None], str | None]:
        """Returns each tensor's place in the spool. If writing fails, all places are None, and the error comes too."""
        if self._spool is None:
            return dict.fromkeys(tensors), _NO_SPOOL_REASON
        spool = Spool(self._spool, in_use)
        spooled: dict[str, SpooledTensor | None] = {}
        try:
            for name, tensor in tensors.items():
                extent = spool.write(tensor.flatten().view(torch.uint8).numpy().data)
                spooled[name] = SpooledTensor(extent, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
        except OSError as error:
            logger.warning("the new weights would be lost in a restart, since no copy was written: %s", error.strerror)
            return dict.fromkeys(tensors), error.strerror
        return spooled, None

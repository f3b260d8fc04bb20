"""Records the operations that have a lasting effect, and replays them on an engine or a replica that starts later."""

import contextlib
import json
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from headrace.api import operations as ops
from headrace.api.config import ExecutorConfig
from headrace.api.control_methods import Report
from headrace.base.errors import HeadraceError, RequestError, UnavailableError
from headrace.base.messages import unknown_name
from headrace.control.saved_state import Manifest, RestartInfo, Setting, Spool, WeightRecord
from headrace.control.skeleton import spool_skeleton
from headrace.models.checkpoint.fingerprint import Digests
from headrace.protocol import internal_operations

logger = logging.getLogger(__name__)

Perform = Callable[[ops.Operation], Report]
"""Performs an operation on one engine."""

# The operations of a family run one at a time, so that the record has the order in which the engine saw them.
_FAMILIES: dict[type[ops.Operation], str] = {
    **dict.fromkeys((*ops.WEIGHT_UPDATES, ops.SetWeightVersion), "weights"),
    **dict.fromkeys((ops.LoadAdapter, ops.UnloadAdapter), "adapter"),
    **dict.fromkeys((ops.AttachStorage, ops.DetachStorage), "storage"),
    **dict.fromkeys((ops.ReleaseMemory, ops.ResumeMemory), "memory"),
    **dict.fromkeys((ops.Pause, ops.Resume), "pause"),
    **dict.fromkeys((ops.SetState, ops.ConfigureLogging, ops.SlowDown), "options"),
    ops.Scale: "scale",
}
_SETTING_FAMILIES = ("adapter", "storage", "memory", "pause", "options")


def is_lasting(operation: ops.Operation) -> bool:
    return type(operation) in _FAMILIES


class OperationLog:
    """Keeps the latest operation on each subject.

    An operation is recorded before its caller gets the reply, so one that was answered survives any kill.
    """

    def __init__(self, checkpoint: str, config: ExecutorConfig, manifest: int, spool: int) -> None:
        self._checkpoint = Path(checkpoint)
        self._config = config
        self._manifest = Manifest(manifest)
        self.spool = spool
        self._state = self._manifest.read()
        self._family_locks = {family: threading.Lock() for family in _FAMILIES.values()}
        self._spool_lock = threading.Lock()
        self._commit_lock = threading.RLock()
        self._unspooled: dict[str, Any] = {}
        """The tensors of adapters that the spool did not take. A new replica can still get them."""

    def restart_info(self) -> RestartInfo:
        """Returns what an engine that starts now needs."""
        state = self._state
        return RestartInfo(self.spool, state.weights is not None, state.skeleton)

    @property
    def weight_version(self) -> str:
        return self._weights().version

    def _weights(self) -> WeightRecord:
        assert self._state.weights is not None
        return self._state.weights

    def _commit(self, **changes: Any) -> None:
        with self._commit_lock:
            self._state = replace(self._state, **changes)
            self._manifest.write(self._state)

    @contextlib.contextmanager
    def performing(self, operation: ops.Operation) -> Iterator[None]:
        """Surrounds a client's operation, together with the call that records it."""
        if operation.op not in ops.OPERATIONS:
            raise RequestError(unknown_name("op", operation.op, ops.OPERATIONS))
        lock = self._family_locks[_FAMILIES[type(operation)]] if is_lasting(operation) else contextlib.nullcontext()
        with lock:
            yield

    @contextlib.contextmanager
    def versioning(self, update: Any) -> Iterator[Any]:
        """Gives the update its version. That is recorded as used first, since outputs may show it before a kill."""
        before = self._state.versions
        self._commit(versions=before.after_update(update.weight_version))
        try:
            yield replace(update, weight_version=update.weight_version or before.next_default())
        except RequestError:
            self._commit(versions=before)
            raise

    def record_update(self, update: Any, perform: Perform) -> None:
        """Records a weight update. `perform` must reach an engine that has applied it."""
        if update.stay_paused:
            with self._family_locks["pause"]:
                if perform(ops.GetState())["paused"]:
                    self.record(ops.Pause(mode="in_place"), perform)
        with self._spool_lock:
            in_use = msgspec.to_builtins(self._state.extents())
            report = perform(
                internal_operations.SaveWeights(record=msgspec.to_builtins(self._weights()), in_use=in_use)
            )
            self._commit(weights=msgspec.convert(report["record"], WeightRecord))
            Spool(self.spool, self._state.extents()).trim()

    def record(self, operation: ops.Operation, perform: Perform) -> None:
        """Records any operation but a weight update. `perform` must reach an engine that has applied it."""
        if isinstance(operation, ops.SetWeightVersion):
            version = str(operation.weight_version)
            weights = replace(self._weights(), version=version)
            self._commit(weights=weights, versions=self._state.versions.after_naming(version))
        elif isinstance(operation, ops.LoadAdapter | ops.UnloadAdapter):
            self._record_adapter(operation, perform)
        elif is_lasting(operation):
            self._put(_subject(operation), Setting(operation.op, json.dumps(operation.changed())))

    def _put(self, subject: str, setting: Setting | None) -> None:
        with self._commit_lock:
            settings = {key: value for key, value in self._state.settings.items() if key != subject}
            if setting is not None:
                settings[subject] = setting
            self._commit(settings=settings)

    def _record_adapter(self, operation: ops.LoadAdapter | ops.UnloadAdapter, perform: Perform) -> None:
        name = str(operation.name)
        arguments = operation.changed()
        # Tensors that came inside the request's JSON stay among the arguments.
        tensors = None
        if isinstance(arguments.get("tensors"), np.ndarray | str):
            tensors = arguments.pop("tensors")
        if isinstance(tensors, str):
            tensors = np.frombuffer(tensors.encode(), np.uint8)
        setting = Setting(operation.op, json.dumps(arguments))
        if "path" in arguments:
            setting = replace(setting, digests=_adapter_digests(arguments["path"], perform))
        self._unspooled.pop(name, None)
        with self._spool_lock:
            if tensors is not None:
                try:
                    setting = replace(setting, tensors=Spool(self.spool, self._state.extents()).write(tensors.data))
                except OSError as error:
                    logger.warning("the adapter %r would be lost in a restart: %s", name, error.strerror)
                    setting = replace(setting, spool_error=error.strerror)
                    self._unspooled[name] = tensors
            # Unloading needs no replay, unless a restart would bring the adapter back from the config.
            needs_replay = isinstance(operation, ops.LoadAdapter) or name in (self._config.lora or {})
            self._put(_subject(operation), setting if needs_replay else None)
            Spool(self.spool, self._state.extents()).trim()

    def replica_counts(self) -> tuple[int, int]:
        """Returns the numbers of replicas that decode and that prefill, as the operator last set them."""
        counts = {"data_parallel": self._config.data_parallel, "prefill_replicas": self._config.prefill_replicas}
        for setting in self._state.settings.values():
            if setting.op == ops.Scale.op:
                counts |= json.loads(setting.arguments)
        return counts["data_parallel"], counts["prefill_replicas"]

    @contextlib.contextmanager
    def restoring_weights(self, perform: Perform) -> Iterator[None]:
        """Restores the weights on a new engine. No update is performed until the block ends."""
        with self._family_locks["weights"]:
            report = perform(internal_operations.RestoreWeights(record=msgspec.to_builtins(self._state.weights)))
            if self._state.weights is None:
                skeleton = spool_skeleton(self._checkpoint, self._config, Spool(self.spool))
                self._commit(weights=msgspec.convert(report["record"], WeightRecord), skeleton=skeleton)
            yield

    @contextlib.contextmanager
    def restoring_settings(self, perform: Perform) -> Iterator[None]:
        """Replays the settings on a new engine. None of them changes until the block ends."""
        with contextlib.ExitStack() as stack:
            for family in _SETTING_FAMILIES:
                stack.enter_context(self._family_locks[family])
            settings = [setting for setting in self._state.settings.values() if setting.op != ops.Scale.op]
            # The start-up adapters that were replaced go first, since their pins and their memory may be needed.
            for name in self._config.lora or {}:
                unload = ops.UnloadAdapter(name=name)
                if _subject(unload) in self._state.settings:
                    perform(unload)
            restored = [_label(setting) for setting in settings if self._replay(setting, perform)]
            if restored:
                logger.info("restored the effects of %s", ", ".join(restored))
            yield

    def _replay(self, setting: Setting, perform: Perform) -> bool:
        """Says whether the setting holds again. An engine that has stopped makes it raise."""
        arguments = json.loads(setting.arguments)
        if setting.op == ops.UnloadAdapter.op:
            return True
        try:
            if setting.op in (ops.AttachStorage.op, ops.DetachStorage.op) and self._config.storage:
                perform(ops.DetachStorage())
            if setting.op == ops.LoadAdapter.op:
                self._reload_adapter(setting, arguments, perform)
            elif setting.op != ops.DetachStorage.op:
                perform(ops.parse_operation(setting.op, arguments))
        except UnavailableError:
            raise
        except HeadraceError as error:
            if setting.op == ops.LoadAdapter.op:
                reason = str(error).encode(errors="replace").decode()
                perform(internal_operations.LoseAdapter(name=arguments["name"], reason=reason))
            else:
                logger.error("%s cannot be repeated after the restart: %s", setting.op, error)
            return False
        return True

    def _reload_adapter(self, setting: Setting, arguments: Mapping[str, Any], perform: Perform) -> None:
        tensors = self._unspooled.get(arguments["name"])
        if setting.spool_error and tensors is None:
            raise HeadraceError(f"no copy of its tensors could be written ({setting.spool_error})")
        if setting.tensors:
            try:
                tensors = np.frombuffer(Spool(self.spool).read(setting.tensors), np.uint8)
            except OSError as error:
                raise HeadraceError(f"the copy of its tensors cannot be read ({error.strerror})") from None
        if setting.digests and _adapter_digests(arguments["path"], perform) != setting.digests:
            raise HeadraceError("its files are gone, or have changed since it was loaded")
        perform(ops.LoadAdapter(**{"tensors": tensors, **arguments}))


def _adapter_digests(path: str, perform: Perform) -> Digests:
    digests: Digests = perform(internal_operations.DigestAdapter(path=path))["digests"]
    return digests


def _subject(operation: ops.Operation) -> str:
    """A later operation on the same subject replaces an earlier one."""
    if isinstance(operation, ops.LoadAdapter | ops.UnloadAdapter):
        return f"adapter {operation.name}"
    if isinstance(operation, ops.Pause | ops.Resume):
        return "pause"
    if isinstance(operation, ops.AttachStorage | ops.DetachStorage):
        return "storage"
    if isinstance(operation, ops.ReleaseMemory | ops.ResumeMemory):
        return " ".join([operation.op, *sorted(set(operation.tags))])
    if isinstance(operation, ops.SetState | ops.ConfigureLogging | ops.Scale):
        return " ".join([operation.op, *operation.changed()])
    return operation.op


def _label(setting: Setting) -> str:
    name = json.loads(setting.arguments).get("name")
    return f"{setting.op} {name!r}" if name else setting.op

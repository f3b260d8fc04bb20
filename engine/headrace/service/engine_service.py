"""Starts an engine, and gives it the `Service` interface that `EngineServer` serves."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from headrace.api.config import LORA_CACHE_BYTES, ExecutorConfig
from headrace.api.control_methods import Report
from headrace.api.operations import WEIGHT_UPDATES, Operation
from headrace.api.result import OPERATOR
from headrace.base.errors import StartupError, UnavailableError
from headrace.base.host import release_freed_memory
from headrace.control.engine_files import defining_files
from headrace.control.operation_log import OperationLog
from headrace.control.saved_state import RestartInfo, Spool
from headrace.control.skeleton import folder_for_restart
from headrace.engine.loop import EngineLoop
from headrace.engine.tracing_endpoint import traces_url
from headrace.ipc.auth import is_loopback
from headrace.ipc.launch import Launch
from headrace.ipc.processes import die
from headrace.models.checkpoint.files import find_supported_config
from headrace.models.checkpoint.fingerprint import Fingerprint
from headrace.protocol.load import EngineLoad
from headrace.protocol.output import EngineOutput, Finish
from headrace.protocol.request import EngineRequest
from headrace.service.engine_server import Deliver


class EngineService:
    def __init__(
        self, checkpoint: str, config: ExecutorConfig, launch: Launch, restart: RestartInfo, deliver: Deliver
    ) -> None:
        gc.disable()  # Importing torch makes many objects and no garbage.
        from headrace.control.restorer import Restorer
        from headrace.models.loading import open_model
        from headrace.startup.engine import start_engine

        gc.enable()
        first_configs = _folder_with_first_configs(Path(checkpoint), config, launch, restart)
        folder = str(first_configs or checkpoint)
        definition = Fingerprint(defining_files(find_supported_config(folder), config))
        model = open_model(folder, config.load_config)
        assert model.fingerprint is not None
        model.fingerprint.start_hashing()
        engine = start_engine(model, _without_adapters(config) if restart.is_restart else config, launch, die)
        if None in model.fingerprint.digests() or model.fingerprint.has_changed() or definition.has_changed():
            raise StartupError("the checkpoint's files changed while they were loaded")
        self.model = engine.model
        self._recorder = engine.recorder
        self._deliver = deliver
        self._loop = EngineLoop(
            engine,
            config.scheduler_config,
            config.session_config,
            config.observability_config,
            self._explain_and_deliver,
        )
        self._has_control = config.enable_control
        self._restorer = Restorer(
            self._loop, config, Path(checkpoint), definition, restart.spool, first_configs is not None
        )
        if restart.is_restart:
            self._restorer.add_startup_adapters()
        del model
        self._needs_clean_shutdown = bool(
            config.storage or traces_url(config.observability_config) or config.enable_control or config.num_ranks > 1
        )
        release_freed_memory()
        gc.freeze()  # A full collection would otherwise walk all of torch between two steps.
        gc.collect()  # Otherwise the next full collection would wait until the garbage is a quarter of all that.

    @property
    def working_since(self) -> float | None:
        return self._loop.working_since

    def submit(self, requests: Sequence[EngineRequest]) -> dict[int, UnavailableError]:
        refusals = {}
        for request in requests:
            if reason := self._restorer.refusal(request):
                refusals[request.id] = UnavailableError(reason)
        return refusals | self._loop.submit([request for request in requests if request.id not in refusals])

    def _explain_and_deliver(self, outputs: list[EngineOutput]) -> None:
        """The requests that waited for released weights are aborted if those are lost. Their clients learn why."""
        if self._restorer.unreadable_because:
            for output in outputs:
                if output.finish is not None and output.finish.stop_reason == OPERATOR:
                    output.finish = Finish("error", error=self._restorer.lost_weights, is_retryable=True)
        self._deliver(outputs)

    def cancel(self, request_id: int) -> None:
        self._loop.cancel(request_id)

    def load(self) -> EngineLoad:
        return self._recorder.load()

    def perform(self, operation: Operation) -> Report:
        return self._restorer.perform(operation)

    def run(self) -> None:
        if not self._loop.run():
            die(str(self._loop.closed_because))

    def close(self) -> None:
        if not self._needs_clean_shutdown:
            die("the engine was dismissed")
        self._loop.close()


class SingleEngineService(EngineService):
    """An engine without a router, which therefore keeps the record of operations itself."""

    def __init__(
        self, checkpoint: str, config: ExecutorConfig, launch: Launch, operation_log: OperationLog, deliver: Deliver
    ) -> None:
        super().__init__(checkpoint, config, launch, operation_log.restart_info(), deliver)
        self._operation_log = operation_log

    def restore(self) -> None:
        """Call it while the loop runs, and before any frontend can attach."""
        with (
            self._operation_log.restoring_weights(super().perform),
            self._operation_log.restoring_settings(super().perform),
        ):
            release_freed_memory()
        if (reason := self._restorer.lost_weights) and not self._has_control:
            raise StartupError(reason)  # Nobody can set the weights, but a later start may find the files again.

    def perform(self, operation: Operation) -> Report:
        perform = super().perform
        with self._operation_log.performing(operation):
            if isinstance(operation, WEIGHT_UPDATES):
                with self._operation_log.versioning(operation) as update:
                    report = perform(update)
                self._operation_log.record_update(update, perform)
            else:
                report = perform(operation)
                self._operation_log.record(operation, perform)
        return report


def _folder_with_first_configs(
    checkpoint: Path, config: ExecutorConfig, launch: Launch, restart: RestartInfo
) -> Path | None:
    """Returns a folder with the configs of the first start, if there can be one that every rank sees."""
    if restart.spool is None or restart.skeleton is None or not is_loopback(launch.address):
        return None
    return folder_for_restart(checkpoint, config, Spool(restart.spool), restart.skeleton)


def _without_adapters(config: ExecutorConfig) -> ExecutorConfig:
    if not config.lora:
        return config
    # A GPU has slots only if some option asks for adapters, so the cache's size is stated.
    return replace(config, lora=None, pinned_loras=(), lora_cache_bytes=config.lora_cache_bytes or LORA_CACHE_BYTES)

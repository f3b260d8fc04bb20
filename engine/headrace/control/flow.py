"""Operations that control which requests run: pausing, aborting, and changing the scheduler's limits."""

import dataclasses

from headrace.api import operations as ops
from headrace.api.config import ExecutorConfig
from headrace.api.control_methods import Report
from headrace.base.errors import RequestError
from headrace.control.transfer_flush import copy_out_blocks
from headrace.engine.loop import EngineLoop
from headrace.protocol.request import EngineRequest


class FlowControl:
    def __init__(self, loop: EngineLoop, config: ExecutorConfig) -> None:
        self._config = config
        self._loop = loop
        self._scheduler = loop.engine.scheduler
        self._max_limits = self._limits()
        """No limit can be raised above the value that the engine started with."""

    def pause(self, operation: ops.Pause) -> Report:
        def pause() -> int:
            copy_out_blocks(self._loop.engine)
            self._loop.is_paused = True
            if operation.mode == "in_place":
                return len(self._scheduler.running)
            if operation.mode == "retract":
                return self._scheduler.retract()
            return self._loop.abort(lambda request: True)

        return {"requests": self._loop.call(pause)}

    def resume(self, _: ops.Resume) -> None:
        def resume() -> None:
            self._loop.is_paused = False

        self._loop.call(resume)

    def abort(self, operation: ops.Abort) -> Report:
        def matches(request: EngineRequest) -> bool:
            return operation.request_id is None or operation.request_id == request.observability.label

        return {"requests": self._loop.call(lambda: self._loop.abort(matches))}

    def _limits(self) -> dict[str, int]:
        return {
            "max_queue_size": self._loop.max_queue_size,
            "max_running_requests": self._scheduler.limits.requests,
            "max_num_tokens": self._scheduler.limits.tokens,
        }

    def get_state(self, _: ops.GetState) -> Report:
        loop = self._loop
        worker = loop.engine.worker
        options = dataclasses.asdict(self._config)
        if self._config.storage:
            options["storage"] = self._config.storage.rpartition("@")[2]  # This drops the password of a URL.
        return self._limits() | {
            "paused": loop.is_paused,
            "released": sorted(worker.released) if worker else [],
            "weight_version": loop.engine.weight_version,
            "storage_attached": self._scheduler.kv.tiers.storage is not None,
            "slow_down_seconds": loop.min_step_seconds,
            "max_model_len": loop.engine.model.max_model_len,
            "options": options,
        }

    def set_state(self, operation: ops.SetState) -> Report:
        changes = operation.changed()
        for name, value in changes.items():
            if value > self._max_limits[name]:
                raise RequestError(f"{name} is {value}; the engine started with {self._max_limits[name]}, its most")
        if "max_num_tokens" in changes and not self._scheduler.policy.chunking:
            raise RequestError("max_num_tokens cannot change without chunked_prefill")

        def apply() -> Report:
            limits = self._limits() | changes
            self._loop.max_queue_size = limits["max_queue_size"]
            self._scheduler.limits.requests = limits["max_running_requests"]
            self._scheduler.limits.tokens = limits["max_num_tokens"]
            return self._limits()

        return self._loop.call(apply)

    def slow_down(self, operation: ops.SlowDown) -> None:
        def apply() -> None:
            self._loop.min_step_seconds = operation.seconds

        self._loop.call(apply)

    def scale(self, _: ops.Scale) -> None:
        raise RequestError("scale needs a router; serve with data_parallel above 1, or with routing set")

"""Operations on which requests run."""

import dataclasses

from headrace.api import operations as ops
from headrace.api.config import ExecutorConfig
from headrace.api.control_methods import Report
from headrace.base.errors import RequestError
from headrace.control.transfer_flush import copy_out_blocks
from headrace.engine.loop import EngineLoop


class FlowControl:
    def __init__(self, loop: EngineLoop, config: ExecutorConfig) -> None:
        self._config = config
        self._loop, self._scheduler = loop, loop.engine.scheduler
        self._largest = self._limits()

    def pause(self, operation: ops.Pause) -> Report:
        def pause() -> int:
            copy_out_blocks(self._loop.engine)
            self._loop.is_paused = True
            if operation.mode == "in_place":
                return len(self._scheduler.running)
            return self._scheduler.retract() if operation.mode == "retract" else self._loop.abort(lambda request: True)

        return {"requests": self._loop.call(pause)}

    def resume(self, _: ops.Resume) -> None:
        self._loop.call(lambda: setattr(self._loop, "is_paused", False))

    def abort(self, operation: ops.Abort) -> Report:
        wanted = operation.request_id
        return {
            "requests": self._loop.call(
                lambda: self._loop.abort(lambda request: wanted in (None, request.observability.label))
            )
        }

    def _limits(self) -> dict[str, int]:
        return {
            "max_queue_size": self._loop.max_queue_size,
            "max_running_requests": self._scheduler.limits.requests,
            "max_num_tokens": self._scheduler.limits.tokens,
        }

    def get_state(self, _: ops.GetState) -> Report:
        loop, device = self._loop, self._loop.engine.worker
        options = dataclasses.asdict(self._config)
        options["storage"] = self._config.storage and self._config.storage.rpartition("@")[2]  # without a password
        return self._limits() | {
            "paused": loop.is_paused,
            "released": sorted(device.released) if device else [],
            "weight_version": loop.engine.weight_version,
            "storage_attached": self._scheduler.kv.tiers.storage is not None,
            "slow_down_seconds": loop.delay,
            "max_model_len": loop.engine.model.max_model_len,
            "options": options,
        }

    def set_state(self, operation: ops.SetState) -> Report:
        for name, value in (changes := operation.changed()).items():
            if value > self._largest[name]:
                raise RequestError(f"{name} is {value}; the engine started with {self._largest[name]}, its most")
        if "max_num_tokens" in changes and not self._scheduler.policy.chunking:
            raise RequestError("max_num_tokens cannot change without chunked_prefill")

        def apply() -> Report:
            limits = self._scheduler.limits
            self._loop.max_queue_size, limits.requests, limits.tokens = (self._limits() | changes).values()
            return self._limits()

        return self._loop.call(apply)

    def slow_down(self, operation: ops.SlowDown) -> None:
        self._loop.call(lambda: setattr(self._loop, "delay", operation.seconds))

    def scale(self, _: ops.Scale) -> None:
        raise RequestError("scale needs a router; serve with data_parallel above 1, or with routing set")

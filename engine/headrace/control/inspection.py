"""Operations that observe the engine: its load, its health, the profiler, the experts' load and the request log."""

import gc
import os
import time
from typing import Any

import numpy as np
import torch

from headrace.api import operations as ops
from headrace.api.control_methods import Report
from headrace.base.errors import RequestError, UnavailableError, first_line
from headrace.control.paths import PathPolicy
from headrace.engine.loop import EngineLoop
from headrace.protocol.output import EngineOutput
from headrace_kernels import BLOCK_TOKENS


class InspectionControl:
    def __init__(self, loop: EngineLoop, paths: PathPolicy) -> None:
        self._loop = loop
        self._engine = loop.engine
        self._paths = paths
        self._experts_before: np.ndarray | None = None
        self._profiler: Any = None
        self._trace_path = ""
        self._steps_left = 0

    def loads(self, operation: ops.Loads) -> Report:
        recorder = self._engine.recorder
        scheduler = self._engine.scheduler
        load = recorder.load()
        slots = scheduler.attachments.slots
        oldest = scheduler.waiting.oldest()
        sections = {
            "memory": {
                "cpu_memory": load.cpu_memory,
                "gpu_memory": load.gpu_memory,
                "kv_blocks_used": load.kv_blocks_used,
                "kv_blocks_cached": load.kv_blocks_cached,
                "kv_blocks_capacity": load.kv_blocks_capacity,
            },
            "speculation": {"drafted": recorder.num_drafted, "accepted": recorder.num_accepted},
            "adapters": {"on_device": load.adapters_on_device, "slots": slots.count if slots else 0},
            "transfers": dict(recorder.transfers()),
            "queue": {
                "open": self._loop.num_open,
                "max_queue_size": self._loop.max_queue_size,
                "preemptions": load.preemptions,
                "oldest_seconds": time.monotonic() - oldest.arrived_at if oldest else 0.0,
            },
        }
        num_groups = scheduler.kv.num_layer_groups
        return {
            "engine_pid": os.getpid(),
            "running": load.requests_running,
            "waiting": load.requests_waiting,
            "tokens_used": load.kv_blocks_used // num_groups * BLOCK_TOKENS,
            "tokens_capacity": load.kv_blocks_capacity // num_groups * BLOCK_TOKENS,
            "generation_tokens": load.generation_tokens,
            "cache_hit_rate": min(load.cached_tokens / max(load.prompt_tokens, 1), 1.0),
            "tokens_per_second": recorder.tokens_per_second(),
            "paused": self._loop.is_paused,
            "weight_version": self._engine.weight_version,
        } | {name: sections[name] for name in operation.sections}

    def health(self, operation: ops.Health) -> Report:
        def probe() -> float:
            if not self._engine.has_memory:
                raise UnavailableError("the engine's memory is released")
            began = time.monotonic()
            try:
                self._engine.runner.probe()
            except Exception as error:
                raise UnavailableError(f"a step failed: {first_line(error)}") from None
            return time.monotonic() - began

        return {"step_seconds": self._loop.call(probe, timeout=operation.timeout)}

    def start_profile(self, operation: ops.StartProfile) -> None:
        folder = self._paths.writable(operation.path)

        def start() -> None:
            if self._profiler is not None:
                raise RequestError("the profiler is running already")
            self._profiler = torch.profiler.profile()
            self._profiler.start()
            self._trace_path = str(folder / f"steps-{time.time_ns()}.json")
            self._steps_left = operation.steps
            self._loop.step = self._profiled_step

        self._loop.call(start)

    def _profiled_step(self) -> list[EngineOutput]:
        with torch.profiler.record_function("headrace step"):
            outputs = self._engine.step()
        self._steps_left -= 1
        if not self._steps_left:
            self._stop_profiler()
        return outputs

    def _stop_profiler(self) -> None:
        profiler = self._profiler
        self._profiler = None
        self._loop.step = self._engine.step
        if profiler is not None:
            profiler.stop()
            profiler.export_chrome_trace(self._trace_path)

    def stop_profile(self, _: ops.StopProfile) -> Report:
        self._loop.call(self._stop_profiler)
        if not self._trace_path:
            raise RequestError("the profiler was not started")
        trace_path = self._trace_path
        self._trace_path = ""
        return {"trace": trace_path}

    def _expert_load(self) -> np.ndarray:
        load = self._loop.call(self._engine.recorder.expert_load)
        if load is None:
            raise RequestError("this model has no experts")
        return load

    def start_expert_record(self, _: ops.StartExpertRecord) -> None:
        self._experts_before = self._expert_load()

    def stop_expert_record(self, _: ops.StopExpertRecord) -> Report:
        load = self._expert_load()
        before = self._experts_before
        self._experts_before = None
        if before is None:
            raise RequestError("the record was not started")
        return {"tokens": (load - before).tolist()}

    def configure_logging(self, operation: ops.ConfigureLogging) -> Report:
        changes = operation.changed()
        for name in changes.keys() & {"request_dump_folder", "crash_dump_folder"}:
            changes[name] = None if changes[name] == "none" else str(self._paths.writable(changes[name]))
        return self._loop.call(lambda: self._loop.request_logger.configure(changes))

    def freeze_gc(self, _: ops.FreezeGc) -> Report:
        def freeze() -> int:
            gc.collect()
            gc.freeze()
            return gc.get_freeze_count()

        return {"frozen_objects": self._loop.call(freeze)}

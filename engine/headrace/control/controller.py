"""Performs operations. Slow preparations run on the caller's thread, and all that touches the engine between steps."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from headrace.api.config import ExecutorConfig
from headrace.api.control_methods import Report
from headrace.api.operations import OPERATIONS, Operation
from headrace.base.errors import RequestError, StartupError
from headrace.control.caches import CacheControl
from headrace.control.flow import FlowControl
from headrace.control.inspection import Insight
from headrace.control.paths import Paths
from headrace.control.updates import WeightControl
from headrace.engine.loop import EngineLoop


class Controller:
    def __init__(self, loop: EngineLoop, config: ExecutorConfig, folders: Sequence[str] | None = None) -> None:
        """Each operation is the method of that name in one of the parts."""
        paths, changing = Paths(folders), threading.Lock()
        caches = CacheControl(loop, config.storage_config, paths, changing)
        self.weights = WeightControl(loop, paths, changing, caches)
        parts = FlowControl(loop, config), caches, self.weights, Insight(loop, paths)
        self._handlers: dict[str, Callable[[Any], Report | None]] = {
            op: getattr(part, op) for op in OPERATIONS for part in parts if hasattr(part, op)
        }

    def perform(self, operation: Operation) -> Report:
        try:
            return {"op": operation.op} | (self._handlers[operation.op](operation) or {})
        except StartupError as error:  # of files that the caller named
            raise RequestError(str(error)) from None

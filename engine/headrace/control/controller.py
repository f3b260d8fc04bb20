"""Dispatches operations. Slow work runs on the caller's thread, and all that touches the engine between two steps."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from headrace.api.config import ExecutorConfig
from headrace.api.control_methods import Report
from headrace.api.operations import OPERATIONS, Operation
from headrace.base.errors import RequestError, StartupError
from headrace.control.caches import CacheControl
from headrace.control.flow import FlowControl
from headrace.control.inspection import InspectionControl
from headrace.control.paths import PathPolicy
from headrace.control.updates import WeightControl
from headrace.engine.loop import EngineLoop

_Handler = Callable[[Any], Report | None]


class Controller:
    def __init__(self, loop: EngineLoop, config: ExecutorConfig, folders: Sequence[str] | None = None) -> None:
        """`folders` limits the paths that operations may name. See `PathPolicy`."""
        paths = PathPolicy(folders)
        weights_lock = threading.Lock()
        caches = CacheControl(loop, config.storage_config, paths, weights_lock)
        self.weights = WeightControl(loop, paths, weights_lock, caches)
        parts = (FlowControl(loop, config), caches, self.weights, InspectionControl(loop, paths))
        self._handlers = {op: _find_handler(op, parts) for op in OPERATIONS}

    def perform(self, operation: Operation) -> Report:
        try:
            return {"op": operation.op} | (self._handlers[operation.op](operation) or {})
        except StartupError as error:  # It is about files that the caller has named.
            raise RequestError(str(error)) from None


def _find_handler(op: str, parts: Sequence[object]) -> _Handler:
    """An operation's handler is the method of the same name, which exactly one of the parts must have."""
    handlers: list[_Handler] = [getattr(part, op) for part in parts if hasattr(part, op)]
    if len(handlers) != 1:
        raise NotImplementedError(f"the operation {op} needs one handler, but has {len(handlers)}")
    return handlers[0]

"""What starting an engine must know of the devices that work with its own. By default there are none."""

import math
from typing import Any

from headrace.adapters.bank import Bank
from headrace.adapters.setup import MakeBank
from headrace.models.layers.shard import WHOLE, Shard
from headrace.models.loading import Model
from headrace.runner.model_loader import Loaded
from headrace.runner.sizing import Capacity
from headrace.runner.worker import Device
from headrace_kernels.interface import Kernels


class Partners:
    def join(self, model: Model, kernels: Kernels) -> Shard:
        return WHOLE

    def bank(self, loaded: Loaded) -> MakeBank:
        return Bank

    def memory_elsewhere(self) -> float:
        """The least that another device has left for its pool."""
        return math.inf

    def device(self, capacity: Capacity, *parts: Any) -> Device:
        return Device(capacity, *parts)

    def close(self) -> None:
        """After a start that failed."""

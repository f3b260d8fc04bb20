"""What starting an engine must know of the devices that work with its own. By default there are none."""

import math
from typing import Any

from headrace.adapters.bank import Bank, MakeBank
from headrace.models.layers.shard import UNSHARDED, Shard
from headrace.models.loading import Model
from headrace.runner.model_loader import LoadedModel
from headrace.runner.sizing import Capacity
from headrace.runner.worker import Worker
from headrace_kernels.interface import Kernels


class Topology:
    def join(self, model: Model, kernels: Kernels) -> Shard:
        return UNSHARDED

    def bank(self, loaded: LoadedModel) -> MakeBank:
        return Bank

    def memory_elsewhere(self) -> float:
        """The least that another device has left for its pool."""
        return math.inf

    def device(self, capacity: Capacity, *parts: Any) -> Worker:
        return Worker(capacity, *parts)

    def close(self) -> None:
        """After a start that failed."""

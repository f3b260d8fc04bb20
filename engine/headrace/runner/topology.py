"""The hooks through which an engine that is starting works with other ranks."""

import math

from headrace.adapters.bank import AdapterBank, MakeBank
from headrace.models.layers.shard import UNSHARDED, Shard
from headrace.models.loading import Model
from headrace.runner.model_loader import LoadedModel
from headrace.runner.sizing import Capacity
from headrace.runner.worker import Worker, WorkerSetup
from headrace_kernels.interface import Kernels


class Topology:
    """An engine with a single device. `headrace.parallel` has the subclasses for several.

    The start calls the methods in the order in which they stand here.
    """

    def join(self, model: Model, kernels: Kernels) -> Shard:
        """Meets the other ranks, and returns this rank's shard of the model."""
        return UNSHARDED

    def bank_factory(self, loaded: LoadedModel) -> MakeBank:
        """Returns what builds the slots for LoRA adapters."""
        return AdapterBank

    def min_follower_memory(self) -> float:
        """Waits until the other ranks have loaded, and returns the least memory that one has left for its KV pool."""
        return math.inf

    def make_worker(self, setup: WorkerSetup, capacity: Capacity) -> Worker:
        return Worker(setup, capacity)

    def close(self) -> None:
        """Lets the other ranks go after a start that failed."""

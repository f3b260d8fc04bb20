from dataclasses import dataclass
from typing import Self

from headrace.api.layer_configs import (
    SchedulerConfig,
)


@dataclass(frozen=True)
class Policy:
    chunking: bool = True
    equal_progress: bool = False
    """Prompts share a step's budget, rather than take it in turn."""
    no_evict: bool = False
    """A request starts only if its longest answer has room, and is never preempted."""
    static: bool = False
    """A batch starts only when the last one has ended."""

    @classmethod
    def of(cls, config: SchedulerConfig) -> Self:
        static = config.batching_type == "static"
        no_evict = static or config.capacity_policy == "guaranteed_no_evict"
        return cls(config.chunked_prefill, config.chunking_policy == "equal_progress", no_evict, static)

"""The scheduling policies that the options choose."""

from dataclasses import dataclass
from typing import Self

from headrace.api.layer_configs import SchedulerConfig


@dataclass(frozen=True)
class Policy:
    chunking: bool = True
    """Whether a prompt may be spread over several steps."""
    equal_progress: bool = False
    """Whether prompts share a step's budget, rather than take it in turn."""
    no_evict: bool = False
    """Whether a request starts only if its longest answer has room, so that it is never preempted."""
    static: bool = False
    """Whether a batch starts only when the last one has ended."""

    @classmethod
    def of(cls, config: SchedulerConfig) -> Self:
        static = config.batching_type == "static"
        return cls(
            chunking=config.chunked_prefill,
            equal_progress=config.chunking_policy == "equal_progress",
            no_evict=static or config.capacity_policy == "guaranteed_no_evict",
            static=static,
        )

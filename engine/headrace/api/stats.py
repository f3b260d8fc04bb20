"""Statistics of steps and requests. Names follow TensorRT-LLM's Executor where it has the figure."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class _Stats:
    def to_json_str(self) -> str:
        return json.dumps(dataclasses.asdict(self))


@dataclass(frozen=True, slots=True)
class KvCacheStats(_Stats):
    max_num_blocks: int
    free_num_blocks: int
    """This includes the blocks that are cached, but that no request holds."""
    used_num_blocks: int
    tokens_per_block: int
    alloc_total_blocks: int
    """This and the next four fields cover the time since the engine started."""
    alloc_new_blocks: int
    reused_blocks: int
    missed_blocks: int
    cache_hit_rate: float
    host_max_num_blocks: int = 0
    host_used_num_blocks: int = 0
    offloaded_blocks: int = 0
    """This and the next two fields count all blocks copied to host memory, back to the device, and to storage."""
    onboarded_blocks: int = 0
    saved_blocks: int = 0


@dataclass(frozen=True, slots=True)
class InflightBatchingStats(_Stats):
    num_scheduled_requests: int
    num_context_requests: int
    num_gen_requests: int
    num_paused_requests: int
    """The number of requests that were preempted to make room for this step."""
    num_ctx_tokens: int


@dataclass(frozen=True, slots=True)
class StaticBatchingStats(_Stats):
    num_scheduled_requests: int
    num_context_requests: int
    num_ctx_tokens: int
    num_gen_tokens: int
    empty_gen_slots: int
    """The number of the batch's sequences that have finished. Their slots stay empty until all have."""


@dataclass(frozen=True, slots=True)
class IterationStats(_Stats):
    timestamp: float
    """The time of the step, in seconds since the epoch."""
    iter: int
    iter_latency_ms: float
    new_active_requests_queue_latency_ms: float
    """The sum of the queue times of the requests that this step started."""
    num_new_active_requests: int
    num_active_requests: int
    num_queued_requests: int
    num_completed_requests: int
    max_num_active_requests: int
    cpu_mem_usage: int
    """The process's resident memory, in bytes."""
    gpu_mem_usage: int
    kv_cache_stats: KvCacheStats
    inflight_batching_stats: InflightBatchingStats
    static_batching_stats: StaticBatchingStats | None = None


Stage = Literal["queued", "context_in_progress", "generation_in_progress", "generation_complete"]


@dataclass(frozen=True, slots=True)
class RequestStats(_Stats):
    id: int
    stage: Stage
    context_prefill_position: int
    num_generated_tokens: int
    num_cached_tokens: int
    num_preemptions: int
    scheduled: bool
    paused: bool


@dataclass(frozen=True, slots=True)
class RequestStatsPerIteration(_Stats):
    iter: int
    request_stats: list[RequestStats]

"""The outputs that `return_perf_metrics` switches on."""

import math
import time

from headrace.api.result import Result
from headrace_kernels import BLOCK_TOKENS
from headrace_triton.dialects.dialect import RowTimes


def kv_cache_stats(result: Result) -> dict[str, int]:
    # The last token has no KV. Blocks that were taken again after a preemption are not counted.
    num_computed_tokens = result.num_input_tokens + result.num_output_tokens - 1 if result.num_output_tokens else 0
    num_blocks = math.ceil(num_computed_tokens / BLOCK_TOKENS)
    num_reused = result.num_cached_tokens // BLOCK_TOKENS
    return {
        "kv_cache_alloc_new_blocks": max(num_blocks - num_reused, 0),
        "kv_cache_reused_blocks": num_reused,
        "kv_cache_alloc_total_blocks": num_blocks,
    }


def timing_and_draft_stats(result: Result, times: RowTimes) -> dict[str, float]:
    """Times are nanoseconds since the epoch, and 0 for what has not happened."""
    moments = {
        "arrival_time_ns": times.arrived,
        "first_scheduled_time_ns": times.arrived + times.queue_seconds,
        "first_token_time_ns": times.first_token,
        "last_token_time_ns": times.last_token,
    }
    clock_offset = time.time_ns() - time.monotonic_ns()
    timestamps = {name: 0 if moment is None else clock_offset + int(moment * 1e9) for name, moment in moments.items()}
    drafts = result.drafts
    return {
        **timestamps,
        "acceptance_rate": drafts.num_accepted / max(drafts.num_drafted, 1),
        "total_accepted_draft_tokens": drafts.num_accepted,
        "total_draft_tokens": drafts.num_drafted,
    }

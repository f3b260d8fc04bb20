"""The outputs that `return_perf_metrics` switches on."""

import time

from headrace.api.result import Result
from headrace_kernels import BLOCK_TOKENS
from headrace_triton.dialects.dialect import Times


def block_figures(result: Result) -> dict[str, int]:
    # The last token has no KV. Blocks that were taken again after a preemption are not counted.
    computed = result.num_input_tokens + result.num_output_tokens - 1 if result.num_output_tokens else 0
    total, reused = -(-computed // BLOCK_TOKENS), result.num_cached_tokens // BLOCK_TOKENS
    return {
        "kv_cache_alloc_new_blocks": max(total - reused, 0),
        "kv_cache_reused_blocks": reused,
        "kv_cache_alloc_total_blocks": total,
    }


def other_figures(result: Result, times: Times) -> dict[str, float]:
    moments = {
        "arrival": times.arrived,
        "first_scheduled": times.arrived + times.queue_seconds,
        "first_token": times.first_token,
        "last_token": times.last_token,
    }
    epoch = time.time_ns() - time.monotonic_ns()
    stamps = {f"{name}_time_ns": 0 if at is None else epoch + int(at * 1e9) for name, at in moments.items()}
    drafted, accepted = result.drafts.num_drafted, result.drafts.num_accepted
    rate = accepted / max(drafted, 1)
    return {**stamps, "acceptance_rate": rate, "total_accepted_draft_tokens": accepted, "total_draft_tokens": drafted}

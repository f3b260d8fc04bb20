"""The metrics that Headrace reports. The docs' table derives from this one."""

from dataclasses import dataclass
from typing import Literal

PREFIX = "headrace_"

_REQUEST_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320)
_TOKEN_SECONDS = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5)


@dataclass(frozen=True)
class Family:
    name: str
    kind: Literal["COUNTER", "GAUGE", "HISTOGRAM"]
    help: str
    buckets: tuple[float, ...] = ()


ENGINE_FAMILIES = {
    "requests_running": Family("requests_running", "GAUGE", "Requests in the batch"),
    "requests_waiting": Family("requests_waiting", "GAUGE", "Requests that are queued or preempted"),
    "kv_blocks_used": Family("kv_blocks_used", "GAUGE", "KV blocks that requests hold"),
    "kv_blocks_cached": Family("kv_blocks_cached", "GAUGE", "KV blocks that no request holds, kept for reuse"),
    "kv_blocks_capacity": Family("kv_blocks_capacity", "GAUGE", "KV blocks in the pool, of 32 tokens each"),
    "prompt_tokens": Family("prompt_tokens_total", "COUNTER", "Prompt tokens of the requests that started"),
    "cached_tokens": Family("cached_prompt_tokens_total", "COUNTER", "Prompt tokens that came from the cache"),
    "generation_tokens": Family("generation_tokens_total", "COUNTER", "Tokens generated"),
    "preemptions": Family("preemptions_total", "COUNTER", "Times that a request gave up its blocks"),
}
"""By the field of `Load` that each reports."""

OUTCOMES = Family("requests_total", "COUNTER", "Ended requests, by outcome: success, cancelled, error or unavailable")

HISTOGRAMS = (
    Family("queue_time_seconds", "HISTOGRAM", "From reaching the engine to the first step", _REQUEST_SECONDS),
    Family("time_to_first_token_seconds", "HISTOGRAM", "From reaching the model to the first token", _REQUEST_SECONDS),
    Family("time_between_tokens_seconds", "HISTOGRAM", "Between two tokens of a request", _TOKEN_SECONDS),
    Family("request_duration_seconds", "HISTOGRAM", "From reaching the model to a successful end", _REQUEST_SECONDS),
)

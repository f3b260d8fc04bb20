"""Headrace's own metrics. The docs' table derives from this one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

from headrace.protocol.load import TIERS, EngineLoad

Source = str | Callable[[EngineLoad], float]
"""An event that the responder notes, or a function of the engine's load."""

_REQUEST_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320)
_TOKEN_SECONDS = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5)


@dataclass(frozen=True)
class Family:
    name: str
    kind: Literal["COUNTER", "GAUGE", "HISTOGRAM"]
    help: str
    series: Mapping[str, Source]
    """By the value of `label`, or under "" if there is none."""
    label: str | None = None
    buckets: tuple[float, ...] = ()


def counter(name: str, help: str, event: str) -> Family:
    return Family(name, "COUNTER", help, {"": event})


def histogram(name: str, help: str, event: str, buckets: tuple[float, ...]) -> Family:
    return Family(name, "HISTOGRAM", help, {"": event}, buckets=buckets)


def _gauge(field: str, help: str) -> Family:
    return Family(f"headrace_{field}", "GAUGE", help, {"": attrgetter(field)})


OF_THE_MODEL = (
    Family(
        "headrace_requests_total",
        "COUNTER",
        "Ended requests, by outcome: success, cancelled, timeout, error or unavailable",
        {outcome: outcome for outcome in ("success", "cancelled", "timeout", "error", "unavailable")},
        "outcome",
    ),
    histogram(
        "headrace_queue_time_seconds", "From reaching the engine to the first step", "queue time", _REQUEST_SECONDS
    ),
    histogram(
        "headrace_time_to_first_token_seconds",
        "From reaching the model to the first token",
        "first token",
        _REQUEST_SECONDS,
    ),
    histogram("headrace_time_between_tokens_seconds", "Between two tokens of a request", "token gap", _TOKEN_SECONDS),
    histogram(
        "headrace_request_duration_seconds", "From reaching the model to a successful end", "duration", _REQUEST_SECONDS
    ),
    counter("headrace_draft_tokens_total", "Tokens drafted", "drafted"),
    counter("headrace_draft_tokens_accepted_total", "Drafted tokens that were accepted", "accepted"),
    histogram("headrace_draft_accepted_length", "Accepted tokens of one draft", "accepted", (0, 1, 2, 3, 5, 8, 16)),
)

OF_THE_ENGINE = (
    _gauge("requests_running", "Requests in the batch"),
    _gauge("requests_waiting", "Requests that are queued or preempted"),
    _gauge("kv_blocks_used", "KV blocks that requests hold"),
    _gauge("kv_blocks_cached", "KV blocks that no request holds, kept for reuse"),
    _gauge("kv_blocks_capacity", "KV blocks in the pool, of 32 tokens each"),
    _gauge("host_blocks_used", "KV blocks in host memory"),
    _gauge("host_blocks_capacity", "KV blocks that it has room for"),
    _gauge("adapters_on_device", "Slots that hold an adapter"),
    # These events are the growth of the fields of `EngineLoad` with the same names.
    counter("headrace_prompt_tokens_total", "Prompt tokens of the requests that started", "prompt_tokens"),
    counter("headrace_cached_prompt_tokens_total", "Prompt tokens that came from the cache", "cached_tokens"),
    counter("headrace_generation_tokens_total", "Tokens generated", "generation_tokens"),
    counter("headrace_preemptions_total", "Times that a request gave up its blocks", "preemptions"),
    Family(
        "headrace_cached_tokens_by_tier_total",
        "COUNTER",
        "Prompt tokens that came from the cache, by tier: device, host, storage or peer",
        {tier: f"cached_from_{tier}" for tier in TIERS},
        "tier",
    ),
    counter("headrace_kv_blocks_offloaded_total", "KV blocks copied to host memory", "blocks_offloaded"),
    counter("headrace_kv_blocks_onboarded_total", "KV blocks copied back from there or storage", "blocks_onboarded"),
    counter("headrace_kv_blocks_saved_total", "KV blocks written to storage", "blocks_saved"),
    counter("headrace_storage_faults_total", "Reads and writes of storage that failed or were late", "storage_faults"),
    counter("headrace_adapter_loads_total", "Adapters copied into a slot", "adapter_loads"),
    _gauge("transfers_waiting", "Requests whose blocks are being fetched from a peer, or wait for that"),
    _gauge("transfer_blocks_held", "KV blocks in host memory that wait for a peer, or for their request's start"),
    counter("headrace_transfers_total", "Prompts whose blocks were fetched", "transfers"),
    counter("headrace_transfer_failures_total", "Those for which that failed", "transfer_failures"),
    counter("headrace_transfer_bytes_total", "Bytes fetched", "transfer_bytes"),
    counter("headrace_transfer_seconds_total", "Time spent on that, over both kinds", "transfer_seconds"),
)

_OF_A_REPLICA: dict[str, tuple[str, Literal["COUNTER", "GAUGE"], str]] = {
    "replicas_ready": ("ready", "GAUGE", "1 while it serves"),
    "requests_running": ("requests_running", "GAUGE", "requests in its batch"),
    "requests_waiting": ("requests_waiting", "GAUGE", "requests in its queue"),
    "kv_blocks_used": ("kv_blocks_used", "GAUGE", "KV blocks that they hold"),
    "prompt_tokens": ("prompt_tokens_total", "COUNTER", "prompt tokens of the requests that it started"),
    "cached_tokens": ("cached_prompt_tokens_total", "COUNTER", "those that it did not compute"),
    "generation_tokens": ("generation_tokens_total", "COUNTER", "tokens that it generated"),
}


def of_replica(name: str) -> list[Family]:
    def source(field: str) -> Source:
        return lambda load: getattr(load.replicas.get(name), field, 0)

    return [
        Family(f"headrace_replica_{title}", kind, f"By replica: {text}", {name: source(field)}, "replica")
        for field, (title, kind, text) in _OF_A_REPLICA.items()
    ]


def of_experts(count: int) -> Family:
    series = {str(expert): f"expert {expert}" for expert in range(count)}
    return Family(
        "headrace_expert_tokens_total", "COUNTER", "Tokens routed, by expert, over all layers", series, "expert"
    )


LABELLED = {
    "requests": "Ended requests",
    "prompt_tokens": "Their input tokens",
    "generation_tokens": "Their new tokens",
}


def by_labels(labels: Mapping[str, Sequence[str]]) -> list[Family]:
    return [
        Family(f"headrace_{what}_by_{name}_total", "COUNTER", f"{text}, by a label of the request", series, name)
        for name, values in labels.items()
        for what, text in LABELLED.items()
        for series in [{value: f"{what} {name}={value}" for value in values}]
    ]

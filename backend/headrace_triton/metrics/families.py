"""Declares Headrace's own metrics. The docs' table derives from these declarations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from headrace.protocol.load import TIERS, EngineLoad

MetricKind = Literal["COUNTER", "GAUGE", "HISTOGRAM"]
LoadReader = Callable[[EngineLoad], float]
ValueSource = str | LoadReader
"""A series gets its values from the recorded events of this name, or from this function of the engine's load."""

_REQUEST_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320)
_TOKEN_SECONDS = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5)
_ABSENT_REPLICA = EngineLoad()


@dataclass(frozen=True)
class Family:
    """A Prometheus metric, with a series for each value of its label."""

    name: str
    kind: MetricKind
    help: str
    series: Mapping[str, ValueSource]
    """The keys are the values of `label`. A family without a label has one series, under the key ""."""
    label: str | None = None
    buckets: tuple[float, ...] = ()


def counter(name: str, help: str, event: str) -> Family:
    return Family(name, "COUNTER", help, {"": event})


def histogram(name: str, help: str, event: str, buckets: tuple[float, ...]) -> Family:
    return Family(name, "HISTOGRAM", help, {"": event}, buckets=buckets)


def _gauge(name: str, help: str, read: LoadReader) -> Family:
    return Family(name, "GAUGE", help, {"": read})


MODEL_FAMILIES = (
    Family(
        "headrace_requests_total",
        "COUNTER",
        "The number of requests that have ended, by outcome: success, cancelled, timeout, error or unavailable",
        {outcome: outcome for outcome in ("success", "cancelled", "timeout", "error", "unavailable")},
        "outcome",
    ),
    histogram(
        "headrace_queue_time_seconds",
        "The time from a request's arrival at the engine to its first step",
        "queue time",
        _REQUEST_SECONDS,
    ),
    histogram(
        "headrace_time_to_first_token_seconds",
        "The time from a request's arrival at the Triton model to its first token",
        "first token",
        _REQUEST_SECONDS,
    ),
    histogram(
        "headrace_time_between_tokens_seconds",
        "The time between two tokens of a request. A busy server reports a sample",
        "token gap",
        _TOKEN_SECONDS,
    ),
    histogram(
        "headrace_request_duration_seconds",
        "The time from a request's arrival at the Triton model to its end, for successful requests",
        "duration",
        _REQUEST_SECONDS,
    ),
    counter("headrace_draft_tokens_total", "The number of draft tokens that were verified", "drafted"),
    counter("headrace_draft_tokens_accepted_total", "The number of draft tokens that were accepted", "accepted"),
    histogram(
        "headrace_draft_accepted_length",
        "The number of tokens that were accepted from one draft. A busy server reports a sample",
        "accepted",
        (0, 1, 2, 3, 5, 8, 16),
    ),
)
"""Each Triton model reports these metrics for its own requests."""

# The event of each counter is the growth of the field of `EngineLoad` that has the event's name.
ENGINE_FAMILIES = (
    _gauge("headrace_requests_running", "The number of requests in the batch", lambda load: load.requests_running),
    _gauge(
        "headrace_requests_waiting",
        "The number of requests that are queued or preempted",
        lambda load: load.requests_waiting,
    ),
    _gauge("headrace_kv_blocks_used", "The number of KV blocks that requests hold", lambda load: load.kv_blocks_used),
    _gauge(
        "headrace_kv_blocks_cached",
        "The number of KV blocks that no request holds, and that the prefix cache keeps for reuse",
        lambda load: load.kv_blocks_cached,
    ),
    _gauge(
        "headrace_kv_blocks_capacity",
        "The number of blocks in the KV cache. A block holds 32 tokens",
        lambda load: load.kv_blocks_capacity,
    ),
    _gauge(
        "headrace_state_bytes_used",
        "The memory of the recurrent states of running sequences, on one rank",
        lambda load: load.state_bytes_used,
    ),
    _gauge(
        "headrace_state_bytes_capacity",
        "The memory for the recurrent states of a full batch, on one rank. Their snapshots count as KV blocks",
        lambda load: load.state_bytes_capacity,
    ),
    _gauge("headrace_host_blocks_used", "The number of KV blocks in host memory", lambda load: load.host_blocks_used),
    _gauge(
        "headrace_host_blocks_capacity",
        "The number of KV blocks that the cache in host memory has room for",
        lambda load: load.host_blocks_capacity,
    ),
    _gauge(
        "headrace_adapters_on_device",
        "The number of LoRA slots on the device that hold an adapter",
        lambda load: load.adapters_on_device,
    ),
    counter(
        "headrace_prompt_tokens_total", "The number of prompt tokens of the requests that have started", "prompt_tokens"
    ),
    counter(
        "headrace_cached_prompt_tokens_total",
        "The number of prompt tokens that were found in the prefix cache",
        "cached_tokens",
    ),
    counter("headrace_generation_tokens_total", "The number of tokens that were generated", "generation_tokens"),
    counter(
        "headrace_preemptions_total",
        "The number of times that a running request had to give up its KV blocks",
        "preemptions",
    ),
    Family(
        "headrace_cached_tokens_by_tier_total",
        "COUNTER",
        "The number of prompt tokens that were found in the prefix cache, by tier: device, host, storage or peer",
        {tier: f"cached_from_{tier}" for tier in TIERS},
        "tier",
    ),
    counter(
        "headrace_kv_blocks_offloaded_total",
        "The number of KV blocks that were copied from the device to host memory",
        "blocks_offloaded",
    ),
    counter(
        "headrace_kv_blocks_onboarded_total",
        "The number of KV blocks that were copied to the device from host memory or storage",
        "blocks_onboarded",
    ),
    counter("headrace_kv_blocks_saved_total", "The number of KV blocks that were written to storage", "blocks_saved"),
    counter(
        "headrace_storage_faults_total",
        "The number of reads and writes of KV storage that failed or timed out",
        "storage_faults",
    ),
    counter(
        "headrace_adapter_loads_total",
        "The number of times that a LoRA adapter was copied into a slot on the device",
        "adapter_loads",
    ),
    _gauge(
        "headrace_transfers_waiting",
        "The number of requests whose KV transfer from a peer is queued or running",
        lambda load: load.transfers_waiting,
    ),
    _gauge(
        "headrace_transfer_blocks_held",
        "The number of KV blocks in host memory that wait for a peer to fetch them, or for their request to start",
        lambda load: load.transfer_blocks_held,
    ),
    counter("headrace_transfers_total", "The number of KV transfers from a peer that succeeded", "transfers"),
    counter(
        "headrace_transfer_failures_total", "The number of KV transfers from a peer that failed", "transfer_failures"
    ),
    counter("headrace_transfer_bytes_total", "The number of bytes of KV that came from peers", "transfer_bytes"),
    counter(
        "headrace_transfer_seconds_total",
        "The time spent on KV transfers from peers, whether they succeeded or failed",
        "transfer_seconds",
    ),
)
"""Of the Triton models that share an engine, only one reports these metrics."""


def replica_families(replica: str) -> list[Family]:
    """Returns the metrics of one replica behind a router. They read 0 once the replica has gone."""

    def family(name: str, kind: MetricKind, help: str, read: LoadReader) -> Family:
        series = {replica: lambda load: read(load.replicas.get(replica, _ABSENT_REPLICA))}
        return Family(name, kind, help, series, "replica")

    return [
        family(
            "headrace_replica_ready",
            "GAUGE",
            "It is 1 while the replica serves requests, and 0 otherwise",
            lambda load: load.replicas_ready,
        ),
        family(
            "headrace_replica_requests_running",
            "GAUGE",
            "The number of requests in the replica's batch",
            lambda load: load.requests_running,
        ),
        family(
            "headrace_replica_requests_waiting",
            "GAUGE",
            "The number of requests in the replica's queue",
            lambda load: load.requests_waiting,
        ),
        family(
            "headrace_replica_kv_blocks_used",
            "GAUGE",
            "The number of KV blocks that the replica's requests hold",
            lambda load: load.kv_blocks_used,
        ),
        family(
            "headrace_replica_prompt_tokens_total",
            "COUNTER",
            "The number of prompt tokens of the requests that the replica has started",
            lambda load: load.prompt_tokens,
        ),
        family(
            "headrace_replica_cached_prompt_tokens_total",
            "COUNTER",
            "The number of prompt tokens that the replica found in its prefix cache",
            lambda load: load.cached_tokens,
        ),
        family(
            "headrace_replica_generation_tokens_total",
            "COUNTER",
            "The number of tokens that the replica has generated",
            lambda load: load.generation_tokens,
        ),
    ]


def expert_event(expert: int) -> str:
    return f"expert {expert}"


def expert_family(num_experts: int) -> Family:
    return Family(
        "headrace_expert_tokens_total",
        "COUNTER",
        "The number of tokens that were routed to each expert of an MoE model, summed over all layers",
        {str(expert): expert_event(expert) for expert in range(num_experts)},
        "expert",
    )


_LABELED_COUNTS = {
    "requests": "The number of requests that have ended",
    "prompt_tokens": "The number of prompt tokens of the requests that have ended",
    "generation_tokens": "The number of tokens that were generated for the requests that have ended",
}


def label_event(count: str, label: str, value: str) -> str:
    return f"{count} {label}={value}"


def label_families(labels: Mapping[str, Sequence[str]]) -> list[Family]:
    """Returns the counters for the option `metric_labels`, which lists the values that each label may have."""
    families = []
    for label, values in labels.items():
        for count, text in _LABELED_COUNTS.items():
            series = {value: label_event(count, label, value) for value in values}
            help = f"{text}, by a label of the request"
            families.append(Family(f"headrace_{count}_by_{label}_total", "COUNTER", help, series, label))
    return families

"""The metrics of NVIDIA's backends, under their names, labels and buckets."""

import time
from operator import attrgetter
from typing import Any

from headrace.protocol.load import EngineLoad
from headrace.protocol.model_info import ModelInfo
from headrace_kernels import BLOCK_TOKENS
from headrace_triton.metrics.families import Family, Source, counter, histogram

_LENGTHS = (10, 50, 100, 500, 1000)
_FIRST_TOKEN_SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_TOKEN_SECONDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5)
_REQUEST_SECONDS = (1, 2.5, 5, 10, 15, 20, 30, 40, 50, 60)


def _gauges(topic: str, label: str, help: str, **series: Source) -> Family:
    """A name stands for that field of the load."""
    sources = {value: attrgetter(source) if isinstance(source, str) else source for value, source in series.items()}
    return Family(f"nv_trt_llm_{topic}_metrics", "GAUGE", help, sources, label)


def _active(load: EngineLoad) -> int:
    return load.requests_running + load.requests_waiting


def _generating(load: EngineLoad) -> int:
    return load.requests_scheduled - load.context_requests


_TENSORRT_ENGINE = (
    _gauges(
        "request",
        "request_type",
        "Requests in the engine",
        active=_active,
        max="max_batch_size",
        scheduled="requests_scheduled",
        context="context_requests",
        waiting=lambda load: max(_active(load) - load.requests_scheduled, 0),
    ),
    _gauges(
        "runtime_memory", "memory_type", "The engine's bytes", cpu="cpu_memory", gpu="gpu_memory", pinned=lambda _: 0
    ),
    _gauges(
        "kv_cache_block",
        "kv_cache_block_type",
        "KV blocks",
        max="kv_blocks_capacity",
        free=lambda load: load.kv_blocks_capacity - load.kv_blocks_used,
        used="kv_blocks_used",
        tokens_per=lambda _: BLOCK_TOKENS,
        reused="kv_blocks_reused",
        fraction=lambda load: load.kv_blocks_used / max(load.kv_blocks_capacity, 1),
    ),
    _gauges("general", "general_type", "Steps", iteration_counter="steps", timestamp=lambda _: time.time_ns() // 1000),
    Family(
        "nv_trt_llm_disaggregated_serving_metrics",
        "COUNTER",
        "Prompts whose blocks came from a peer",
        {"kv_cache_transfer_ms": lambda load: load.transfer_seconds * 1000, "request_count": attrgetter("transfers")},
        "disaggregated_serving_type",
    ),
)

_TENSORRT_BATCHING = {
    "inflight": _gauges(
        "inflight_batcher",
        "inflight_batcher_specific_metric",
        "The latest step",
        total_context_tokens="context_tokens",
        generation_requests=_generating,
        micro_batch_id=lambda _: 0,
        paused_requests="requests_paused",
    ),
    "static": _gauges(
        "v1",
        "v1_specific_metric",
        "The latest step",
        total_context_tokens="context_tokens",
        total_generation_tokens=_generating,
        empty_generation_slots="empty_slots",
    ),
}

_TENSORRT_REQUESTS = tuple(
    Family(
        f"nv_llm_{side}_token_len", "HISTOGRAM", help, {f"total_{side}_tokens": event}, "response_metric_type", _LENGTHS
    )
    for side, help, event in (
        ("input", "Tokens of a prompt", "prompt length"),
        ("output", "Tokens of an answer", "answer length"),
    )
)


def _vllm(max_model_len: int) -> tuple[Family, ...]:
    lengths = tuple(size for power in range(10) for digit in (1, 2, 5) if (size := digit * 10**power) <= max_model_len)
    return (
        counter("vllm:prompt_tokens_total", "Prompt tokens", "prompt length"),
        counter("vllm:generation_tokens_total", "Tokens generated", "tokens"),
        histogram("vllm:time_to_first_token_seconds", "Time to the first token", "first token", _FIRST_TOKEN_SECONDS),
        histogram("vllm:time_per_output_token_seconds", "Time between tokens", "token gap", _TOKEN_SECONDS),
        histogram("vllm:e2e_request_latency_seconds", "Time to a successful end", "duration", _REQUEST_SECONDS),
        histogram("vllm:request_prompt_tokens", "Tokens of a prompt", "prompt length", lengths),
        histogram("vllm:request_generation_tokens", "Tokens of an answer", "answer length", lengths),
        histogram("vllm:request_params_n", "Sequences of a request", "sequences", (1, 2, 5, 10, 20)),
    )


def borrowed_families(dialect: str, settings: Any, model: ModelInfo) -> tuple[Family, ...]:
    if dialect == "vllm" and settings.REPORT_CUSTOM_METRICS and not settings.disable_log_stats:
        return _vllm(model.max_model_len)
    if dialect == "tensorrt_llm":
        return (*_TENSORRT_ENGINE, _TENSORRT_BATCHING[model.batching_type], *_TENSORRT_REQUESTS)
    return _TENSORRT_REQUESTS if dialect == "tensorrt_llm_bls" else ()

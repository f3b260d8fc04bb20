"""The metrics of NVIDIA's backends, under their names, labels and buckets."""

import time
from typing import Any

from headrace.protocol.load import EngineLoad
from headrace.protocol.model_info import ModelInfo
from headrace_kernels import BLOCK_TOKENS
from headrace_triton.metrics.families import Family, counter, histogram

_LENGTHS = (10, 50, 100, 500, 1000)
_FIRST_TOKEN_SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_TOKEN_SECONDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5)
_REQUEST_SECONDS = (1, 2.5, 5, 10, 15, 20, 30, 40, 50, 60)

_PROMPT_LENGTH_HELP = "The number of tokens in a request's prompt"
_OUTPUT_LENGTH_HELP = "The number of tokens that a request has generated"


def _num_active(load: EngineLoad) -> int:
    return load.requests_running + load.requests_waiting


def _num_decoding(load: EngineLoad) -> int:
    return load.requests_scheduled - load.context_requests


_TENSORRT_ENGINE = (
    Family(
        "nv_trt_llm_request_metrics",
        "GAUGE",
        "The numbers of requests in the engine, by their state",
        {
            "active": _num_active,
            "max": lambda load: load.max_batch_size,
            "scheduled": lambda load: load.requests_scheduled,
            "context": lambda load: load.context_requests,
            "waiting": lambda load: max(_num_active(load) - load.requests_scheduled, 0),
        },
        "request_type",
    ),
    Family(
        "nv_trt_llm_runtime_memory_metrics",
        "GAUGE",
        "The bytes of memory that the engine uses",
        {"cpu": lambda load: load.cpu_memory, "gpu": lambda load: load.gpu_memory, "pinned": lambda load: 0},
        "memory_type",
    ),
    Family(
        "nv_trt_llm_kv_cache_block_metrics",
        "GAUGE",
        "The size and the use of the KV cache, in blocks",
        {
            "max": lambda load: load.kv_blocks_capacity,
            "free": lambda load: load.kv_blocks_capacity - load.kv_blocks_used,
            "used": lambda load: load.kv_blocks_used,
            "tokens_per": lambda load: BLOCK_TOKENS,
            "reused": lambda load: load.kv_blocks_reused,
            "fraction": lambda load: load.kv_blocks_used / max(load.kv_blocks_capacity, 1),
        },
        "kv_cache_block_type",
    ),
    Family(
        "nv_trt_llm_general_metrics",
        "GAUGE",
        "The number of steps that the engine has run, and the time of its latest report in microseconds",
        {"iteration_counter": lambda load: load.steps, "timestamp": lambda load: time.time_ns() // 1000},
        "general_type",
    ),
    Family(
        "nv_trt_llm_disaggregated_serving_metrics",
        "COUNTER",
        "The number of KV transfers from a peer, and the milliseconds that they took",
        {
            "kv_cache_transfer_ms": lambda load: load.transfer_seconds * 1000,
            "request_count": lambda load: load.transfers,
        },
        "disaggregated_serving_type",
    ),
)

_TENSORRT_BY_BATCHING_TYPE = {
    "inflight": Family(
        "nv_trt_llm_inflight_batcher_metrics",
        "GAUGE",
        "The prefill tokens, and the decoding and preempted requests, of the latest step",
        {
            "total_context_tokens": lambda load: load.context_tokens,
            "generation_requests": _num_decoding,
            "micro_batch_id": lambda load: 0,
            "paused_requests": lambda load: load.requests_paused,
        },
        "inflight_batcher_specific_metric",
    ),
    "static": Family(
        "nv_trt_llm_v1_metrics",
        "GAUGE",
        "The prefill tokens, the decode tokens and the empty slots of the latest step of a static batch",
        {
            "total_context_tokens": lambda load: load.context_tokens,
            "total_generation_tokens": _num_decoding,
            "empty_generation_slots": lambda load: load.empty_slots,
        },
        "v1_specific_metric",
    ),
}

_TENSORRT_REQUESTS = (
    Family(
        "nv_llm_input_token_len",
        "HISTOGRAM",
        _PROMPT_LENGTH_HELP,
        {"total_input_tokens": "prompt length"},
        "response_metric_type",
        _LENGTHS,
    ),
    Family(
        "nv_llm_output_token_len",
        "HISTOGRAM",
        _OUTPUT_LENGTH_HELP,
        {"total_output_tokens": "answer length"},
        "response_metric_type",
        _LENGTHS,
    ),
)


def _vllm_families(max_model_len: int) -> tuple[Family, ...]:
    round_numbers = [digit * 10**power for power in range(10) for digit in (1, 2, 5)]
    lengths = tuple(length for length in round_numbers if length <= max_model_len)
    return (
        counter("vllm:prompt_tokens_total", "The number of prompt tokens that were processed", "prompt length"),
        counter("vllm:generation_tokens_total", "The number of tokens that were generated", "tokens"),
        histogram(
            "vllm:time_to_first_token_seconds",
            "The time from a request's arrival to its first token",
            "first token",
            _FIRST_TOKEN_SECONDS,
        ),
        histogram(
            "vllm:time_per_output_token_seconds",
            "The time between two tokens of a request",
            "token gap",
            _TOKEN_SECONDS,
        ),
        histogram(
            "vllm:e2e_request_latency_seconds",
            "The time from a request's arrival to its end, for successful requests",
            "duration",
            _REQUEST_SECONDS,
        ),
        histogram("vllm:request_prompt_tokens", _PROMPT_LENGTH_HELP, "prompt length", lengths),
        histogram("vllm:request_generation_tokens", _OUTPUT_LENGTH_HELP, "answer length", lengths),
        histogram("vllm:request_params_n", "The number of sequences of a request", "sequences", (1, 2, 5, 10, 20)),
    )


def borrowed_families(dialect: str, settings: Any, model: ModelInfo) -> tuple[Family, ...]:
    """Returns the metrics that NVIDIA's own model of this dialect reports."""
    if dialect == "vllm" and settings.REPORT_CUSTOM_METRICS and not settings.disable_log_stats:
        return _vllm_families(model.max_model_len)
    if dialect == "tensorrt_llm":
        return (*_TENSORRT_ENGINE, _TENSORRT_BY_BATCHING_TYPE[model.batching_type], *_TENSORRT_REQUESTS)
    if dialect == "tensorrt_llm_bls":
        return _TENSORRT_REQUESTS
    return ()

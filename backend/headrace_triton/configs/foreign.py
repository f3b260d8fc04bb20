"""Says what the settings of NVIDIA's backends mean here. Each is applied, logged as unused, or refused."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace.protocol.media import MEDIA_LIMITS


@dataclass(frozen=True)
class ForeignSettings:
    """The settings of one of NVIDIA's backends, sorted by what Headrace does with them."""

    applied: Mapping[str, str]
    """For each setting that is applied, the option that it sets."""
    unused: tuple[str, ...]
    """These tune speed, or limit features whose requests are refused anyway. None of them changes an output."""
    refused: Mapping[str, tuple[str, ...]]
    """For each unsupported setting, the lowercase spellings of the values that are accepted as changing nothing."""
    conversions: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    """By the name of an option, the function that converts a setting's value. It raises ValueError to refuse one."""

    def convert(self, name: str, value: Any) -> Any:
        """A value that is given under Headrace's own name stays as it is."""
        if name in self.applied and self.applied[name] in self.conversions:
            return self.conversions[self.applied[name]](value)
        return value


def _single_instance_ids(ids: Any) -> Any:
    """Semicolons would separate the instances of a model, which here all share one engine."""
    if ";" in str(ids):
        raise ValueError
    return ids


def _workers(value: Any) -> str:
    if str(value) not in ("ray", "mp", "uni"):
        raise ValueError
    # Without a cluster, vLLM starts one of its own on this machine, which local workers amount to.
    return "ray" if value == "ray" and _has_ray_cluster() else "local"


def _has_ray_cluster() -> bool:
    """Looks where Ray itself does: at its variable, and for the address file that `ray start` writes."""
    if os.environ.get("RAY_ADDRESS", "") not in ("", "local"):
        return True
    temporary = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    return os.path.exists(os.path.join(temporary, "ray", "ray_current_cluster"))


def _batching_type(value: Any) -> Any:
    types = {"v1": "static", "inflight_batching": "inflight", "inflight_fused_batching": "inflight"}
    return types.get(str(value).lower(), value)


def _policy(value: Any) -> str:
    return str(value).lower().replace("first_come_first_served", "first_come")


def _gibibytes(value: Any) -> str:
    return f"{float(value):f}GiB"


def _kv_cache_dtype(value: Any) -> Any:
    return "int8" if str(value).startswith("fp8") else value


def _adapters_in(folder: str) -> dict[str, str]:
    """Each subfolder holds an adapter, and is named after its task id."""
    if not Path(folder).is_dir():
        raise ValueError
    return {path.name: str(path.absolute()) for path in sorted(Path(folder).iterdir()) if path.is_dir()}


def _paths(value: Any) -> Any:
    """TensorRT-LLM writes the paths of a draft tree as `{0, 0}, {1}`."""
    text = str(value)
    return f"[{text.replace('{', '[').replace('}', ']')}]" if text.startswith("{") else value


def _quantization(value: Any) -> Any:
    return str(value).removesuffix("_marlin")  # The suffix names vLLM's kernel, not the checkpoint's format.


TENSORRT = ForeignSettings(
    applied={
        "gpt_model_path": "model",
        "max_tokens_in_paged_kv_cache": "kv_cache_tokens",
        "kv_cache_free_gpu_mem_fraction": "free_gpu_memory_fraction",
        "enable_kv_cache_reuse": "prefix_caching",
        "enable_chunked_context": "chunked_prefill",
        "enable_trt_overlap": "overlap",
        "max_attention_window_size": "max_attention_window",
        "max_num_sequences": "max_batch_size",
        "gpu_device_ids": "device_ids",
        "participant_ids": "participant_ids",
        "gpt_model_type": "batching_type",
        "batch_scheduler_policy": "capacity_policy",
        "kv_cache_host_memory_bytes": "host_cache_bytes",
        "kv_cache_onboard_blocks": "onboard_blocks",
        "lora_cache_max_adapter_size": "max_lora_rank",
        "lora_cache_host_memory_bytes": "lora_cache_bytes",
        "lora_prefetch_dir": "lora",
        "eagle_choices": "eagle_choices",
        "medusa_choices": "medusa_choices",
    },
    unused=(
        "encoder_model_path",
        "multimodal_model_path",
        "visual_model_path",
        "multimodal_encoders_name",
        "cancellation_check_period_ms",
        "stats_check_period_ms",
        "executor_worker_path",
        "worker_path",
        "iter_stats_max_iterations",
        "request_stats_max_iterations",
        "enable_context_fmha_fp32_acc",
        "lora_cache_optimal_adapter_size",
        "lora_cache_gpu_memory_fraction",
        "cuda_graph_mode",
        "cuda_graph_cache_size",
        "multi_block_mode",
        "guided_decoding_backend",
        "xgrammar_tokenizer_info_path",
        "speculative_decoding_fast_logits",
        "tokenizer_dir",
        "tokenizer_type",
        "tensorrt_llm_model_name",
        "max_num_images",
        "num_nodes",
    ),
    refused={
        "tensorrt_llm_draft_model_name": (),
    },
    conversions={
        "batching_type": _batching_type,
        "capacity_policy": _policy,
        "lora": _adapters_in,
        "eagle_choices": _paths,
        "medusa_choices": _paths,
        "device_ids": _single_instance_ids,
        "participant_ids": _single_instance_ids,
    },
)

VLLM = ForeignSettings(
    applied={
        "max_num_seqs": "max_batch_size",
        "max_num_batched_tokens": "max_num_tokens",
        "enable_prefix_caching": "prefix_caching",
        "enable_chunked_prefill": "chunked_prefill",
        "async_scheduling": "overlap",
        "swap_space": "host_cache_bytes",
        "kv_offloading_size": "host_cache_bytes",
        "kv_cache_dtype": "kv_cache_dtype",
        "dtype": "dtype",
        "quantization": "quantization",
        **{f"limit_mm_per_prompt.{kind}": option for kind, option in MEDIA_LIMITS.items()},
        "distributed_executor_backend": "workers",
        "enable_expert_parallel": "expert_parallel",
        "tensor_parallel_size": "tensor_parallel",
        "pipeline_parallel_size": "pipeline_parallel",
        "data_parallel_size": "data_parallel",
    },
    unused=(
        "enforce_eager",
        "block_size",
        "scheduling_policy",
        "cpu_offload_gb",
        "num_gpu_blocks_override",
        "disable_log_requests",
        "enable_log_requests",
        "disable_custom_all_reduce",
        "max_seq_len_to_capture",
        "max_context_len_to_capture",
        "compilation_config",
        "num_scheduler_steps",
        "download_dir",
        "served_model_name",
        "max_logprobs",
        "max_cpu_loras",
        "speculative_config",
        "use_v2_block_manager",
        "worker_use_ray",
        "disable_async_output_proc",
        "ENABLE_VLLM_HEALTH_CHECK",
    ),
    refused={
        "context_parallel_size": ("1",),
        "rope_theta": (),
        "tokenizer_revision": (),
        "rope_scaling": ("{}",),
        "hf_overrides": ("{}",),
        "override_generation_config": ("{}",),
        "tokenizer_mode": ("auto",),
        "task": ("auto", "generate", "embed", "pooling"),
        "runner": ("auto", "generate", "embed", "pooling"),
        "skip_tokenizer_init": ("false",),
        "load_format": ("auto", "safetensors", "gguf"),
        "generation_config": ("auto", "vllm"),
        # A backend's name alone changes no output, but the options that may follow it do.
        "guided_decoding_backend": ("auto", "xgrammar", "guidance", "outlines", "lm-format-enforcer"),
        # The other methods accept draft tokens that the model would not have chosen.
        "speculative_config.acceptance_method": ("rejection_sampler",),
    },
    conversions={
        "host_cache_bytes": _gibibytes,
        "kv_cache_dtype": _kv_cache_dtype,
        "quantization": _quantization,
        "workers": _workers,
    },
)

LLM_API = ForeignSettings(
    applied={
        "max_seq_len": "max_model_len",
        "enable_chunked_prefill": "chunked_prefill",
        "dtype": "dtype",
        "kv_cache_config.enable_block_reuse": "prefix_caching",
        "kv_cache_config.max_tokens": "kv_cache_tokens",
        "kv_cache_config.free_gpu_memory_fraction": "free_gpu_memory_fraction",
        "kv_cache_config.max_attention_window": "max_attention_window",
        "kv_cache_config.sink_token_length": "sink_token_length",
        "kv_cache_config.host_cache_size": "host_cache_bytes",
        "kv_cache_config.onboard_blocks": "onboard_blocks",
        "kv_cache_config.dtype": "kv_cache_dtype",
        "pytorch_backend_config.kv_cache_dtype": "kv_cache_dtype",
        "scheduler_config.capacity_scheduler_policy": "capacity_policy",
        "scheduler_config.context_chunking_policy": "chunking_policy",
        "batching_type": "batching_type",
        "lora_config.max_lora_rank": "max_lora_rank",
        "lora_config.max_loras": "max_loras",
        "tensor_parallel_size": "tensor_parallel",
        "pipeline_parallel_size": "pipeline_parallel",
        "data_parallel_size": "data_parallel",
    },
    unused=(
        "backend",
        "pytorch_backend_config",
        "cuda_graph_config",
        "attn_backend",
        "disable_overlap_scheduler",
        "scheduler_config",
        "speculative_config",
        "max_beam_width",
        "max_input_len",
        "guided_decoding_backend",
        "enable_iter_perf_stats",
        "print_iter_log",
        "return_perf_metrics",
        "kv_cache_config.tokens_per_block",
        "peft_cache_config",
        "lora_config.max_cpu_loras",
        "lora_config.lora_dir",
        "lora_config.lora_target_modules",
        "lora_config.trtllm_modules_to_hf_modules",
    ),
    refused={
        "context_parallel_size": ("1",),
        "quant_config": (),
        "tokenizer_revision": (),
        "model_kwargs": (),
        "tokenizer_mode": ("auto",),
        "skip_tokenizer_init": ("false",),
        "pytorch_backend_config.load_format": ("auto",),
        "speculative_config.use_relaxed_acceptance_for_thinking": ("false",),
        "lora_config.lora_ckpt_source": ("hf",),
        "lora_config.swap_gate_up_proj_lora_b_weight": ("true",),
        "triton_config.max_batch_size": ("0",),
    },
    conversions={
        "kv_cache_dtype": _kv_cache_dtype,
        "capacity_policy": _policy,
        "chunking_policy": _policy,
        "batching_type": _policy,
    },
)

NONE = ForeignSettings({}, (), {})

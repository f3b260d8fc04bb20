"""Refuses options that would have no effect, or that a kind of model cannot have."""

import logging
from collections.abc import Callable

from headrace.api.config import ExecutorConfig
from headrace.base.errors import StartupError
from headrace.models.families.spec import DecoderSpec
from headrace.models.loading import Model
from headrace_kernels.interface import Kernels

logger = logging.getLogger(__name__)

_NEEDS = {
    "storage": "prefix_caching",
    "chunking_policy": "chunked_prefill",
    "log_prompts": "log_requests",
    "control_folders": "enable_control",
} | dict.fromkeys(("storage_bytes", "storage_write_policy", "storage_prefetch_policy", "storage_timeout"), "storage")
_TRANSFERRING = ("prefill_replicas", "transfer_port", "peers")
_NEEDS |= dict.fromkeys(_TRANSFERRING, "prefix_caching")
_WINDOWS = ("max_attention_window", "sink_token_length")
_SHARDING = ("tensor_parallel", "pipeline_parallel")
_NOT_FOR_ENCODERS = (
    *_WINDOWS,
    "pipeline_parallel",
    "speculation",
    "storage",
    "kv_cache_dtype",
    "chunking_policy",
    "logits_processors",
)


def check_options(config: ExecutorConfig, model: Model) -> None:
    given, spec = config.changed().keys(), model.spec
    for name in sorted(given & _NEEDS.keys()):
        if not getattr(config, _NEEDS[name]):
            raise StartupError(f"{name} would have no effect without {_NEEDS[name]}")
    for name in () if config.transfers else sorted(given & {"transfer_bytes", "transfer_timeout", "transfer_expiry"}):
        raise StartupError(f"{name} would have no effect without one of {', '.join(_TRANSFERRING)}")
    if "cluster_address" in given and not (config.transfer_port or config.workers == "ray"):
        raise StartupError("cluster_address would have no effect without transfer_port")
    if config.preemption_mode == "swap" and not config.host_cache_bytes:
        raise StartupError("preemption_mode is swap, which needs host_cache_bytes")
    refused = {
        "an encoder": () if spec.causal else (*_NOT_FOR_ENCODERS, *_TRANSFERRING),
        "an encoder-decoder": (*_WINDOWS, *_TRANSFERRING, "pipeline_parallel") if spec.encoder else (),
        "a model in memory, which other processes cannot read": () if model.folder else _SHARDING,
        "a model that generates nothing": () if spec.generates else ("speculation",),
        "a model that runs through transformers": ()
        if model.module is None
        else ("quantization", "deterministic", "sink_token_length", "gpu_weights_percent", *_SHARDING),
    }
    for kind, names in refused.items():
        for name in sorted(given & set(names)):
            raise StartupError(f"{name} cannot be applied to {kind}")
    check_sizes(config, spec)
    # Configs of other backends carry these whatever the model is, and none changes an answer.
    idle = [] if spec.causal else ["host_cache_bytes"]
    idle += [] if spec.encoder else ["cross_kv_cache_fraction"]
    idle += [] if spec.sees_images else ["max_images", "max_image_pixels", "encoder_cache_bytes"]
    for name in sorted(given & set(idle)):
        logger.warning("%s has no effect on this model", name)
    if spec.relative_buckets and config.speculative_config.drafts_trees:
        raise StartupError(f"{config.speculation} cannot go with T5's position biases; ngram and draft can")


def check_precision(config: ExecutorConfig, kernels: Kernels) -> None:
    for name in ("quantization", "kv_cache_dtype"):
        if getattr(config, name) == "fp8" and not kernels.has_fp8:
            raise StartupError(f"{name} is fp8, which needs a GPU of compute capability 8.9 or above; use int8")


def check_sizes(config: ExecutorConfig, spec: DecoderSpec) -> None:
    stacks, mixture = [spec, *filter(None, [spec.encoder])], spec.moe
    facts = f"{spec.num_heads} heads, {spec.num_kv_heads} KV heads and "
    facts += f"{mixture.num_experts} experts" if mixture else f"an MLP of {spec.intermediate_size}"
    _require("tensor_parallel", config, facts, spec.num_heads, lambda size: all(_splits(one, size) for one in stacks))
    _require("pipeline_parallel", config, f"{spec.num_layers} layers", spec.num_layers, lambda size: True)
    if config.expert_parallel:
        if mixture is None:
            raise StartupError("expert_parallel cannot be applied to a model without experts of Headrace's own")
        count = mixture.num_experts
        _require("data_parallel", config, f"{count} experts", count, lambda size: count % size == 0)


def _splits(spec: DecoderSpec, size: int) -> bool:
    mixture = spec.moe
    has_mlps = mixture is None or len(mixture.layers) < spec.num_layers
    widths = spec.num_heads, spec.intermediate_size * has_mlps, mixture.num_experts if mixture else 0
    return not any(width % size for width in widths) and not (spec.num_kv_heads % size and size % spec.num_kv_heads)


def _require(name: str, config: ExecutorConfig, facts: str, most: int, divides: Callable[[int], bool]) -> None:
    if (size := getattr(config, name)) > most or not divides(size):
        sizes = [one for one in range(1, most + 1) if divides(one)]
        listed = f"1 to {most}" if len(sizes) == most > 2 else ", ".join(map(str, sizes))
        raise StartupError(f"{name} is {size}, which does not divide a model with {facts}; these do: {listed}")

"""Refuses options that would have no effect, or that a kind of model cannot have."""

import logging

from headrace.config import ExecutorConfig
from headrace.core.sizing import drafts_trees
from headrace.errors import StartupError
from headrace.models.loading import Model
from headrace.sharding.sizes import check_sizes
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
    if spec.relative_buckets and drafts_trees(config):
        raise StartupError(f"{config.speculation} cannot go with T5's position biases; ngram and draft can")


def check_precision(config: ExecutorConfig, kernels: Kernels) -> None:
    for name in ("quantization", "kv_cache_dtype"):
        if getattr(config, name) == "fp8" and not kernels.has_fp8:
            raise StartupError(f"{name} is fp8, which needs a GPU of compute capability 8.9 or above; use int8")

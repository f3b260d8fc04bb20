"""Refuses options that would have no effect, or that a kind of model cannot have."""

import logging
from collections.abc import Callable, Collection

from headrace.api.config import ExecutorConfig
from headrace.api.media_options import MediaOptions
from headrace.base.errors import StartupError
from headrace.models.families.recurrent_modules import Mamba2Spec
from headrace.models.families.spec import DecoderSpec
from headrace.models.loading import Model
from headrace_kernels.interface import Kernels

logger = logging.getLogger(__name__)

_KV_TRANSFER_OPTIONS = ("prefill_replicas", "transfer_port", "peers")
_KV_TRANSFER_LIMITS = ("transfer_bytes", "transfer_timeout", "transfer_expiry")
_WINDOW_OPTIONS = ("max_attention_window", "sink_token_length")
_SHARDING_OPTIONS = ("tensor_parallel", "pipeline_parallel")

_PREREQUISITES = {
    "chunking_policy": "chunked_prefill",
    "control_folders": "enable_control",
    "log_prompts": "log_requests",
    "storage": "prefix_caching",
    "storage_bytes": "storage",
    "storage_prefetch_policy": "storage",
    "storage_timeout": "storage",
    "storage_write_policy": "storage",
    **dict.fromkeys(_KV_TRANSFER_OPTIONS, "prefix_caching"),
}
"""For an option, this has the other option without which it would have no effect."""

_METHODS_BY_OPTION = {
    "draft_model": ("draft", "eagle3", "medusa"),
    "eagle_choices": ("eagle3", "mtp"),
    "medusa_choices": ("medusa",),
    "lookahead_window_size": ("lookahead",),
    "lookahead_ngram_size": ("lookahead",),
    "lookahead_verification_set_size": ("lookahead",),
}
"""For an option, this has the values of `speculation` to which it applies."""

_NOT_FOR_ENCODER_DECODERS = (*_WINDOW_OPTIONS, *_KV_TRANSFER_OPTIONS, "pipeline_parallel")
_NOT_FOR_ENCODERS = (
    *_NOT_FOR_ENCODER_DECODERS,
    "speculation",
    "storage",
    "kv_cache_dtype",
    "chunking_policy",
    "logits_processors",
)
_NOT_FOR_TRANSFORMERS = (
    "deterministic",
    "sink_token_length",
    "gpu_weights_percent",
    *_SHARDING_OPTIONS,
)
_NOT_FOR_OWN_CACHES = (
    *_KV_TRANSFER_OPTIONS,
    "host_cache_bytes",
    "kv_cache_dtype",
    "max_attention_window",
    "disable_sliding_window",
    "storage",
)


def check_options(config: ExecutorConfig, model: Model) -> None:
    given = set(config.changed())
    if config.speculation == "none":
        given.discard("speculation")
    _check_prerequisites(config, given)
    _check_model_kind(model, given)
    _check_recurrent_layers(config, model.spec)
    _check_parallel_sizes(config, model.spec)
    _warn_of_unused_options(model.spec, given)
    _check_speculation(config, model.spec, given)


def check_precision(config: ExecutorConfig, kernels: Kernels) -> None:
    for name, value in (("quantization", config.quantization), ("kv_cache_dtype", config.kv_cache_dtype)):
        if value == "fp8" and not kernels.has_fp8:
            raise StartupError(f"{name} is fp8, which needs a GPU of compute capability 8.9 or above; use int8")


def _check_prerequisites(config: ExecutorConfig, given: set[str]) -> None:
    for name in sorted(given & _PREREQUISITES.keys()):
        if not getattr(config, _PREREQUISITES[name]):
            raise StartupError(f"{name} would have no effect without {_PREREQUISITES[name]}")
    transfer_limits = given.intersection(_KV_TRANSFER_LIMITS)
    if transfer_limits and not config.uses_kv_transfer:
        raise StartupError(
            f"{min(transfer_limits)} would have no effect without one of {', '.join(_KV_TRANSFER_OPTIONS)}"
        )
    if "cluster_address" in given and not (config.transfer_port or config.workers == "ray"):
        raise StartupError("cluster_address would have no effect without transfer_port")
    if config.preemption_mode == "swap" and not config.host_cache_bytes:
        raise StartupError("preemption_mode is swap, which needs host_cache_bytes")


def _check_model_kind(model: Model, given: set[str]) -> None:
    def refuse(names: Collection[str], kind: str) -> None:
        if refused := given.intersection(names):
            raise StartupError(f"{min(refused)} cannot be applied to {kind}")

    if not model.spec.causal:
        refuse(_NOT_FOR_ENCODERS, "an encoder")
    if model.spec.encoder:
        refuse(_NOT_FOR_ENCODER_DECODERS, "an encoder-decoder")
    if not model.folder:
        refuse(_SHARDING_OPTIONS, "a model in memory, which other processes cannot read")
    if not model.spec.generates:
        refuse(["speculation"], "a model that generates nothing")
    if model.module is not None:
        refuse(_NOT_FOR_TRANSFORMERS, "a model that runs through transformers")
    if model.spec.own_cache:
        refuse(_NOT_FOR_OWN_CACHES, "a model whose cache transformers keeps")


def _check_speculation(config: ExecutorConfig, spec: DecoderSpec, given: set[str]) -> None:
    for name in sorted(given & _METHODS_BY_OPTION.keys()):
        methods = _METHODS_BY_OPTION[name]
        if config.speculation not in methods:
            raise StartupError(f"{name} applies only if speculation is {' or '.join(methods)}")
    if cause := config.speculative_config.cause_of_trees:
        if spec.has_state:
            raise StartupError(f"{cause} cannot go with recurrent layers; ngram and draft can, and a head's chain")
        if spec.relative_buckets:
            raise StartupError(f"{cause} cannot go with T5's position biases; ngram and draft can")


def _check_recurrent_layers(config: ExecutorConfig, spec: DecoderSpec) -> None:
    if config.tensor_parallel > 1 and any(isinstance(module, Mamba2Spec) for module in spec.modules()):
        raise StartupError("tensor_parallel cannot be applied to Mamba2 layers; pipeline_parallel can")


def _warn_of_unused_options(spec: DecoderSpec, given: set[str]) -> None:
    """These are not refused, since configs of other backends carry them for any model, and none changes an output."""
    unused = []
    if not spec.causal:
        unused.append("host_cache_bytes")
    if not spec.encoder:
        unused.append("cross_kv_cache_fraction")
    if spec.towers is None:
        reads_audio = spec.encoder is not None and spec.encoder.mel_bins > 0
        names = (option.name for option in MediaOptions.declared())
        unused += [name for name in names if not (reads_audio and name == "max_media_seconds")]
    for name in sorted(given.intersection(unused)):
        logger.warning("%s has no effect on this model", name)


def _check_parallel_sizes(config: ExecutorConfig, spec: DecoderSpec) -> None:
    mlp = f"{spec.moe.num_experts} experts" if spec.moe else f"an MLP of {spec.intermediate_size}"
    widths = f"{spec.num_heads} heads, {spec.num_kv_heads} KV heads and {mlp}"
    _check_size("tensor_parallel", config.tensor_parallel, widths, spec.num_heads, lambda size: _can_shard(spec, size))
    layers = f"{spec.num_layers} layers"
    max_stages = len(spec.stage_starts)
    if max_stages < spec.num_layers:
        layers += ", some of which use the cache of an earlier one"
    _check_size("pipeline_parallel", config.pipeline_parallel, layers, max_stages, lambda size: True)
    if config.expert_parallel:
        if spec.moe is None:
            raise StartupError("expert_parallel cannot be applied to a model without experts of Headrace's own")
        num_experts = spec.moe.num_experts
        experts = f"{num_experts} experts"
        _check_size("data_parallel", config.data_parallel, experts, num_experts, lambda size: num_experts % size == 0)


def _can_shard(spec: DecoderSpec, tp_size: int) -> bool:
    """Whether every rank would get an equal part of each layer, the encoder's included."""
    if not all(module.can_shard(tp_size) for module in spec.modules()):
        return False
    return spec.encoder is None or _can_shard(spec.encoder, tp_size)


def _check_size(option: str, size: int, model_facts: str, max_size: int, divides: Callable[[int], bool]) -> None:
    """Refuses a degree of parallelism that does not divide the model, and lists those that do."""
    if size <= max_size and divides(size):
        return
    sizes = [candidate for candidate in range(1, max_size + 1) if divides(candidate)]
    listed = f"1 to {max_size}" if len(sizes) == max_size and max_size > 2 else ", ".join(map(str, sizes))
    raise StartupError(f"{option} is {size}, which does not divide a model with {model_facts}; these do: {listed}")

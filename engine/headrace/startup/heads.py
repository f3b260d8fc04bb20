"""Settles which method `speculation: auto` means for a model, and loads the draft head that a method needs."""

import dataclasses

import torch

from headrace.api.config import ExecutorConfig
from headrace.base.errors import StartupError
from headrace.models.checkpoint.draft_files import find_medusa_heads, method_of
from headrace.models.families.spec import DecoderSpec
from headrace.models.heads.eagle3 import open_eagle3
from headrace.models.heads.layer_head import LayerHead
from headrace.models.heads.medusa import MedusaHeads
from headrace.models.heads.mtp import find_mtp
from headrace.models.heads.spec import LayerHeadSpec
from headrace.models.layers.shard import Shard
from headrace.models.loading import Model
from headrace.runner.sizing import require_memory, usable_memory
from headrace_kernels import MAX_TREE_NODES
from headrace_kernels.interface import Kernels

LAYER_HEADS = ("mtp", "eagle3")
_MAX_DEPTH = 8
_BRANCHES = [[0, 0, 0, 1], [0, 0, 1], [0, 1, 0], [0, 2], [1, 0, 0], [1, 1], [2, 0], [3]]


def with_method(config: ExecutorConfig, model: Model, may_use_mtp: bool = True) -> ExecutorConfig:
    """Replaces `auto` by the method that it stands for. Unless a draft model is given, that one can always start."""
    if config.speculation != "auto":
        return config
    if config.draft_model:
        method = method_of(config.draft_model, config.speculative_config)
    elif not model.spec.generates or model.spec.own_cache or config.pipeline_parallel > 1 or config.expert_parallel:
        method = "none"  # A draft would stop the pipeline, hold up the other replicas, or copy a whole cache.
    elif config.eagle_choices or (may_use_mtp and _is_usable(config, model, find_mtp(model))):
        method = "mtp"
    else:
        method = "ngram"
    return dataclasses.replace(config, speculation=method)


def with_default_tree(config: ExecutorConfig, spec: DecoderSpec) -> ExecutorConfig:
    """Lets a head's draft branch where the host reads each pass anyway, and so can choose the branches that pay."""
    chooses_branches = config.device == "cpu" and config.adaptive_drafts and not config.overlap
    if config.speculation not in LAYER_HEADS or config.eagle_choices or not chooses_branches:
        return config
    has_short_window = any(window and window <= MAX_TREE_NODES for window in spec.sliding_windows)
    if spec.has_state or has_short_window or config.max_attention_window or config.sink_token_length:
        return config
    return dataclasses.replace(config, eagle_choices=[[0] * min(config.max_draft_tokens, _MAX_DEPTH), *_BRANCHES])


def load_layer_head(
    model: Model, config: ExecutorConfig, kernels: Kernels, shard: Shard, with_digest: bool
) -> LayerHead | None:
    """It must be called while the model's weights are open."""
    method = config.speculation
    if method not in LAYER_HEADS:
        return None
    if method == "eagle3":
        spec = open_eagle3(required_draft_model(config), model.spec, config.allow_pickle)
    elif (found := find_mtp(model)) is None:
        raise StartupError("speculation is mtp, but the checkpoint has no MTP head that Headrace's layers can run")
    else:
        spec = found
    if obstacle := _obstacle(config, model, spec):
        raise StartupError(f"speculation is {method}, which cannot go with {obstacle}")
    # This counts an embedding that the head may share, and so leaves room for an LM head of its own.
    num_bytes = shard.num_parameters(spec.decoder, 1.0) * kernels.weight_dtype(model.dtype).itemsize
    usable = usable_memory(kernels.device, config.gpu_memory_utilization)
    require_memory("the draft head", num_bytes, usable, "set speculation to ngram")
    quantization = config.quantization
    if quantization == "none" and kernels.has_own_threads and kernels.dtype != torch.float32:
        quantization = "int8"  # On a CPU, a pass lasts as long as reading its weights, and rounding changes no answer.
    return LayerHead(spec, kernels, shard, quantization, with_digest)


def load_medusa(model: Model, config: ExecutorConfig, kernels: Kernels) -> MedusaHeads | None:
    if config.speculation != "medusa":
        return None
    return MedusaHeads(find_medusa_heads(required_draft_model(config)), model.spec, kernels)


def required_draft_model(config: ExecutorConfig) -> str:
    if not config.draft_model:
        raise StartupError(f"speculation is {config.speculation}, which needs draft_model")
    return config.draft_model


def _is_usable(config: ExecutorConfig, model: Model, head: LayerHeadSpec | None) -> bool:
    return head is not None and _obstacle(config, model, head) is None


def _obstacle(config: ExecutorConfig, model: Model, head: LayerHeadSpec) -> str | None:
    spec = model.spec
    obstacles = {
        "a model that runs through transformers": model.module is not None,
        "an encoder-decoder": spec.encoder is not None,
        "several residual streams": spec.streams is not None,
        "pipeline_parallel": config.pipeline_parallel > 1,
        "expert_parallel": config.expert_parallel,
        f"tensor_parallel {config.tensor_parallel}, since that does not divide the head": not all(
            module.can_shard(config.tensor_parallel) for module in head.decoder.modules()
        ),
    }
    return next((name for name, applies in obstacles.items() if applies), None)

"""Qwen3-Next and Qwen3.5, in which most layers are gated delta nets, and the others have gated attention."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from headrace.models.families import llama, qwen
from headrace.models.families.modules import (
    AttentionSpec,
    MlpSpec,
    MoeSpec,
    QkNorm,
    Rope,
    Routing,
)
from headrace.models.families.reading import by_layer_type
from headrace.models.families.recurrent_modules import GatedDeltaNetSpec, RecurrentSpec
from headrace.models.families.spec import DecoderSpec, WeightNames, require_silu

NAMES = WeightNames(prefixes=("model.", "model.language_model."))


def describe_qwen3_5(config: Any) -> DecoderSpec:
    return _decoder(config, gated_delta_net(config), [llama.mlp(config)] * config.num_hidden_layers)


def describe_qwen3_5_moe(config: Any) -> DecoderSpec:
    return _decoder(config, gated_delta_net(config), [experts(config)] * config.num_hidden_layers)


def describe_qwen3_next(config: Any) -> DecoderSpec:
    moe = replace(experts(config), routing=Routing(normalizes=config.norm_topk_prob))
    return _decoder(config, replace(gated_delta_net(config), is_grouped_by_head=True), qwen.feed_forwards(config, moe))


def attention(config: Any) -> AttentionSpec:
    """For text, the three axes of multimodal RoPE have the same position, which makes it plain RoPE."""
    return replace(llama.attention(config), rope=Rope(may_be_partial=True), qk_norm=QkNorm(), gated_queries=True)


def gated_delta_net(config: Any) -> GatedDeltaNetSpec:
    require_silu(config, "hidden_act")
    return GatedDeltaNetSpec(
        num_key_heads=config.linear_num_key_heads,
        num_value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        num_taps=config.linear_conv_kernel_dim,
    )


def experts(config: Any) -> MoeSpec:
    getattr(config, "intermediate_size", None)  # Only a dense layer or the vision tower reads such a key.
    routed = qwen.experts(config)
    shared = MlpSpec(config.shared_expert_intermediate_size, routed.activation).under("mlp.shared_expert")
    return replace(routed, shared=shared, shared_gate="mlp.shared_expert_gate")


def _decoder(config: Any, delta_net: GatedDeltaNetSpec, feed_forwards: Iterable[MlpSpec | MoeSpec]) -> DecoderSpec:
    mixers: dict[str, AttentionSpec | RecurrentSpec] = {
        "full_attention": attention(config),
        "linear_attention": delta_net,
    }
    spec = llama.decoder(config, map(llama.layer, by_layer_type(config, mixers), feed_forwards))
    return replace(spec, norm_offset=1.0, names=NAMES)

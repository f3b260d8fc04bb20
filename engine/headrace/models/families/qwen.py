"""Qwen2 and Qwen3."""

from dataclasses import replace
from typing import Any

from headrace.models.families import llama, mistral
from headrace.models.families.modules import (
    ExpertLayout,
    MlpSpec,
    MoeSpec,
    QkNorm,
    Routing,
)
from headrace.models.families.spec import DecoderSpec, activation_of


def describe_qwen2(config: Any) -> DecoderSpec:
    return llama.windowed_decoder(config, replace(llama.attention(config), qkv_bias=True))


def describe_qwen3(config: Any) -> DecoderSpec:
    return llama.windowed_decoder(config, replace(llama.attention(config), qk_norm=QkNorm()))


def describe_qwen3_moe(config: Any) -> DecoderSpec:
    attention = replace(mistral.attention(config), qk_norm=QkNorm())
    routed = replace(experts(config), routing=Routing(normalizes=config.norm_topk_prob))
    return llama.decoder(config, [llama.layer(attention, one) for one in feed_forwards(config, routed)])


def experts(config: Any) -> MoeSpec:
    return MoeSpec(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        activation=activation_of(config, "hidden_act"),
        layouts=(ExpertLayout().unstacked("mlp.experts"), ExpertLayout()),
    )


def feed_forwards(config: Any, moe: MoeSpec) -> list[MlpSpec | MoeSpec]:
    """Returns each layer's feed-forward part, in a model that may have experts in only some."""
    mlp = llama.mlp(config)
    indices = range(config.num_hidden_layers)
    step = config.decoder_sparse_step
    moe_layers = set(indices[step - 1 :: step]).difference(config.mlp_only_layers)
    return [moe if index in moe_layers else mlp for index in indices]

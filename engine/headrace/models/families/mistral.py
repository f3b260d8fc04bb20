"""Mistral's families."""

from dataclasses import replace
from typing import Any

from headrace.models.families import deepseek, llama
from headrace.models.families.modules import (
    AttentionSpec,
    ExpertLayout,
    MoeSpec,
    QueryScaling,
)
from headrace.models.families.reading import grouped_routing
from headrace.models.families.spec import DecoderSpec, activation_of


def describe_mistral(config: Any) -> DecoderSpec:
    return llama.decoder(config, [llama.layer(attention(config), llama.mlp(config))] * config.num_hidden_layers)


def describe_ministral(config: Any) -> DecoderSpec:
    """transformers also reads a `mistral` config as this type if it has `layer_types`."""
    return llama.windowed_decoder(config, llama.attention(config))


def describe_ministral3(config: Any) -> DecoderSpec:
    mixer = replace(attention(config), query_scaling=_query_scaling(config))
    return llama.decoder(config, [llama.layer(mixer, llama.mlp(config))] * config.num_hidden_layers)


def describe_mistral4(config: Any) -> DecoderSpec:
    mixer = replace(deepseek.attention(config, config.rope_interleave), query_scaling=_query_scaling(config))
    moe = deepseek.experts(config, replace(grouped_routing(config), uses_sigmoid=False), has_score_bias=False)
    return llama.decoder(config, [llama.layer(mixer, one) for one in deepseek.dense_first(config, moe)])


def _query_scaling(config: Any) -> QueryScaling:
    rope = config.rope_parameters
    if missing := {"llama_4_scaling_beta", "original_max_position_embeddings"} - rope.keys():
        raise ValueError(f"rope_parameters has no {min(missing)}")
    return QueryScaling(float(rope["llama_4_scaling_beta"]), int(rope["original_max_position_embeddings"]))


def describe_mixtral(config: Any) -> DecoderSpec:
    return llama.decoder(config, [llama.layer(attention(config), experts(config))] * config.num_hidden_layers)


def attention(config: Any) -> AttentionSpec:
    return replace(llama.attention(config), window=config.sliding_window)


def experts(config: Any) -> MoeSpec:
    published = ExpertLayout("block_sparse_moe.gate.weight").unstacked("block_sparse_moe.experts", "w1", "w3", "w2")
    return MoeSpec(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        activation=activation_of(config, "hidden_act"),
        layouts=(published, ExpertLayout()),
    )

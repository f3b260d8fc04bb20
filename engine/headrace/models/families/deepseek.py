"""DeepSeek V2, V3 and V3.2, and the parts of them that Kimi, GLM and Mistral 4 share."""

import math
from dataclasses import replace
from typing import Any

from headrace.models.families import llama
from headrace.models.families.gathered_modules import IndexerSpec, LatentAttentionSpec
from headrace.models.families.modules import ExpertLayout, MlpSpec, MoeSpec, Rope, Routing
from headrace.models.families.reading import by_layer_type, grouped_routing
from headrace.models.families.spec import DecoderSpec, NotNativeError, activation_of


def describe_v2(config: Any) -> DecoderSpec:
    _ = config.norm_topk_prob  # transformers' router for DeepSeek V2 never applies this key.
    groups = config.n_group, config.topk_group
    routing = Routing(normalizes=False, factor=config.routed_scaling_factor)
    if config.topk_method == "group_limited_greedy":
        routing = replace(routing, num_groups=groups[0], num_chosen_groups=groups[1], ranks_groups_by_best=True)
    elif config.topk_method != "greedy":
        raise ValueError(f"topk_method must be greedy or group_limited_greedy, not {config.topk_method!r}")
    moe = experts(config, routing, has_score_bias=False)
    if moe.shared:
        moe = replace(moe, shared=replace(moe.shared, bias=config.mlp_bias))
    mixer = attention(config, is_interleaved=True)
    return llama.decoder(config, [llama.layer(mixer, one) for one in dense_first(config, moe)])


def describe_v3(config: Any) -> DecoderSpec:
    mixer = attention(config, config.rope_interleave)
    moe = experts(config, grouped_routing(config))
    return llama.decoder(config, [llama.layer(mixer, one) for one in dense_first(config, moe)])


def describe_v32(config: Any) -> DecoderSpec:
    return llama.decoder(config, map(llama.layer, indexed_attentions(config, False), listed_feed_forwards(config)))


def _yarn_gain(rope: dict[str, Any]) -> float:
    """With `mscale_all_dim`, YaRN enlarges whole queries and keys by this factor, and not only their rotated parts."""
    if rope.get("rope_type", "default") == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return float(1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1)))


def attention(config: Any, is_interleaved: bool) -> LatentAttentionSpec:
    if config.num_key_value_heads != config.num_attention_heads:
        raise NotNativeError("latent attention needs num_key_value_heads to equal num_attention_heads")
    head_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
    if config.qk_head_dim != head_dim:
        raise NotNativeError("qk_head_dim is not the sum of qk_nope_head_dim and qk_rope_head_dim")
    return LatentAttentionSpec(
        num_heads=config.num_attention_heads,
        num_kv_heads=1,
        head_dim=head_dim,
        scale=head_dim**-0.5 * _yarn_gain(config.rope_parameters) ** 2,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        rope=Rope(may_be_partial=True, is_interleaved=bool(is_interleaved), head_dim=config.head_dim),
        rope_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        latent_dim=config.kv_lora_rank,
        query_latent_dim=config.q_lora_rank,
    )


def indexed_attentions(config: Any, has_interleaved_indexer: bool) -> list[LatentAttentionSpec]:
    if config.q_lora_rank is None or config.index_head_dim < config.qk_rope_head_dim:
        raise ValueError("the indexer needs q_lora_rank, and an index_head_dim of at least qk_rope_head_dim")
    indexer = IndexerSpec(config.index_n_heads, config.index_head_dim, config.index_topk, 1, has_interleaved_indexer)
    layer_types = "indexed_attention", "deepseek_sparse_attention"  # The name depends on transformers' release.
    return by_layer_type(config, dict.fromkeys(layer_types, replace(attention(config, True), indexer=indexer)))


def experts(config: Any, routing: Routing, has_score_bias: bool = True) -> MoeSpec:
    activation = activation_of(config, "hidden_act")
    shared_size = config.moe_intermediate_size * config.n_shared_experts
    in_memory = ExpertLayout(score_bias="mlp.gate.e_score_correction_bias" if has_score_bias else None)
    return MoeSpec(
        num_experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        activation=activation,
        layouts=(in_memory.unstacked("mlp.experts"), in_memory),
        routing=routing,
        shared=MlpSpec(shared_size, activation).under("mlp.shared_experts") if shared_size else None,
    )


def dense_first(config: Any, moe: MoeSpec) -> list[MlpSpec | MoeSpec]:
    """Returns each layer's feed-forward part, in a model whose first layers have no experts."""
    mlp = llama.mlp(config)
    return [mlp if index < config.first_k_dense_replace else moe for index in range(config.num_hidden_layers)]


def listed_feed_forwards(config: Any) -> list[MlpSpec | MoeSpec]:
    """Returns each layer's feed-forward part, in a model whose `mlp_layer_types` names them."""
    getattr(config, "first_k_dense_replace", None)  # The config class has folded this key into the list.
    # These families declare mlp_bias, but their layers never have one.
    mlp = replace(llama.mlp(config), bias=False)
    choices: dict[str, MlpSpec | MoeSpec] = {"dense": mlp, "sparse": experts(config, grouped_routing(config))}
    return by_layer_type(config, choices, "mlp_layer_types")

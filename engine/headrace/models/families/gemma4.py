"""Gemma 4, whose full layers have larger heads, and whose last layers may share the keys and values of earlier ones."""

from dataclasses import replace
from typing import Any

from headrace.models.families import llama
from headrace.models.families.embedding_modules import PerLayerEmbeddingSpec
from headrace.models.families.modules import AttentionSpec, Block, ExpertLayout, Layer, MoeSpec, QkNorm, Rope
from headrace.models.families.reading import get_if_declared, windows_by_layer
from headrace.models.families.spec import DecoderSpec, NotNativeError, activation_of

_EXPERTS = ExpertLayout(
    router="router.proj.weight",
    ups=("experts.gate_up_proj",),
    down="experts.down_proj",
    expert_factors="router.per_expert_scale",
    input_scales=("router.scale", "pre_feedforward_layernorm_2.weight"),
)


def describe(config: Any) -> DecoderSpec:
    if config.use_bidirectional_attention == "all":
        raise NotNativeError("use_bidirectional_attention 'all' is not supported")
    layers = [
        _layer(config, _attention(config, index, window)) for index, window in enumerate(windows_by_layer(config))
    ]
    return replace(
        llama.decoder(config, layers),
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping or 0.0,
    )


def _attention(config: Any, index: int, window: int | None) -> AttentionSpec:
    kind = config.layer_types[index]
    heads = config.per_layer_config[index]
    num_unshared = config.num_hidden_layers - config.num_kv_shared_layers
    alike = [layer for layer in range(num_unshared) if config.layer_types[layer] == kind]
    if not alike or config.num_kv_shared_layers < 0:
        raise ValueError(f"num_kv_shared_layers leaves no layer of {kind} with keys and values of its own")
    return AttentionSpec(
        num_heads=config.num_attention_heads,
        num_kv_heads=heads.num_key_value_heads,
        head_dim=heads.head_dim,
        scale=1.0,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        rope=Rope(kind, head_dim=config.per_layer_config[kind].head_dim),
        qk_norm=QkNorm(),
        window=window,
        sees_whole_images=config.use_bidirectional_attention == "vision" and window is not None,
        normalizes_values=True,
        keys_are_values=config.attention_k_eq_v and window is None,
        kv_source=alike[-1] if index >= num_unshared else None,
    )


def _layer(config: Any, attention: AttentionSpec) -> Layer:
    mlp = llama.mlp(config)
    if config.use_double_wide_mlp and attention.kv_source is not None:
        mlp = replace(mlp, intermediate_size=2 * mlp.intermediate_size)
    blocks = [Block(attention, "input_layernorm", "post_attention_layernorm")]
    sizes = [get_if_declared(config, key) for key in ("num_experts", "top_k_experts", "moe_intermediate_size")]
    if get_if_declared(config, "enable_moe_block"):
        moe = MoeSpec(sizes[0], sizes[1], sizes[2], mlp.activation, layouts=(_EXPERTS,))
        blocks += [
            Block(mlp, "pre_feedforward_layernorm", "post_feedforward_layernorm_1", joins_next=True),
            Block(moe, output_norm="post_feedforward_layernorm_2", joint_norm="post_feedforward_layernorm"),
        ]
    else:
        blocks.append(Block(mlp, "pre_feedforward_layernorm", "post_feedforward_layernorm"))
    if embedding := _per_layer_embedding(config):
        blocks.append(Block(embedding, output_norm="post_per_layer_input_norm"))
    return *blocks[:-1], replace(blocks[-1], residual_scale="layer_scalar")


def _per_layer_embedding(config: Any) -> PerLayerEmbeddingSpec | None:
    width = get_if_declared(config, "hidden_size_per_layer_input")
    vocab_size = get_if_declared(config, "vocab_size_per_layer_input")
    if not width:
        return None
    if vocab_size < config.vocab_size:
        raise ValueError("vocab_size_per_layer_input must be at least vocab_size")
    return PerLayerEmbeddingSpec(
        width, vocab_size, activation_of(config, "hidden_activation"), config.pad_token_id or 0
    )

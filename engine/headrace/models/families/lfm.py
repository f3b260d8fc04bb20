"""LFM2 and LFM3, in which most layers mix tokens by a short convolution."""

import math
from dataclasses import replace
from typing import Any

from headrace.models.families import llama
from headrace.models.families.modules import (
    Block,
    ExpertLayout,
    Layer,
    MlpSpec,
    ModuleSpec,
    MoeSpec,
    QkNorm,
    Rope,
    Routing,
)
from headrace.models.families.reading import by_layer_type
from headrace.models.families.recurrent_modules import ShortConvSpec
from headrace.models.families.spec import DecoderSpec, WeightNames

_NAMES = WeightNames(final_norm="embedding_norm")
_EXPERTS_IN_MEMORY = ExpertLayout(
    router="feed_forward.gate.weight", ups=("feed_forward.experts.gate_up_proj",), down="feed_forward.experts.down_proj"
)


def describe_lfm2(config: Any) -> DecoderSpec:
    size = config.intermediate_size
    multiplier = config.block_ffn_dim_multiplier
    multiple = config.block_multiple_of
    if config.block_auto_adjust_ff_dim:
        size = int(2 * size / 3)
        if multiplier is not None:
            size = math.ceil(int(multiplier * size) / multiple) * multiple
    return _decoder(config, [_layer(mixer, _mlp(size)) for mixer in _lfm2_mixers(config)])


def describe_lfm2_moe(config: Any) -> DecoderSpec:
    layout = replace(_EXPERTS_IN_MEMORY, score_bias="feed_forward.expert_bias" if config.use_expert_bias else None)
    experts = MoeSpec(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        activation="silu",
        layouts=(layout.unstacked("feed_forward.experts", "w1", "w3", "w2"), layout),
        routing=Routing(normalizes=config.norm_topk_prob, uses_sigmoid=True, factor=config.routed_scaling_factor),
    )
    mlp = _mlp(config.intermediate_size)
    mixers = enumerate(_lfm2_mixers(config))
    return _decoder(
        config, [_layer(mixer, mlp if index < config.num_dense_layers else experts) for index, mixer in mixers]
    )


def describe_lfm3(config: Any) -> DecoderSpec:
    head_gate = ("self_attn.gate_proj", "self_attn.g_proj") if config.use_attention_gate else ()
    attention = replace(llama.attention(config), qk_norm=QkNorm(), head_gate=head_gate)
    mixers: dict[str, ModuleSpec] = {
        "conv": _conv(config),
        "full_attention": replace(attention, rope=Rope("full_attention")),
        "sliding_attention": replace(attention, rope=Rope("sliding_attention"), window=config.sliding_window),
    }
    mlp = _mlp(config.intermediate_size)
    return _decoder(config, [_layer(mixer, mlp, config.use_sandwich_norm) for mixer in by_layer_type(config, mixers)])


def _lfm2_mixers(config: Any) -> list[ModuleSpec]:
    qk_norm = QkNorm(names=("self_attn.q_layernorm", "self_attn.k_layernorm"))
    attention = replace(llama.attention(config), out="self_attn.out_proj", qk_norm=qk_norm)
    mixers: dict[str, ModuleSpec] = {"conv": _conv(config), "full_attention": attention}
    return by_layer_type(config, mixers)


def _conv(config: Any) -> ShortConvSpec:
    return ShortConvSpec(config.hidden_size, config.conv_L_cache, config.conv_bias)


def _mlp(size: int) -> MlpSpec:
    return MlpSpec(size, "silu", up=("feed_forward.w1", "feed_forward.w3"), down="feed_forward.w2")


def _layer(mixer: ModuleSpec, feed_forward: ModuleSpec, has_output_norms: bool = False) -> Layer:
    modules = {"operator_norm": mixer, "ffn_norm": feed_forward}
    return tuple(Block(module, norm, f"post_{norm}" if has_output_norms else None) for norm, module in modules.items())


def _decoder(config: Any, layers: list[Layer]) -> DecoderSpec:
    return replace(llama.decoder(config, layers, eps_key="norm_eps"), names=_NAMES)

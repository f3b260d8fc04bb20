"""GPT-2, with learned positions and LayerNorm."""

from typing import Any

from headrace.models.families.modules import (
    AttentionSpec,
    Block,
    Layer,
    MlpSpec,
)
from headrace.models.families.reading import is_causal
from headrace.models.families.spec import DecoderSpec, WeightNames, activation_of

_NAMES = WeightNames(
    prefixes=("transformer.",),
    embedding=("wte",),
    position_embedding="wpe",
    layer="h.{}.",
    final_norm="ln_f",
    transposed=True,
)


def describe(config: Any) -> DecoderSpec:
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        layers=tuple(_layer(config, index) for index in range(config.n_layer)),
        max_positions=config.n_positions,
        norm_eps=config.layer_norm_epsilon,
        tied_embeddings=config.tie_word_embeddings,
        names=_NAMES,
        norm_bias=True,
        causal=is_causal(config),
    )


def _layer(config: Any, index: int) -> Layer:
    num_heads = config.n_head
    head_dim = config.n_embd // num_heads
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    if config.scale_attn_by_inverse_layer_idx:
        scale /= index + 1
    attention = AttentionSpec(
        num_heads, num_heads, head_dim, scale, qkv=("attn.c_attn",), out="attn.c_proj", qkv_bias=True, out_bias=True
    )
    size = config.n_inner or 4 * config.n_embd
    activation = activation_of(config, "activation_function")
    mlp = MlpSpec(size, activation, up=("mlp.c_fc",), down="mlp.c_proj", gated=False, bias=True)
    return Block(attention, input_norm="ln_1"), Block(mlp, input_norm="ln_2")

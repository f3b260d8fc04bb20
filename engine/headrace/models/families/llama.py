"""Llama, and the parts of it from which most other families are composed."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from headrace.models.families.modules import (
    AttentionSpec,
    Block,
    Layer,
    MlpSpec,
    MoeSpec,
    Rope,
)
from headrace.models.families.reading import (
    get_if_declared,
    is_causal,
    longrope_threshold,
    max_rope_positions,
    windows_by_layer,
)
from headrace.models.families.recurrent_modules import RecurrentSpec
from headrace.models.families.spec import DecoderSpec, activation_of


def describe(config: Any) -> DecoderSpec:
    return decoder(config, [layer(attention(config), mlp(config))] * config.num_hidden_layers)


def attention(config: Any) -> AttentionSpec:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    has_bias = bool(get_if_declared(config, "attention_bias"))
    return AttentionSpec(
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        qkv_bias=has_bias,
        out_bias=has_bias,
        rope=Rope(),
    )


def mlp(config: Any) -> MlpSpec:
    activation_key = "hidden_activation" if get_if_declared(config, "hidden_activation") else "hidden_act"
    has_bias = bool(get_if_declared(config, "mlp_bias"))
    return MlpSpec(config.intermediate_size, activation_of(config, activation_key), bias=has_bias)


def layer(mixer: AttentionSpec | RecurrentSpec, feed_forward: MlpSpec | MoeSpec) -> Layer:
    return Block(mixer, input_norm="input_layernorm"), Block(feed_forward, input_norm="post_attention_layernorm")


def decoder(config: Any, layers: Iterable[Layer], eps_key: str = "rms_norm_eps") -> DecoderSpec:
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=tuple(layers),
        max_positions=max_rope_positions(config),
        # In a longer context LongRoPE rotates all positions differently, so the operator must ask for that.
        default_length=longrope_threshold(config),
        norm_eps=getattr(config, eps_key),
        tied_embeddings=config.tie_word_embeddings,
        rope_config=config,
        causal=is_causal(config),
    )


def windowed_decoder(config: Any, mixer: AttentionSpec) -> DecoderSpec:
    """Describes a dense decoder whose `layer_types` say which layers have a sliding window."""
    return decoder(config, [layer(replace(mixer, window=window), mlp(config)) for window in windows_by_layer(config)])

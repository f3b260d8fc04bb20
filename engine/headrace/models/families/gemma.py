"""Gemma 2, Gemma 3 and EmbeddingGemma, which have a norm before and after each module."""

from dataclasses import replace
from typing import Any

from headrace.models.families import llama
from headrace.models.families.modules import (
    AttentionSpec,
    Block,
    QkNorm,
    Rope,
)
from headrace.models.families.reading import (
    for_each_layer,
    windows_by_layer,
)
from headrace.models.families.spec import DecoderSpec, NotNativeError


def describe_gemma2(config: Any) -> DecoderSpec:
    if getattr(config, "use_bidirectional_attention", False):
        raise NotNativeError("use_bidirectional_attention is not supported")
    attention = replace(_attention(config), cap=config.attn_logit_softcapping or 0.0)
    return _decoder(config, [replace(attention, window=window) for window in windows_by_layer(config)])


def describe_gemma3(config: Any) -> DecoderSpec:
    _ = config.attn_logit_softcapping  # transformers' layers for Gemma 3 read this key, but never apply it.
    attention = replace(_attention(config), qk_norm=QkNorm())
    pairs = zip(windows_by_layer(config), for_each_layer(config, "layer_types", Rope), strict=True)
    if config.use_bidirectional_attention:
        spec = _decoder(config, [replace(attention, radius=window, rope=rope) for window, rope in pairs])
        return replace(spec, causal=False)
    return _decoder(config, [replace(attention, window=window, rope=rope) for window, rope in pairs])


def _attention(config: Any) -> AttentionSpec:
    return replace(llama.attention(config), scale=config.query_pre_attn_scalar**-0.5)


def _decoder(config: Any, attentions: list[AttentionSpec]) -> DecoderSpec:
    mlp = Block(llama.mlp(config), "pre_feedforward_layernorm", "post_feedforward_layernorm")
    layers = [(Block(attention, "input_layernorm", "post_attention_layernorm"), mlp) for attention in attentions]
    return replace(
        llama.decoder(config, layers),
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping or 0.0,
    )

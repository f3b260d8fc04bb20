"""OLMo 3, which normalizes each module's result instead of its input."""

from dataclasses import replace
from typing import Any

from headrace.models.families import llama
from headrace.models.families.modules import (
    Block,
    QkNorm,
    Rope,
)
from headrace.models.families.reading import (
    for_each_layer,
    windows_by_layer,
)
from headrace.models.families.spec import DecoderSpec


def describe(config: Any) -> DecoderSpec:
    attention = replace(llama.attention(config), qk_norm=QkNorm("joint"))
    pairs = zip(windows_by_layer(config), for_each_layer(config, "layer_types", Rope), strict=True)
    attentions = [replace(attention, window=window, rope=rope) for window, rope in pairs]
    mlp = Block(llama.mlp(config), output_norm="post_feedforward_layernorm")
    return llama.decoder(config, [(Block(mixer, output_norm="post_attention_layernorm"), mlp) for mixer in attentions])

"""SmolLM3, which is Llama with some layers that have no RoPE."""

from dataclasses import replace
from typing import Any

from headrace.models.families import llama
from headrace.models.families.modules import (
    Rope,
)
from headrace.models.families.reading import (
    for_each_layer,
    windows_by_layer,
)
from headrace.models.families.spec import DecoderSpec


def describe(config: Any) -> DecoderSpec:
    # Despite its name, this list has a 1 for each layer that has RoPE.
    ropes = for_each_layer(config, "no_rope_layers", lambda has_rope: Rope() if has_rope else None)
    pairs = zip(windows_by_layer(config), ropes, strict=True)
    attentions = [replace(llama.attention(config), window=window, rope=rope) for window, rope in pairs]
    return llama.decoder(config, [llama.layer(attention, llama.mlp(config)) for attention in attentions])

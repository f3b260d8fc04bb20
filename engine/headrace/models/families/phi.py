"""Phi-3 and Phi-4, whose projections are stored fused."""

from dataclasses import replace
from typing import Any

from headrace.models.families import llama, mistral
from headrace.models.families.modules import (
    Rope,
)
from headrace.models.families.spec import DecoderSpec


def describe(config: Any) -> DecoderSpec:
    attention = replace(mistral.attention(config), qkv=("self_attn.qkv_proj",), rope=Rope(may_be_partial=True))
    mlp = replace(llama.mlp(config), up=("mlp.gate_up_proj",))
    return llama.decoder(config, [llama.layer(attention, mlp)] * config.num_hidden_layers)

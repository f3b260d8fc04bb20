"""MiniMax M2, which is Mixtral with QK norms, partial RoPE and sigmoid routing."""

from dataclasses import replace
from typing import Any

from headrace.models.families import llama, mistral
from headrace.models.families.modules import (
    QkNorm,
    Rope,
    Routing,
)
from headrace.models.families.spec import DecoderSpec


def describe(config: Any) -> DecoderSpec:
    attention = replace(llama.attention(config), rope=Rope(may_be_partial=True), qk_norm=QkNorm("joint"))
    experts = mistral.experts(config)
    published, in_memory = experts.layouts
    layouts = (
        replace(published, score_bias="block_sparse_moe.e_score_correction_bias"),
        replace(in_memory, score_bias="mlp.e_score_correction_bias"),
    )
    experts = replace(experts, layouts=layouts, routing=Routing(uses_sigmoid=True))
    return llama.decoder(config, [llama.layer(attention, experts)] * config.num_hidden_layers)

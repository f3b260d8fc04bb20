"""Granite 3, which is Llama with four multipliers."""

from dataclasses import replace
from typing import Any

from headrace.models.families import llama, mistral
from headrace.models.families.modules import (
    ExpertLayout,
    MlpSpec,
    MoeSpec,
)
from headrace.models.families.spec import DecoderSpec

_PUBLISHED_EXPERTS = ExpertLayout(
    router="block_sparse_moe.router.layer.weight",
    ups=("block_sparse_moe.input_linear.weight",),
    down="block_sparse_moe.output_linear.weight",
)
_EXPERTS_IN_MEMORY = ExpertLayout(
    router="block_sparse_moe.router.weight",
    ups=("block_sparse_moe.experts.gate_up_proj",),
    down="block_sparse_moe.experts.down_proj",
)


def describe_granite(config: Any) -> DecoderSpec:
    return _decoder(config, llama.mlp(config))


def describe_granite_moe(config: Any) -> DecoderSpec:
    return _decoder(config, replace(mistral.experts(config), layouts=(_PUBLISHED_EXPERTS, _EXPERTS_IN_MEMORY)))


def _decoder(config: Any, feed_forward: MlpSpec | MoeSpec) -> DecoderSpec:
    """The residual is kept divided by its multiplier, which the norms do not notice if their epsilon is scaled too."""
    attention = replace(llama.attention(config), scale=config.attention_multiplier)
    spec = llama.decoder(config, [llama.layer(attention, feed_forward)] * config.num_hidden_layers)
    embedding_scale = config.embedding_multiplier / config.residual_multiplier
    return replace(
        spec,
        norm_eps=spec.norm_eps / config.residual_multiplier**2,
        embedding_scale=embedding_scale,
        input_embedding_scale=embedding_scale,
        logit_scale=1 / config.logits_scaling,
    )

"""Llama 4, in which layers with RoPE attend within chunks, and the others attend to everything."""

from dataclasses import replace
from typing import Any

from headrace.models.families import llama
from headrace.models.families.modules import (
    AttentionSpec,
    ExpertLayout,
    MlpSpec,
    MoeSpec,
    QkNorm,
    QueryScaling,
    Rope,
    Routing,
)
from headrace.models.families.reading import (
    for_each_layer,
    windows_by_layer,
)
from headrace.models.families.spec import DecoderSpec, activation_of

_STACKED_EXPERTS = ExpertLayout(
    router="feed_forward.router.weight",
    ups=("feed_forward.experts.gate_up_proj",),
    down="feed_forward.experts.down_proj",
    is_transposed=True,
)


def describe(config: Any) -> DecoderSpec:
    activation = activation_of(config, "hidden_act")
    mlp = MlpSpec(config.intermediate_size_mlp, activation).under("feed_forward")
    experts = MoeSpec(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        activation=activation,
        # Quantized checkpoints have a module for each expert.
        layouts=(_STACKED_EXPERTS, _STACKED_EXPERTS.unstacked("feed_forward.experts")),
        routing=Routing(normalizes=False, uses_sigmoid=True),
        shared=MlpSpec(config.intermediate_size, activation).under("feed_forward.shared_expert"),
        weighs_inputs=True,
    )
    attentions = enumerate(_attentions(config))
    layers = [llama.layer(mixer, experts if index in config.moe_layers else mlp) for index, mixer in attentions]
    return llama.decoder(config, layers)


def _attentions(config: Any) -> list[AttentionSpec]:
    qk_norm = QkNorm("weightless") if config.use_qk_norm else None
    with_rope = replace(llama.attention(config), rope=Rope(is_interleaved=True), qk_norm=qk_norm)
    scaling = QueryScaling(config.attn_scale, config.floor_scale, offset=1)
    without_rope = replace(
        with_rope, rope=None, qk_norm=None, query_scaling=scaling if config.attn_temperature_tuning else None
    )
    # Despite its name, this list has a 1 for each layer that has RoPE.
    attentions = for_each_layer(config, "no_rope_layers", lambda has_rope: with_rope if has_rope else without_rope)
    chunks = windows_by_layer(config, "chunked_attention", "attention_chunk_size")
    pairs = zip(attentions, chunks, strict=True)
    return [replace(attention, window=chunk, is_chunked=chunk is not None) for attention, chunk in pairs]

"""Granite 3, which is Llama with four multipliers, and Granite 4, in which most layers may be Mamba2."""

from dataclasses import replace
from typing import Any

from headrace.models.families import llama, mistral
from headrace.models.families.modules import AttentionSpec, ExpertLayout, Layer, MlpSpec, MoeSpec, Rope
from headrace.models.families.reading import by_layer_type
from headrace.models.families.recurrent_modules import Mamba2Spec
from headrace.models.families.spec import DecoderSpec, require_silu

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
    return _decoder(config, [llama.layer(_attention(config), llama.mlp(config))] * config.num_hidden_layers)


def describe_granite_moe(config: Any) -> DecoderSpec:
    return _decoder(config, [llama.layer(_attention(config), _experts(config))] * config.num_hidden_layers)


def describe_granite_hybrid(config: Any) -> DecoderSpec:
    require_silu(config, "hidden_act")
    mlp = MlpSpec(config.shared_intermediate_size, "silu", ("shared_mlp.input_linear",), "shared_mlp.output_linear")
    experts = replace(_experts(config), shared=mlp)
    attention = replace(_attention(config), rope=Rope() if config.position_embedding_type == "rope" else None)
    mixers: dict[str, AttentionSpec | Mamba2Spec] = {"full_attention": attention, "linear_attention": _mamba(config)}
    feed_forward = experts if experts.num_experts else mlp
    return _decoder(config, [llama.layer(mixer, feed_forward) for mixer in by_layer_type(config, mixers)])


def _attention(config: Any) -> AttentionSpec:
    return replace(llama.attention(config), scale=config.attention_multiplier)


def _experts(config: Any) -> MoeSpec:
    return replace(mistral.experts(config), layouts=(_PUBLISHED_EXPERTS, _EXPERTS_IN_MEMORY))


def _mamba(config: Any) -> Mamba2Spec:
    if config.mamba_n_heads * config.mamba_d_head != config.mamba_expand * config.hidden_size:
        raise ValueError("mamba_n_heads times mamba_d_head must equal mamba_expand times hidden_size")
    return Mamba2Spec(
        name="mamba",
        num_heads=config.mamba_n_heads,
        head_dim=config.mamba_d_head,
        num_groups=config.mamba_n_groups,
        state_dim=config.mamba_d_state,
        num_taps=config.mamba_d_conv,
        norm_eps=config.rms_norm_eps,
        conv_bias=config.mamba_conv_bias,
        projection_bias=config.mamba_proj_bias,
        step_limits=tuple(config.time_step_limit),
    )


def _decoder(config: Any, layers: list[Layer]) -> DecoderSpec:
    """The residual is kept divided by its multiplier, which the norms do not notice if their epsilon is scaled too."""
    spec = llama.decoder(config, layers)
    embedding_scale = config.embedding_multiplier / config.residual_multiplier
    return replace(
        spec,
        norm_eps=spec.norm_eps / config.residual_multiplier**2,
        embedding_scale=embedding_scale,
        input_embedding_scale=embedding_scale,
        logit_scale=1 / config.logits_scaling,
    )

"""Nemotron-H, each of whose layers is a single module: Mamba2, attention without RoPE, an MLP or experts."""

from dataclasses import replace
from typing import Any

from headrace.models.families.modules import (
    AttentionSpec,
    Block,
    ExpertLayout,
    MlpSpec,
    ModuleSpec,
    MoeSpec,
)
from headrace.models.families.reading import by_layer_type, grouped_routing, is_causal
from headrace.models.families.recurrent_modules import Mamba2Spec
from headrace.models.families.spec import DecoderSpec, WeightNames, activation_of, require_silu

_NAMES = WeightNames(prefixes=("backbone.", "model."), embedding=("embeddings",), final_norm="norm_f")
_EXPERTS_IN_MEMORY = ExpertLayout(
    router="mixer.gate.weight",
    ups=("mixer.experts.up_proj",),
    down="mixer.experts.down_proj",
    score_bias="mixer.gate.e_score_correction_bias",
)
_PUBLISHED_EXPERTS = replace(
    _EXPERTS_IN_MEMORY, ups=("mixer.experts.{}.up_proj.weight",), down="mixer.experts.{}.down_proj.weight"
)


def describe(config: Any) -> DecoderSpec:
    attention = AttentionSpec(
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        scale=config.head_dim**-0.5,
        qkv=("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
        out="mixer.o_proj",
    )
    modules: dict[str, ModuleSpec] = {
        "linear_attention": _mamba(config),
        "full_attention": attention,
        "mlp": _mlp(config, "mixer", config.intermediate_size),
        "moe": _experts(config),
    }
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=tuple((Block(module, input_norm="norm"),) for module in by_layer_type(config, modules)),
        max_positions=config.max_position_embeddings,
        norm_eps=config.layer_norm_epsilon,
        tied_embeddings=config.tie_word_embeddings,
        names=_NAMES,
        causal=is_causal(config),
    )


def _mamba(config: Any) -> Mamba2Spec:
    require_silu(config, "mamba_hidden_act")
    return Mamba2Spec(
        name="mixer",
        num_heads=config.mamba_num_heads,
        head_dim=config.mamba_head_dim,
        num_groups=config.n_groups,
        state_dim=config.ssm_state_size,
        num_taps=config.conv_kernel,
        norm_eps=config.layer_norm_epsilon,
        conv_bias=config.use_conv_bias,
        projection_bias=config.use_bias,
        step_limits=tuple(config.time_step_limit),
    )


def _mlp(config: Any, name: str, size: int) -> MlpSpec:
    activation = activation_of(config, "mlp_hidden_act")
    return MlpSpec(size, activation, (f"{name}.up_proj",), f"{name}.down_proj", gated=False, bias=config.mlp_bias)


def _experts(config: Any) -> MoeSpec:
    shared = _mlp(config, "mixer.shared_experts", config.moe_shared_expert_intermediate_size)
    return MoeSpec(
        num_experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        activation=shared.activation,
        layouts=(_PUBLISHED_EXPERTS, _EXPERTS_IN_MEMORY),
        routing=grouped_routing(config),
        shared=shared,
        gated=False,
    )

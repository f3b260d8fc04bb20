"""GLM-4.5 to GLM-4.7, whose first layers are dense, and whose others have shared and routed experts."""

from dataclasses import replace
from typing import Any

from headrace.models.families import llama
from headrace.models.families.modules import (
    ExpertLayout,
    MlpSpec,
    MoeSpec,
    QkNorm,
    Rope,
)
from headrace.models.families.reading import grouped_routing
from headrace.models.families.spec import DecoderSpec, activation_of

_EXPERTS_IN_MEMORY = ExpertLayout(score_bias="mlp.gate.e_score_correction_bias")


def describe(config: Any) -> DecoderSpec:
    qk_norm = QkNorm() if config.use_qk_norm else None
    attention = replace(llama.attention(config), out_bias=False, rope=Rope(may_be_partial=True), qk_norm=qk_norm)
    dense = llama.layer(attention, llama.mlp(config))
    sparse = llama.layer(attention, _experts(config))
    indices = range(config.num_hidden_layers)
    return llama.decoder(config, [dense if index < config.first_k_dense_replace else sparse for index in indices])


def _experts(config: Any) -> MoeSpec:
    activation = activation_of(config, "hidden_act")
    shared_size = config.moe_intermediate_size * config.n_shared_experts
    return MoeSpec(
        num_experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        activation=activation,
        layouts=(_EXPERTS_IN_MEMORY.unstacked("mlp.experts"), _EXPERTS_IN_MEMORY),
        routing=grouped_routing(config),
        shared=MlpSpec(shared_size, activation).under("mlp.shared_experts") if shared_size else None,
    )

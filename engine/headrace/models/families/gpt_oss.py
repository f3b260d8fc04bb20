"""gpt-oss, which has learned attention sinks, and experts with biases and a clamped activation."""

from dataclasses import replace
from typing import Any

from headrace.models.families import llama
from headrace.models.families.modules import (
    ExpertLayout,
    MoeSpec,
)
from headrace.models.families.reading import (
    windows_by_layer,
)
from headrace.models.families.spec import DecoderSpec

_EXPERTS = ExpertLayout(
    router="mlp.router.weight",
    biases=("mlp.router.bias", "mlp.experts.gate_up_proj_bias", "mlp.experts.down_proj_bias"),
    is_transposed=True,
    is_interleaved=True,
)


def describe(config: Any) -> DecoderSpec:
    attention = replace(llama.attention(config), sink_logits="self_attn.sinks")
    experts = MoeSpec(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        activation="clamped_swiglu",
        layouts=(_EXPERTS,),
        # Older releases of transformers have these two values in the model's code.
        activation_limit=getattr(config, "swiglu_limit", 7.0),
        activation_slope=getattr(config, "swiglu_alpha", 1.702),
    )
    layers = [llama.layer(replace(attention, window=window), experts) for window in windows_by_layer(config)]
    return llama.decoder(config, layers)

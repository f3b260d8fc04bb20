"""The families of decoders. Each is a function that translates its transformers config into a `DecoderSpec`.

Llama comes first, and most of the others say only how they differ from a family above them. The tables of model types
follow the families, and the helpers that read configs come last.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from headrace.models.families.spec import DecoderSpec, ExpertNames, MoeSpec, NotNativeError, WeightNames, activation_of

_QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_STACKED_EXPERTS = ExpertNames(
    router="mlp.gate.weight", ups=("mlp.experts.gate_up_proj",), down="mlp.experts.down_proj"
)
"""The names under which transformers holds experts in memory."""


def _llama(config: Any) -> DecoderSpec:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention_bias = bool(_get_if_declared(config, "attention_bias"))
    activation_key = "hidden_activation" if _get_if_declared(config, "hidden_activation") else "hidden_act"
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        max_positions=_max_rope_positions(config),
        # In a longer context LongRoPE rotates all positions differently, so the operator must ask for that.
        default_length=longrope_threshold(config),
        activation=activation_of(config, activation_key),
        norm_eps=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        attention_scales=(head_dim**-0.5,) * config.num_hidden_layers,
        rope_config=config,
        qkv_bias=attention_bias,
        attention_out_bias=attention_bias,
        mlp_bias=bool(_get_if_declared(config, "mlp_bias")),
        causal=_is_causal(config),
    )


def _mistral(config: Any) -> DecoderSpec:
    return replace(_llama(config), sliding_windows=(config.sliding_window,))


def _ministral(config: Any) -> DecoderSpec:
    """transformers also reads a `mistral` config as this type if it has `layer_types`."""
    return replace(_llama(config), sliding_windows=_windows_by_layer(config))


def _mixtral(config: Any) -> DecoderSpec:
    spec = _mistral(config)
    saved_experts = ExpertNames(
        router="block_sparse_moe.gate.weight",
        ups=("block_sparse_moe.experts.{}.w1.weight", "block_sparse_moe.experts.{}.w3.weight"),
        down="block_sparse_moe.experts.{}.w2.weight",
    )
    names = WeightNames(experts=(saved_experts, _STACKED_EXPERTS))
    return replace(spec, names=names, moe=_moe_in_every_layer(config))


def _phi3(config: Any) -> DecoderSpec:
    names = WeightNames(qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",))
    return replace(_mistral(config), names=names)


def _qwen2(config: Any) -> DecoderSpec:
    return replace(_llama(config), sliding_windows=_windows_by_layer(config), qkv_bias=True)


def _qwen3(config: Any) -> DecoderSpec:
    names = WeightNames(head_norms=_QK_NORMS)
    return replace(_llama(config), sliding_windows=_windows_by_layer(config), names=names)


def _qwen3_moe(config: Any) -> DecoderSpec:
    sparse_layers = range(config.decoder_sparse_step - 1, config.num_hidden_layers, config.decoder_sparse_step)
    moe = MoeSpec(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        layers=tuple(layer for layer in sparse_layers if layer not in config.mlp_only_layers),
        normalizes=config.norm_topk_prob,
    )
    saved_experts = ExpertNames(
        router="mlp.gate.weight",
        ups=("mlp.experts.{}.gate_proj.weight", "mlp.experts.{}.up_proj.weight"),
        down="mlp.experts.{}.down_proj.weight",
    )
    names = WeightNames(head_norms=_QK_NORMS, experts=(saved_experts, _STACKED_EXPERTS))
    return replace(_mistral(config), names=names, moe=moe)


def _gemma2(config: Any) -> DecoderSpec:
    if getattr(config, "use_bidirectional_attention", False):
        raise NotNativeError("use_bidirectional_attention is not supported")
    return replace(
        _llama(config),
        names=WeightNames(
            mlp_norm="pre_feedforward_layernorm",
            output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        ),
        attention_scales=(config.query_pre_attn_scalar**-0.5,) * config.num_hidden_layers,
        sliding_windows=_windows_by_layer(config),
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        attention_cap=config.attn_logit_softcapping or 0.0,
        logit_cap=config.final_logit_softcapping or 0.0,
    )


def _gemma3(config: Any) -> DecoderSpec:
    spec = _gemma2(config)
    names = replace(spec.names, head_norms=_QK_NORMS)
    return replace(spec, names=names, rope_kinds=tuple(config.layer_types), attention_cap=0.0)


def _granite(config: Any) -> DecoderSpec:
    """The residual is kept divided by its multiplier, which the norms do not notice if their epsilon is scaled too."""
    spec = _llama(config)
    embedding_scale = config.embedding_multiplier / config.residual_multiplier
    return replace(
        spec,
        attention_scales=(config.attention_multiplier,) * spec.num_layers,
        norm_eps=spec.norm_eps / config.residual_multiplier**2,
        embedding_scale=embedding_scale,
        input_embedding_scale=embedding_scale,
        logit_scale=1 / config.logits_scaling,
    )


def _granite_moe(config: Any) -> DecoderSpec:
    spec = _granite(config)
    saved_experts = ExpertNames(
        router="block_sparse_moe.router.layer.weight",
        ups=("block_sparse_moe.input_linear.weight",),
        down="block_sparse_moe.output_linear.weight",
    )
    experts_in_memory = ExpertNames(
        router="block_sparse_moe.router.weight",
        ups=("block_sparse_moe.experts.gate_up_proj",),
        down="block_sparse_moe.experts.down_proj",
    )
    names = WeightNames(experts=(saved_experts, experts_in_memory))
    return replace(spec, names=names, moe=_moe_in_every_layer(config))


def _gpt2(config: Any) -> DecoderSpec:
    head_dim = config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    if config.scale_attn_by_inverse_layer_idx:
        attention_scales = tuple(scale / (layer + 1) for layer in range(config.n_layer))
    else:
        attention_scales = (scale,) * config.n_layer
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        intermediate_size=config.n_inner or 4 * config.n_embd,
        num_layers=config.n_layer,
        num_heads=config.n_head,
        num_kv_heads=config.n_head,
        head_dim=head_dim,
        max_positions=config.n_positions,
        activation=activation_of(config, "activation_function"),
        norm_eps=config.layer_norm_epsilon,
        tied_embeddings=config.tie_word_embeddings,
        attention_scales=attention_scales,
        names=WeightNames(
            prefixes=("transformer.",),
            embedding=("wte",),
            position_embedding="wpe",
            layer="h.{}.",
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            attention_out="attn.c_proj",
            mlp_norm="ln_2",
            mlp_in=("mlp.c_fc",),
            mlp_out="mlp.c_proj",
            final_norm="ln_f",
            transposed=True,
        ),
        gated=False,
        norm_bias=True,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        causal=_is_causal(config),
    )


def _vision_language_model(config: Any) -> DecoderSpec:
    """Describes the language model of a checkpoint that also holds a vision tower."""
    family = config.text_config.model_type
    if family not in FAMILIES:
        raise NotNativeError(f"the language model of type {family!r} is not supported under {config.model_type}")
    spec = FAMILIES[family](config.text_config)
    if not (spec.causal and _is_causal(config)):
        raise NotNativeError(f"is_causal false is not supported under {config.model_type}")
    return replace(
        spec,
        names=replace(spec.names, prefixes=("model.text_model.", "language_model.model.", "model.language_model.")),
        tied_embeddings=spec.tied_embeddings or config.tie_word_embeddings,
        sees_images=True,
        # transformers puts a plain head on the language model's layers, without that family's scale or cap.
        logit_scale=1.0,
        logit_cap=0.0,
    )


def _gemma3_with_vision(config: Any) -> DecoderSpec:
    """Only the language model of this checkpoint is served."""
    return replace(_vision_language_model(config), sees_images=False)


FAMILIES: dict[str, Callable[[Any], DecoderSpec]] = {
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "gpt2": _gpt2,
    "granite": _granite,
    "granitemoe": _granite_moe,
    "llama": _llama,
    "ministral": _ministral,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
}
VISION_LANGUAGE_FAMILIES: dict[str, Callable[[Any], DecoderSpec]] = {
    "gemma3": _gemma3_with_vision,
    "idefics3": _vision_language_model,
    "llava": _vision_language_model,
    "smolvlm": _vision_language_model,
}


def longrope_threshold(config: Any) -> int | None:
    """Returns the length past which LongRoPE changes to its long factors, if the model has them."""
    parameters = getattr(config, "rope_parameters", None) or {}
    ropes = [value for value in parameters.values() if isinstance(value, dict)] or [parameters]
    lengths = [rope["original_max_position_embeddings"] for rope in ropes if rope.get("rope_type") == "longrope"]
    return min(lengths, default=None)


def _max_rope_positions(config: Any) -> int:
    rope = config.rope_parameters
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Model cards switch YaRN on by adding its factor, and leave max_position_embeddings as it was.
        return max(config.max_position_embeddings, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return int(config.max_position_embeddings)


def _windows_by_layer(config: Any) -> tuple[int | None, ...]:
    windows = {"full_attention": None}
    if config.sliding_window is not None:
        windows["sliding_attention"] = config.sliding_window
    if unknown := sorted(set(config.layer_types) - windows.keys()):
        raise ValueError(f"layer_types has {unknown[0]}, but with this sliding_window may have only {list(windows)}")
    return tuple(windows[layer_type] for layer_type in config.layer_types)


def _moe_in_every_layer(config: Any) -> MoeSpec:
    return MoeSpec(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        layers=tuple(range(config.num_hidden_layers)),
    )


def _is_causal(config: Any) -> bool:
    is_causal = getattr(config, "is_causal", True)
    if not isinstance(is_causal, bool):
        raise ValueError(f"is_causal must be true or false, not {is_causal!r}")
    return is_causal


def _get_if_declared(config: Any, key: str) -> Any:
    """Returns None for a key that the family's config class lacks, since transformers' layers ignore such a key."""
    return getattr(config, key) if key in config.__dataclass_fields__ else None

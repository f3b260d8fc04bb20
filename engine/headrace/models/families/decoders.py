"""Each family of decoders, as a translation of its transformers config into the one description."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from headrace.models.families.spec import DecoderSpec, ExpertNames, MoeSpec, NotNativeError, WeightNames, activation_of

_HEAD_NORMS = "self_attn.q_norm", "self_attn.k_norm"
_STACKED_EXPERTS = ExpertNames("mlp.gate.weight", ("mlp.experts.gate_up_proj",), "mlp.experts.down_proj")
"""As transformers holds them in memory."""


def _rotary_positions(config: Any) -> int:
    rope = config.rope_parameters
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Model cards switch YaRN on by adding its factor, and leave max_position_embeddings as it was.
        return max(config.max_position_embeddings, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return int(config.max_position_embeddings)


def longrope_threshold(config: Any) -> int | None:
    """Returns the length past which LongRoPE changes to its long factors, if the model has them."""
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [one for one in rope.values() if isinstance(one, dict)] or [rope]
    lengths = [one["original_max_position_embeddings"] for one in by_layer_type if one.get("rope_type") == "longrope"]
    return min(lengths, default=None)


def _declared(config: Any, name: str) -> Any:
    """Returns None for a key that the family's config class lacks, since transformers' layers ignore such a key."""
    return getattr(config, name) if name in config.__dataclass_fields__ else None


def _is_causal(config: Any) -> bool:
    is_causal = getattr(config, "is_causal", True)
    if not isinstance(is_causal, bool):
        raise ValueError(f"is_causal must be true or false, not {is_causal!r}")
    return is_causal


def _llama(config: Any) -> DecoderSpec:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention_bias = bool(_declared(config, "attention_bias"))
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        max_positions=_rotary_positions(config),
        # LongRoPE turns all positions differently in a longer context, so that must be asked for.
        default_length=longrope_threshold(config),
        activation=activation_of(
            config, "hidden_activation" if _declared(config, "hidden_activation") else "hidden_act"
        ),
        norm_eps=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        attention_scales=(head_dim**-0.5,) * config.num_hidden_layers,
        rope_config=config,
        qkv_bias=attention_bias,
        attention_out_bias=attention_bias,
        mlp_bias=bool(_declared(config, "mlp_bias")),
        causal=_is_causal(config),
    )


def _mistral(config: Any) -> DecoderSpec:
    return replace(_llama(config), sliding_windows=(config.sliding_window,))


def _windows_by_type(config: Any) -> tuple[int | None, ...]:
    windows = {"full_attention": None}
    if config.sliding_window is not None:
        windows["sliding_attention"] = config.sliding_window
    if unknown := sorted(set(config.layer_types) - windows.keys()):
        raise ValueError(f"layer_types has {unknown[0]}, but with this sliding_window may have only {list(windows)}")
    return tuple(windows[kind] for kind in config.layer_types)


def _ministral(config: Any) -> DecoderSpec:
    """transformers also reads a `mistral` config as this type if it has `layer_types`."""
    return replace(_llama(config), sliding_windows=_windows_by_type(config))


def _qwen2(config: Any) -> DecoderSpec:
    return replace(_llama(config), sliding_windows=_windows_by_type(config), qkv_bias=True)


def _qwen3(config: Any) -> DecoderSpec:
    names = WeightNames(head_norms=_HEAD_NORMS)
    return replace(_llama(config), sliding_windows=_windows_by_type(config), names=names)


def _gpt2(config: Any) -> DecoderSpec:
    head_dim = config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    by_layer = config.scale_attn_by_inverse_layer_idx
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
        attention_scales=tuple(scale / (layer + 1 if by_layer else 1) for layer in range(config.n_layer)),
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


def _phi3(config: Any) -> DecoderSpec:
    names = WeightNames(qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",))
    return replace(_mistral(config), names=names)


def _gemma2(config: Any) -> DecoderSpec:
    output_norms = "post_attention_layernorm", "post_feedforward_layernorm"
    if getattr(config, "use_bidirectional_attention", False):
        raise NotNativeError("use_bidirectional_attention is not supported")
    return replace(
        _llama(config),
        names=WeightNames(mlp_norm="pre_feedforward_layernorm", output_norms=output_norms),
        attention_scales=(config.query_pre_attn_scalar**-0.5,) * config.num_hidden_layers,
        sliding_windows=_windows_by_type(config),
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        attention_cap=config.attn_logit_softcapping or 0.0,
        logit_cap=config.final_logit_softcapping or 0.0,
    )


def _gemma3(config: Any) -> DecoderSpec:
    spec = _gemma2(config)
    names = replace(spec.names, head_norms=_HEAD_NORMS)
    return replace(spec, names=names, rope_kinds=tuple(config.layer_types), attention_cap=0.0)


def _granite(config: Any) -> DecoderSpec:
    """The residual is kept divided by its multiplier, which the norms do not notice if their epsilon follows."""
    spec, scale = _llama(config), config.embedding_multiplier / config.residual_multiplier
    return replace(
        spec,
        attention_scales=(config.attention_multiplier,) * spec.num_layers,
        norm_eps=spec.norm_eps / config.residual_multiplier**2,
        embedding_scale=scale,
        input_embedding_scale=scale,
        logit_scale=1 / config.logits_scaling,
    )


def _with_experts(spec: DecoderSpec, config: Any, *layouts: ExpertNames) -> DecoderSpec:
    mixture = MoeSpec(
        config.num_local_experts, config.num_experts_per_tok, spec.intermediate_size, (*range(spec.num_layers),)
    )
    return replace(spec, moe=mixture, names=replace(spec.names, experts=layouts))


def _separate_experts(block: str, *parts: str) -> ExpertNames:
    gate, up, down = (f"{block}.experts.{{}}.{part}.weight" for part in parts)
    return ExpertNames(f"{block}.gate.weight", (gate, up), down)


def _mixtral(config: Any) -> DecoderSpec:
    stored = _separate_experts("block_sparse_moe", "w1", "w3", "w2")
    return _with_experts(_mistral(config), config, stored, _STACKED_EXPERTS)


def _granite_moe(config: Any) -> DecoderSpec:
    block = "block_sparse_moe."
    stored = ExpertNames(
        f"{block}router.layer.weight", (f"{block}input_linear.weight",), f"{block}output_linear.weight"
    )
    held = ExpertNames(f"{block}router.weight", (f"{block}experts.gate_up_proj",), f"{block}experts.down_proj")
    return _with_experts(_granite(config), config, stored, held)


def _qwen3_moe(config: Any) -> DecoderSpec:
    step = config.decoder_sparse_step
    layers = tuple(one for one in range(step - 1, config.num_hidden_layers, step) if one not in config.mlp_only_layers)
    sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    stored = _separate_experts("mlp", "gate_proj", "up_proj", "down_proj")
    names = WeightNames(head_norms=_HEAD_NORMS, experts=(stored, _STACKED_EXPERTS))
    return replace(_mistral(config), names=names, moe=MoeSpec(*sizes, layers, config.norm_topk_prob))


def _language_model(config: Any, sees_images: bool = True) -> DecoderSpec:
    """Of a checkpoint that also holds a vision tower."""
    if (family := config.text_config.model_type) not in FAMILIES:
        raise NotNativeError(f"the language model of type {family!r} is not supported under {config.model_type}")
    spec = FAMILIES[family](config.text_config)
    if not (spec.causal and _is_causal(config)):
        raise NotNativeError(f"is_causal false is not supported under {config.model_type}")
    # transformers puts a plain head on the language model's layers, without that family's scale or cap.
    spec = replace(spec, logit_scale=1.0, logit_cap=0.0)
    names = replace(spec.names, prefixes=("model.text_model.", "language_model.model.", "model.language_model."))
    tied = spec.tied_embeddings or config.tie_word_embeddings
    return replace(spec, names=names, tied_embeddings=tied, sees_images=sees_images)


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
WITH_VISION: dict[str, Callable[[Any], DecoderSpec]] = {
    "gemma3": lambda config: _language_model(config, sees_images=False),
    "idefics3": _language_model,
    "llava": _language_model,
    "smolvlm": _language_model,
}

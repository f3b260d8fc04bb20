"""The families of decoders by model type, alone and under a vision tower."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from headrace.models.families import (
    gemma,
    glm,
    gpt2,
    gpt_oss,
    granite,
    lfm,
    llama,
    llama4,
    minimax,
    mistral,
    nemotron,
    olmo,
    phi,
    qwen,
    qwen_hybrid,
    smollm,
)
from headrace.models.families.reading import is_causal
from headrace.models.families.spec import DecoderSpec, NotNativeError

FAMILIES: dict[str, Callable[[Any], DecoderSpec]] = {
    "gemma2": gemma.describe_gemma2,
    "gemma3_text": gemma.describe_gemma3,
    "glm4_moe": glm.describe,
    "gpt2": gpt2.describe,
    "gpt_oss": gpt_oss.describe,
    "granite": granite.describe_granite,
    "granitemoe": granite.describe_granite_moe,
    "granitemoehybrid": granite.describe_granite_hybrid,
    "lfm2": lfm.describe_lfm2,
    "lfm2_moe": lfm.describe_lfm2_moe,
    "lfm3": lfm.describe_lfm3,
    "llama": llama.describe,
    "llama4_text": llama4.describe,
    "minimax_m2": minimax.describe,
    "ministral": mistral.describe_ministral,
    "ministral3": mistral.describe_ministral3,
    "mistral": mistral.describe_mistral,
    "mixtral": mistral.describe_mixtral,
    "nemotron_h": nemotron.describe,
    "olmo3": olmo.describe,
    "phi3": phi.describe,
    "qwen2": qwen.describe_qwen2,
    "qwen3": qwen.describe_qwen3,
    "qwen3_5_moe_text": qwen_hybrid.describe_qwen3_5_moe,
    "qwen3_5_text": qwen_hybrid.describe_qwen3_5,
    "qwen3_moe": qwen.describe_qwen3_moe,
    "qwen3_next": qwen_hybrid.describe_qwen3_next,
    "smollm3": smollm.describe,
}


def _vision_language_model(config: Any) -> DecoderSpec:
    """Describes the language model of a checkpoint that also holds a vision tower."""
    family = config.text_config.model_type
    if family not in FAMILIES:
        raise NotNativeError(f"the language model of type {family!r} is not supported under {config.model_type}")
    spec = FAMILIES[family](config.text_config)
    if not (spec.causal and is_causal(config)):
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


def _language_model_only(config: Any) -> DecoderSpec:
    return replace(_vision_language_model(config), sees_images=False)


VISION_LANGUAGE_FAMILIES: dict[str, Callable[[Any], DecoderSpec]] = {
    "gemma3": _language_model_only,
    "idefics3": _vision_language_model,
    "llama4": _language_model_only,
    "llava": _vision_language_model,
    "mistral3": _language_model_only,
    "qwen3_5": _language_model_only,
    "qwen3_5_moe": _language_model_only,
    "smolvlm": _vision_language_model,
}

"""The families of decoders by model type."""

from collections.abc import Callable
from typing import Any

from headrace.models.families import (
    deepseek,
    gemma,
    gemma4,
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
    qwen4,
    qwen_hybrid,
    smollm,
)
from headrace.models.families.spec import DecoderSpec

FAMILIES: dict[str, Callable[[Any], DecoderSpec]] = {
    "deepseek_v2": deepseek.describe_v2,
    "deepseek_v3": deepseek.describe_v3,
    "deepseek_v32": deepseek.describe_v32,
    "gemma2": gemma.describe_gemma2,
    "gemma3_text": gemma.describe_gemma3,
    "gemma4_text": gemma4.describe,
    "gemma4_unified_text": gemma4.describe,
    "glm4_moe": glm.describe_glm4_moe,
    "glm4_moe_lite": glm.describe_glm4_moe_lite,
    "glm_moe_dsa": glm.describe_glm5,
    "gpt2": gpt2.describe,
    "gpt_oss": gpt_oss.describe,
    "granite": granite.describe_granite,
    "granitemoe": granite.describe_granite_moe,
    "granitemoehybrid": granite.describe_granite_hybrid,
    "kimi_k2": deepseek.describe_v3,
    "lfm2": lfm.describe_lfm2,
    "lfm2_moe": lfm.describe_lfm2_moe,
    "lfm3": lfm.describe_lfm3,
    "llama": llama.describe,
    "llama4_text": llama4.describe,
    "minimax_m2": minimax.describe,
    "ministral": mistral.describe_ministral,
    "ministral3": mistral.describe_ministral3,
    "mistral": mistral.describe_mistral,
    "mistral4": mistral.describe_mistral4,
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
    "qwen4_exp_text": qwen4.describe_moe,
    "qwen4_moe_text": qwen4.describe_moe,
    "qwen4_text": qwen4.describe,
    "smollm3": smollm.describe,
}

READ_AS = {"kimi_k2": "deepseek_v3"}
"""For a type that transformers lacks, this has the type whose config and layers its checkpoints have."""

SAVED_PREFIXES = {"kimi_k25": ("language_model.model.blocks.", "language_model.model.layers.")}
"""For a type that transformers saves under other names than its publisher, this has both prefixes in that order."""

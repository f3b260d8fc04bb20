"""Which checkpoints can be served, as far as a bare `config.json` tells.

This module imports no torch, so that the check can be made before any weights are downloaded.
"""

from collections.abc import Mapping
from typing import Any

from headrace.base.errors import StartupError
from headrace.models.checkpoint.quantization_config import check_quantization, quantization_of
from headrace.models.families.decoders import FAMILIES, VISION_LANGUAGE_FAMILIES
from headrace.models.families.encoders import ENCODER_DECODERS, ENCODERS

NATIVE = FAMILIES | VISION_LANGUAGE_FAMILIES | ENCODER_DECODERS | ENCODERS
"""By model type, every family that runs on Headrace's own layers."""

_CAUSAL_SUFFIXES = ("ForCausalLM", "LMHeadModel", "LMHead", "GenerationDecoder")
_OLD_T5_SUFFIX = "WithLMHeadModel"
# By model type, these are the suffixes that a supported architecture's name may have, besides the causal ones.
_ARCHITECTURE_SUFFIXES = (
    dict.fromkeys(FAMILIES, ("Model",))
    | dict.fromkeys(VISION_LANGUAGE_FAMILIES | ENCODER_DECODERS, ("ForConditionalGeneration", _OLD_T5_SUFFIX))
    | dict.fromkeys(ENCODERS, ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification"))
)


def architectures_of(config: Mapping[str, Any]) -> list[str]:
    named = config.get("architectures") or []
    return [str(name) for name in (named if isinstance(named, list) else [named])]


def is_causal_lm(config: Mapping[str, Any]) -> bool:
    """Whether the checkpoint names a causal language model. Even BERT and BART have such a form."""
    return any(
        name.endswith(_CAUSAL_SUFFIXES) and not name.endswith(_OLD_T5_SUFFIX) for name in architectures_of(config)
    )


def only_encodes(config: Mapping[str, Any]) -> bool:
    """Whether the model is an encoder, or a decoder that lacks its head or attends in both directions."""
    family = config.get("model_type")
    architectures = architectures_of(config)
    has_head = not architectures or any(name.endswith(_CAUSAL_SUFFIXES) for name in architectures)
    return (family in ENCODERS and not is_causal_lm(config)) or (
        family in FAMILIES and (not has_head or config.get("is_causal") is False)
    )


def wraps_language_model(config: Mapping[str, Any]) -> bool:
    """Whether the checkpoint holds a decoder beside towers for other media."""
    is_composite = any(name.endswith("ForConditionalGeneration") for name in architectures_of(config))
    return is_composite and "text_config" in config and not config.get("is_encoder_decoder")


def own_classes(config: Mapping[str, Any]) -> dict[str, str]:
    """Returns the entries of `auto_map` that replace the config's class or the model's by the checkpoint's code."""
    named = config.get("auto_map")
    if not isinstance(named, Mapping):
        return {}
    return {name: str(code) for name, code in named.items() if name.startswith(("AutoConfig", "AutoModel"))}


def unsupported(config: Mapping[str, Any], cause: str = "") -> StartupError:
    family = config.get("model_type")
    reason = f", since {cause}" if cause else ""
    return StartupError(
        f"the architecture {', '.join(architectures_of(config)) or family} (model_type {family!r}) is not supported"
        f"{reason}; Headrace serves causal language models, "
        f"and these types: {', '.join(sorted(NATIVE))}"
    )


def check_supported(config: Mapping[str, Any]) -> None:
    family = config.get("model_type")
    architectures = architectures_of(config)
    if not isinstance(family, str):
        raise unsupported(config)
    has_known_head = any(name.endswith(_ARCHITECTURE_SUFFIXES.get(family, ())) for name in architectures)
    if architectures and not (has_known_head or is_causal_lm(config) or wraps_language_model(config)):
        raise unsupported(config)
    if quantization := quantization_of(config):
        check_quantization(quantization)

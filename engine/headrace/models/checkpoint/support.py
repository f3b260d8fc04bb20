"""Which checkpoints can be served, as far as a bare `config.json` tells.

This module imports no torch, so that the check can be made before any weights are downloaded.
"""

from collections.abc import Mapping
from typing import Any

from headrace.base.errors import StartupError
from headrace.models.checkpoint.quantization_config import check_quantization, quantization_of
from headrace.models.families.decoders import FAMILIES
from headrace.models.families.encoder_decoders import ENCODER_DECODERS
from headrace.models.families.encoders import ENCODERS
from headrace.models.families.multimodal import MULTIMODAL_FAMILIES
from headrace.models.families.spec import SEQUENCE_CLASSIFICATION, TOKEN_CLASSIFICATION

NATIVE = FAMILIES | MULTIMODAL_FAMILIES | ENCODER_DECODERS | ENCODERS
"""By model type, every family that runs on Headrace's own layers."""

_CAUSAL_SUFFIXES = ("ForCausalLM", "LMHeadModel", "LMHead", "GenerationDecoder")
_OLD_T5_SUFFIX = "WithLMHeadModel"
_TASKS = {"ForSequenceClassification": SEQUENCE_CLASSIFICATION, "ForTokenClassification": TOKEN_CLASSIFICATION}
_ENCODER_SUFFIXES = ("Model", "ForMaskedLM", "ForPreTraining", *_TASKS)


def architectures_of(config: Mapping[str, Any]) -> list[str]:
    named = config.get("architectures") or []
    return [str(name) for name in (named if isinstance(named, list) else [named])]


def is_causal_lm(config: Mapping[str, Any]) -> bool:
    """Whether the checkpoint names a causal language model. Even BERT and BART have such a form."""
    return any(
        name.endswith(_CAUSAL_SUFFIXES) and not name.endswith(_OLD_T5_SUFFIX) for name in architectures_of(config)
    )


def task_of(config: Mapping[str, Any]) -> str | None:
    """Returns the task of the classifier that the checkpoint names, if it names one."""
    return next((task for name in architectures_of(config) for end, task in _TASKS.items() if name.endswith(end)), None)


def names_encoder(config: Mapping[str, Any]) -> bool:
    """Whether the checkpoint names a model of text that gives hidden states or labels, and no next token."""
    architectures = architectures_of(config)
    if is_causal_lm(config) or not any(name.endswith(_ENCODER_SUFFIXES) for name in architectures):
        return False
    has_vocabulary = bool(config.get("vocab_size"))
    if any(name.endswith("EncoderModel") for name in architectures):
        return has_vocabulary
    family = config.get("model_type")
    if config.get("is_encoder_decoder") or family in ENCODER_DECODERS:
        return False
    return family in FAMILIES or family in ENCODERS or has_vocabulary


def only_encodes(config: Mapping[str, Any]) -> bool:
    """Whether the model is an encoder, or a decoder that lacks its head or attends in both directions."""
    family = config.get("model_type")
    is_bidirectional = config.get("is_causal") is False or config.get("use_bidirectional_attention") is True
    if family in FAMILIES and is_bidirectional:
        return True
    return names_encoder(config) or (family in ENCODERS and not is_causal_lm(config))


def wraps_language_model(config: Mapping[str, Any]) -> bool:
    """Whether the checkpoint holds a decoder beside towers for other media."""
    is_composite = any(name.endswith("ForConditionalGeneration") for name in architectures_of(config))
    has_decoder = "text_config" in config or config.get("model_type") in MULTIMODAL_FAMILIES
    return is_composite and has_decoder and not config.get("is_encoder_decoder")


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
        f"{reason}; Headrace serves causal language models, text encoders, "
        f"and these types: {', '.join(sorted(NATIVE))}"
    )


def check_supported(config: Mapping[str, Any]) -> None:
    family = config.get("model_type")
    architectures = architectures_of(config)
    if not isinstance(family, str):
        raise unsupported(config)
    is_encoder_decoder = family in ENCODER_DECODERS and any(
        name.endswith(("ForConditionalGeneration", _OLD_T5_SUFFIX)) for name in architectures
    )
    is_known = is_encoder_decoder or names_encoder(config) or is_causal_lm(config) or wraps_language_model(config)
    if architectures and not is_known:
        raise unsupported(config, "its config sets is_encoder_decoder" if config.get("is_encoder_decoder") else "")
    if quantization := quantization_of(config):
        check_quantization(quantization)

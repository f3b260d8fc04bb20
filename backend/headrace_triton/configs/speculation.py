"""Translates the section `speculative_config` of vLLM's and TensorRT-LLM's settings."""

from collections.abc import Mapping
from typing import Any

SPECULATION_SECTION = "speculative_config"
_METHOD_KEYS = ("method", "decoding_type")
_MODEL_KEYS = (
    "model",
    "speculative_model",
    "speculative_model_dir",
    "pytorch_weights_path",
    "pytorch_eagle_weights_path",
)
_LENGTH_KEYS = ("num_speculative_tokens", "max_draft_len", "num_nextn_predict_layers")
# TensorRT-LLM's `Eagle` is EAGLE-3 in its PyTorch backend. vLLM's `eagle` is the first version, which is not supported.
_METHODS_WITH_FILES = ("", "eagle3", "Eagle3", "Eagle", "medusa", "Medusa", "draft_model", "DraftTarget")


def translate_speculation(section: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the options that the section sets, and its other members. An unknown method sets none.

    The default `speculation` finds a checkpoint's MTP head, and tells the kind of a draft model from its files.
    """
    method = str(_first(section, _METHOD_KEYS) or "")
    options = {"max_draft_tokens": _first(section, _LENGTH_KEYS)}
    if method.lower() == "ngram" or section.get("model") in ("ngram", "[ngram]"):
        options["speculation"] = "ngram"
    elif method in _METHODS_WITH_FILES:
        options["draft_model"] = _first(section, _MODEL_KEYS)
    elif not method.lower().endswith("mtp"):
        return {}, dict(section)
    for name in ("eagle_choices", "medusa_choices"):
        if choices := section.get(name):
            options[name] = choices
            # Those servers' length is the depth of the tree, and Headrace's counts its nodes.
            options["max_draft_tokens"] = None
    used = {*_METHOD_KEYS, *_MODEL_KEYS, *_LENGTH_KEYS, *options}
    given = {name: value for name, value in options.items() if value is not None}
    return given, {key: value for key, value in section.items() if key not in used}


def _first(section: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((section[key] for key in keys if section.get(key) is not None), None)

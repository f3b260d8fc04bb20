"""Reads from sentence-transformers' files how a checkpoint's hidden states are pooled."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.base.errors import StartupError
from headrace.base.option_types import Flag, Integer
from headrace.models.checkpoint.files import has_chat_template
from headrace.models.checkpoint.pooling_head import activation_name, read_head
from headrace.models.checkpoint.pooling_text import read_text_preparation, text_length
from headrace.models.checkpoint.sentence_files import Module, Settings, read_modules
from headrace.models.families.spec import DecoderSpec
from headrace.protocol.model_info import ChatWrapping, PoolingInfo, TextPreparation
from headrace_kernels.ops import POOLINGS

logger = logging.getLogger(__name__)

_GENERAL_KEYS = {
    *("model_type", "prompts", "default_prompt_name", "truncate_dim", "activation_fn"),
    # These change no embedding and no score.
    *("__version__", "requirements", "similarity_fn_name", "keep_in_fp32_modules"),
}
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_POOLING_KEYS = {"pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension", *_POOLING_FLAGS}
_SCORE_ACTIVATIONS = ("Sigmoid", "Identity")


def read_pooling(folder: Path | None, raw_config: Mapping[str, Any], spec: DecoderSpec) -> PoolingInfo | None:
    """Returns None for a model that gives no embeddings."""
    if spec.encoder or spec.own_cache:
        return None
    model_config = Settings("config.json", raw_config)
    # sentence-transformers reads none of its other files unless there is a modules.json.
    if folder is None or not (folder / "modules.json").exists():
        return _without_modules(folder, model_config, spec)
    try:
        return _with_modules(folder, model_config, spec)
    except StartupError as error:
        if not spec.generates:
            raise
        logger.warning("this model will generate, but not embed, since %s", error)
        return PoolingInfo("lasttoken", False, spec.hidden_size, refusal=str(error))


def trained_length(folder: Path | None, spec: DecoderSpec) -> int:
    """Returns the number of tokens at which sentence-transformers truncates a text."""
    named = text_length(folder) if folder else None
    return min(named or spec.max_positions, spec.max_positions)


def _without_modules(folder: Path | None, model_config: Settings, spec: DecoderSpec) -> PoolingInfo:
    if spec.causal:
        return PoolingInfo("lasttoken", True, spec.hidden_size)
    text = TextPreparation(chat=ChatWrapping("auto", {}) if folder and has_chat_template(folder) else None)
    if spec.num_labels:
        return _classifier(Settings("", {}), model_config, spec, text)
    return PoolingInfo("mean", False, spec.hidden_size, False, spec.token_types, text)


def _with_modules(folder: Path, model_config: Settings, spec: DecoderSpec) -> PoolingInfo:
    transformer, *modules = read_modules(folder)
    general = Settings.read(folder, "config_sentence_transformers.json")
    is_cross_encoder = general.choice("model_type", "SentenceTransformer", "CrossEncoder") == "CrossEncoder"
    general.allow_only(_GENERAL_KEYS)
    task = "sequence-classification" if spec.num_labels else "feature-extraction"
    text = read_text_preparation(transformer.settings, general, task)
    if spec.causal:
        text = replace(text, max_length=trained_length(folder, spec))

    if spec.num_labels:
        if modules:
            raise StartupError(
                f"modules.json has a {modules[0].kind} module after a classifier, which is not supported"
            )
        return _classifier(general, model_config, spec, text)

    if not modules or modules[0].kind != "Pooling":
        found = f"a {modules[0].kind} module" if modules else "nothing"
        raise StartupError(f"modules.json must have a Pooling module after the Transformer, and it has {found}")
    mode = _pooling_mode(modules[0], ("lasttoken",) if spec.causal else POOLINGS)
    # The library cannot tell where a prompt ends inside a chat, and the last token never belongs to the prompt.
    if mode != "lasttoken" and text.chat is None:
        text = replace(text, pools_prompt=modules[0].settings.get("include_prompt", Flag(), True))
    head = read_head(modules[1:], spec.hidden_size, is_cross_encoder)
    width = head[-1].outputs if head else spec.hidden_size

    if is_cross_encoder:
        if modules[-1].settings.values.get("module_output_name") != "scores":
            raise StartupError("modules.json describes a CrossEncoder, but its last module gives no scores")
        has_sigmoid = _has_sigmoid(general, model_config, width)
        return PoolingInfo(mode, has_sigmoid, width, True, spec.token_types, text, tuple(head))
    # A request may switch the last normalization off, so that one is no part of the head.
    normalizes = bool(head) and head[-1].kind == "Normalize"
    if normalizes:
        head.pop()
    truncate_dim = general.get("truncate_dim", Integer(1))
    return PoolingInfo(mode, normalizes, width, False, spec.token_types, text, tuple(head), truncate_dim)


def _classifier(general: Settings, model_config: Settings, spec: DecoderSpec, text: TextPreparation) -> PoolingInfo:
    has_sigmoid = _has_sigmoid(general, model_config, spec.num_labels)
    return PoolingInfo("cls", has_sigmoid, spec.num_labels, True, spec.token_types, text)


def _pooling_mode(pooling: Module, supported: tuple[str, ...]) -> str:
    settings = pooling.settings
    if not settings.values:
        raise StartupError(f"modules.json has a Pooling module, but there is no {settings.name}")
    settings.allow_only(_POOLING_KEYS)
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if settings.values.get(flag)]
    named = settings.values.get("pooling_mode") or flagged or "mean"
    modes = named if isinstance(named, list) else [named]
    if len(modes) != 1 or modes[0] not in supported:
        raise StartupError(
            f"{settings.name} asks for the pooling {modes}; this model supports one of {', '.join(supported)}"
        )
    return str(modes[0])


def _has_sigmoid(general: Settings, model_config: Settings, num_labels: int) -> bool:
    name = (
        activation_name(general, "activation_fn", _SCORE_ACTIVATIONS)
        or activation_name(model_config.section("sentence_transformers"), "activation_fn", _SCORE_ACTIVATIONS)
        or activation_name(model_config, "sbert_ce_default_activation_function", _SCORE_ACTIVATIONS)
    )
    return name == "Sigmoid" if name else num_labels == 1

"""Reads from sentence-transformers' files how a checkpoint's hidden states are pooled."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.base.errors import StartupError
from headrace.base.option_types import Flag, Integer, Text
from headrace.models.checkpoint.files import has_chat_template
from headrace.models.checkpoint.pooling_head import activation_name, read_head, splade_module
from headrace.models.checkpoint.pooling_text import read_text_preparation, text_length
from headrace.models.checkpoint.sentence_files import Module, Settings, read_modules
from headrace.models.checkpoint.support import only_encodes, task_of
from headrace.models.families.spec import FILL_MASK, TOKEN_CLASSIFICATION, DecoderSpec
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
_LAST_TOKEN = ("lasttoken",)
_SCORE_ACTIVATIONS = ("Sigmoid", "Identity")


def read_task(folder: Path | None, raw_config: Mapping[str, Any]) -> str | None:
    """Returns the task whose head the model needs. A masked language model needs its own only as a sparse encoder."""
    if folder is None or not only_encodes(raw_config) or not (folder / "modules.json").exists():
        return task_of(raw_config)
    is_sparse = any(module.kind == "SpladePooling" for module in read_modules(folder))
    return FILL_MASK if is_sparse else task_of(raw_config)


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
        return PoolingInfo(_LAST_TOKEN, False, spec.hidden_size, refusal=str(error))


def trained_length(folder: Path | None, spec: DecoderSpec) -> int:
    """Returns the number of tokens at which sentence-transformers truncates a text."""
    named = text_length(folder) if folder else None
    return min(named or spec.max_positions, spec.max_positions)


def _without_modules(folder: Path | None, model_config: Settings, spec: DecoderSpec) -> PoolingInfo:
    is_decoder = spec.causal or spec.hides_later_tokens
    has_template = folder is not None and has_chat_template(folder)
    wraps_text = has_template and not is_decoder and spec.task != TOKEN_CLASSIFICATION
    text = TextPreparation(chat=ChatWrapping("auto", {}) if wraps_text else None)
    if spec.num_labels:
        return _classifier(Settings("", {}), model_config, spec, text)
    if is_decoder:
        return PoolingInfo(_LAST_TOKEN, True, spec.hidden_size)
    return PoolingInfo(("mean",), False, spec.hidden_size, False, spec.token_types, text)


def _with_modules(folder: Path, model_config: Settings, spec: DecoderSpec) -> PoolingInfo:
    transformer, *modules = read_modules(folder)
    general = Settings.read(folder, "config_sentence_transformers.json")
    kinds = ("SparseEncoder",) if spec.task == FILL_MASK else ("SentenceTransformer", "CrossEncoder")
    is_cross_encoder = general.choice("model_type", *kinds) == "CrossEncoder"
    general.allow_only(_GENERAL_KEYS)
    scores_logits = spec.generates and [module.kind for module in modules] == ["LogitScore"]
    task = "text-generation" if scores_logits else spec.task or "feature-extraction"
    if task == TOKEN_CLASSIFICATION:
        raise StartupError("modules.json is not supported beside a token classifier")
    text = read_text_preparation(transformer.settings, general, task)
    if spec.causal:
        text = replace(text, max_length=trained_length(folder, spec))

    if scores_logits:
        return _logit_scorer(modules[0].settings, general, model_config, spec, text)
    if spec.task == FILL_MASK:
        if len(modules) > 1:
            raise StartupError("modules.json has other modules beside SpladePooling, which is not supported")
        splade = (splade_module(modules[0], spec.num_labels),)
        return PoolingInfo(("max",), False, spec.num_labels, False, spec.token_types, text, splade)
    if spec.num_labels:
        if modules:
            raise StartupError(
                f"modules.json has a {modules[0].kind} module after a classifier, which is not supported"
            )
        return _classifier(general, model_config, spec, text)
    return _pooled(modules, general, model_config, spec, text, is_cross_encoder)


def _pooled(
    modules: list[Module],
    general: Settings,
    model_config: Settings,
    spec: DecoderSpec,
    text: TextPreparation,
    is_cross_encoder: bool,
) -> PoolingInfo:
    if not modules or modules[0].kind != "Pooling":
        found = f"a {modules[0].kind} module" if modules else "nothing"
        raise StartupError(f"modules.json must have a Pooling module after the Transformer, and it has {found}")
    modes = _pooling_modes(modules[0], _LAST_TOKEN if spec.causal else POOLINGS)
    # The library cannot tell where a prompt ends inside a chat, and the last token never belongs to the prompt.
    if modes != _LAST_TOKEN and text.chat is None:
        text = replace(text, pools_prompt=modules[0].settings.get("include_prompt", Flag(), True))
    pooled_width = len(modes) * spec.hidden_size
    head = read_head(modules[1:], pooled_width, is_cross_encoder)
    width = head[-1].outputs if head else pooled_width

    if is_cross_encoder:
        if modules[-1].settings.values.get("module_output_name") != "scores":
            raise StartupError("modules.json describes a CrossEncoder, but its last module gives no scores")
        has_sigmoid = _has_sigmoid(general, model_config, width)
        return PoolingInfo(modes, has_sigmoid, width, True, spec.token_types, text, tuple(head))
    # A request may switch the last normalization off, so that one is no part of the head.
    normalizes = bool(head) and head[-1].kind == "Normalize"
    if normalizes:
        head.pop()
    truncate_dim = general.get("truncate_dim", Integer(1))
    return PoolingInfo(modes, normalizes, width, False, spec.token_types, text, tuple(head), truncate_dim)


def _classifier(general: Settings, model_config: Settings, spec: DecoderSpec, text: TextPreparation) -> PoolingInfo:
    per_token = spec.task == TOKEN_CLASSIFICATION
    has_sigmoid = not per_token and _has_sigmoid(general, model_config, spec.num_labels)
    names = {str(index): name for index, name in model_config.section("id2label").values.items()}
    pad_token_id = model_config.values.get("pad_token_id")
    return PoolingInfo(
        modes=() if per_token else ("cls",),
        normalizes=has_sigmoid,
        width=spec.num_labels,
        classifies=True,
        num_token_types=spec.token_types,
        text=text,
        labels=tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(spec.num_labels)),
        problem_type=model_config.get("problem_type", Text()),
        skipped_last_id=pad_token_id if spec.causal and isinstance(pad_token_id, int) else None,
    )


def _logit_scorer(
    settings: Settings, general: Settings, model_config: Settings, spec: DecoderSpec, text: TextPreparation
) -> PoolingInfo:
    keys = ("true_token_id", "false_token_id")
    settings.allow_only((*keys, "module_input_name"))
    settings.choice("module_input_name", "causal_logits")
    true_id, false_id = (settings.get(key, Integer(0, spec.vocab_size - 1)) for key in keys)
    if true_id is None:
        raise StartupError(f"modules.json has a LogitScore module, but there is no {settings.name} with true_token_id")
    token_ids = (true_id,) if false_id is None else (true_id, false_id)
    has_sigmoid = _has_sigmoid(general, model_config, num_labels=1)
    return PoolingInfo(_LAST_TOKEN, has_sigmoid, 1, classifies=True, text=text, score_token_ids=token_ids)


def _pooling_modes(pooling: Module, supported: tuple[str, ...]) -> tuple[str, ...]:
    settings = pooling.settings
    if not settings.values:
        raise StartupError(f"modules.json has a Pooling module, but there is no {settings.name}")
    settings.allow_only(_POOLING_KEYS)
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if settings.values.get(flag)]
    named = settings.values.get("pooling_mode") or flagged or "mean"
    modes = named if isinstance(named, list) else [named]
    if not 0 < len(modes) <= len(supported) or any(mode not in supported for mode in modes):
        raise StartupError(f"{settings.name} asks for the pooling {modes}; this model supports {', '.join(supported)}")
    return tuple(modes)


def _has_sigmoid(general: Settings, model_config: Settings, num_labels: int) -> bool:
    name = (
        activation_name(general, "activation_fn", _SCORE_ACTIVATIONS)
        or activation_name(model_config.section("sentence_transformers"), "activation_fn", _SCORE_ACTIVATIONS)
        or activation_name(model_config, "sbert_ce_default_activation_function", _SCORE_ACTIVATIONS)
    )
    return name == "Sigmoid" if name else num_labels == 1

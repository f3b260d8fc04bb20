"""Builds a checkpoint's module, from transformers' class for it or from the checkpoint's own code."""

import hashlib
import inspect
import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from headrace.api.layer_configs import LoadConfig
from headrace.base.errors import StartupError, first_line
from headrace.models.checkpoint.support import own_classes, wraps_language_model
from headrace.models.checkpoint.weights import Checkpoint
from headrace.models.families.configs import build_config
from headrace.models.families.reading import longrope_threshold
from headrace.models.families.spec import (
    FILL_MASK,
    SEQUENCE_CLASSIFICATION,
    TOKEN_CLASSIFICATION,
    DecoderSpec,
    NotNativeError,
    Towers,
)
from headrace.models.transformers_backend.encoder import describe_encoder
from headrace.models.transformers_backend.modules import build_module, multimodal_class
from headrace.models.transformers_backend.own_cache_probing import describe_with_own_cache
from headrace.models.transformers_backend.probing import UnreliableCacheError, describe_module
from headrace.models.transformers_backend.stored_codes import StoredCodes

logger = logging.getLogger(__name__)

_CAUSAL_CLASS = "AutoModelForCausalLM"
_ENCODER_CLASSES = {
    None: "AutoModel",
    SEQUENCE_CLASSIFICATION: "AutoModelForSequenceClassification",
    TOKEN_CLASSIFICATION: "AutoModelForTokenClassification",
    FILL_MASK: "AutoModelForMaskedLM",
}


def load_module(
    raw_config: dict[str, Any], weights: Checkpoint, folder: Path | None, options: LoadConfig
) -> tuple[DecoderSpec, Any]:
    """Returns the description and the module, or raises `NotNativeError` with the reason why it cannot be served."""
    try:
        runs_own_code = options.trust_remote_code and bool(own_classes(raw_config))
        config, model_class = _load_remote_code(raw_config, folder) if runs_own_code else _load_built_in(raw_config)
        module = _build(model_class, config, weights)
    finally:
        weights.close()

    spec = _describe(module)
    has_mrope = hasattr(module.base_model, "get_rope_index")
    takes_embeddings = spec.own_cache is None or (spec.own_cache.stepping.mode == "chunks" and not has_mrope)
    if wraps_language_model(raw_config) and takes_embeddings:
        # The module makes its own cosines and sines, so it needs only the three positions of each token.
        spec = replace(spec, towers=Towers((0, 1, 2) if has_mrope else ()))
    # Stored KV blocks are found by these facts, so a new one may be added only where the arithmetic differs.
    facts = dict(raw_config)
    if runs_own_code and raw_config["model_type"] in CONFIG_MAPPING:
        facts["own code"] = _digest_of_code(model_class)
    if threshold := longrope_threshold(config.get_text_config()):
        if (options.max_model_len or 0) > threshold and _pin_long_factors(module, threshold):
            facts["long factors"] = True
        else:
            spec = replace(spec, max_positions=min(threshold, spec.max_positions), default_length=None)
    return replace(spec, foreign_config=json.dumps(facts, sort_keys=True, default=str)), module


def load_encoder(
    raw_config: dict[str, Any], weights: Checkpoint, folder: Path | None, options: LoadConfig, task: str | None
) -> tuple[DecoderSpec, Any]:
    """Does what `load_module` does, for a model that gives hidden states, or the logits of its `task`."""
    auto_name = _ENCODER_CLASSES[task]
    try:
        if options.trust_remote_code and auto_name in own_classes(raw_config):
            config, model_class = _load_remote_code(raw_config, folder, auto_name)
        else:
            config = _built_in_config(raw_config)
            model_class = _encoder_class(config, auto_name)
        # sentence-transformers pools the hidden states, so a pooler that a masked language model lacks is not missed.
        module = _build(model_class, config, weights, unused=() if task else ("pooler.",))
    finally:
        weights.close()
    spec = describe_encoder(module, task)
    return replace(spec, foreign_config=json.dumps(raw_config, sort_keys=True, default=str)), module


def _build(model_class: Any, config: Any, weights: Checkpoint, unused: tuple[str, ...] = ()) -> Any:
    _reset_run_options(config)
    codes = StoredCodes(model_class, config, weights)
    tensors = {name: weights.stored(name) for name in weights if name not in codes.stored_names}
    dtypes = {tensor.dtype for tensor in tensors.values() if tensor.ndim > 1 and tensor.is_floating_point()}
    dtype = min(dtypes, key=lambda candidate: candidate.itemsize, default=torch.float32)
    module = build_module(model_class, config, tensors | codes.placeholders(dtype), dtype, unused)
    codes.install(module)
    return module


def _encoder_class(config: Any, auto_name: str) -> Any:
    """An encoder-decoder's type, such as T5's, has a class for its encoder alone."""
    is_half = auto_name == "AutoModel" and any(name.endswith("EncoderModel") for name in config.architectures)
    for name in ("AutoModelForTextEncoding", auto_name) if is_half else (auto_name,):
        classes = getattr(transformers, name)._model_mapping
        if type(config) in classes:
            found = classes[type(config)]
            named = (one for one in found if one.__name__ in config.architectures) if isinstance(found, tuple) else None
            return found if named is None else next(named, found[0])
    raise NotNativeError(f"transformers has no {auto_name} for it")


def _describe(module: Any) -> DecoderSpec:
    """The paged cache is preferred, since it lets sequences share a forward pass and a prefix."""
    try:
        if not module.is_backend_compatible():
            raise NotNativeError("it does not use transformers' attention interface")
        return describe_module(module)
    except NotNativeError as error:
        spec = describe_with_own_cache(module, trusts_cache=not isinstance(error, UnreliableCacheError))
        logger.info("the paged cache cannot serve this model, since %s", error)
        return spec


def _built_in_config(raw_config: Mapping[str, Any]) -> Any:
    if raw_config["model_type"] not in CONFIG_MAPPING:
        has_code = bool(own_classes(raw_config))
        raise NotNativeError("its own code runs only with trust_remote_code" if has_code else "transformers lacks it")
    return build_config(raw_config, f"the checkpoint's {raw_config['model_type']} config")


def _load_built_in(raw_config: Mapping[str, Any]) -> tuple[Any, Any]:
    config = _built_in_config(raw_config)
    wrapper = multimodal_class(config) if wraps_language_model(raw_config) else None
    return config, wrapper or _causal_class(config)


def _causal_class(config: Any) -> Any:
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise NotNativeError("it is no causal language model")
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _load_remote_code(
    raw_config: Mapping[str, Any], folder: Path | None, auto_name: str = _CAUSAL_CLASS
) -> tuple[Any, Any]:
    classes = own_classes(raw_config)
    if folder is None:
        raise NotNativeError("the code that auto_map names cannot be found for a model in memory")
    if auto_name not in classes and classes.keys() != {"AutoConfig"}:
        raise NotNativeError(f"its auto_map names no {auto_name}")
    try:
        config = AutoConfig.from_pretrained(str(folder), trust_remote_code=True)
        reference = classes.get(auto_name)
        model_class = get_class_from_dynamic_module(reference, str(folder)) if reference else None
    except Exception as error:  # The checkpoint's code may fail in any way.
        raise NotNativeError(f"the code that its auto_map names does not load ({first_line(error)})") from None
    model_class = model_class or _causal_class(config)
    if not hasattr(model_class, "is_backend_compatible"):
        raise StartupError(f"auto_map names {reference}, which is no transformers model")
    return config, model_class


def _digest_of_code(model_class: Any) -> str:
    """transformers copies a checkpoint's Python files into a folder of their own."""
    paths = sorted(Path(inspect.getfile(model_class)).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _reset_run_options(config: Any) -> None:
    """A saved config may choose kernels and extra outputs, which change no logits. Headrace reads quantized weights."""
    try:
        text_config = config.get_text_config()
    except ValueError:
        raise NotNativeError("it has several language models") from None
    for part in (config, text_config):
        vars(part).pop("quantization_config", None)
        part.return_dict = True
        part.output_attentions = False
        part.output_hidden_states = False
        if getattr(part, "output_router_logits", False):
            part.output_router_logits = False
    config._attn_implementation = "eager"
    config._experts_implementation = None


def _pin_long_factors(module: Any, threshold: int) -> bool:
    """Makes every step use LongRoPE's long factors. Returns false if the model has no rotary module to do that with.

    transformers chooses by the largest position in a call, which would let one request change another's answer. So
    each call gets one more position, past the threshold, whose result is dropped.
    """

    def add_position(rotary: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        call = inspect.signature(rotary.forward).bind(*args, **kwargs)
        call.arguments["position_ids"] = torch.nn.functional.pad(
            call.arguments["position_ids"], (0, 1), value=threshold
        )
        return call.args, call.kwargs

    def drop_position(_: Any, __: Any, tables: Any) -> Any:
        return tables[:, :-1] if isinstance(tables, torch.Tensor) else tuple(table[:, :-1] for table in tables)

    rotaries = [part for part in module.modules() if "longrope" in str(getattr(part, "rope_type", ""))]
    for rotary in rotaries:
        rotary.register_forward_pre_hook(add_position, with_kwargs=True)
        rotary.register_forward_hook(drop_position)
    return bool(rotaries)

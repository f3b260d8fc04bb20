"""Reads a model config with transformers' own reader, and translates it for Headrace's layers."""

import json
import logging
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.configuration_utils import get_configuration_file

from headrace.base.errors import StartupError
from headrace.models.checkpoint.files import read_json
from headrace.models.checkpoint.quantization_config import quantization_of
from headrace.models.checkpoint.support import NATIVE, is_causal_lm, only_encodes
from headrace.models.families.config_keys import RecordingConfig, check_keys
from headrace.models.families.decoders import READ_AS
from headrace.models.families.encoder_decoders import ENCODER_DECODERS
from headrace.models.families.encoders import ENCODERS, with_task_head
from headrace.models.families.gathered_modules import GatheredAttentionSpec, LatentAttentionSpec
from headrace.models.families.spec import DecoderSpec, NotNativeError
from headrace.models.layers import positions

logger = logging.getLogger(__name__)


def read_config_file(folder: Path) -> dict[str, Any]:
    """Returns `config.json`, or the file that it names for the installed version of transformers."""
    raw_config = read_json(folder / "config.json")
    if names := raw_config.get("configuration_files"):
        try:
            name = get_configuration_file(names)
        except (TypeError, ValueError, AttributeError) as error:
            raise StartupError(f"cannot use configuration_files in {folder / 'config.json'}: {error}") from None
        return read_json(folder / Path(name).name)
    if not quantization_of(raw_config) and (folder / "hf_quant_config.json").exists():
        # Earlier versions of NVIDIA's Model Optimizer wrote their settings only to this file.
        settings = read_json(folder / "hf_quant_config.json").get("quantization")
        raw_config["quantization_config"] = (
            {"quant_method": "modelopt", **settings} if isinstance(settings, dict) else settings
        )
    return raw_config


def build_config(raw_config: Mapping[str, Any], source: object = "the config") -> Any:
    """Returns the config that transformers makes of these keys, without running any code of the checkpoint.

    Only `from_pretrained` decodes infinite floats and redirects model types, and it takes nothing but a file.
    """
    keys = {key: value for key, value in raw_config.items() if key != "configuration_files"}
    if keys["model_type"] in READ_AS:
        keys["model_type"] = READ_AS[keys["model_type"]]
    try:
        with tempfile.TemporaryDirectory(prefix="headrace-config-") as folder:
            Path(folder, "config.json").write_text(json.dumps(keys, default=_as_json))
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers checks a config with errors of many types.
        raise _config_error(source, error) from None


def _as_json(value: Any) -> Any:
    """A config in memory may hold other configs, arrays and torch's types."""
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value).removeprefix("torch.")


def _config_error(source: object, cause: object) -> StartupError:
    return StartupError(f"cannot use {source}: {' '.join(str(cause).split())}")


def describe_decoder(raw_config: dict[str, Any], source: object = "the config", task: str | None = None) -> DecoderSpec:
    """Raises `NotNativeError` if Headrace's layers would not compute what transformers does with this config.

    With a `task`, the model has the head for that.
    """
    if raw_config["model_type"] not in NATIVE:
        raise NotNativeError(f"Headrace has no layers of its own for {raw_config['model_type']}")
    if raw_config["model_type"] in ENCODERS | ENCODER_DECODERS and is_causal_lm(raw_config):
        raise NotNativeError(f"Headrace has no layers of its own for {raw_config['model_type']} as a decoder alone")
    config = build_config(raw_config, source)
    if config.model_type not in NATIVE:
        raise NotNativeError(f"Headrace has no layers of its own for {config.model_type}")
    try:
        recording = RecordingConfig(config)
        spec = NATIVE[config.model_type](recording)
        if task is not None:
            spec = with_task_head(spec, recording, task)
        _check_sizes(spec)
        ignored = check_keys(recording)
        if spec.rope_config is not None:
            spec = replace(spec, rope_config=spec.rope_config.wrapped)
            _check_ropes(spec)
    except StartupError:
        raise
    except Exception as error:  # A value of the wrong type or size fails in many ways.
        raise _config_error(source, error) from None
    if ignored:
        logger.info("transformers' layers do not read these keys of %s, nor do ours: %s", source, ", ".join(ignored))
    return replace(_with_tied_names(spec), generates=spec.causal and not only_encodes(raw_config))


def _check_ropes(spec: DecoderSpec) -> None:
    """Raises for RoPE parameters that are not supported, while transformers' layers can still take over."""
    for attention in set(spec.attentions):
        if attention.rope is None:
            continue
        inv_freq, _ = positions.frequencies(spec, spec.max_positions, attention.rope)
        if isinstance(attention, LatentAttentionSpec) and 2 * len(inv_freq) != attention.rope_dim:
            raise NotNativeError(
                f"rope_parameters, partial_rotary_factor and head_dim give {len(inv_freq)} frequencies, "
                "which do not fit qk_rope_head_dim"
            )


def _with_tied_names(spec: DecoderSpec) -> DecoderSpec:
    """Lets the input embedding be read from the LM head, since a checkpoint that ties them may store only that."""
    if not spec.tied_embeddings:
        return spec
    names = replace(spec.names, embedding=(*spec.names.embedding, *spec.names.head))
    encoder = _with_tied_names(spec.encoder) if spec.encoder else None
    return replace(spec, names=names, encoder=encoder)


def _check_sizes(spec: DecoderSpec) -> None:
    if not spec.layers:
        raise ValueError("the model has no layers")
    if not spec.attentions:
        raise NotNativeError("Headrace's layers need attention, of which num_hidden_layers and layer_types leave none")
    if spec.has_state and not spec.causal:
        raise NotNativeError("is_causal false cannot be applied to recurrent layers")
    if not spec.causal and any(
        isinstance(one, GatheredAttentionSpec) or one.kv_source is not None for one in spec.attentions
    ):
        raise NotNativeError("is_causal false cannot be applied to latent, sparse or shared keys and values")
    for module in spec.modules():
        module.check()
    if spec.encoder:
        _check_sizes(spec.encoder)

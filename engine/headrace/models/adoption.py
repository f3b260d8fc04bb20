"""Opens a checkpoint with transformers' own class, for the slower path."""

import copy
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from headrace.errors import StartupError, first_line
from headrace.models.fallback import describe_module
from headrace.models.modules import build_module
from headrace.models.spec import DecoderSpec, NotNativeError
from headrace.models.support import unsupported
from headrace.models.weights import Checkpoint


def adopt(described: dict[str, Any], weights: Checkpoint, folder: Path | None, trusts: bool) -> tuple[DecoderSpec, Any]:
    try:
        config, kind = _classes(described, folder, trusts)
        if not kind.is_backend_compatible():
            raise NotNativeError("it does not use transformers' attention interface")
        tensors = {name: weights.stored(name) for name in weights}
        dtypes = {tensor.dtype for tensor in tensors.values() if tensor.ndim > 1 and tensor.is_floating_point()}
        module = build_module(kind, config, tensors, min(dtypes, key=lambda one: one.itemsize, default=torch.float32))
        return replace(
            describe_module(module), foreign_config=json.dumps(described, sort_keys=True, default=str)
        ), module
    except NotNativeError as error:
        raise unsupported(described, str(error)) from None
    finally:
        weights.close()


def _classes(described: dict[str, Any], folder: Path | None, trusts: bool) -> tuple[Any, Any]:
    own_code = (described.get("auto_map") or {}).get("AutoModelForCausalLM")
    is_known = described["model_type"] in CONFIG_MAPPING
    if not is_known and not (own_code and trusts and folder):
        raise NotNativeError("its own code runs only with trust_remote_code" if own_code else "transformers lacks it")
    try:
        if not is_known:
            config = AutoConfig.from_pretrained(str(folder), trust_remote_code=True)
            vars(config).pop("quantization_config", None)
            return config, get_class_from_dynamic_module(str(own_code), str(folder))
        config = AutoConfig.for_model(**copy.deepcopy(described))
    except Exception as error:  # transformers checks a config with errors of many types
        raise StartupError(f"cannot use the checkpoint's config: {first_line(error)}") from None
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise NotNativeError("it is no causal language model")
    return config, MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]

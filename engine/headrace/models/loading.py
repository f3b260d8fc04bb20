"""Reads a checkpoint's config through transformers, and opens its weights."""

import copy
import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from headrace.config import STORED_FORMATS, ExecutorConfig
from headrace.core.model_info import PoolingInfo
from headrace.errors import StartupError
from headrace.models import positions
from headrace.models.families import FAMILIES
from headrace.models.files import find_checkpoint, read_json, stamp_of, weight_files
from headrace.models.generation import Generation, read_generation
from headrace.models.loader import stored_name
from headrace.models.pooling import read_pooling, trained_length
from headrace.models.quantised import Dequantised
from headrace.models.spec import DecoderSpec, NotNativeError
from headrace.models.support import NATIVE, check_supported, only_encodes
from headrace.models.tokenizer import open_tokenizer
from headrace.models.weights import Checkpoint, MemoryWeights, SafetensorsWeights, Weights, unpickled
from headrace.text.tokenizer_info import TokenizerInfo

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    spec: DecoderSpec
    weights: Weights
    dtype: torch.dtype
    tokenizer: TokenizerInfo | None = None
    generation: Generation = field(default_factory=Generation)
    pooling: PoolingInfo | None = None
    described: Mapping[str, Any] = field(default_factory=dict)
    """Its `config.json`."""
    folder: Path | None = None
    module: Any = None
    """transformers' own, if ours cannot run it."""
    reopen: Callable[[], Checkpoint] | None = None


def open_model(model: str, config: ExecutorConfig) -> Model:
    folder = find_checkpoint(model, config.revision, config)
    is_pickled = not all(map(Path.exists, weight_files(folder)))
    paths = weight_files(folder, is_pickled)
    stamp = stamp_of(paths)

    def open_weights() -> Checkpoint:
        if stamp_of(paths) != stamp:
            raise StartupError(
                "the checkpoint's files have changed since they were loaded; update the weights from them"
            )
        return unpickled(paths) if is_pickled else SafetensorsWeights(paths)

    return _open(read_json(folder / "config.json"), open_weights, folder, config)


def model_in_memory(model_config: Any, tensors: Mapping[str, Any], config: ExecutorConfig) -> Model:
    described = model_config.to_dict() if hasattr(model_config, "to_dict") else model_config
    if not isinstance(described, Mapping):
        raise StartupError(f"the model's config must be a transformers config or a mapping, not {type(described)}")
    if config.revision:
        raise StartupError(f"revision {config.revision!r} applies to hub models, and this one is in memory")
    check_supported(described)
    return _open(dict(described), functools.partial(MemoryWeights, copy.copy(tensors)), None, config)


def _open(
    described: dict[str, Any], open_stored: Callable[[], Checkpoint], folder: Path | None, config: ExecutorConfig
) -> Model:
    quantisation = described.pop("quantization_config", None)

    def reopen() -> Checkpoint:
        return Dequantised(open_stored(), quantisation) if quantisation else open_stored()

    weights = reopen()
    if config.quantization in STORED_FORMATS and config.quantization != getattr(weights, "method", None):
        raise StartupError(f"quantization is {config.quantization}, but the checkpoint is not stored that way")
    try:
        spec, module = describe_decoder(described, folder / "config.json" if folder else "the config"), None
        embedding = stored_name(weights, spec, *(f"{name}.weight" for name in spec.names.embedding))
        dtype = weights.read(embedding, (spec.vocab_size, spec.hidden)).dtype
    except NotNativeError as error:
        if described["model_type"] in NATIVE.keys() - FAMILIES.keys():
            raise
        from headrace.models.adoption import adopt  # imports transformers' modelling code, which is slow

        spec, module = adopt(described, weights, folder, config.trust_remote_code)
        logger.warning("%s, so transformers' layers run on the paged cache, which is the slower path", error)
        weights, dtype = MemoryWeights(module.state_dict()), module.dtype
    if not spec.causal:
        spec = replace(spec, default_length=trained_length(folder, spec))

    tokenizer, tokenizer_eos = open_tokenizer(folder, config)
    return Model(
        spec,
        weights,
        dtype,
        tokenizer,
        generation=read_generation(folder, described, spec, tokenizer_eos),
        pooling=read_pooling(folder, described, spec),
        described=described,
        folder=folder,
        module=module,
        reopen=reopen if module is None else None,
    )


def describe_decoder(described: dict[str, Any], source: object = "the config") -> DecoderSpec:
    if (family := described["model_type"]) not in NATIVE:
        raise NotNativeError(f"Headrace has no layers of its own for {family}")
    try:
        spec = NATIVE[family](AutoConfig.for_model(**copy.deepcopy(described)))
        for kind in set(spec.rope_kinds) if spec.rope_config else ():
            positions.frequencies(spec, spec.positions, kind)
    except StartupError:
        raise
    except Exception as error:  # transformers checks a config with errors of many types
        raise StartupError(f"cannot use {source}: {' '.join(str(error).split())}") from None
    if spec.query_heads % spec.kv_heads or spec.head_dim % 2:
        raise StartupError(f"cannot use {source}: KV heads must divide the query heads, and head_dim must be even")
    return replace(spec, generates=not only_encodes(described))

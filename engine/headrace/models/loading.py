"""Opens a checkpoint: chooses the layers that will run it, and opens its weights and its other files."""

import copy
import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from headrace.api.layer_configs import STORED_FORMATS, LoadConfig
from headrace.base.errors import StartupError
from headrace.models.checkpoint.files import find_checkpoint, has_safetensors, is_gguf, weight_files
from headrace.models.checkpoint.fingerprint import Fingerprint
from headrace.models.checkpoint.generation import Generation, read_generation
from headrace.models.checkpoint.ngram_hashes import with_ngram_hashes
from headrace.models.checkpoint.pooling import read_pooling, read_task, trained_length
from headrace.models.checkpoint.quantization_config import quantization_of
from headrace.models.checkpoint.quantized import QuantizedWeights
from headrace.models.checkpoint.support import (
    NATIVE,
    check_supported,
    is_causal_lm,
    names_encoder,
    own_classes,
    unsupported,
)
from headrace.models.checkpoint.tokenizer import open_tokenizer
from headrace.models.checkpoint.weights import (
    Checkpoint,
    MemoryWeights,
    RenamedWeights,
    SafetensorsWeights,
    Weights,
    load_pickles,
)
from headrace.models.families.configs import describe_decoder as describe_decoder
from headrace.models.families.configs import read_config_file
from headrace.models.families.decoders import FAMILIES, SAVED_PREFIXES
from headrace.models.families.spec import DecoderSpec, NotNativeError
from headrace.models.layers.loader import stored_name
from headrace.protocol.model_info import PoolingInfo
from headrace.protocol.tokenizer_info import TokenizerInfo
from headrace_kernels.trial import StoredAs

logger = logging.getLogger(__name__)

_SAMPLED_MATRICES = 7


@dataclass(frozen=True)
class Model:
    """A checkpoint that has been opened and checked. Its weights are not on a device yet."""

    spec: DecoderSpec
    weights: Weights
    dtype: torch.dtype
    tokenizer: TokenizerInfo | None = None
    generation: Generation = field(default_factory=Generation)
    pooling: PoolingInfo | None = None
    raw_config: Mapping[str, Any] = field(default_factory=dict)
    """The content of `config.json`, without `quantization_config`."""
    folder: Path | None = None
    module: Any = None
    """transformers' module, if Headrace's own layers cannot run the model."""
    reopen: Callable[[], Checkpoint] | None = None
    """Opens the weights again after `weights` is closed. It is None if `module` holds them."""
    fingerprint: Fingerprint | None = None
    """The fingerprint of the weight files as they were when the model was opened."""
    stored_format: str | None = None
    """The value of the option `quantization` that names the checkpoint's format, if it is stored quantized."""
    sampled_formats: frozenset[StoredAs] = frozenset()
    """The formats of its first few quantized matrices, at which a GPU's kernels are checked."""


def open_model(model: str, config: LoadConfig) -> Model:
    """`model` is a folder or the name of a model on the hub."""
    folder = find_checkpoint(model, config.revision, config.trust_remote_code, config.allow_pickle)
    if (folder / "adapter_config.json").exists():
        raise StartupError(
            f"{folder} has an adapter_config.json beside its weights, which transformers would apply to every request; "
            "move the adapter to a folder of its own, and serve it with the option lora"
        )
    is_pickled = not has_safetensors(folder)
    paths = weight_files(folder, is_pickled)
    # Every rank would hash the whole checkpoint, which is of use only if operations can make it read the files again.
    fingerprint = Fingerprint(paths, hashes=config.hashes_checkpoint)

    def open_weights() -> Checkpoint:
        if fingerprint.has_changed():
            raise StartupError(
                "the checkpoint's files have changed since they were loaded; update the weights from them"
            )
        if is_gguf(folder):
            from headrace.models.gguf.weights import GgufWeights  # Only GGUF needs the packages that this imports.

            return GgufWeights(folder)
        return load_pickles(paths) if is_pickled else SafetensorsWeights(paths)

    return replace(_open(read_config_file(folder), open_weights, folder, config), fingerprint=fingerprint)


def model_in_memory(model_config: Any, tensors: Mapping[str, Any], config: LoadConfig) -> Model:
    """Opens a model from a transformers config, or its dict, and a state dict."""
    raw_config = model_config.to_dict() if hasattr(model_config, "to_dict") else model_config
    if not isinstance(raw_config, Mapping):
        raise StartupError(f"the model's config must be a transformers config or a mapping, not {type(raw_config)}")
    if config.revision:
        raise StartupError(f"revision {config.revision!r} applies to hub models, and this one is in memory")
    return _open(dict(raw_config), functools.partial(MemoryWeights, copy.copy(tensors)), None, config)


def _open(
    raw_config: dict[str, Any], open_stored: Callable[[], Checkpoint], folder: Path | None, config: LoadConfig
) -> Model:
    check_supported(raw_config)
    quantization = quantization_of(raw_config)
    raw_config.pop("quantization_config", None)

    def reopen() -> Checkpoint:
        stored = open_stored()
        if prefixes := SAVED_PREFIXES.get(raw_config["model_type"]):
            stored = RenamedWeights(stored, *prefixes)
        return QuantizedWeights(stored, quantization) if quantization else stored

    weights = reopen()
    stored_format = weights.method
    if config.quantization in STORED_FORMATS and config.quantization != stored_format:
        raise StartupError(f"quantization is {config.quantization}, but the checkpoint is not stored that way")
    stored_names = [name for name in weights if name.endswith("proj.weight")] if stored_format else []
    samples = (weights.quantized(name) for name in stored_names[:_SAMPLED_MATRICES])
    formats = frozenset(StoredAs(one.format, one.input_order is not None) for one in samples if one is not None)
    spec, module = _choose_layers(raw_config, weights, folder, config)
    if module is None:
        spec = with_ngram_hashes(spec, weights)
        embedding = stored_name(weights, spec, *(f"{name}.weight" for name in spec.names.embedding))
        shape = spec.vocab_size, spec.hidden_size
        # A GGUF file does not say in which dtype its model was trained.
        is_unknown = stored_format == "gguf" and weights.read_quantized(embedding, shape) is not None
        dtype = torch.bfloat16 if is_unknown else weights.read(embedding, shape).dtype
    else:
        from headrace.models.transformers_backend.stored_codes import ModuleWeights

        weights = ModuleWeights(module)
        dtype = module.dtype
    if not spec.causal:
        default_length = min(trained_length(folder, spec), spec.default_length or spec.max_positions)
        spec = replace(spec, default_length=default_length)

    tokenizer, tokenizer_eos = open_tokenizer(folder, config)
    return Model(
        spec,
        weights,
        dtype,
        tokenizer,
        generation=read_generation(folder, raw_config, spec, tokenizer_eos),
        pooling=read_pooling(folder, raw_config, spec),
        raw_config=raw_config,
        folder=folder,
        module=module,
        reopen=reopen if module is None else None,
        stored_format=stored_format,
        sampled_formats=formats,
    )


def _choose_layers(
    raw_config: dict[str, Any], weights: Checkpoint, folder: Path | None, config: LoadConfig
) -> tuple[DecoderSpec, Any]:
    """Returns the model's description, and transformers' module if Headrace's own layers cannot run it."""
    family = raw_config["model_type"]
    has_own_code = bool(own_classes(raw_config))
    is_encoder = names_encoder(raw_config)
    has_other_layers = is_encoder or family in FAMILIES or family not in NATIVE or is_causal_lm(raw_config)
    task = read_task(folder, raw_config)
    # transformers prefers a checkpoint's code to its own class for the same type, but only if that code is trusted.
    runs_own_code = has_own_code and config.trust_remote_code
    advice = f"without trust_remote_code, the built-in layers for {family} run instead"
    if runs_own_code:
        reason = "auto_map names the checkpoint's own code"
        if not has_other_layers:
            raise StartupError(f"{reason}, which can run only for a causal language model or an encoder; {advice}")
    else:
        if has_own_code:
            logger.info("the code that auto_map names is not run, since trust_remote_code is off")
        try:
            return describe_decoder(raw_config, folder / "config.json" if folder else "the config", task), None
        except NotNativeError as error:
            if not has_other_layers:
                raise
            reason = str(error)

    # This imports transformers' modeling code, which is slow.
    from headrace.models.transformers_backend.loading import load_encoder, load_module

    try:
        if is_encoder:
            spec, module = load_encoder(raw_config, weights, folder, config, task)
        else:
            spec, module = load_module(raw_config, weights, folder, config)
    except NotNativeError as error:
        if family not in NATIVE:
            raise unsupported(raw_config, str(error)) from None
        refusal = f"{reason}, and this {family} model cannot run through transformers, since {error}"
        raise StartupError(f"{refusal}; {advice}" if runs_own_code else refusal) from None
    if spec.own_cache or is_encoder:
        logger.warning("%s, so transformers' layers run one sequence at a time, which is the slowest path", reason)
    else:
        logger.warning("%s, so transformers' layers run on the paged cache, which is the slower path", reason)
    return spec, module

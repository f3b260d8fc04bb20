"""Reads a checkpoint's configs and tokenizer through transformers, and opens its weights."""

import copy
import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jinja2
import torch
from transformers import AutoConfig, AutoTokenizer

from headrace.config import STORED_FORMATS, ExecutorConfig
from headrace.core.model_info import PoolingInfo, Script, TokenizerInfo
from headrace.errors import RequestError, StartupError, first_line
from headrace.models import positions
from headrace.models.families import FAMILIES
from headrace.models.files import find_checkpoint, find_small_files, has_tokenizer, read_json, stamp_of, weight_files
from headrace.models.loader import stored_name
from headrace.models.pooling import read_pooling, trained_length
from headrace.models.quantised import Dequantised
from headrace.models.spec import DecoderSpec, NotNativeError
from headrace.models.support import NATIVE, check_supported, only_encodes
from headrace.models.weights import Checkpoint, MemoryWeights, SafetensorsWeights, Weights, unpickled
from headrace.request import SamplingConfig
from headrace.sampling.defaults import CHECKPOINT_OPTIONS
from headrace.text.chat import ChatTemplate

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    spec: DecoderSpec
    weights: Weights
    dtype: torch.dtype
    tokenizer: TokenizerInfo | None = None
    eos_token_ids: list[int] = field(default_factory=list)
    samples_by_default: bool = False
    sampling_defaults: dict[str, float] = field(default_factory=dict)
    pooling: PoolingInfo | None = None
    script: Script | None = None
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

    has_own = folder is not None and (folder / "generation_config.json").exists()
    generation = read_json(folder / "generation_config.json") if folder and has_own else described
    try:
        defaults = SamplingConfig.normalise({name: generation.get(name) for name in CHECKPOINT_OPTIONS})
    except RequestError as error:
        raise StartupError(f"in the checkpoint's generation config, {error}") from None

    tokenizer, tokenizer_eos = _open_tokenizer(folder, config)
    # Chat models often name the end of a turn in only one of these three places.
    named = _ids(described.get("eos_token_id")) + _ids(generation.get("eos_token_id")) + _ids(tokenizer_eos)
    eos_token_ids = sorted({token_id for token_id in named if 0 <= token_id < spec.vocab_size})
    return Model(
        *(spec, weights, dtype, tokenizer, eos_token_ids, generation.get("do_sample") is True, defaults),
        pooling=read_pooling(folder, described, spec),
        script=_script(described | generation, spec) if spec.encoder else None,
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


def _script(generation: Mapping[str, Any], spec: DecoderSpec) -> Script:
    """How an encoder-decoder's answer begins. A multilingual Whisper chooses the language, and then transcribes."""

    def ids(value: Any) -> tuple[int, ...]:
        return tuple(one for one in _ids(value) if 0 <= one < spec.vocab_size)

    start = ids(generation.get("decoder_start_token_id")) or ids(generation.get("pad_token_id"))
    if not start:
        raise StartupError("the checkpoint names no decoder_start_token_id")
    start += ids(generation.get("forced_bos_token_id"))
    no_timestamps, opening = ids(generation.get("no_timestamps_token_id")), tuple[tuple[int, ...], ...]()
    if no_timestamps and generation.get("is_multilingual") and generation.get("lang_to_id"):
        task = ids((generation.get("task_to_id") or {}).get("transcribe"))
        opening = tuple(filter(None, (ids([*generation["lang_to_id"].values()]), task, no_timestamps)))
    suppressed = (ids(generation.get(name)) for name in ("suppress_tokens", "begin_suppress_tokens"))
    return Script(start if opening else start + no_timestamps, opening, *suppressed)


def _ids(value: Any) -> list[int]:
    return [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, int)]


def _open_tokenizer(checkpoint: Path | None, config: ExecutorConfig) -> tuple[TokenizerInfo | None, int | None]:
    folder = find_small_files(config.tokenizer) if config.tokenizer else checkpoint
    if folder is None or not has_tokenizer(folder):
        if config.tokenizer or config.chat_template:
            raise StartupError(f"{config.tokenizer or checkpoint or 'the model'} has no tokenizer.json")
        logger.warning("the checkpoint has no tokenizer, so requests must send token ids")
        return None, None
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # as above
        raise StartupError(f"cannot load the tokenizer in {folder}: {first_line(error)}") from None
    # Some were saved with these on, which would silently cut or pad prompts.
    backend.no_truncation()
    backend.no_padding()

    template = _chat_template(config.chat_template) if config.chat_template else tokenizer.chat_template
    if not template and (folder / "chat_template.json").exists():  # where processors keep it
        template = read_json(folder / "chat_template.json").get("chat_template")
    template = template.get("default") if isinstance(template, dict) else template
    special_tokens = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    try:
        ChatTemplate(template or "", special_tokens)
    except jinja2.TemplateError as error:
        raise StartupError(f"the chat template is not valid Jinja: {first_line(error)}") from None
    return TokenizerInfo(backend.to_str(), template, special_tokens), tokenizer.eos_token_id


def _chat_template(template_or_path: str) -> str:
    if "{{" in template_or_path or "{%" in template_or_path:
        return template_or_path
    try:
        return Path(template_or_path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"chat_template is neither Jinja nor a readable UTF-8 file: {first_line(error)}") from None

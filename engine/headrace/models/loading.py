"""Reads a checkpoint's configs and tokenizer through transformers, and opens its weights."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import torch
from transformers import AutoConfig, AutoTokenizer

from headrace.config import ExecutorConfig
from headrace.core.protocol import TokenizerInfo
from headrace.errors import RequestError, StartupError, first_line
from headrace.models.families import FAMILIES, DecoderSpec
from headrace.models.files import find_checkpoint, find_small_files, has_tokenizer, read_json, weight_files
from headrace.models.weights import SafetensorsWeights, Weights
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


def open_model(model: str, config: ExecutorConfig) -> Model:
    folder = find_checkpoint(model, config.revision)
    described = read_json(folder / "config.json")
    spec = describe_decoder(described, folder / "config.json")
    weights = SafetensorsWeights(weight_files(folder))
    embedding = f"{spec.names.embedding}.weight"
    dtype = weights.dtype(embedding if embedding in weights else spec.names.prefix + embedding)

    generation_path = folder / "generation_config.json"
    generation = read_json(generation_path) if generation_path.exists() else described
    try:
        defaults = SamplingConfig.normalise({name: generation.get(name) for name in CHECKPOINT_OPTIONS})
    except RequestError as error:
        raise StartupError(f"in the checkpoint's generation config, {error}") from None

    tokenizer, tokenizer_eos = _open_tokenizer(folder, config)
    # Chat models often name the end of a turn in only one of these three places.
    named = _ids(described.get("eos_token_id")) + _ids(generation.get("eos_token_id")) + _ids(tokenizer_eos)
    eos_token_ids = sorted({token_id for token_id in named if 0 <= token_id < spec.vocab_size})
    return Model(spec, weights, dtype, tokenizer, eos_token_ids, generation.get("do_sample") is True, defaults)


def describe_decoder(described: dict[str, Any], source: object = "the config") -> DecoderSpec:
    try:
        spec = FAMILIES[described["model_type"]](AutoConfig.for_model(**described))
    except StartupError:
        raise
    except Exception as error:  # transformers checks a config with errors of many types
        raise StartupError(f"cannot use {source}: {' '.join(str(error).split())}") from None
    if spec.query_heads % spec.kv_heads or spec.head_dim % 2:
        raise StartupError(f"cannot use {source}: KV heads must divide the query heads, and head_dim must be even")
    return spec


def _ids(value: Any) -> list[int]:
    return [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, int)]


def _open_tokenizer(checkpoint: Path, config: ExecutorConfig) -> tuple[TokenizerInfo | None, int | None]:
    folder = find_small_files(config.tokenizer) if config.tokenizer else checkpoint
    if not has_tokenizer(folder):
        if config.tokenizer or config.chat_template:
            raise StartupError(f"{config.tokenizer or checkpoint} has no tokenizer.json")
        logger.warning("the checkpoint has no tokenizer, so requests must send token ids")
        return None, None
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # as above
        raise StartupError(f"cannot load the tokenizer in {folder}: {first_line(error)}") from None
    # Some were saved with these on, which would silently cut or pad prompts.
    backend.no_truncation()
    backend.no_padding()

    template = _chat_template(config.chat_template) if config.chat_template else tokenizer.chat_template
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

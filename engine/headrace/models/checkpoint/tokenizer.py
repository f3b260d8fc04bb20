"""Reads a checkpoint's tokenizer, chat templates and response template through transformers."""

import logging
from pathlib import Path
from typing import Any

import jinja2
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoTokenizer
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_template_utils import render_jinja_template

from headrace.api.layer_configs import LoadConfig
from headrace.base.errors import StartupError, first_line
from headrace.models.checkpoint.files import find_small_files, has_tokenizer, read_json, read_text
from headrace.protocol.tokenizer_info import TokenizerInfo

logger = logging.getLogger(__name__)

_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
_CONVERTED_VOCABULARIES = ("spiece.model", "sentencepiece*.model", "tiktoken.model", "*.tiktoken", "tekken.json")
_BYTE_TOKENIZER = "ByT5Tokenizer"
# transformers gives this length to a tokenizer that has no limit.
_UNLIMITED = 10**18


def open_tokenizer(checkpoint: Path | None, config: LoadConfig) -> tuple[TokenizerInfo | None, int | None]:
    """Returns the tokenizer and its EOS id. Without a usable tokenizer, requests must send token ids."""
    folder = find_small_files(config.tokenizer) if config.tokenizer else checkpoint
    if folder is None or not _holds_tokenizer(folder):
        if config.tokenizer or config.chat_template:
            raise StartupError(f"{config.tokenizer or checkpoint or 'the model'} has no tokenizer.json")
        logger.warning("the checkpoint has no tokenizer, so requests must send token ids")
        return None, None
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
    except Exception as error:  # transformers reports a bad file with errors of many types.
        raise StartupError(f"cannot load the tokenizer in {folder}: {first_line(error)}") from None
    backend = _backend_of(tokenizer)
    if backend is None:
        cause = f"{type(tokenizer).__name__} in {folder} is Python code, with no form in the tokenizers library"
        if config.tokenizer or config.chat_template:
            raise StartupError(f"cannot use the tokenizer: {cause}")
        logger.warning("requests must send token ids, since %s", cause)
        return None, tokenizer.eos_token_id
    # Some were saved with these on, which would silently cut or pad prompts.
    backend.no_truncation()
    backend.no_padding()

    templates, processor_templates = _chat_templates(tokenizer, folder, config.chat_template)
    info = TokenizerInfo(
        backend.to_str(),
        templates,
        {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        processor_templates,
        response_template=_response_template(tokenizer),
        split_special_tokens=bool(tokenizer.split_special_tokens),
        chat_control_tokens=getattr(tokenizer, "chat_control_tokens", None),
        truncation_side=tokenizer.truncation_side,
        gives_token_types="token_type_ids" in tokenizer.model_input_names,
        model_max_length=int(tokenizer.model_max_length) if tokenizer.model_max_length < _UNLIMITED else None,
    )
    return info, tokenizer.eos_token_id


def _holds_tokenizer(folder: Path) -> bool:
    """transformers cannot be asked, since it makes up an empty tokenizer for a folder that has no vocabulary."""
    if has_tokenizer(folder) or any(any(folder.glob(pattern)) for pattern in _CONVERTED_VOCABULARIES):
        return True
    config = folder / "tokenizer_config.json"
    return config.exists() and read_json(config).get("tokenizer_class") == _BYTE_TOKENIZER


def _backend_of(tokenizer: Any) -> Tokenizer | None:
    backend: Tokenizer | None = getattr(tokenizer, "backend_tokenizer", None)
    return _byte_tokenizer(tokenizer) if type(tokenizer).__name__ == _BYTE_TOKENIZER else backend


def _byte_tokenizer(tokenizer: Any) -> Tokenizer:
    """ByT5's tokenizer has an id for each byte, between its special tokens."""
    added = tokenizer.added_tokens_decoder
    vocabulary = {f"<0x{byte:02X}>": byte + tokenizer.offset for byte in range(256)}
    vocabulary |= {token.content: token_id for token_id, token in added.items()}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.add_tokens(list(added.values()))
    backend.add_special_tokens([token for token in added.values() if token.content in tokenizer.all_special_tokens])
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    eos = tokenizer.eos_token
    backend.post_processor = processors.TemplateProcessing(
        f"$A {eos}", f"$A {eos} $B {eos}", [(eos, tokenizer.eos_token_id)]
    )
    return backend


def _chat_templates(tokenizer: Any, folder: Path, override: str | None) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the tokenizer's templates and the processor's, by name. `override` is the option `chat_template`."""
    templates = _by_name(tokenizer.chat_template)
    if override:
        templates = _by_name(templates.get(override) or _read_template(override))
    processor_templates = {} if override else _processor_templates(folder)
    for source in {*templates.values(), *processor_templates.values()}:
        _check_jinja(source, is_required=bool(override))
    return templates, processor_templates


def _by_name(templates: Any) -> dict[str, str]:
    """Takes one template, or a list or a dict of them, as transformers has read them.

    transformers reads template files as plain UTF-8, which would leave a byte-order mark in every prompt.
    """
    if isinstance(templates, list):
        templates = {entry["name"]: entry["template"] for entry in templates}
    named = templates if isinstance(templates, dict) else {"default": templates}
    return {name: source.removeprefix("\N{BYTE ORDER MARK}") for name, source in named.items() if source}


def _processor_templates(folder: Path) -> dict[str, str]:
    if not any((folder / name).exists() for name in _PROCESSOR_FILES):
        return {}
    from transformers import ProcessorMixin

    try:
        return _by_name(ProcessorMixin.get_processor_dict(folder)[0].get("chat_template"))
    except Exception as error:  # transformers reports a bad file with errors of many types.
        raise StartupError(f"cannot read the processor's chat template in {folder}: {first_line(error)}") from None


def _read_template(template_or_path: str) -> str:
    if "{{" in template_or_path or "{%" in template_or_path:
        return template_or_path
    try:
        return read_text(Path(template_or_path).expanduser())
    except StartupError as error:
        raise StartupError(f"chat_template is neither Jinja nor a readable UTF-8 file: {error}") from None


def _check_jinja(source: str, is_required: bool) -> None:
    """As in transformers, a checkpoint whose own template is broken still takes text."""
    try:
        render_jinja_template([], chat_template=source)
    except jinja2.TemplateError as error:
        cause = f"the chat template is not valid Jinja: {first_line(error)}"
        if is_required:
            raise StartupError(cause) from None
        logger.warning("chats that need it will be refused, since %s", cause)


def _response_template(tokenizer: Any) -> dict[str, Any] | None:
    template: dict[str, Any] | None = getattr(tokenizer, "response_template", None)
    try:
        if template is not None:
            ResponseParser(template, "")
    except (ValueError, TypeError) as error:
        logger.warning("the response_template is not used, since transformers rejects it: %s", first_line(error))
        return None
    return template

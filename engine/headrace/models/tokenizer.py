"""Reads a checkpoint's tokenizer and chat template through transformers."""

import logging
from pathlib import Path
from typing import Any

import jinja2
from transformers import AutoTokenizer

from headrace.config import ExecutorConfig
from headrace.errors import StartupError, first_line
from headrace.models.files import find_small_files, has_tokenizer, read_json
from headrace.text.chat import ChatTemplate
from headrace.text.tokenizer_info import TokenizerInfo

logger = logging.getLogger(__name__)


def open_tokenizer(checkpoint: Path | None, config: ExecutorConfig) -> tuple[TokenizerInfo | None, int | None]:
    folder = find_small_files(config.tokenizer) if config.tokenizer else checkpoint
    if folder is None or not has_tokenizer(folder):
        if config.tokenizer or config.chat_template:
            raise StartupError(f"{config.tokenizer or checkpoint or 'the model'} has no tokenizer.json")
        logger.warning("the checkpoint has no tokenizer, so requests must send token ids")
        return None, None
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # transformers reports a bad file with errors of many types.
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
    info = TokenizerInfo(
        backend.to_str(),
        template,
        special_tokens,
        truncation_side=tokenizer.truncation_side,
        gives_token_types="token_type_ids" in tokenizer.model_input_names,
    )
    return info, tokenizer.eos_token_id


def _chat_template(template_or_path: str) -> str:
    if "{{" in template_or_path or "{%" in template_or_path:
        return template_or_path
    try:
        return Path(template_or_path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"chat_template is neither Jinja nor a readable UTF-8 file: {first_line(error)}") from None

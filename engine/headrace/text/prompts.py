"""Turns any form of prompt into checked token ids."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from headrace.core.protocol import ModelInfo
from headrace.errors import RequestError
from headrace.options import is_integer, show
from headrace.request import Prompt, SamplingConfig
from headrace.text.chat import ChatTemplate

NO_CHAT_TEMPLATE = "messages needs a chat template, and this model has none; set the chat_template option"

# Far above any real text, and spares tokenising megabytes that cannot fit.
_MOST_CHARACTERS_PER_TOKEN = 128


class PromptEncoder:
    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self.tokenizer = Tokenizer.from_str(model.tokenizer.serialised) if model.tokenizer else None
        self._template = None
        if model.tokenizer and model.tokenizer.chat_template:
            self._template = ChatTemplate(model.tokenizer.chat_template, model.tokenizer.special_tokens)

    def encode(self, prompt: Prompt, config: SamplingConfig, name: str, continues: bool = False) -> list[int]:
        """`name` is what the client calls the prompt. If it `continues` other tokens, it gets none that open a text."""
        given: Any = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        if not isinstance(given, str | list | tuple):
            raise RequestError(f"{name} must be text, token ids or chat messages, not {show(given)}")
        if not given:
            raise RequestError(f"{name} is empty; it needs at least 1 token")
        is_chat = isinstance(given[0], Mapping)
        for option in ("chat_template_kwargs", "tools"):
            if getattr(config, option) and not is_chat:
                raise RequestError(f"{option} applies to messages, and this request has {name}")

        if isinstance(given, str):
            token_ids = self._tokenise(given, config.add_special_tokens is not False and not continues, name)
        elif is_chat:
            text = self._later_chat(given, config) if continues else self._chat(given, config)
            token_ids = self._tokenise(text, config.add_special_tokens is True and not continues, name)
        elif config.add_special_tokens:
            raise RequestError(f"add_special_tokens applies to text, and {name} holds token ids")
        else:
            token_ids = given
        self._check_length(len(token_ids), name)
        return self.check_ids(token_ids, name)

    def check_ids(self, token_ids: Sequence[Any], name: str) -> list[int]:
        size = self._model.vocab_size
        for index, token_id in enumerate(token_ids):
            if not ((type(token_id) is int or is_integer(token_id)) and 0 <= token_id < size):
                raise RequestError(f"{name} has {show(token_id)} at index {index}; token ids are from 0 to {size - 1}")
        return list(map(int, token_ids))

    def _chat(self, messages: Sequence[Any], config: SamplingConfig) -> str:
        if self._template is None:
            raise RequestError(NO_CHAT_TEMPLATE)
        return self._template.render(
            messages, {"tools": list(config.tools) or None, **(config.chat_template_kwargs or {})}
        )

    def _later_chat(self, messages: Sequence[Any], config: SamplingConfig) -> str:
        """From the end of the assistant's last words."""
        marker = secrets.token_hex()
        earlier = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": marker}]
        _, found, text = self._chat([*earlier, *messages], config).partition(marker)
        if not found:
            raise RequestError("messages cannot continue a session, since the chat template leaves out earlier answers")
        return text

    def _tokenise(self, text: str, add_special_tokens: bool, name: str) -> Sequence[int]:
        if self.tokenizer is None:
            raise RequestError(f"{name} needs a tokenizer, and this model has none; send token ids")
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * self._model.max_prompt_len:
            raise RequestError(f"{name} has {len(text)} characters; the limit is {self._model.max_prompt_len} tokens")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"{name} is not valid UTF-8: it has {show(text[error.start])} at {error.start}"
            ) from None
        # The batch call releases the GIL, so answers keep streaming meanwhile.
        token_ids: list[int] = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return token_ids

    def _check_length(self, length: int, name: str) -> None:
        model = self._model
        if not length:
            raise RequestError(f"{name} gives no tokens; it needs at least 1")
        if length > model.max_prompt_len:
            reason = f"max_model_len is {model.max_model_len}, and the answer needs 1"
            if model.max_prompt_len < model.max_model_len - 1:
                reason = "max_num_tokens, since chunked_prefill is off"
            raise RequestError(f"{name} has {length} tokens; the limit is {model.max_prompt_len} ({reason})")

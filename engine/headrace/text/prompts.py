"""Turns any form of prompt into checked token ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from headrace.core.model_info import ModelInfo
from headrace.errors import RequestError
from headrace.kinds import is_integer, show
from headrace.request import Prompt, SamplingConfig
from headrace.text.chat_prompts import NO_CHAT_TEMPLATE, ChatPrompts
from headrace.text.messages import is_chat

_CHAT_OPTIONS = ("chat_template_kwargs", "tools")

# This is far above any real text, and spares tokenising megabytes that cannot fit.
MOST_CHARACTERS_PER_TOKEN = 128


def require_utf8(text: str, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{name} is not valid UTF-8: it has {show(text[error.start])} at {error.start}") from None


class PromptEncoder:
    def __init__(self, model: ModelInfo) -> None:
        self.model = model
        self.tokenizer = model.tokenizer.load() if model.tokenizer else None
        self.chats = None
        if model.tokenizer and self.tokenizer:
            self.chats = ChatPrompts(model.tokenizer, self.tokenizer, model.vision is not None)

    def encode(self, prompt: Prompt, config: SamplingConfig, name: str, continues: bool = False) -> list[int]:
        """`name` is what the client calls the prompt. If it `continues` other tokens, it gets none that open a text."""
        given: Any = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        if not isinstance(given, str | list | tuple):
            raise RequestError(f"{name} must be text, token ids or chat messages, not {show(given)}")
        if not given:
            raise RequestError(f"{name} is empty; it needs at least 1 token")
        for option in _CHAT_OPTIONS:
            if getattr(config, option) and not is_chat(given):
                raise RequestError(f"{option} applies to messages, and this request has {name}")

        if isinstance(given, str):
            token_ids = self._tokenise(given, config.add_special_tokens is not False and not continues, name)
        elif is_chat(given):
            token_ids = self._encode_chat(given, config, name, continues)
        elif config.add_special_tokens:
            raise RequestError(f"add_special_tokens applies to text, and {name} holds token ids")
        else:
            token_ids = given
        self._check_length(len(token_ids), name)
        table = config.prompt_embedding_table
        return self.check_ids(token_ids, name, 0 if table is None else len(table))

    def check_ids(self, token_ids: Sequence[Any], name: str, table_rows: int = 0) -> list[int]:
        size = self.model.vocab_size + table_rows
        for index, token_id in enumerate(token_ids):
            if not ((type(token_id) is int or is_integer(token_id)) and 0 <= token_id < size):
                raise RequestError(f"{name} has {show(token_id)} at index {index}; token ids are from 0 to {size - 1}")
        return list(map(int, token_ids))

    def _encode_chat(
        self, messages: Sequence[Any], config: SamplingConfig, name: str, continues: bool
    ) -> Sequence[int]:
        chats = self.chats
        if chats is None:
            raise RequestError(NO_CHAT_TEMPLATE)
        text = chats.render(messages, config, continues)
        asked = config.add_special_tokens
        adds_special_tokens = not continues and (chats.adds_special_tokens(text) if asked is None else asked)
        if not chats.sanitizes(config):
            return chats.truncate(self._tokenise(text, adds_special_tokens, name), config)
        self._tokenizer_for(text, name)
        return chats.truncate(chats.encode_sanitized(text, adds_special_tokens), config)

    def _tokenizer_for(self, text: str, name: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{name} needs a tokenizer, and this model has none; send token ids")
        if len(text) > MOST_CHARACTERS_PER_TOKEN * self.model.max_prompt_len:
            raise RequestError(f"{name} has {len(text)} characters; the limit is {self.model.max_prompt_len} tokens")
        require_utf8(text, name)
        return self.tokenizer

    def _tokenise(self, text: str, add_special_tokens: bool, name: str) -> Sequence[int]:
        tokenizer = self._tokenizer_for(text, name)
        # The batch call releases the GIL, so answers keep streaming meanwhile.
        token_ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return token_ids

    def _check_length(self, length: int, name: str) -> None:
        model = self.model
        if not length:
            raise RequestError(f"{name} gives no tokens; it needs at least 1")
        if length > model.max_prompt_len:
            reason = f"max_model_len is {model.max_model_len}, and the answer needs 1"
            if model.max_prompt_len >= model.max_model_len:
                reason = "max_model_len" + "; truncate cuts a text" * (not model.generates)
            elif model.max_prompt_len < model.max_model_len - 1:
                reason = "max_num_tokens, since chunked_prefill is off"
            raise RequestError(f"{name} has {length} tokens; the limit is {model.max_prompt_len} ({reason})")

"""Turns a prompt of text, token ids or chat messages into validated token ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.api.request import Prompt, SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.messages import show
from headrace.base.option_types import is_integer
from headrace.protocol.model_info import ModelInfo
from headrace.text.chat.messages import is_chat
from headrace.text.chat.prompts import NO_CHAT_TEMPLATE, ChatPrompts
from headrace.text.tokenization import TokenLimit, encode

MIN_COUNTED_TOKENS = 2**17
"""A prompt that is only counted may have this many tokens, or twice as many as the model takes."""

_CHAT_OPTIONS = ("chat_template_kwargs", "tools")


class PromptEncoder:
    def __init__(self, model: ModelInfo) -> None:
        self.model = model
        self.tokenizer = model.tokenizer.load() if model.tokenizer else None
        self.chats = None
        if model.tokenizer and self.tokenizer:
            self.chats = ChatPrompts(model.tokenizer, self.tokenizer, model.media.placeholders)
        self._limit = TokenLimit(model.max_prompt_len, _limit_reason(model))

    def encode(self, prompt: Prompt, config: SamplingConfig, name: str, continues: bool = False) -> list[int]:
        """Returns the prompt's token ids. Errors call it `name`, as the client does.

        A prompt that `continues` other tokens gets no special tokens that open a text, such as BOS.
        """
        if isinstance(prompt, np.ndarray) and prompt.size > self._limit.max_tokens:
            raise self._limit.refusal(name, prompt.size)
        given: Any = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        if not isinstance(given, str | list | tuple):
            raise RequestError(f"{name} must be text, token ids or chat messages, not {show(given)}")
        if given and isinstance(given, list | tuple) and isinstance(given[0], str):
            raise RequestError(f"{name} is a list of texts; for many prompts, use generate_many")
        if not given:
            raise RequestError(f"{name} is empty; it needs at least 1 token")
        for option in _CHAT_OPTIONS:
            if getattr(config, option) and not is_chat(given):
                raise RequestError(f"{option} applies to messages, and this request has {name}")

        if isinstance(given, str):
            token_ids = self._tokenize(given, config.add_special_tokens is not False and not continues, name)
        elif is_chat(given):
            if self.chats is None:
                raise RequestError(NO_CHAT_TEMPLATE)
            token_ids = self.chats.encode(given, config, self._limit, name, continues)
        elif config.add_special_tokens:
            raise RequestError(f"add_special_tokens applies to text, and {name} holds token ids")
        else:
            token_ids = given
        self._check_length(len(token_ids), name)
        embeddings = config.prompt_embedding_table
        return self.check_ids(token_ids, name, 0 if embeddings is None else len(embeddings))

    def count(self, prompt: Prompt, config: SamplingConfig, name: str) -> list[int]:
        """Returns the ids of a text or a chat, which may be empty or too long for the model."""
        limit = TokenLimit(max(MIN_COUNTED_TOKENS, 2 * self.model.max_prompt_len), "for tokenizing")
        if self.tokenizer is None or self.chats is None:
            raise RequestError(f"{name} needs a tokenizer, and this model has none")
        if not isinstance(prompt, str):
            if not prompt:
                raise RequestError(f"{name} is empty; it needs at least 1 message")
            return self.chats.encode(prompt, config, limit, name, continues=False)
        for option in _CHAT_OPTIONS:
            if getattr(config, option):
                raise RequestError(f"{option} applies to messages, and this request has {name}")
        token_ids = encode(
            self.tokenizer, limit.bounded(self.tokenizer, prompt, name), config.add_special_tokens is not False
        )
        if len(token_ids) > limit.max_tokens:
            raise limit.refusal(name, len(token_ids))
        return token_ids

    def check_ids(self, token_ids: Sequence[Any], name: str, num_embeddings: int = 0) -> list[int]:
        size = self.model.vocab_size + num_embeddings
        if set(map(type, token_ids)) == {int} and min(token_ids) >= 0 and max(token_ids) < size:
            return list(token_ids)
        for index, token_id in enumerate(token_ids):
            if not ((type(token_id) is int or is_integer(token_id)) and 0 <= token_id < size):
                raise RequestError(f"{name} has {show(token_id)} at index {index}; token ids are from 0 to {size - 1}")
        return list(map(int, token_ids))

    def _tokenize(self, text: str, add_special_tokens: bool, name: str) -> Sequence[int]:
        if self.tokenizer is None:
            raise RequestError(f"{name} needs a tokenizer, and this model has none; send token ids")
        return encode(self.tokenizer, self._limit.bounded(self.tokenizer, text, name), add_special_tokens)

    def _check_length(self, length: int, name: str) -> None:
        if not length:
            raise RequestError(f"{name} gives no tokens; it needs at least 1")
        if length > self._limit.max_tokens:
            raise self._limit.refusal(name, length)


def _limit_reason(model: ModelInfo) -> str:
    if model.max_prompt_len >= model.max_model_len:
        return "max_model_len" if model.is_generative else "max_model_len; truncate cuts a text"
    if model.max_prompt_len < model.max_model_len - 1:
        return "max_num_tokens, since chunked_prefill is off"
    return f"max_model_len is {model.max_model_len}, and the answer needs 1"

"""Turns any form of prompt into checked token ids."""

import functools
import secrets
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from headrace.core.model_info import ModelInfo
from headrace.errors import RequestError
from headrace.kinds import is_integer, show
from headrace.request import Prompt, SamplingConfig
from headrace.text.chat import ChatTemplate

NO_CHAT_TEMPLATE = "messages needs a chat template, and this model has none; set the chat_template option"

# Far above any real text, and spares tokenising megabytes that cannot fit.
_MOST_CHARACTERS_PER_TOKEN = 128


class PromptEncoder:
    def __init__(self, model: ModelInfo) -> None:
        self.model = model
        self.tokenizer = Tokenizer.from_str(model.tokenizer.serialised) if model.tokenizer else None
        self._template = None
        if model.tokenizer and model.tokenizer.chat_template:
            self._template = ChatTemplate(
                model.tokenizer.chat_template, model.tokenizer.special_tokens, model.vision is not None
            )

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
        table = config.prompt_embedding_table
        return self.check_ids(token_ids, name, 0 if table is None else len(table))

    def encode_typed(self, prompt: Prompt, config: SamplingConfig, name: str) -> list[int]:
        """For an encoder: one text, a pair, or ids with their types."""
        assert self.model.pooling is not None
        if isinstance(prompt, str) and not config.token_type_ids:
            token_ids, types = self._tokenise_pair(prompt, config, name)
        elif config.text_pair or config.truncate or isinstance(prompt, str):
            option = "token_type_ids" if isinstance(prompt, str) else "text_pair" if config.text_pair else "truncate"
            raise RequestError(f"{option} does not apply to what {name} holds")
        else:
            token_ids, types = self.encode(prompt, config, name), list(config.token_type_ids)
        if types and (len(types) != len(token_ids) or max(types) >= self.model.pooling.token_types):
            raise RequestError(
                f"token_type_ids must have {len(token_ids)} values, each below {self.model.pooling.token_types}"
            )
        return [one + kind * self.model.vocab_size for one, kind in zip_longest(token_ids, types, fillvalue=0)]

    def _tokenise_pair(self, text: str, config: SamplingConfig, name: str) -> tuple[list[int], list[int]]:
        pooling, most = self.model.pooling, _MOST_CHARACTERS_PER_TOKEN * self.model.max_prompt_len
        assert pooling is not None
        texts = [one[: most if config.truncate else None] for one in (text, config.text_pair) if one is not None]
        for one, own_name in zip(texts, (name, "text_pair"), strict=False):
            tokenizer = self._tokenizer_for(one, own_name)
        texts = [one.lower() for one in texts] if pooling.lowercases else texts
        tokenizer, pair = self._truncating if config.truncate else tokenizer, texts[1] if config.text_pair else None
        encoding = tokenizer.encode(texts[0], pair, add_special_tokens=config.add_special_tokens is not False)
        self._check_length(len(encoding.ids), name)
        return self.check_ids(encoding.ids, name), encoding.type_ids if pooling.token_types > 1 else []

    @functools.cached_property
    def _truncating(self) -> Tokenizer:
        assert self.model.tokenizer is not None
        tokenizer: Tokenizer = Tokenizer.from_str(self.model.tokenizer.serialised)
        tokenizer.enable_truncation(self.model.max_prompt_len)
        return tokenizer

    def check_ids(self, token_ids: Sequence[Any], name: str, table_rows: int = 0) -> list[int]:
        size = self.model.vocab_size + table_rows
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

    def _tokenizer_for(self, text: str, name: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{name} needs a tokenizer, and this model has none; send token ids")
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * self.model.max_prompt_len:
            raise RequestError(f"{name} has {len(text)} characters; the limit is {self.model.max_prompt_len} tokens")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"{name} is not valid UTF-8: it has {show(text[error.start])} at {error.start}"
            ) from None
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

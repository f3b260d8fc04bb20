"""Turns what is to be embedded or scored into token ids, as sentence-transformers does."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from tokenizers import Encoding, Tokenizer, normalizers

from headrace.api.request import Prompt, SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.messages import unknown_name
from headrace.frontend.labels import TokenOffsets
from headrace.frontend.prompts import PromptEncoder
from headrace.protocol.model_info import ChatWrapping, ModelInfo
from headrace.text.chat.control_tokens import ControlTokens
from headrace.text.chat.encoding import Chat, client_variables, encode_chat
from headrace.text.chat.escaping import Escaper, Spellings, reply_markers
from headrace.text.chat.limits import check_chat_size
from headrace.text.chat.prompts import placeholders_in_text
from headrace.text.chat.template import ChatTemplate
from headrace.text.tokenization import TokenLimit, without_added_tokens

# sentence-transformers gives typed parts to a template that has any of these in its source.
_SIGNS_OF_PARTS = (".type", "'type'", '"type"', "content[0]", "message.content[")
# What the chats with these two texts have in common at their ends is the template's own.
_FILLERS = ("0", "1 2 3 4")

Messages = Sequence[Mapping[str, Any]]


class _TextEncoder:
    """Tokenizes texts and chats with the prompts, casing and truncation of a sentence-transformers checkpoint."""

    def __init__(self, model: ModelInfo, tokenizer: Tokenizer) -> None:
        """`tokenizer` is shared with the rest of the frontend, so this class changes only copies of it."""
        assert model.pooling is not None
        assert model.tokenizer is not None
        self._info = model.tokenizer
        self._text = model.pooling.text
        self._placeholder_ids = model.media.placeholders
        self._limit = min(model.max_prompt_len, self._text.max_length or model.max_prompt_len)
        limit_name = "max_model_len" if self._limit == model.max_prompt_len else "the checkpoint's max_seq_length"
        self._strict_limit = TokenLimit(self._limit, f"{limit_name}; truncate cuts a text")
        self._truncating_limit = TokenLimit(self._limit, truncation_side=self._info.truncation_side)
        self._shared_tokenizer = tokenizer
        self._tokenizer = self._new_tokenizer() if self._text.lowercases else tokenizer

    def encode(self, given: str | Messages, config: SamplingConfig, name: str) -> tuple[list[int], list[int]]:
        """Returns the token ids and their token types."""
        prompt = self._named_prompt(config)
        if self._text.chat is not None:
            token_ids = self._encode_chat(self._text.chat, given, prompt, config, name)
            types = []
        else:
            assert isinstance(given, str)
            if config.chat_template_kwargs:
                raise RequestError(f"chat_template_kwargs applies to messages, and this request has {name}")
            add_special_tokens = config.add_special_tokens
            if add_special_tokens is None:
                add_special_tokens = self._text.add_special_tokens
            encoding = self._tokenize(prompt + given, config.text_pair, add_special_tokens, config.truncate, name)
            token_ids = encoding.ids
            types = encoding.type_ids if self._info.gives_token_types else []
        if not token_ids:
            raise RequestError(f"{name} gives no tokens; it needs at least 1")
        if len(token_ids) > self._limit:
            raise self._strict_limit.refusal(name, len(token_ids))
        return token_ids, types

    def offsets(self, text: str, config: SamplingConfig, name: str) -> TokenOffsets:
        """Returns where in the text the tokens lie that `encode` has given for it."""
        limit = self._truncating_limit if config.truncate else self._strict_limit
        kept = limit.bounded(self._tokenizer, text, name)
        shift = len(text) - len(kept) if self._info.truncation_side == "left" else 0
        tokenizer = self._truncating_tokenizer if config.truncate else self._tokenizer
        (encoding,) = tokenizer.encode_batch([kept], add_special_tokens=config.add_special_tokens is not False)
        spans = [
            None if is_added else (start + shift, end + shift)
            for (start, end), is_added in zip(encoding.offsets, encoding.special_tokens_mask, strict=True)
        ]
        return TokenOffsets(text, spans)

    def _named_prompt(self, config: SamplingConfig) -> str:
        name = config.prompt_name or self._text.default_prompt_name
        if name is None:
            return ""
        if name not in self._text.prompts:
            raise RequestError(f"prompt_name has an {unknown_name('name', name, self._text.prompts or ['none'])}")
        if self._text.prompts[name] and not self._text.pools_prompt:
            raise RequestError(
                f"the prompt {name!r} cannot be used, since the checkpoint's pooling has include_prompt false, "
                "which is not supported"
            )
        return self._text.prompts[name]

    def _encode_chat(
        self, chat: ChatWrapping, given: str | Messages, prompt: str, config: SamplingConfig, name: str
    ) -> list[int]:
        arguments = client_variables(config.chat_template_kwargs or {}, self._info.special_tokens)
        defaults = {"add_generation_prompt": False, **chat.variables}
        # The checkpoint's own prompt and variables are not the client's text, so they are added after the escaping.
        system = [{"role": "system", "content": prompt}] if prompt else []
        if not isinstance(given, str):
            messages = given
        elif config.text_pair is None:
            messages = [{"role": "user", "content": given}]
        else:
            messages = _pair_as_messages(given, config.text_pair)
        if isinstance(given, str) and config.truncate:
            cut = self._truncating_limit.within_characters
            messages = [{**message, "content": cut(message["content"])} for message in messages]
        check_chat_size(messages, config, self._limit)
        if config.text_pair is not None:
            self._check_pair_roles(defaults | arguments)

        def render(client_chat: Chat) -> str:
            variables = {**defaults, **client_chat.variables}
            return self._template.render_normalized(
                [*system, *client_chat.messages], variables, [*system, *client_chat.raw_messages]
            )

        def ids_of(conversation: Messages, truncates: bool) -> list[int]:
            client_chat = Chat(self._template.normalize(conversation), conversation, arguments)
            placeholders = placeholders_in_text(client_chat.messages, config, self._placeholder_ids, self._tokenizer)
            escaper = Escaper(self._spellings, self._reply_markers, placeholders)
            limit = self._truncating_limit if truncates else self._strict_limit
            token_ids, _ = encode_chat(client_chat, render, self._controls, escaper, limit, name)
            if truncates:
                num_added = self._tokenizer.num_special_tokens_to_add(False) if config.add_special_tokens else 0
                room = max(self._limit - num_added, 1)
                token_ids = token_ids[-room:] if self._info.truncation_side == "left" else token_ids[:room]
            return self._controls.with_special_tokens(token_ids) if config.add_special_tokens else token_ids

        token_ids = ids_of(messages, config.truncate)
        if config.truncate and chat.restores_suffix and len(token_ids) == self._limit:
            suffix = _common_suffix(*(ids_of(_filled(messages, filler), False) for filler in _FILLERS))[-self._limit :]
            token_ids[self._limit - len(suffix) :] = suffix
        return token_ids

    def _check_pair_roles(self, variables: Mapping[str, Any]) -> None:
        pairs = (("a", "b"), ("cc", "b"), ("a", "dd"))
        if len({self._template.render(_pair_as_messages(*pair), variables) for pair in pairs}) < len(pairs):
            raise RequestError("text_pair needs a chat template that shows both the query and the document role")

    def _tokenize(self, text: str, pair: str | None, add_special_tokens: bool, truncates: bool, name: str) -> Encoding:
        limit = self._truncating_limit if truncates else self._strict_limit
        text = limit.bounded(self._tokenizer, text, name)
        given = text if pair is None else (text, limit.bounded(self._tokenizer, pair, "text_pair"))
        tokenizer = self._truncating_tokenizer if truncates else self._tokenizer
        # The batch call releases the GIL, so outputs keep streaming meanwhile.
        return tokenizer.encode_batch_fast([given], add_special_tokens=add_special_tokens)[0]

    def _new_tokenizer(self) -> Tokenizer:
        tokenizer = without_added_tokens(self._shared_tokenizer)
        if self._text.lowercases:
            existing = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *existing])
        added = self._shared_tokenizer.get_added_tokens_decoder()
        tokenizer.add_tokens([added[token_id] for token_id in sorted(added)])
        tokenizer.encode_special_tokens = self._info.split_special_tokens
        return tokenizer

    @functools.cached_property
    def _truncating_tokenizer(self) -> Tokenizer:
        tokenizer = self._new_tokenizer()
        tokenizer.enable_truncation(self._limit, direction=self._info.truncation_side)
        return tokenizer

    @functools.cached_property
    def _controls(self) -> ControlTokens:
        return ControlTokens(self._info, self._tokenizer)

    @functools.cached_property
    def _spellings(self) -> Spellings:
        return Spellings(self._controls.ids, self._template.source)

    @functools.cached_property
    def _reply_markers(self) -> set[str]:
        return reply_markers(self._controls.ids, None)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        assert self._text.chat is not None
        source = self._info.chat_template
        if not source:
            raise RequestError("the checkpoint's modality_config has message, but it has no chat template")
        takes_parts = self._text.chat.format == "structured" or bool(self._placeholder_ids)
        if self._text.chat.format == "auto":
            takes_parts |= any(sign in source for sign in _SIGNS_OF_PARTS)
        return ChatTemplate(source, self._info.special_tokens, takes_parts)


_text_encoders: WeakKeyDictionary[PromptEncoder, _TextEncoder] = WeakKeyDictionary()


def encode_for_pooling(prompt: Prompt, config: SamplingConfig, encoder: PromptEncoder, name: str) -> list[int]:
    """Returns the token ids to pool. The ids of the tokens of type t are raised by t times the vocabulary size."""
    model = encoder.model
    assert model.pooling is not None
    given: Any = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
    is_chat = isinstance(given, list | tuple) and len(given) > 0 and isinstance(given[0], Mapping)
    is_prepared = isinstance(given, str) or (is_chat and model.pooling.text.chat is not None)

    inapplicable = ["token_type_ids"] if is_prepared else ["truncate", "prompt_name"]
    if not isinstance(given, str):
        inapplicable.append("text_pair")
    changed = config.changed()
    for option in inapplicable:
        if option in changed:
            raise RequestError(f"{option} does not apply to what {name} holds")

    if is_prepared and encoder.tokenizer is not None:
        if encoder not in _text_encoders:
            _text_encoders[encoder] = _TextEncoder(model, encoder.tokenizer)
        token_ids, types = _text_encoders[encoder].encode(given, config, name)
        token_ids = encoder.check_ids(token_ids, name)
        types = types if model.pooling.num_token_types > 1 else []
    else:
        token_ids = encoder.encode(given, config, name)
        types = list(config.token_type_ids)
    while len(token_ids) > 1 and token_ids[-1] == model.pooling.skipped_last_id:
        token_ids.pop()
    if not types:
        return token_ids
    if len(types) != len(token_ids) or max(types) >= model.pooling.num_token_types:
        raise RequestError(
            f"token_type_ids must have {len(token_ids)} values, each below {model.pooling.num_token_types}"
        )
    return [token_id + token_type * model.vocab_size for token_id, token_type in zip(token_ids, types, strict=True)]


def token_offsets(text: str, config: SamplingConfig, encoder: PromptEncoder, name: str) -> TokenOffsets:
    """It must follow `encode_for_pooling` of the same text."""
    return _text_encoders[encoder].offsets(text, config, name)


def _pair_as_messages(query: str, document: str) -> Messages:
    return [{"role": "query", "content": query}, {"role": "document", "content": document}]


def _filled(messages: Messages, filler: str) -> Messages:
    return [message if message["role"] == "system" else {**message, "content": filler} for message in messages]


def _common_suffix(first: list[int], second: list[int]) -> list[int]:
    """Returns nothing if one list is a suffix of the other, since the template then does not show the text at all."""
    for count, (first_id, second_id) in enumerate(zip(reversed(first), reversed(second), strict=False)):
        if first_id != second_id:
            return first[len(first) - count :]
    return []

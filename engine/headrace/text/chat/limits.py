"""Bounds the size of a chat before anything is parsed or rendered."""

from collections.abc import Mapping, Sequence
from typing import Any

from headrace.api.request import SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.json_parsing import MAX_JSON_DEPTH
from headrace.text.chat.messages import as_plain, media_kind
from headrace.text.tokenization import max_characters

MAX_MESSAGES = 2**14
MAX_VALUES = 2**18
_MAX_CHARACTERS = 2**24
_KEYS_OF_JSON_TEXT = ("arguments", "tool_calls", "function_call")
_CHAT = "messages, tools and chat_template_kwargs"


def max_chat_characters(max_tokens: int) -> int:
    """A chat may be longer than its prompt, since templates leave out earlier reasoning."""
    return max(_MAX_CHARACTERS, 2 * max_characters(max_tokens))


def check_chat_size(messages: Sequence[Any], config: SamplingConfig, max_tokens: int) -> None:
    if len(messages) > MAX_MESSAGES:
        raise RequestError(f"messages has {len(messages)} messages; the limit is {MAX_MESSAGES}")
    size = _SizeCounter(max_chat_characters(max_tokens))
    for message in map(as_plain, messages):
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, list | tuple):
            size.count_values(len(content))
            # Media have limits of their own, and never reach the template.
            size.add([part for part in content if not media_kind(part)], is_counted=True)
            size.add({**message, "content": None})
        else:
            size.add(message)
    size.add(config.tools)
    size.add(config.chat_template_kwargs)


class _SizeCounter:
    """Counts a chat's characters and JSON values, and raises as soon as either passes its limit."""

    def __init__(self, character_limit: int) -> None:
        self._character_limit = character_limit
        self._num_characters = 0
        self._num_values = 0

    def count_values(self, count: int) -> None:
        self._num_values += count
        if self._num_values > MAX_VALUES:
            raise RequestError(
                f"{_CHAT} have more than {MAX_VALUES} JSON values, which is the limit for all their parts, "
                "calls, documents and fields together"
            )

    def add(self, value: Any, depth: int = 0, is_counted: bool = False) -> None:
        """`is_counted` says that the items of this list have already been counted."""
        if isinstance(value, str):
            self._num_characters += len(value)
            if self._num_characters > self._character_limit:
                raise RequestError(f"{_CHAT} have more than {self._character_limit} characters, which is the limit")
            return
        if value is None or isinstance(value, int | float):
            return
        if depth > MAX_JSON_DEPTH:
            raise RequestError(f"{_CHAT} are nested more than {MAX_JSON_DEPTH} deep, which is the limit")
        if isinstance(value, list | tuple):
            if not is_counted:
                self.count_values(len(value))
            for item in value:
                self.add(item, depth + 1)
            return
        fields = value if isinstance(value, dict) else as_plain(value)
        if isinstance(fields, Mapping):
            self.count_values(len(fields))
            for key, item in fields.items():
                self.add(key, depth + 1)
                self.add(item, depth + 1)
                if isinstance(item, str) and key in _KEYS_OF_JSON_TEXT:
                    # This text will be parsed as JSON, and each of its values follows one of these characters.
                    self.count_values(sum(map(item.count, ",[{")))

"""Renders one chat template with transformers' own renderer, which imports no torch."""

import contextlib
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateSyntaxError

from headrace.base.errors import RequestError, first_line
from headrace.base.messages import show
from headrace.text.chat.messages import Message, alternative_spellings, is_text_part, media_kind, normalize_message
from headrace.text.chat.metering import Meter, RenderLimitError, render_metered

_PROBE = "PROBE7291"
_PRINTED_PART = re.compile(rf"""text\\?['"]: ?\\?['"]{_PROBE}""")
_QUESTION = {"role": "user", "content": "Hello"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "look_up", "arguments": {}}}
# For each role, these are the messages that must precede and follow one of that role in any template.
_SURROUNDINGS: dict[str, tuple[list[Message], list[Message]]] = {
    "system": ([], [_QUESTION]),
    "developer": ([], [_QUESTION]),
    "user": ([], []),
    "assistant": ([_QUESTION], [_QUESTION]),
    "tool": ([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}], []),
}


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], takes_media: bool = False) -> None:
        self.source = source
        self._special_tokens = special_tokens
        self._takes_media = takes_media
        self._shows_string = functools.cache(functools.partial(self._probe_content, as_parts=False))
        self._shows_parts = functools.cache(functools.partial(self._probe_content, as_parts=True))

    def render(self, messages: Sequence[Any], variables: Mapping[str, Any]) -> str:
        """`variables` may hold transformers' tools, documents, add_generation_prompt and continue_final_message."""
        return self.render_normalized(self.normalize(messages), variables, messages)

    def normalize(self, messages: Sequence[Any]) -> list[Message]:
        return [
            normalize_message(f"messages[{index}]", message, self._takes_media)
            for index, message in enumerate(messages)
        ]

    def render_normalized(
        self, messages: list[Message], variables: Mapping[str, Any], raw_messages: Sequence[Any]
    ) -> str:
        """Tries other spellings if the template refuses. `raw_messages` has the messages as the client sent them."""
        meter = Meter()
        cause = None
        alternatives = (spelling for spelling in alternative_spellings(messages, raw_messages) if spelling != messages)
        for attempt in itertools.chain([messages], alternatives):
            try:
                return self._render(list(map(self._fitted, attempt)), variables, meter)
            except RenderLimitError:
                raise
            except TemplateSyntaxError as error:
                raise RequestError(f"the model's chat template is not valid Jinja: {first_line(error)}") from None
            except Exception as error:  # A template is a program, and the client chose its input.
                cause = cause or first_line(error)
        raise RequestError(f"the chat template refused the messages: {cause}")

    def _render(self, messages: list[Message], variables: Mapping[str, Any], meter: Meter) -> str:
        arguments: dict[str, Any] = {
            **self._special_tokens,
            "add_generation_prompt": not variables.get("continue_final_message"),
            **variables,
        }
        return render_metered(self.source, messages, arguments, meter)

    def _fitted(self, message: Message) -> Message:
        """Gives a message the role and the form of content with which the template shows its text."""
        role = message["role"]
        if role == "developer" and not self._shows_string(role) and not self._shows_parts(role):
            return self._fitted(message | {"role": "system"})
        if role not in _SURROUNDINGS:
            role = "user"
        content = message.get("content")
        if isinstance(content, str) and not self._shows_string(role) and self._shows_parts(role):
            return message | {"content": [{"type": "text", "text": content}]}
        if not isinstance(content, list) or self._shows_parts(role) or any(map(media_kind, content)):
            return message
        if all(map(is_text_part, content)):
            return message | {"content": "\n".join(part["text"] for part in content)}
        if message["role"] not in ("tool", "ipython"):
            raise RequestError(f"it takes only text as content, not {show(content)}")
        return message

    def _probe_content(self, role: str, as_parts: bool) -> bool:
        """Whether content in this form reaches the prompt as text, rather than being dropped or printed as data."""
        before, after = _SURROUNDINGS[role]
        probe: Message = {"role": role, "content": [{"type": "text", "text": _PROBE}] if as_parts else _PROBE}
        if role == "tool":
            probe |= {"tool_call_id": _CALL["id"], "name": "look_up"}
        messages = [*map(self._fitted, before), probe, *map(self._fitted, after)]
        for attempt in alternative_spellings(messages, messages):
            with contextlib.suppress(Exception):
                text = self._render(attempt, {}, Meter())
                return _PROBE in text and not _PRINTED_PART.search(text)
        return False

"""Finds out how a chat template's model writes calls and reasoning, by rendering samples and parsing them back."""

import functools
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from headrace.api.chat_formats import REASONING_FORMATS, TOOL_FORMATS, ReasoningFormat
from headrace.api.result import ToolCall
from headrace.base.errors import RequestError
from headrace.text.chat.template import ChatTemplate
from headrace.text.parsers.tool_calls import CallParser

_QUESTION = "QUESTION7291"
_ASKED = [{"role": "user", "content": _QUESTION}]
# A template that loses quotes, line breaks, types or nesting does not pass with these arguments.
_CALL = ToolCall("look_up7291", {"query": 'it\'s "a"\nb', "code": "12", "limit": 3, "filter": {"tags": ["x", True]}})
_PARAMETERS = {
    "type": "object",
    "properties": {
        "query": {"type": "string", "description": "What to look for"},
        "code": {"type": "string", "description": "Where to look"},
        "limit": {"type": "integer", "description": "How many to return"},
        "filter": {"type": "object", "description": "What to keep", "properties": {}},
    },
    "required": ["query"],
}
_TOOLS = [{"type": "function", "function": {"name": _CALL.name, "description": "Looks", "parameters": _PARAMETERS}}]


class Conventions:
    def __init__(self, template: ChatTemplate, added_tokens: set[str]) -> None:
        self.template = template
        self._added_tokens = added_tokens

    @functools.cached_property
    def shows_tools(self) -> bool:
        return _CALL.name in self._render(_ASKED, tools=_TOOLS)

    @functools.cached_property
    def shows_tools_of_system_message(self) -> bool:
        """Phi-4's templates take the tools as JSON text in the system message."""
        return _CALL.name in self._render(
            [{"role": "system", "content": "Help.", "tools": json.dumps(_TOOLS)}, *_ASKED]
        )

    @functools.cached_property
    def shows_calls(self) -> bool:
        return _CALL.name in self._reply_with_call("call00001")

    @functools.cached_property
    def tool_format(self) -> str | None:
        """The format in which the template writes a call, or None if it writes none that can be parsed back."""
        reply = functools.cache(self._reply_with_call)
        leftovers = {}
        for name, format in TOOL_FORMATS.items():
            call_id = format.call_id.format(name=_CALL.name, index=0) or "call00001"
            parser = CallParser(replace(format, variants=()), {_CALL.name: _PARAMETERS})
            parts = parser.feed(reply(call_id), final=True)
            if parts.tool_calls == [_CALL]:
                leftovers[name] = len(parts.text)
        return min(leftovers, key=leftovers.__getitem__, default=None)

    @functools.cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        """The format whose markers the template holds, or else the vocabulary."""
        formats = REASONING_FORMATS.values()
        in_template = [one for one in formats if any(sign in self.template.source for sign in one.signs)]
        # Channels frame every reply, so a model uses them only if its template does.
        in_vocabulary = [one for one in formats if not one.has_channels and set(one.signs) & self._added_tokens]
        return next(map(self._with_lead, in_template + in_vocabulary), None)

    def _with_lead(self, format: ReasoningFormat) -> ReasoningFormat:
        reply = self._reply({"content": "Yes.", "reasoning_content": "Hm."})
        lead, found, _ = reply.partition(format.open)
        return replace(format, lead=lead) if found and lead.isspace() else format

    def _reply_with_call(self, call_id: str) -> str:
        call = {"id": call_id, "type": "function", "function": {"name": _CALL.name, "arguments": _CALL.arguments}}
        return self._reply({"content": "", "tool_calls": [call]}, tools=_TOOLS)

    def _reply(self, message: Mapping[str, Any], **variables: Any) -> str:
        """What the template writes for this message of the assistant."""
        opening = self._render(_ASKED, **variables).rpartition(_QUESTION)[2]
        whole = self._render([*_ASKED, {"role": "assistant", **message}], add_generation_prompt=False, **variables)
        return whole.rpartition(_QUESTION)[2].removeprefix(opening)

    def _render(self, messages: list[Any], **variables: Any) -> str:
        try:
            return self.template.render(messages, variables)
        except RequestError:
            return ""

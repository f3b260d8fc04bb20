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
from headrace.text.parsers.tool_calls import ToolCallParser

_QUESTION = "QUESTION7291"
_CONVERSATION = [{"role": "user", "content": _QUESTION}]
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


class TemplateConventions:
    """What one chat template does with tools, calls and reasoning. Each fact is probed when it is first needed."""

    def __init__(self, template: ChatTemplate, added_tokens: set[str]) -> None:
        self.template = template
        self._added_tokens = added_tokens

    @functools.cached_property
    def shows_tools(self) -> bool:
        return _CALL.name in self._render(_CONVERSATION, tools=_TOOLS)

    @functools.cached_property
    def shows_tools_of_system_message(self) -> bool:
        """Whether it takes the tools as JSON text in the system message, as Phi-4's templates do."""
        system = {"role": "system", "content": "Help.", "tools": json.dumps(_TOOLS)}
        return _CALL.name in self._render([system, *_CONVERSATION])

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
            parser = ToolCallParser(replace(format, variants=()), {_CALL.name: _PARAMETERS})
            parts = parser.feed(reply(call_id), final=True)
            if parts.tool_calls == [_CALL]:
                leftovers[name] = len(parts.text)
        return min(leftovers, key=leftovers.__getitem__, default=None)

    @functools.cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        """The format whose markers are in the template, or else one whose markers are in the vocabulary."""
        for format in REASONING_FORMATS.values():
            if any(sign in self.template.source for sign in format.signs):
                return self._with_lead(format)
        for format in REASONING_FORMATS.values():
            # Channels frame every reply, so a model uses them only if its template does.
            if not format.has_channels and set(format.signs) & self._added_tokens:
                return self._with_lead(format)
        return None

    def _with_lead(self, format: ReasoningFormat) -> ReasoningFormat:
        """Adds the whitespace that the template writes before the reasoning."""
        reply = self._reply({"content": "Yes.", "reasoning_content": "Hm."})
        lead, found, _ = reply.partition(format.open)
        return replace(format, lead=lead) if found and lead.isspace() else format

    def _reply_with_call(self, call_id: str) -> str:
        call = {"id": call_id, "type": "function", "function": {"name": _CALL.name, "arguments": _CALL.arguments}}
        return self._reply({"content": "", "tool_calls": [call]}, tools=_TOOLS)

    def _reply(self, message: Mapping[str, Any], **variables: Any) -> str:
        """Returns what the template writes for this message of the assistant."""
        opening = self._render(_CONVERSATION, **variables).rpartition(_QUESTION)[2]
        whole = self._render(
            [*_CONVERSATION, {"role": "assistant", **message}], add_generation_prompt=False, **variables
        )
        return whole.rpartition(_QUESTION)[2].removeprefix(opening)

    def _render(self, messages: list[Any], **variables: Any) -> str:
        try:
            return self.template.render(messages, variables)
        except RequestError:
            return ""

"""Plans how the reply to one chat request is constrained and parsed."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headrace.api.chat_formats import REASONING_FORMATS, TOOL_FORMATS, Phase, ReasoningFormat
from headrace.api.request import SamplingConfig
from headrace.base.errors import RequestError
from headrace.text.chat.prompts import ChatPrompts
from headrace.text.chat.tools import ToolUse
from headrace.text.parsers.response_template import ResponseTemplate, ResponseTemplateParser, without_framing
from headrace.text.parsers.tool_calls import ToolCallParser
from headrace.text.vocabulary import Vocabulary

# This many tokens at a prompt's end are enough to hold any marker and the whitespace after it.
_PROMPT_END_TOKENS = 32


@dataclass(frozen=True)
class ReplyPlan:
    """Says how the reply to a chat is split into reasoning, text and tool calls."""

    reasoning: ReasoningFormat | None
    phase: Phase
    """The phase in which the prompt has left the reply."""
    is_prefilled: bool
    tools: ToolUse | None
    marker_ids: frozenset[int]
    """The special tokens whose text the parsers need."""
    new_parser: Callable[[], ToolCallParser | ResponseTemplateParser] | None
    """This makes the parser for what one sequence writes outside its reasoning."""


def plan_reply(
    messages: Sequence[Any], prompt: list[int], config: SamplingConfig, chats: ChatPrompts, vocabulary: Vocabulary
) -> ReplyPlan | None:
    """Returns None if the reply is only text."""
    tools = chats.tool_use(config)
    if tools and tools.is_forced and config.structured_outputs:
        raise RequestError("structured_outputs cannot be combined with a tool_choice that forces a call")
    reasoning = reasoning_format_of(config, chats, tools)
    format = TOOL_FORMATS[tools.format] if tools and tools.format else None
    new_call_parser = functools.partial(ToolCallParser, format, tools.schemas) if tools and format else None

    template = _response_template(config, chats, tools)
    if template is None and reasoning is None and format is None:
        return None
    if template is not None and reasoning is not None and template.reads_reasoning:
        reasoning = without_framing(reasoning)
        template = template.for_answers_after(reasoning)
    prefill = _prefill(messages, config)
    phase = Phase.ANSWER
    if reasoning is not None:
        phase = _phase(reasoning, chats.controls.text_for_parsers(prompt[-_PROMPT_END_TOKENS:], vocabulary), prefill)
    markers = [*(reasoning.markers if reasoning else ()), *(format.markers if format else ())]
    if template is None:
        return ReplyPlan(reasoning, phase, bool(prefill), tools, vocabulary.special_ids_in(*markers), new_call_parser)

    # The parser never sees reasoning that the prompt has opened, since that is taken out before it.
    prefix = chats.controls.text_for_parsers(prompt, vocabulary)
    if reasoning and phase is Phase.REASONING and template.reads_reasoning:
        prefix += reasoning.close

    def new_parser() -> ResponseTemplateParser:
        streamer = new_call_parser() if new_call_parser else None
        return ResponseTemplateParser(template, prefix, config.tools, tools is not None, streamer)

    marker_ids = vocabulary.special_ids_in(*markers, template.markers)
    return ReplyPlan(reasoning, phase, bool(prefill), tools, marker_ids, new_parser)


def _response_template(config: SamplingConfig, chats: ChatPrompts, tools: ToolUse | None) -> ResponseTemplate | None:
    """The checkpoint's template applies unless the request names a format, or a grammar dictates the reply's shape."""
    template = chats.response_template
    if template is None or config.structured_outputs or config.tool_format or config.reasoning_format:
        return None
    if tools and (tools.is_forced or not template.reads_calls):
        return None
    return template


def reasoning_format_of(config: SamplingConfig, chats: ChatPrompts, tools: ToolUse | None) -> ReasoningFormat | None:
    if config.reasoning_format is not None:
        return REASONING_FORMATS.get(config.reasoning_format)
    format = chats.conventions(config).reasoning_format
    template = chats.response_template
    if template is not None and template.reads_reasoning:
        format = template.reasoning_format(format)
        if format is None and (config.stop or config.structured_outputs or (tools and tools.is_forced)):
            raise RequestError(
                "stop, structured_outputs and forced calls need reasoning_format, since the checkpoint's "
                "response_template has no fixed markers around the reasoning"
            )
    elif format is None and tools and tools.format and not tools.is_forced:
        format = REASONING_FORMATS[TOOL_FORMATS[tools.format].reasoning]
    return format


def _prefill(messages: Sequence[Mapping[str, Any]], config: SamplingConfig) -> tuple[str, str] | None:
    """With `continue_final_message`, returns the field of the last message that the model continues, and its text."""
    field = (config.chat_template_kwargs or {}).get("continue_final_message")
    if not field:
        return None
    if not isinstance(field, str):
        field = "content"
    value = messages[-1].get(field) or ""
    if isinstance(value, list | tuple):
        value = "".join(part.get("text", "") for part in value if isinstance(part, Mapping))
    if value and messages[-1].get("role") != "assistant":
        return "content", ""  # Only an assistant's turn can have opened the reasoning.
    return (field, str(value)) if value else None


def _phase(format: ReasoningFormat, prompt_end: str, prefill: tuple[str, str] | None) -> Phase:
    if prompt_end.rstrip().endswith(format.open):
        return Phase.REASONING
    if prompt_end.rstrip().endswith(format.close):
        return Phase.CLOSED
    if prefill is None:
        return Phase.ANSWER if format.header and prompt_end.endswith(format.header) else Phase.START
    field, text = prefill
    is_open = field != "content" or (text.lstrip().startswith(format.open) and format.close not in text)
    return Phase.REASONING if is_open else Phase.ANSWER

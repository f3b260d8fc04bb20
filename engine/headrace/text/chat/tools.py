"""Resolves `tools`, `tool_choice` and `tool_format` for one chat request."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headrace.api.chat_formats import TOOL_FORMATS
from headrace.api.request import SamplingConfig
from headrace.api.result import ToolCall
from headrace.base.errors import RequestError
from headrace.base.messages import show
from headrace.text.chat.conventions import TemplateConventions
from headrace.text.chat.messages import Message
from headrace.text.parsers.cursor import can_read_name
from headrace.text.parsers.tool_calls import write_calls

_EXAMPLE = ToolCall("tool_name", {"parameter_name": "value"})
_FORMAT_NAMES = ", ".join(TOOL_FORMATS)


@dataclass(frozen=True)
class ToolUse:
    """Says which tools a request's reply may call, and how."""

    format: str | None
    """The name of the calls' format. It is None if only the checkpoint's response template can read the calls."""
    schemas: dict[str, Mapping[str, Any]]
    """The parameters of each tool that may be called, by its name."""
    is_forced: bool


def parameter_schemas(tools: Sequence[Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    schemas: dict[str, Mapping[str, Any]] = {}
    for index, tool in enumerate(tools):
        function = tool.get("function", tool)
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise RequestError(f"tools has {show(tool)} at index {index}; a tool needs a function with a name")
        parameters = function.get("parameters") or {"properties": {}}
        if not isinstance(parameters, Mapping):
            raise RequestError(f"tools has the parameters {show(parameters)} at index {index}, which is no schema")
        if schemas.setdefault(function["name"], parameters) != parameters:
            raise RequestError(f"tools has two different tools that are named {show(function['name'])}")
    return schemas


def resolve_tools(
    config: SamplingConfig, conventions: TemplateConventions, has_template_parser: bool
) -> ToolUse | None:
    """Returns None if no tool may be called. `has_template_parser` says that a response template reads the calls."""
    schemas = parameter_schemas(config.tools)
    choice = config.tool_choice
    if not schemas or choice == "none":
        return None
    format = config.tool_format or conventions.tool_format
    if format is not None:
        _check_names(schemas, format)
    if choice != "auto":
        if choice != "required" and choice not in schemas:
            raise RequestError(f"tool_choice is {show(choice)}; it must be auto, none, required or the name of a tool")
        chosen = schemas if choice == "required" else {choice: schemas[choice]}
        # The grammar decides what a forced call looks like, so any model can make one.
        return ToolUse(format or "json", chosen, is_forced=True)
    if config.tool_format is None and not conventions.shows_tools:
        raise RequestError(
            "tools would have no effect, since the chat template does not use them; force a call with tool_choice, "
            f"or set tool_format to one of {_FORMAT_NAMES}"
        )
    if format is None and (config.structured_outputs or not has_template_parser):
        raise RequestError(
            "tools needs tool_format, since the chat template writes no call in a known format; "
            f"it is one of {_FORMAT_NAMES}"
        )
    return ToolUse(format, schemas, is_forced=False)


def _check_names(names: Iterable[str], format: str) -> None:
    if "{name}" not in TOOL_FORMATS[format].calls[0]:
        return  # The name is a JSON string, which can hold anything.
    for name in names:
        if not can_read_name(name):
            raise RequestError(
                f"tools has the name {show(name)}, but in the format {format} a name has 1 to 256 characters, "
                "and no spaces, brackets or quotes"
            )


def show_tools(
    messages: list[Message],
    tools: Sequence[Mapping[str, Any]],
    config: SamplingConfig,
    use: ToolUse,
    conventions: TemplateConventions,
) -> list[Message]:
    """Writes into the messages what the template would drop: the tools' descriptions, and earlier calls.

    `tools` are those of `config`, with any marks that keep their texts from becoming control tokens.
    """
    if use.format is None or (conventions.shows_tools and config.tool_format is None):
        return messages
    if not conventions.shows_calls:
        messages = [_with_calls_as_text(message, use.format) for message in messages]
    if conventions.shows_tools or any("tools" in message for message in messages):
        return messages
    names = [tool.get("function", tool)["name"] for tool in config.tools]
    functions = [tool.get("function", tool) for tool, name in zip(tools, names, strict=True) if name in use.schemas]
    try:
        described = json.dumps(functions, ensure_ascii=False)
    except (TypeError, ValueError):
        raise RequestError(f"tools is not JSON: {show(config.tools)}") from None
    if conventions.shows_tools_of_system_message:
        if messages[0]["role"] == "system":
            return [messages[0] | {"tools": described}, *messages[1:]]
        return [{"role": "system", "content": "You can use these tools.", "tools": described}, *messages]
    return _with_tools_in_user_message(messages, described, use.format, use.is_forced)


def _with_tools_in_user_message(messages: list[Message], described: str, format: str, is_forced: bool) -> list[Message]:
    """Describes the tools in the last user message. Some templates refuse a system message, but all show the user's."""
    last_user = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    example = write_calls(TOOL_FORMATS[format], [_EXAMPLE])
    instruction = "Answer by calling a tool" if is_forced else "If a tool helps, call it"
    note = f"\n\nYou have these tools: {described}\n{instruction}, in this form: {example}"
    return [*messages[:last_user], _with_more_text(messages[last_user], note), *messages[last_user + 1 :]]


def _with_calls_as_text(message: Message, format: str) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [ToolCall(**call["function"]) for call in message["tool_calls"]]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return _with_more_text(rest, write_calls(TOOL_FORMATS[format], calls))


def _with_more_text(message: Message, text: str) -> Message:
    content = message.get("content", "")
    if isinstance(content, list):
        return message | {"content": [*content, {"type": "text", "text": text}]}
    return message | {"content": f"{content}{text}"}

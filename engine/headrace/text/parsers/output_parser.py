"""Splits a chat model's output, given as plain text, into its reasoning, its text and its tool calls."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from headrace.api.chat_formats import REASONING_FORMATS, TOOL_FORMATS, Phase
from headrace.text.chat.tools import parameter_schemas
from headrace.text.parsers.reasoning import ReasoningSplitter, WhitespaceTrimmer
from headrace.text.parsers.tool_calls import ParsedOutput, ToolCallParser

_Format = TypeVar("_Format")


class OutputParser:
    """Holds back only what may be a marker. A call that cannot be parsed stays text."""

    def __init__(
        self,
        tool_format: str | None = None,
        in_reasoning: bool = False,
        *,
        reasoning_format: str | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """`in_reasoning` says that the prompt has opened the reasoning. `tools` gives untyped arguments their types."""
        format = None if tool_format is None else _look_up("tool_format", tool_format, TOOL_FORMATS)
        reasoning_format = reasoning_format or (format.reasoning if format else "think")
        reasoning = _look_up("reasoning_format", reasoning_format, REASONING_FORMATS)
        self._splitter = ReasoningSplitter(reasoning, Phase.REASONING if in_reasoning else Phase.START)
        self._trimmer = WhitespaceTrimmer()
        self._call_parser = ToolCallParser(format, parameter_schemas(tools)) if format else None

    def feed(self, text: str, final: bool = False) -> ParsedOutput:
        """Takes the next chunk of the output, and returns what it adds. `final` marks the last chunk."""
        reasoning, answer = self._splitter.feed(text.encode(), final)
        parts = self._call_parser.feed(answer.decode(), final) if self._call_parser else ParsedOutput(answer.decode())
        parts.reasoning = self._trimmer.feed(reasoning.decode())
        return parts


def parse_output(
    text: str,
    tool_format: str | None = None,
    in_reasoning: bool = False,
    *,
    reasoning_format: str | None = None,
    tools: Sequence[Mapping[str, Any]] = (),
) -> ParsedOutput:
    """Parses a whole output at once. The other arguments are those of `OutputParser`."""
    parser = OutputParser(tool_format, in_reasoning, reasoning_format=reasoning_format, tools=tools)
    return parser.feed(text, final=True)


def _look_up(option: str, name: str, formats: Mapping[str, _Format]) -> _Format:
    if name not in formats:
        raise ValueError(f"{option} must be one of {', '.join(formats)}, not {name!r}")
    return formats[name]

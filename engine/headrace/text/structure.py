"""Splits a chat model's output into its reasoning, its text and its tool calls, as it streams or all at once."""

import json
from dataclasses import dataclass, field
from typing import Any

from headrace.result import ToolCall

THINK, END_THINK = "<think>", "</think>"
# Where the calls begin, and where each ends. Llama 3 has no marker: a reply that is a JSON object is a call.
TOOL_FORMATS = {"hermes": ("<tool_call>", "</tool_call>"), "mistral": ("[TOOL_CALLS]", None), "llama3": (None, None)}
_PYTHON_TAG = "<|python_tag|>"


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class OutputParser:
    """Holds back only what may be a marker, and a call until it is whole. A call that cannot be parsed stays text."""

    def __init__(self, tool_format: str | None = None, in_reasoning: bool = False) -> None:
        """`in_reasoning` says that the prompt has already opened it."""
        if tool_format is not None and tool_format not in TOOL_FORMATS:
            raise ValueError(f"tool_format must be one of {', '.join(TOOL_FORMATS)}, not {tool_format!r}")
        self._format = tool_format
        self._opens, self._closes = TOOL_FORMATS[tool_format] if tool_format else (None, None)
        self._state = self._reasoning if in_reasoning else self._start
        self._held, self._final, self._parts = "", False, Parts()

    def feed(self, text: str, final: bool = False) -> Parts:
        """What is new."""
        self._held, self._final, self._parts = self._held + text, final, Parts()
        while self._state():
            pass
        return self._parts

    # Each state consumes what it can, and says whether it has moved to another.
    def _start(self) -> bool:
        begun = self._held.lstrip()
        if begun.startswith(THINK):
            self._held, self._state = begun.removeprefix(THINK), self._reasoning
        elif self._final or not THINK.startswith(begun):
            self._state = self._start_of_answer
        return self._state != self._start

    def _reasoning(self) -> bool:
        before, found = self._take_until(END_THINK)
        self._parts.reasoning += before
        if found:
            self._state = self._after_reasoning
        return found

    def _after_reasoning(self) -> bool:
        self._held = self._held.lstrip()
        if self._held:
            self._state = self._start_of_answer
        return bool(self._held)

    def _start_of_answer(self) -> bool:
        begun = self._held.lstrip()
        if self._format == "llama3" and not self._final and _PYTHON_TAG.startswith(begun):
            return False
        is_call = self._format == "llama3" and begun.startswith(("{", _PYTHON_TAG))
        self._state = self._call if is_call else self._text
        return True

    def _text(self) -> bool:
        before, found = self._take_until(self._opens)
        self._parts.text += before
        if found:
            self._state = self._call
        return found

    def _call(self) -> bool:
        body, closing, rest = self._held.partition(self._closes) if self._closes else (self._held, "", "")
        if not closing and not self._final:
            return False
        calls = _parse_calls(body)
        self._parts.tool_calls += calls
        self._parts.text += "" if calls else (self._opens or "") + body + closing
        self._held, self._state = rest, self._after_reasoning if calls else self._text
        return True

    def _take_until(self, marker: str | None) -> tuple[str, bool]:
        if marker is not None and marker in self._held:
            before, _, self._held = self._held.partition(marker)
            return before, True
        sizes = range(len(marker) - 1, 0, -1) if marker and not self._final else ()
        cut = len(self._held) - next((size for size in sizes if marker and self._held.endswith(marker[:size])), 0)
        before, self._held = self._held[:cut], self._held[cut:]
        return before, False


def _parse_calls(body: str) -> list[ToolCall]:
    """JSON objects, alone, in a list, or with semicolons between. None unless all are calls."""
    rest, found = body.strip().removeprefix(_PYTHON_TAG), list[Any]()
    try:
        while rest := rest.lstrip("; \n"):
            value, end = json.JSONDecoder().raw_decode(rest)
            found, rest = found + (value if isinstance(value, list) else [value]), rest[end:]
        calls = [ToolCall(one["name"], one["arguments" if "arguments" in one else "parameters"]) for one in found]
    except (ValueError, TypeError, KeyError, RecursionError):
        return []
    return calls if all(isinstance(one.name, str) and isinstance(one.arguments, dict) for one in calls) else []


def parse_output(text: str, tool_format: str | None = None, in_reasoning: bool = False) -> Parts:
    return OutputParser(tool_format, in_reasoning).feed(text, final=True)

"""What `tools` and a reasoning model mean for one chat request."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from headrace.core.protocol import Grammar
from headrace.errors import RequestError
from headrace.kinds import show
from headrace.request import SamplingConfig
from headrace.text.structure import END_THINK, THINK, TOOL_FORMATS

_SIGNS = {"<tool_call>": "hermes", "[TOOL_CALLS]": "mistral", "ipython": "llama3"}
_MARKERS = [THINK, END_THINK, *(marker for pair in TOOL_FORMATS.values() for marker in pair if marker)]
_TURNS_START = 8  # tokens at a prompt's end that the template adds to open the assistant's turn


@dataclass(frozen=True)
class Structure:
    tool_format: str | None
    in_reasoning: bool
    marker_ids: frozenset[int]
    """Their text is needed even if they are special."""
    reasoning_ends_at: int | None
    """The id that a grammar waits for."""
    forced_call: Grammar | None


def plan_structure(config: SamplingConfig, template: str, tokenizer: Tokenizer, prompt: list[int]) -> Structure | None:
    """None if the answer is only text."""
    functions = [_function(index, tool) for index, tool in enumerate(config.tools)]
    forced = _forced_call(config.tool_choice, functions)
    if forced and config.structured_outputs:
        raise RequestError("structured_outputs cannot be combined with a tool_choice that forces a call")
    if functions and "tools" not in template and not forced:
        raise RequestError("tools would have no effect, since the chat template does not use them")
    tool_format = "llama3" if forced else None  # the grammar gives bare JSON
    if functions and not forced and config.tool_choice != "none":
        tool_format = config.tool_format or next((name for sign, name in _SIGNS.items() if sign in template), None)
        if tool_format is None:
            raise RequestError(f"tool_format is needed for this chat template: one of {', '.join(TOOL_FORMATS)}")
    opens, closes = tokenizer.token_to_id(THINK), tokenizer.token_to_id(END_THINK)
    if closes is None and tool_format is None:
        return None
    last = next((one for one in reversed(prompt[-_TURNS_START:]) if one in (opens, closes)), None)
    will_reason = closes is not None and (last == opens if last is not None else "enable_thinking" in template)
    marker_ids = frozenset(token_id for marker in _MARKERS if (token_id := tokenizer.token_to_id(marker)) is not None)
    return Structure(
        tool_format, last is not None and last == opens, marker_ids, closes if will_reason else None, forced
    )


def _function(index: int, tool: Mapping[str, Any]) -> Mapping[str, Any]:
    function = tool.get("function", tool)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"tools has {show(tool)} at index {index}; a tool needs a function with a name")
    if not isinstance(function.get("parameters") or {}, Mapping):
        raise RequestError(
            f"tools has the parameters {show(function['parameters'])} at index {index}, which is no schema"
        )
    return function


def _forced_call(choice: str, functions: list[Mapping[str, Any]]) -> Grammar | None:
    if choice in ("auto", "none"):
        return None
    chosen = [function for function in functions if choice in ("required", function["name"])]
    if not chosen:
        raise RequestError(f"tool_choice is {show(choice)}; it must be auto, none, required or the name of a tool")
    return Grammar("json", json.dumps({"anyOf": [_call_schema(index, one) for index, one in enumerate(chosen)]}))


def _call_schema(index: int, function: Mapping[str, Any]) -> dict[str, Any]:
    parameters = function.get("parameters") or {"properties": {}, "additionalProperties": False}
    # The schema's own references start at its root, which is now deeper.
    moved = json.dumps(parameters).replace('"$ref": "#', f'"$ref": "#/anyOf/{index}/properties/arguments')
    return {
        "type": "object",
        "properties": {"name": {"const": function["name"]}, "arguments": json.loads(moved) | {"type": "object"}},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }

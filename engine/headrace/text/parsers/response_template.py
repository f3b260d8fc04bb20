"""Parses answers with the checkpoint's own `response_template`, through transformers' parser."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import regex  # type: ignore[import-untyped]

from headrace.api.chat_formats import REASONING_FORMATS, ReasoningFormat
from headrace.api.result import ToolCall, ToolCallDelta
from headrace.text.parsers.reasoning import WhitespaceTrimmer
from headrace.text.parsers.tool_calls import ParsedOutput, ToolCallParser

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_OPTIONAL_SPACE = re.compile(r"\\[sn][*?]")
_PLAIN_PATTERN = re.compile(r"(?:[^\\.^$*+?{}\[\]()|]|\\[^\w]|\\n)+")
# transformers reports text that does not fit a field with these.
_PARSING_ERRORS = (ValueError, KeyError, TypeError, RecursionError)


class ResponseTemplate:
    """A checkpoint's description of the fields in its replies, and of the delimiters around them."""

    def __init__(self, spec: Mapping[str, Any]) -> None:
        # An answer that was cut off lacks required fields, and is still returned.
        self.fields = {name: {**field, "optional": True} for name, field in spec["fields"].items()}
        self._spec = spec
        self._reasoning_field = next((self.fields[name] for name in _REASONING_FIELDS if name in self.fields), None)
        self.markers = json.dumps(self.fields, ensure_ascii=False).replace("\\", "")
        """This string holds the text of each special token that the parser must see."""

    def text_after_call(self, text: str) -> str | None:
        """Returns what follows a call's first closing delimiter in `text`, or None if the call has not been closed."""
        patterns = _patterns(self.fields["tool_calls"], "close")
        if not patterns:
            return ""
        ends = [match.end() for match in _first_matches(patterns, text)]
        return text[min(ends) :] if ends else None

    def closes_calls(self, token: str) -> bool:
        """Whether a call's closing delimiter holds this token, as Llama 3's holds its EOS."""
        patterns = _patterns(self.fields.get("tool_calls", {}), "close")
        return any(token in pattern.replace("\\", "") for pattern in patterns)

    def for_answers_after(self, format: ReasoningFormat) -> "ResponseTemplate":
        """Returns the template for text from which reasoning in this format has been taken out.

        A field that opens by looking ahead for its closing marker would hold back all of that text, so it is left out.
        """
        field = self._reasoning_field
        if field is None or not any(_search(pattern, f"Hm.{format.close}") for pattern in _patterns(field, "open")):
            return self
        fields = {name: other for name, other in self.fields.items() if other is not field}
        return ResponseTemplate({**self._spec, "fields": fields})

    @property
    def reads_calls(self) -> bool:
        return "tool_calls" in self.fields

    @property
    def reads_reasoning(self) -> bool:
        return self._reasoning_field is not None

    def reasoning_format(self, known: ReasoningFormat | None) -> ReasoningFormat | None:
        """Returns the reasoning's markers for the engine, or None if only regular expressions describe them.

        `known` is the format that the chat template suggests.
        """
        field = self._reasoning_field
        if field is None:
            return known
        # In reverse, a plain format precedes one that has the same markers and adds framing.
        for format in filter(None, (known, *reversed(REASONING_FORMATS.values()))):
            if _describes(field, format):
                return format
        opening = _literal(field, "open")
        closing = _literal(field, "close")
        header = _literal(self.fields.get("content", {}), "open")
        return ReasoningFormat(opening, closing, header=header) if opening and closing else None

    def new_parser(self, prefix: str, tools: Sequence[Mapping[str, Any]], reads_calls: bool) -> Any:
        from transformers.utils.chat_parsing import ResponseParser

        fields = {name: field for name, field in self.fields.items() if reads_calls or name != "tool_calls"}
        spec = {**self._spec, "fields": fields or {"content": {}}}
        anchors = _patterns(self._spec, "start_anchor")
        # Without its anchor, transformers would parse the whole prompt as the answer's beginning.
        has_anchor = any(_search(anchor, prefix) for anchor in anchors)
        try:
            return ResponseParser(spec, prefix if has_anchor else "", tools=list(map(dict, tools)))
        except _PARSING_ERRORS:
            return ResponseParser(spec, "", tools=list(map(dict, tools)))


def _patterns(field: Mapping[str, Any], side: str) -> list[str]:
    if f"{side}_pattern" in field:
        return [field[f"{side}_pattern"]]
    literals = field.get(side, [])
    return [re.escape(literal) for literal in ([literals] if isinstance(literals, str) else literals)]


def _search(pattern: str, text: str) -> Any:
    return regex.search(pattern, text, regex.DOTALL)


def _first_matches(patterns: list[str], text: str) -> list[Any]:
    matches = (_search(pattern, text) for pattern in patterns)
    return [match for match in matches if match]


def _describes(field: Mapping[str, Any], format: ReasoningFormat) -> bool:
    """Whether the field has the format's markers. It may open without one, where the prompt has written that."""
    sample = f"{format.open}\nHm.\n{format.close}\n"

    def found(side: str) -> set[str]:
        return {match[0].strip() for match in _first_matches(_patterns(field, side), sample)}

    return format.close in found("close") and bool(found("open") & {format.open, ""})


def _literal(field: Mapping[str, Any], side: str) -> str:
    """Returns the field's delimiter without the whitespace around it, or "" if it is not one fixed text."""
    patterns = [_OPTIONAL_SPACE.sub("", pattern) for pattern in _patterns(field, side)]
    if len(patterns) != 1 or not _PLAIN_PATTERN.fullmatch(patterns[0]):
        return ""
    return re.sub(r"\\(.)", lambda match: "\n" if match[1] == "n" else match[1], patterns[0], flags=re.DOTALL).strip()


class ResponseTemplateParser:
    """Gives the parts that transformers gives. A region that it cannot parse stays text."""

    def __init__(
        self,
        template: ResponseTemplate,
        prefix: str,
        tools: Sequence[Mapping[str, Any]],
        reads_calls: bool,
        streamer: ToolCallParser | None,
    ) -> None:
        """transformers parses a call only at its end, so a `streamer` for the same format gives the deltas."""
        self._template = template
        self._tools = tools
        self._reads_calls = reads_calls
        self._streamer = streamer
        self._parser = template.new_parser(prefix, tools, reads_calls)
        prefilled = {event["field"] for event in self._parser.initial_events if event.get("text", "").strip()}
        self._trimmers = {name: WhitespaceTrimmer(has_begun=True) for name in prefilled}
        self._call_text = ""
        """The open call as far as the parser has reported it, with its opening delimiter."""
        self._unreported = ""
        self._num_calls = 0
        self._stop_token = ""

    def note_stop_token(self, token: str) -> None:
        """The text leaves out the token that has ended the reply, but a call's closing delimiter may need it."""
        if token and self._template.closes_calls(token):
            self._stop_token = token

    def feed(self, text: str, final: bool = False) -> ParsedOutput:
        parts = ParsedOutput()
        # A failure loses all the events of that `feed`, so the parser is fed one character at a time.
        for character in text:
            self._advance(character, parts)
        if final:
            self._advance(self._stop_token, parts)
            self._advance(None, parts)
        if self._streamer is not None:
            parts.tool_call_deltas = self._streamer.feed(text, final).tool_call_deltas
        return parts

    def _advance(self, text: str | None, parts: ParsedOutput) -> None:
        """Feeds the text to transformers' parser, or ends the reply if the text is None."""
        self._unreported += text or ""
        try:
            if text is None:
                _, events = self._parser.finalize()
            else:
                events = self._parser.feed(text)
            for event in events:
                self._report(event, parts)
        except _PARSING_ERRORS:
            parts.text += (self._call_text + self._unreported).removesuffix(self._stop_token)
            self._call_text = ""
            self._unreported = ""
            self._parser = self._template.new_parser("", self._tools, self._reads_calls)

    def _report(self, event: Mapping[str, Any], parts: ParsedOutput) -> None:
        name = event["field"]
        if event["type"] == "region_close" and name == "tool_calls":
            self._report_calls(event["value"], parts)
        if event["type"] != "region_chunk":
            return
        delimiter, _, self._unreported = self._unreported.partition(event["text"])
        if name == "tool_calls":
            self._call_text += delimiter + event["text"]
            return
        text = event["text"].removesuffix(self._stop_token)
        if self._template.fields[name].get("content_args", {}).get("strip", True):
            text = self._trimmers.setdefault(name, WhitespaceTrimmer()).feed(text)
        if name in _REASONING_FIELDS:
            parts.reasoning += text
        else:
            parts.text += text

    def _report_calls(self, value: Any, parts: ParsedOutput) -> None:
        rest = self._template.text_after_call(self._unreported)
        if rest is None and self._template.fields["tool_calls"].get("content") != "json":
            # transformers would return the arguments so far. JSON shows by itself whether it is whole.
            raise ValueError("the call was cut off")
        items = value if isinstance(value, list) else [value]
        calls = [_call_of(item) for item in items]
        for call in calls:
            arguments = json.dumps(call.arguments, ensure_ascii=False, allow_nan=False)
            parts.tool_call_deltas.append(ToolCallDelta(self._num_calls, call.name, arguments, call.id))
            self._num_calls += 1
        parts.tool_calls += calls
        self._call_text = ""
        self._unreported = rest or ""


def _call_of(value: Any) -> ToolCall:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a call needs a name")
    arguments = function.get("arguments", function.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments must be an object")
    return ToolCall(function["name"], arguments, value["id"] if isinstance(value.get("id"), str) else None)


def without_framing(format: ReasoningFormat) -> ReasoningFormat:
    """A response template needs the framing to find its fields, so only the reasoning is taken out for it."""
    return replace(format, resume="", header="", framing=(), has_channels=False)

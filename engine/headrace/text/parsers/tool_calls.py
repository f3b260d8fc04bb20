"""Finds the tool calls in an answer, as it streams or all at once."""

import functools
import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from headrace.api.chat_formats import ToolFormat, split_spelling
from headrace.api.result import ToolCall, ToolCallDelta
from headrace.text.parsers.arguments import parse_value, read_arguments, read_key, read_value, read_whole_value
from headrace.text.parsers.cursor import Cursor, MalformedError, Reading, pattern_of
from headrace.text.parsers.schemas import ParameterTypes

_ARGUMENTS_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("name", "id", "type")
_SPACE_BEFORE_A_CALL = r"\s{0,8}"
_NEVER = "(?!)"
# Each chunk that is read costs a copy of the text around it, so a long text is read in slices.
_SLICE_CHARACTERS = 4096


@dataclass
class ParsedOutput:
    """The text, the reasoning and the tool calls that a parser has found in an output, or in one chunk of it."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_deltas: list[ToolCallDelta] = field(default_factory=list)


@dataclass(frozen=True)
class _Patterns:
    spellings: tuple[str, ...]
    first_block: str
    """This matches a block of calls at the answer's start, where a call needs no marker."""
    later_block: str
    next_call: str


@functools.cache
def _patterns(format: ToolFormat) -> _Patterns:
    spellings = (*format.calls, *format.variants)
    headers = []
    marked_headers = []
    for number, spelling in enumerate(spellings):
        header, body, _ = split_spelling(spelling)
        if body != "{arguments}":
            body_start = r"(?=\s*[\[{])" if header else r"(?=\s*\{)"
        elif format.entries is None:
            body_start = r"(?=\s*\{)"
        else:
            body_start = r"(?=\s*[<{])" if header.rstrip().endswith("{name}") else ""
        headers.append(f"(?P<spelling{number}>{pattern_of(header.strip())}){body_start}")
        if header or format.begin:
            marked_headers.append(headers[-1])
    begin = _SPACE_BEFORE_A_CALL + (pattern_of(f"{format.begin} ") if format.begin else "")
    marked = "|".join(marked_headers) or _NEVER
    return _Patterns(
        spellings,
        f"{begin}(?:{'|'.join(headers)})",
        f"{begin}(?:{marked})" if marked_headers else _NEVER,
        f"{pattern_of(f' {format.separator} ')}(?:{marked})",
    )


class ToolCallParser:
    """Holds back only what may begin a call. A call that is cut off or cannot be parsed stays text."""

    def __init__(self, format: ToolFormat, schemas: Mapping[str, Mapping[str, Any]]) -> None:
        """`schemas` has each tool's parameters by the tool's name. It may be empty."""
        self._format = format
        self._patterns = _patterns(format)
        self._schemas = schemas
        self._types = {name: ParameterTypes(schema) for name, schema in schemas.items()}
        self._cursor = Cursor()
        self._parts = ParsedOutput()
        self._unparsed_from = 0
        """The position from which the text belongs to no finished call."""
        self._is_in_block = False
        self._num_begun = 0
        self._arguments: list[str] = []
        self._reading = self._read_answer()

    def feed(self, text: str, final: bool = False) -> ParsedOutput:
        """Takes the next chunk of the answer, and returns what it adds. `final` marks the last chunk."""
        if len(text) <= _SLICE_CHARACTERS:
            return self._feed_slice(text, final)
        starts = range(0, len(text), _SLICE_CHARACTERS)
        slices = [
            self._feed_slice(text[start : start + _SLICE_CHARACTERS], final and start == starts[-1]) for start in starts
        ]
        return _joined(slices)

    def _feed_slice(self, text: str, final: bool) -> ParsedOutput:
        if not self._is_in_block:
            self._cursor.forget_read_text()
        self._cursor.text += text
        self._cursor.is_final = final
        self._parts = ParsedOutput()
        next(self._reading, None)
        return self._parts

    def _read_answer(self) -> Reading[None]:
        cursor = self._cursor
        header = yield from cursor.match(self._patterns.first_block)
        while True:
            if header is None:
                header = yield from cursor.search(self._patterns.later_block, self._add_text)
            if header is None:
                return
            self._unparsed_from = cursor.position - len(header[0])
            self._is_in_block = True
            try:
                yield from self._read_block(header)
            except MalformedError:
                self._parts.text += cursor.text[self._unparsed_from : cursor.position]
            self._is_in_block = False
            header = None

    def _add_text(self, text: str) -> None:
        self._parts.text += text

    def _read_block(self, header: Any) -> Reading[None]:
        cursor = self._cursor
        while header is not None:
            marker, body, footer = split_spelling(self._spelling_of(header))
            if body == "{arguments}":
                yield from self._read_named_call(header, footer)
            else:
                yield from self._read_objects(is_marked=bool(marker))
            for line in footer.split():
                yield from cursor.skip(pattern_of(f" {line}"))
            self._unparsed_from = cursor.position
            header = yield from cursor.match(self._patterns.next_call)
        if self._format.end:
            yield from cursor.skip(pattern_of(f" {self._format.end}"))
        yield from cursor.match(r"\s*", may_grow=True)

    def _spelling_of(self, header: Any) -> str:
        """Finds which of the format's spellings has matched a call's header."""
        groups = header.groupdict()
        spellings = enumerate(self._patterns.spellings)
        return next(spelling for number, spelling in spellings if groups.get(f"spelling{number}") is not None)

    def _read_named_call(self, header: Any, footer: str) -> Reading[None]:
        groups = header.groupdict()
        call_id = groups.get("id") or self._format.call_id.format(**groups) or None
        entries = self._format.entries
        self._begin_call(header["name"], call_id)
        declared = self._types.get(header["name"]) or ParameterTypes({})
        yield from read_arguments(self._cursor, self._add_arguments, entries, declared)
        if entries is not None and not entries.brackets[0]:
            # Only the footer tells a whole list of entries from one that was cut off.
            yield from self._cursor.expect(rf"(?=\s*{pattern_of(footer.split()[0])})")
        self._finish_call(header["name"], call_id)

    def _read_objects(self, is_marked: bool) -> Reading[None]:
        """Reads JSON objects that are alone, in a list, or have semicolons between them."""
        cursor = self._cursor
        is_list = yield from cursor.match(r"\s*\[")
        yield from self._read_object(is_marked)
        while (yield from cursor.match(r"\s*[,;]?\s*(?=\{)")):
            yield from self._read_object(is_marked)
        if is_list:
            yield from cursor.match(r"\s*\]")

    def _read_object(self, is_marked: bool) -> Reading[None]:
        """Without a marker, an object is a call only if it has arguments and no foreign key, and names a tool."""
        cursor = self._cursor
        values: dict[str, Any] = {}
        has_begun = False
        yield from cursor.expect(r"\s*\{")
        while True:
            key = yield from read_key(cursor)
            if key in _ARGUMENTS_KEYS:
                key = "arguments"
            if key in values or not (is_marked or key == "arguments" or key in _OTHER_KEYS):
                raise MalformedError
            if key == "arguments" and "name" in values and (yield from cursor.match(r"\s*(?=\{)")):
                self._begin_call(self._name_in(values, is_marked), _id_in(values))
                has_begun = True
                values[key] = None
                yield from read_value(cursor, self._add_arguments)
            else:
                values[key] = yield from read_whole_value(cursor)
            delimiter = yield from cursor.expect(r"\s*([,}])")
            if delimiter[1] == "}":
                break
        name = self._name_in(values, is_marked)
        if not has_begun:
            arguments = values.get("arguments", {} if is_marked else None)
            if isinstance(arguments, str):
                arguments = parse_value(arguments)
            if not isinstance(arguments, dict):
                raise MalformedError
            self._begin_call(name, _id_in(values))
            self._add_arguments(json.dumps(arguments, ensure_ascii=False))
        self._finish_call(name, _id_in(values))

    def _name_in(self, values: Mapping[str, Any], is_marked: bool) -> str:
        name = values.get("name")
        if not isinstance(name, str) or (self._schemas and not is_marked and name not in self._schemas):
            raise MalformedError
        return name

    def _begin_call(self, name: str, call_id: str | None) -> None:
        self._parts.tool_call_deltas.append(ToolCallDelta(self._num_begun, name, "", call_id))
        self._num_begun += 1
        self._arguments = []

    def _add_arguments(self, text: str) -> None:
        if not text:
            return
        self._arguments.append(text)
        deltas = self._parts.tool_call_deltas
        if deltas:
            deltas[-1] = replace(deltas[-1], arguments=deltas[-1].arguments + text)
        else:
            deltas.append(ToolCallDelta(self._num_begun - 1, None, text))

    def _finish_call(self, name: str, call_id: str | None) -> None:
        self._parts.tool_calls.append(ToolCall(name, json.loads("".join(self._arguments)), call_id))
        self._unparsed_from = self._cursor.position


def _joined(slices: list[ParsedOutput]) -> ParsedOutput:
    """Joins the results of consecutive slices, with one delta for each call."""
    all_deltas = (delta for parts in slices for delta in parts.tool_call_deltas)
    deltas = []
    for _, group in itertools.groupby(all_deltas, lambda delta: delta.index):
        call_deltas = list(group)
        deltas.append(replace(call_deltas[0], arguments="".join(delta.arguments for delta in call_deltas)))
    calls = [call for parts in slices for call in parts.tool_calls]
    return ParsedOutput("".join(parts.text for parts in slices), "", calls, deltas)


def _id_in(values: Mapping[str, Any]) -> str | None:
    call_id = values.get("id")
    return call_id if isinstance(call_id, str) else None


def write_calls(format: ToolFormat, calls: list[ToolCall]) -> str:
    """Spells calls as the model would, for a chat template that has no way of its own."""
    header, body, footer = split_spelling(format.calls[0])
    objects = [{"name": call.name, format.arguments_key: call.arguments} for call in calls]
    if body == "{list}":
        return header + json.dumps(objects, ensure_ascii=False) + footer
    written = []
    for index, call in enumerate(calls):
        call_header = header.replace("{index}", str(index)).replace("{name}", call.name)
        value = objects[index] if body == "{object}" else call.arguments
        written.append(call_header + _write_body(format, value) + footer)
    return format.begin + format.separator.join(written) + format.end


def _write_body(format: ToolFormat, values: Mapping[str, Any]) -> str:
    entries = format.entries
    if entries is None:
        return json.dumps(values, ensure_ascii=False)
    written = []
    for key, value in values.items():
        is_bare = isinstance(value, str) and (entries.is_tagged or bool(entries.quote))
        text = entries.quote + value + entries.quote if is_bare else json.dumps(value, ensure_ascii=False)
        written.append(entries.entry.format(key=key, value=text, is_string=json.dumps(is_bare)))
    return entries.brackets[0] + entries.separator.join(written) + entries.brackets[1]

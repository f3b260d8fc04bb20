"""Writes the Lark grammar of tool calls, in the model's own format, from the tools' schemas."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from headrace.api.chat_formats import Entries, ToolFormat, split_spelling
from headrace.text.parsers.schemas import close_schema, parts_of, types_of

# With free whitespace, a small model may pad for ever.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_ANY_TEXT = "/(?s:.*)/"
_LINE_BREAK = '"\\n"?'
_PLACEHOLDERS = {"{id}": "/[a-zA-Z0-9]{9}/", "{index}": "/[0-9]{1,4}/"}
_PYTHON_WORDS = {"boolean": '"True" | "False"', "null": '"None"'}
_DEFINITIONS = {"$defs", "definitions"}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", "nullable"}
_KEYS_OF_A_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_ANNOTATIONS}
_KEYS_OF_A_PLAIN_STRING = {"type", "enum", "const", "anyOf", "$ref", *_ANNOTATIONS}


class _NeedsJsonError(Exception):
    """The format's entries cannot be held to this schema, so the arguments must be a JSON object."""


class LarkWriter:
    """Collects the rules of one grammar. Its methods return Lark expressions, which may refer to those rules."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        """`special_ids` has the tokens that llguidance matches only by their ids."""
        self._special_ids = special_ids
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def literal(self, text: str) -> str:
        """Returns a rule for the text, in which line breaks and a leading space are optional."""
        parts = ['" "?'] if text.startswith(" ") else []
        for segment in self._split(text.removeprefix(" ")):
            if segment in self._special_ids:
                parts.append(f"<[{self._special_ids[segment]}]>")
            elif segment == "\n":
                parts.append(_LINE_BREAK)
            else:
                parts.append(_PLACEHOLDERS.get(segment) or _quoted(segment))
        return " ".join(parts)

    def calls(self, format: ToolFormat, schemas: Mapping[str, Any], allows_several: bool) -> str:
        bodies = {name: self._arguments(format.entries, schema) for name, schema in schemas.items()}
        call = self._rule(" | ".join(self._call(spelling, format, bodies, allows_several) for spelling in format.calls))
        is_list = "{list}" in format.calls[0]
        more = f"({self.literal(format.separator)} {call})*" if allows_several and not is_list else ""
        return self._rule(f"{self.literal(format.begin)} {call} {more} {self.literal(format.end)}")

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _split(self, text: str) -> list[str]:
        delimiters = sorted((token for token in self._special_ids if token in text), key=len, reverse=True)
        pattern = "|".join(map(re.escape, [*delimiters, *_PLACEHOLDERS, "\n"]))
        return list(filter(None, re.split(f"({pattern})", text)))

    def _call(self, spelling: str, format: ToolFormat, bodies: Mapping[str, str], allows_several: bool) -> str:
        """Matches a call of any tool in one spelling. `bodies` has the rule for each tool's arguments."""
        header, kind, footer = split_spelling(spelling)
        if kind == "{arguments}":
            named = (f"{self.literal(header.replace('{name}', name))} {body}" for name, body in bodies.items())
            return f"({' | '.join(named)}) {self.literal(footer)}"
        # The terminals are those of llguidance's JSON, so that its lexer can follow a call and an answer at once.
        key = _quoted(_quoted(format.arguments_key))
        named = (f"{_quoted(_quoted(name))} /, ?/ {key} /: ?/ {body}" for name, body in bodies.items())
        body = self._rule(f'"{{" {_quoted(_quoted("name"))} /: ?/ ({" | ".join(named)}) "}}"')
        if kind == "{list}":
            more = f"(/, ?/ {body})*" if allows_several else ""
            body = f'" "? "[" {body} {more} "]"'
        return f"{self.literal(header)} {body} {self.literal(footer)}"

    def _arguments(self, entries: Entries | None, schema: Mapping[str, Any]) -> str:
        schema = close_schema({**schema, "type": "object"})
        try:
            return self._entries(entries, schema) if entries else self._json(schema)
        except _NeedsJsonError:
            return f"{self._json(schema)} {_LINE_BREAK}"

    def _json(self, schema: Mapping[str, Any]) -> str:
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': JSON_LAYOUT})}")

    def _entries(self, entries: Entries, schema: Mapping[str, Any]) -> str:
        properties = schema.get("properties")
        required = schema.get("required", [])
        if schema.keys() - _KEYS_OF_A_PLAIN_OBJECT or schema.get("additionalProperties") is not False:
            raise _NeedsJsonError
        if not isinstance(properties, Mapping) or not isinstance(required, list):
            raise _NeedsJsonError
        if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(schema)):
            raise _NeedsJsonError
        keys = sorted(properties, key=str.lower) if entries.is_sorted else list(properties)
        # The rules are built from the last entry back. `first` applies until an entry is written, and then `rest`.
        first = '""'
        rest = '""'
        for key in reversed(keys):
            entry = self._rule(" | ".join(self._entry(entries, key, properties[key], schema)))
            later = f"({self.literal(entries.separator)} {entry})"
            if key in required:
                first = self._rule(f"{entry} {rest}")
                rest = self._rule(f"{later} {rest}")
            else:
                first = self._rule(f"{entry} {rest} | {first}")
                rest = self._rule(f"{later}? {rest}")
        return f"{self.literal(entries.brackets[0])} {first} {self.literal(entries.brackets[1])}"

    def _entry(self, entries: Entries, key: str, schema: Any, root: Mapping[str, Any]) -> Iterator[str]:
        """Yields one alternative for each way to write the value."""
        if not isinstance(schema, Mapping) or not re.fullmatch(r"[\w.$@-]+", key):
            raise _NeedsJsonError
        before, _, after = entries.entry.replace("{key}", key).partition("{value}")
        types = types_of(schema, root)
        has_bare_strings = (entries.is_tagged or entries.quote) and (not types or "string" in types)
        choices = _string_choices(schema, root) if has_bare_strings else None
        if has_bare_strings and choices is None and entries.is_tagged:
            raise _NeedsJsonError
        typed_start = self.literal(before.replace("{is_string}", "false"))
        if choices is None:
            definitions = {name: root[name] for name in root.keys() & _DEFINITIONS}
            is_one_word = bool(entries.is_tagged or not entries.quote) and schema.keys() <= {"type", *_ANNOTATIONS}
            words = [words for name, words in _PYTHON_WORDS.items() if is_one_word and name in types]
            value = " | ".join([self._json({**schema, **definitions}), *words])
            yield f"{typed_start} ({value}) {self.literal(after)}"
            return
        start = before.replace("{is_string}", "true") + entries.quote
        end = entries.quote + after
        if choices:
            yield f"{self.literal(start)} ({' | '.join(map(_quoted, choices))}) {self.literal(end)}"
        else:
            yield f"{self.literal(start.rstrip())} {self._text_until(end.lstrip())}"
        if "null" in types:
            yield f'{typed_start} "null" {self.literal(after)}'

    def _text_until(self, end: str) -> str:
        """Matches any text, and then `end`."""
        first, *others = self._split(end)
        if first in self._special_ids:
            return f"{self._rule(_ANY_TEXT)} {self.literal(end)}"
        if any(segment in self._special_ids for segment in others):
            # The text runs on until the special token, and must end as the closing tag begins.
            name = f"TEXT{len(self._rules)}"
            self._rules.append(f"{name}: {_ANY_TEXT} {_quoted(first)}")
        else:
            name = self._rule(f"{_ANY_TEXT} {_quoted(first)}", "[lazy]")
        return f"{name} {self.literal(''.join(others))}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _string_choices(schema: Mapping[str, Any], root: Mapping[str, Any]) -> list[str] | None:
    """Lists the strings that fit, where an empty list allows any. Returns None if a list cannot express the schema."""
    choices: list[str] = []
    allows_any = False
    for part in parts_of(schema, root):
        values = [part["const"]] if "const" in part else part.get("enum")
        reference_keys = part.keys() & {"anyOf", "$ref"}
        if part.keys() - _KEYS_OF_A_PLAIN_STRING or (
            reference_keys and (values is not None or len(reference_keys) > 1)
        ):
            return None
        if isinstance(values, list):
            choices += [value for value in values if isinstance(value, str)]
        elif not reference_keys and part.get("type") != "null":
            allows_any = True
    if allows_any:
        return []
    if choices and all(choices) and types_of(schema, root) <= {"string", "null"}:
        return choices
    return None

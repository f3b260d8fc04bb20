"""Reads a tool call's arguments as they arrive, and writes them out as JSON, whatever syntax the model used."""

import json
import math
from typing import Any

import regex  # type: ignore[import-untyped]

from headrace.api.chat_formats import GEMMA_QUOTE, Entries
from headrace.base.json_parsing import MAX_JSON_DEPTH
from headrace.text.parsers.cursor import Cursor, MalformedError, Reading, Sink, pattern_of
from headrace.text.parsers.schemas import ParameterTypes, json_type

_QUOTE = f"\"|'|{regex.escape(GEMMA_QUOTE)}"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = regex.compile(r"true|false|null|-?(0|[1-9]\d{0,999})(\.\d+)?([eE][+-]?\d+)?", regex.ASCII)


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_value(cursor: Cursor, sink: Sink, depth: int = 0) -> Reading[None]:
    """Reads JSON, a Python literal, or Gemma's variant with bare keys and a token for a quote."""
    if depth > MAX_JSON_DEPTH:
        raise MalformedError
    opening = yield from cursor.match(rf"\s*({_QUOTE}|\[|\{{)")
    if opening is None:
        word = (yield from cursor.expect(r"\s*([\w.+-]{1,4096})", may_grow=True))[1]
        word = _PYTHON_WORDS.get(word, word)
        if not _SCALAR.fullmatch(word) or json.loads(word) in (math.inf, -math.inf):
            raise MalformedError
        sink(word)
    elif opening[1] in "[{":
        yield from _read_members(cursor, sink, opening[1], depth)
    else:
        yield from _read_string(cursor, sink, opening[1])


def read_whole_value(cursor: Cursor) -> Reading[Any]:
    chunks: list[str] = []
    yield from read_value(cursor, chunks.append)
    return json.loads("".join(chunks))


def parse_value(text: str) -> Any:
    cursor = Cursor()
    cursor.text = text.strip()
    cursor.is_final = True
    chunks: list[str] = []
    next(read_value(cursor, chunks.append), None)
    if cursor.position < len(cursor.text):
        raise MalformedError
    return json.loads("".join(chunks))


def read_key(cursor: Cursor) -> Reading[str]:
    """Reads an object's key, quoted or bare, and the colon after it."""
    if (yield from cursor.match(rf"\s*(?={_QUOTE})")):
        key: str = yield from read_whole_value(cursor)
    else:
        key = (yield from cursor.expect(r"\s*([^:,{}\[\]\n]{1,4096}+)(?=:)"))[1].strip()
    yield from cursor.expect(r"\s*:")
    return key


def _read_members(cursor: Cursor, sink: Sink, opening: str, depth: int) -> Reading[None]:
    closing = "]" if opening == "[" else "}"
    sink(opening)
    is_first = True
    while not (yield from cursor.match(rf"\s*\{closing}")):
        if not is_first:
            yield from cursor.expect(r"\s*,")
            sink(", ")
        is_first = False
        if opening == "{":
            key = yield from read_key(cursor)
            sink(f"{json.dumps(key, ensure_ascii=False)}: ")
        yield from read_value(cursor, sink, depth + 1)
    sink(closing)


def _read_string(cursor: Cursor, sink: Sink, quote: str) -> Reading[None]:
    sink('"')
    stops = regex.escape(quote) if quote == GEMMA_QUOTE else rf"{quote}|\\"
    while True:
        found = yield from cursor.search(stops, lambda text: sink(_escaped(text)))
        if found is None:
            raise MalformedError
        if found[0] == quote:
            sink('"')
            return
        escape = yield from cursor.match(r"u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[\"'\\/bfnrt]")
        if escape is None:
            sink("\\\\")  # As in Python, a backslash that escapes nothing stands for itself.
        elif escape[0] == "'":
            sink("'")
        else:
            sink("\\" + escape[0].replace("x", "u00"))


def read_arguments(cursor: Cursor, sink: Sink, entries: Entries | None, declared: ParameterTypes) -> Reading[None]:
    """A JSON object is understood in every format, since a grammar uses one where entries cannot keep to a schema."""
    if (yield from cursor.match(r"\s*(?=\{)")):
        yield from read_value(cursor, sink)
        return
    if entries is None:
        raise MalformedError
    before, _, after = entries.entry.partition("{value}")
    start = pattern_of(f" {before.rstrip()}")
    separator = ""
    sink("{")
    while True:
        lead = pattern_of(f" {entries.separator}") if separator else ""
        entry = yield from cursor.match(lead + start)
        if entry is None:
            break
        key = entry["key"].strip()
        sink(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
        separator = ", "
        if not entries.is_tagged:
            yield from read_value(cursor, sink)
            continue
        if before.endswith("\n"):
            yield from cursor.match(r"\n")
        is_string = entry.groupdict().get("is_string")
        if is_string == "true":
            types = {"string"}
        elif is_string == "false":
            types = set()
        else:
            types = declared.of(key)
        end = (r"\n?" if after.startswith("\n") else "") + regex.escape(after.strip())
        yield from _read_tagged(cursor, sink, end, types)
    sink("}")


def _read_tagged(cursor: Cursor, sink: Sink, end: str, types: set[str]) -> Reading[None]:
    """A string streams. Any other value is known only at its end, and is a string if it fits no other type."""
    if types == {"string"}:
        sink('"')
        found = yield from cursor.search(end, lambda text: sink(_escaped(text)))
        if found is None:
            raise MalformedError
        sink('"')
        return
    chunks: list[str] = []
    found = yield from cursor.search(end, chunks.append)
    if found is None:
        raise MalformedError
    sink(json.dumps(_typed("".join(chunks), types), ensure_ascii=False))


def _typed(text: str, types: set[str]) -> Any:
    try:
        value = parse_value(text)
    except MalformedError:
        return text
    if isinstance(value, str) or ("string" in types and json_type(value) not in types):
        return text
    return value

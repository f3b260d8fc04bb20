"""Marks the positions where a client's text spells a control token, or could help to, before a template renders it.

The mark is a random number, because digits pass unchanged through `tojson`, `trim` and changes of case, and no client
can send one that it cannot guess. `control_tokens.py` takes the marks out again.
"""

import itertools
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from headrace.api.chat_formats import REASONING_FORMATS, TOOL_FORMATS, ReasoningFormat
from headrace.base.errors import RequestError
from headrace.text.chat.control_tokens import any_of, find_all
from headrace.text.chat.messages import REASONING_KEYS, Message, as_plain

MAX_MARKS = 2**18

# A template may build a control token from one of these, as in `<|{{ role }}|>`.
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython", "observation", "query", "document")
# Headrace itself looks for these keys and values in marked messages and tools.
_RESERVED_WORDS = (
    "role",
    "content",
    "type",
    "text",
    "image",
    "tools",
    "tool_calls",
    "tool_call_id",
    "function",
    "id",
    "name",
    "arguments",
    *REASONING_KEYS,
)
_TEMPLATE_WORD = re.compile(r"""(?<=['"])\w+(?=['"])|(?<=\.)\w+""")
_CUT_LITERAL = re.compile(r"""(?:replace|split)\(\s*(['"])(.+?)\1""")
_PUNCTUATED = re.compile(r"([\W_]*)(.*?)([\W_]*)", re.DOTALL)
_REPLY_MARKER = re.compile(r"think|thought|reason|(tool|function).?call|(start|end)_action", re.IGNORECASE)


def reply_markers(spellings: Iterable[str], reasoning: ReasoningFormat | None) -> set[str]:
    """Returns the reasoning and tool markers that an assistant's turn may hold.

    Formats with channels share tokens with other models' turn markers, so they count only where they are in use.
    """
    open_in_use = reasoning.open if reasoning else None
    formats = [format for format in REASONING_FORMATS.values() if not format.has_channels or format.open == open_in_use]
    markers = [marker for format in formats for marker in (format.open, format.close, format.header, *format.framing)]
    for tool_format in TOOL_FORMATS.values():
        if REASONING_FORMATS[tool_format.reasoning] in formats:
            markers += tool_format.markers
    joined = "\0".join(markers)
    allowed = {spelling for spelling in spellings if spelling in joined or _REPLY_MARKER.search(spelling)}
    # `<|start|>assistant` goes on with the reply, while `<|start|>` before any other word begins another turn.
    return allowed | {format.resume for format in formats if format.resume}


class Spellings:
    """Finds the characters of a text that can become part of a control token under one template."""

    def __init__(self, spellings: Iterable[str], template_source: str) -> None:
        # Templates change the case of some fields, so case is ignored. A needless mark changes no id.
        lowered = {spelling.lower() for spelling in spellings}
        cuts = any_of(match[2].replace("\\n", "\n") for match in _CUT_LITERAL.finditer(template_source))
        beginning = any_of((spelling[:-1] for spelling in lowered), or_beginnings=True)
        # The beginning of a spelling counts where the template may put something else behind it.
        self._within = re.compile(rf"{any_of(lowered)}|{beginning}(?=\s*(?:\Z|{cuts}))", re.IGNORECASE)
        self._first_characters = {case(spelling[0]) for spelling in lowered for case in (str.lower, str.upper)}
        self._endings = {spelling[start:] for spelling in lowered for start in range(1, len(spelling))}
        self._ending_lengths = sorted(set(map(len, self._endings)))
        self._ending_starts = {ending[0] for ending in self._endings}
        self._middles = {middle for spelling in lowered for middle in _middles(spelling)}
        # A mark would hide these keys and values from the template, which looks for them.
        words = [*_TEMPLATE_WORD.findall(template_source), *_RESERVED_WORDS]
        self._template_words = {word for word in words if word.lower() not in lowered}

    def positions(self, text: str) -> Iterator[int]:
        """Yields the index of a character of each spelling, whole or partial."""
        stripped = text.lstrip()
        start = len(text) - len(stripped)
        if not stripped or text in self._template_words:
            return
        longest = max(self._ending_lengths[-1:], default=0)
        head = stripped[: longest + 1].lower()
        if head[0] in self._ending_starts and any(head[:length] in self._endings for length in self._ending_lengths):
            yield start
        elif head.rstrip() in self._middles and not stripped[longest:].strip():
            yield len(text.rstrip()) - 1
        if any(character in text for character in self._first_characters):
            for match in find_all(self._within, text, overlapped=True):
                yield match.start()


def _middles(spelling: str) -> set[str]:
    """Returns the texts around which a template's own punctuation, as in `<{{ key }}>`, could complete the spelling."""
    match = _PUNCTUATED.fullmatch(spelling)
    assert match is not None
    starts = range(1, match.end(1) + 1)
    ends = range(match.start(3), len(spelling))
    return {spelling[start:end] for start in starts for end in ends}


class Escaper:
    """Marks the texts of one request, so that the control tokens that they spell stay text."""

    def __init__(self, spellings: Spellings, in_replies: Iterable[str] = (), placeholders: Iterable[str] = ()) -> None:
        """`in_replies` stay control tokens in an assistant's turn, and the `placeholders` of media in any content."""
        self._spellings = spellings
        self._in_content = list(placeholders)
        self._in_replies = [*in_replies, *self._in_content]
        # Only the first digit is 0, so a mark cannot overlap the digits beside it.
        self.mark = "0" + str(secrets.randbits(80)).replace("0", "1")
        self.num_marks = 0

    def message(self, message: Message) -> Message:
        is_reply = message["role"] == "assistant"
        kept = self._in_replies if is_reply else self._in_content
        escaped = {}
        for key, value in message.items():
            if key == "role" and value in _ROLES:
                escaped[key] = value
            elif key == "content" or (is_reply and key in REASONING_KEYS):
                escaped[key] = self.value(value, kept)
            else:
                escaped[self.value(key)] = self.value(value)
        return escaped

    def value(self, value: Any, kept: Iterable[str] = ()) -> Any:
        """Returns a copy of any JSON value with marks in its texts and keys. The markers in `kept` get none."""
        if isinstance(value, str):
            return self._mark_text(value, kept)
        if isinstance(value, list | tuple):
            items = [self.value(item, kept) for item in value]
            return items if isinstance(value, list) else tuple(items)
        value = as_plain(value)
        if isinstance(value, Mapping):
            return {self.value(key): self.value(item, kept) for key, item in value.items()}
        return value

    def _mark_text(self, text: str, kept: Iterable[str]) -> str:
        present = sorted((marker for marker in kept if marker in text), key=len, reverse=True)
        if not present:
            return self._mark_stretch(text)
        # A template may take a marker out and join its neighbors, so each stretch counts as a text of its own.
        pattern = f"({'|'.join(map(re.escape, present))})"
        parts = re.split(pattern, text, maxsplit=MAX_MARKS)
        parts[::2] = map(self._mark_stretch, parts[::2])
        return "".join(parts)

    def _mark_stretch(self, text: str) -> str:
        ends = set()
        for position in self._spellings.positions(text):
            ends.add(position + 1)
            self.num_marks += 1
            if self.num_marks > MAX_MARKS:
                raise RequestError(f"the chat's texts spell more than {MAX_MARKS} control tokens, which is the limit")
        if not ends:
            return text
        cuts = [0, *sorted(ends), len(text)]
        return self.mark.join(text[start:end] for start, end in itertools.pairwise(cuts))

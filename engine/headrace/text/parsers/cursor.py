"""Lets a parser be written as if it had the whole text. A parser is a generator that yields when it needs more."""

import functools
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import regex  # type: ignore[import-untyped]

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Sink = Callable[[str], object]

_PLACEHOLDERS = {
    "{name}": r"(?P<name>[^\s<>\[\]{}()\"`]{1,256})",
    "{key}": r"(?P<key>[^\n<>{}()=\"]{1,256})",
    "{id}": r"(?P<id>[\w-]{1,64})",
    "{index}": r"(?P<index>\d{1,9})",
    "{is_string}": "(?P<is_string>true|false)",
}
_PARTS = regex.compile("(" + "|".join(map(regex.escape, _PLACEHOLDERS)) + r"|\s+)")


class MalformedError(Exception):
    """The text is not what the reader expects."""


def pattern_of(spelling: str) -> str:
    """Writes a regular expression for a part of a format's spelling. Any whitespace may stand for its whitespace."""
    return "".join(
        r"\s*" if part.isspace() else _PLACEHOLDERS.get(part) or regex.escape(part) for part in _PARTS.split(spelling)
    )


def can_read_name(name: str) -> bool:
    """Whether a tool's name can be told from the markers around it."""
    return _compiled(_PLACEHOLDERS["{name}"]).fullmatch(name) is not None


@functools.cache
def _compiled(pattern: str) -> Any:
    """An unfinished match is tried again with each token, so runs of whitespace are bounded and never given back."""
    return regex.compile(pattern.replace(r"\s*", r"\s{0,1024}+"), regex.DOTALL)


class Cursor:
    """A position in a text that is still growing. `is_final` says that no more text will come."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.is_final = False

    def forget_read_text(self) -> None:
        self.text = self.text[self.position :]
        self.position = 0

    def match(self, pattern: str, may_grow: bool = False) -> Reading[Any]:
        """Consumes and returns the match at the position, or returns None.

        If the match `may_grow`, as a number does, it counts only once something else follows it.
        """
        while True:
            found = _compiled(pattern).match(self.text, self.position, partial=not self.is_final)
            if found is None:
                return None
            if self.is_final or not (found.partial or (may_grow and found.end() == len(self.text))):
                self.position = found.end()
                return found
            yield

    def skip(self, pattern: str) -> Reading[None]:
        """Consumes the match at the position, or as much of it as came before the text was cut off."""
        found = yield from self.match(pattern)
        if found is None and self.is_final:
            partial = _compiled(pattern).match(self.text, self.position, partial=True)
            if partial:
                self.position = partial.end()

    def expect(self, pattern: str, may_grow: bool = False) -> Reading[Any]:
        found = yield from self.match(pattern, may_grow)
        if found is None:
            raise MalformedError
        return found

    def search(self, pattern: str, sink: Sink) -> Reading[Any]:
        """Passes the text before the next match to `sink`. Consumes and returns the match, or None at the end."""
        while True:
            found = _compiled(pattern).search(self.text, self.position, partial=not self.is_final)
            start = len(self.text) if found is None else found.start()
            passed = self.text[self.position : start]
            if found is not None and not found.partial:
                self.position = found.end()
                sink(passed)
                return found
            self.position = start
            sink(passed)
            if self.is_final:
                return None
            yield

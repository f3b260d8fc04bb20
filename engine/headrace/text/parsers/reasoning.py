"""Separates a model's reasoning from its answer.

The engine and the frontend run the same splitter over the same bytes, so stop strings, grammars and the returned
text all agree on where the answer begins.
"""

import functools
from collections.abc import Iterable

from headrace.api.chat_formats import Phase, ReasoningFormat

# Each marker costs a pass over the text that is held, so a long text is read in slices.
_SLICE_BYTES = 4096
_MAX_LEADING_SPACES = 4096


def partial_match(text: bytes, string: bytes) -> int:
    """Returns where the longest end of `text` that begins `string` starts, or the text's length if there is none."""
    start = text.find(string[0], max(0, len(text) - len(string) + 1))
    while start >= 0 and not string.startswith(text[start:]):
        start = text.find(string[0], start + 1)
    return start if start >= 0 else len(text)


@functools.lru_cache(maxsize=64)
def _markers(format: ReasoningFormat) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
    """Returns the markers that count before the answer, and those that count within it."""
    within = format.markers if format.has_channels else format.framing
    return tuple(marker.lstrip().encode() for marker in format.markers), tuple(marker.encode() for marker in within)


class ReasoningSplitter:
    """Holds back only what may be a marker. A shallow copy is independent of the original."""

    def __init__(self, format: ReasoningFormat, phase: Phase) -> None:
        self.phase = phase
        self.held = b""
        self.num_closed = 0
        self._open = format.open.encode()
        self._close = format.close.encode()
        self._header = format.header.lstrip().encode()
        self._before_answer, self._within_answer = _markers(format)

    def feed(self, data: bytes, final: bool = False) -> tuple[bytes, bytes]:
        """Returns the new bytes of the reasoning and of the answer."""
        if len(data) <= _SLICE_BYTES:
            return self._feed_slice(data, final)
        starts = range(0, len(data), _SLICE_BYTES)
        outputs = [
            self._feed_slice(data[start : start + _SLICE_BYTES], final and start == starts[-1]) for start in starts
        ]
        return b"".join(reasoning for reasoning, _ in outputs), b"".join(answer for _, answer in outputs)

    def _feed_slice(self, data: bytes, final: bool) -> tuple[bytes, bytes]:
        self.held += data
        reasoning = b""
        answer = b""
        while True:
            if self.phase is Phase.REASONING:
                taken, marker = self._take_until([self._close], final)
                reasoning += taken
                if marker is None:
                    return reasoning, answer
                self.phase = Phase.CLOSED
                self.num_closed += 1
            elif self.phase is Phase.ANSWER:
                taken, marker = self._take_until(self._within_answer, final)
                answer += taken
                if marker is None:
                    return reasoning, answer
                if marker == self._open:
                    self.phase = Phase.REASONING
            elif not self._read_opening(final):
                return reasoning, answer

    def _read_opening(self, final: bool) -> bool:
        """Reads what comes before the answer. Returns False if more bytes are needed."""
        stripped = self.held.lstrip()
        if len(self.held) - len(stripped) > _MAX_LEADING_SPACES:
            if self.phase is Phase.START:
                self.phase = Phase.ANSWER
                return True
            self.held = stripped
        marker = next((marker for marker in self._before_answer if stripped.startswith(marker)), None)
        if marker is not None:
            self.held = stripped.removeprefix(marker)
            if marker == self._header:
                self.phase = Phase.ANSWER
            elif marker == self._open:
                self.phase = Phase.REASONING
            else:
                self.phase = Phase.CLOSED
            return True
        if not final and any(marker.startswith(stripped) for marker in self._before_answer):
            return False
        if self.phase is Phase.CLOSED:
            self.held = stripped
        self.phase = Phase.ANSWER
        return True

    def _take_until(self, markers: Iterable[bytes], final: bool) -> tuple[bytes, bytes | None]:
        """Takes the held bytes up to the first marker, and that marker. Without one, it keeps what may begin one."""
        held = self.held
        found = [(held.find(marker), marker) for marker in markers if marker in held]
        if found:
            start, marker = min(found)
            self.held = held[start + len(marker) :]
            return held[:start], marker
        cut = len(held) if final else min((partial_match(held, marker) for marker in markers), default=len(held))
        self.held = held[cut:]
        return held[:cut], None


class WhitespaceTrimmer:
    """Strips the whitespace from both ends of a text that arrives in chunks."""

    def __init__(self, has_begun: bool = False) -> None:
        self._has_begun = has_begun
        self._held: list[str] = []

    def feed(self, text: str) -> str:
        text = text if self._has_begun else text.lstrip()
        kept = text.rstrip()
        if not kept:
            self._held.append(text)
            return ""
        released = "".join(self._held) + kept
        self._held = [text[len(kept) :]]
        self._has_begun = True
        return released

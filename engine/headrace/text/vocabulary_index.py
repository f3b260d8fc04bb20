"""Finds tokens by their bytes."""

import bisect
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

_SEPARATOR = b"\xff"  # in no UTF-8 text, and above every byte that is


class VocabularyIndex:
    def __init__(self, vocabulary: Mapping[int, bytes]) -> None:
        self._ids = sorted(vocabulary, key=vocabulary.__getitem__)
        self.token_ids = np.array(self._ids, np.int64)
        """In the order of their bytes, so the tokens that begin alike form a span."""
        self._pieces = [vocabulary[token_id] for token_id in self._ids]
        self._joined = np.frombuffer(_SEPARATOR.join([*self._pieces, b""]), np.uint8)
        self._places = [np.flatnonzero(self._joined == byte) for byte in range(256)]
        self._ends = np.cumsum([len(piece) + 1 for piece in self._pieces])
        lengths = np.diff(self._ends, prepend=0) - 1
        longest = np.zeros(256, np.int64)
        np.maximum.at(longest, self._joined[self._ends - lengths - 1], lengths)
        self._longest_by_first_byte: list[int] = longest.tolist()
        self._longest = int(longest.max())

    def starting_with(self, text: bytes) -> list[int]:
        first, end = self._span(text)
        return self._ids[first:end]

    def splits(self, word: bytes) -> Iterator[tuple[int, tuple[int, int]]]:
        """Each place inside the word whose rest begins some tokens, with the span of those in `token_ids`."""
        for place in range(max(len(word) - self._longest, 1), len(word)):
            if len(word) - place <= self._longest_by_first_byte[word[place]]:
                first, end = self._span(word[place:])
                if first < end:
                    yield place, (first, end)

    def _span(self, text: bytes) -> tuple[int, int]:
        first = bisect.bisect_left(self._pieces, text)
        return first, bisect.bisect_left(self._pieces, text + _SEPARATOR * 2, first)

    def holding_any(self, words: Iterable[bytes]) -> np.ndarray:
        """The tokens that hold a whole word. A word costs only the places where its rarest byte is."""
        is_holder = np.zeros(len(self._ids), np.bool_)
        for word in words:
            if len(word) > self._longest:
                continue
            anchor = min(range(len(word)), key=lambda offset: len(self._places[word[offset]]))
            starts = self._places[word[anchor]] - anchor
            for offset, byte in enumerate(word):
                if not len(starts):
                    break
                starts = starts[self._joined.take(starts + offset, mode="wrap") == byte]
            is_holder[np.searchsorted(self._ends, starts, side="right")] = True
        return self.token_ids[is_holder]

"""Finds tokens by their bytes."""

import bisect
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

# This byte is in no UTF-8 text, and sorts after every byte that is.
_SEPARATOR = b"\xff"


class VocabularyIndex:
    def __init__(self, vocabulary: Mapping[int, bytes]) -> None:
        self._ids = sorted(vocabulary, key=vocabulary.__getitem__)
        self.token_ids = np.array(self._ids, np.int64)
        """The ids are in the order of their bytes, so the tokens with a common prefix form a span."""
        self._token_bytes = [vocabulary[token_id] for token_id in self._ids]
        self._joined = np.frombuffer(_SEPARATOR.join([*self._token_bytes, b""]), np.uint8)
        self._offsets_by_byte = [np.flatnonzero(self._joined == byte) for byte in range(256)]
        self._ends = np.cumsum([len(data) + 1 for data in self._token_bytes])
        lengths = np.diff(self._ends, prepend=0) - 1
        max_lengths = np.zeros(256, np.int64)
        np.maximum.at(max_lengths, self._joined[self._ends - lengths - 1], lengths)
        self._max_length_by_first_byte: list[int] = max_lengths.tolist()
        self._max_length = int(max_lengths.max())

    def starting_with(self, text: bytes) -> list[int]:
        first, end = self._span(text)
        return self._ids[first:end]

    def splits(self, word: bytes) -> Iterator[tuple[int, tuple[int, int]]]:
        """Yields each offset in the word whose rest begins some tokens, with the span of those in `token_ids`."""
        for offset in range(max(len(word) - self._max_length, 1), len(word)):
            if len(word) - offset <= self._max_length_by_first_byte[word[offset]]:
                first, end = self._span(word[offset:])
                if first < end:
                    yield offset, (first, end)

    def _span(self, text: bytes) -> tuple[int, int]:
        first = bisect.bisect_left(self._token_bytes, text)
        return first, bisect.bisect_left(self._token_bytes, text + _SEPARATOR * 2, first)

    def containing_any(self, words: Iterable[bytes]) -> np.ndarray:
        """Returns the tokens that contain a whole word. Only the occurrences of a word's rarest byte are examined."""
        contains_word = np.zeros(len(self._ids), np.bool_)
        for word in words:
            if len(word) > self._max_length:
                continue
            anchor = min(range(len(word)), key=lambda offset: len(self._offsets_by_byte[word[offset]]))
            starts = self._offsets_by_byte[word[anchor]] - anchor
            for offset, byte in enumerate(word):
                if not len(starts):
                    break
                starts = starts[self._joined.take(starts + offset, mode="wrap") == byte]
            contains_word[np.searchsorted(self._ends, starts, side="right")] = True
        return self.token_ids[contains_word]

"""Finds tokens by their bytes."""

import bisect
from collections.abc import Mapping, Sequence

import numpy as np

_SEPARATOR = b"\xff"  # in no UTF-8 text, and above every byte that is


class PieceIndex:
    def __init__(self, pieces: Mapping[int, bytes]) -> None:
        self._ids = sorted(pieces, key=pieces.__getitem__)
        self._pieces = [pieces[token_id] for token_id in self._ids]
        self._joined = np.frombuffer(_SEPARATOR.join([*self._pieces, b""]), np.uint8)
        self._places = [np.flatnonzero(self._joined == byte) for byte in range(256)]
        self._ends = np.cumsum([len(piece) + 1 for piece in self._pieces])

    def starting_with(self, text: bytes) -> list[int]:
        first = bisect.bisect_left(self._pieces, text)
        return self._ids[first : bisect.bisect_left(self._pieces, text + _SEPARATOR * 2, first)]

    def holding_any(self, words: Sequence[bytes]) -> list[int]:
        """Runs between two steps, so a word costs only the places where its rarest byte is."""
        found = [np.empty(0, np.int64)]
        for word in words:
            anchor = min(range(len(word)), key=lambda offset: len(self._places[word[offset]]))
            starts = self._places[word[anchor]] - anchor
            for offset, byte in enumerate(word):
                if not len(starts):
                    break
                starts = starts[self._joined.take(starts + offset, mode="wrap") == byte]
            found.append(starts)
        holders = np.unique(np.searchsorted(self._ends, np.concatenate(found), side="right"))
        return [self._ids[place] for place in holders.tolist()]

"""Finds which of many patterns a text ends with, at a cost that does not grow with their number.

A pattern is kept as a 64-bit hash: the sum of its symbols, read backward, times secret random weights. One cumulative
sum then gives the hashes of all suffixes of a text. Two different patterns collide with a chance below 2 ** -40.
"""

import functools

import numpy as np


@functools.cache
def _weights(count: int) -> np.ndarray:
    return np.random.default_rng().integers(0, 2**64, count, np.uint64)


class SuffixHasher:
    def __init__(self, longest: int) -> None:
        self.longest = longest
        self._weights = _weights(1 << longest.bit_length())

    def of(self, backward: np.ndarray) -> np.uint64:
        """The hash of a pattern, which is given from its last symbol to its first, as by `symbols`."""
        return np.uint64(backward @ self._weights[: len(backward)])

    def of_suffixes(self, backward: np.ndarray) -> np.ndarray:
        return (backward * self._weights[: len(backward)]).cumsum()


def symbols(values: "list[int] | tuple[int, ...] | np.ndarray") -> np.ndarray:
    """Adds one to each value, since a symbol of zero would not change a hash."""
    return np.array(values, np.uint64) + np.uint64(1)


class SuffixTable:
    """Maps the hashes of patterns to values. A pattern may have several."""

    def __init__(self, hashes: np.ndarray, values: np.ndarray) -> None:
        order = np.argsort(hashes)
        self._values = values[order]
        self._hashes, starts = np.unique(hashes[order], return_index=True)
        self._bounds = np.append(starts, len(order))

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """The values of all those hashes that the table has."""
        if not len(self._hashes):
            return self._values
        places = self._hashes.searchsorted(hashes)
        places = places[self._hashes.take(places, mode="clip") == hashes]
        if not len(places):
            return self._values[:0]
        return self._values[spans(self._bounds[places], self._bounds[places + 1])]


def spans(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """All the integers of each range, one range after another."""
    if len(starts) == 1:
        return np.arange(starts[0], ends[0])
    lengths = ends - starts
    result: np.ndarray = np.arange(lengths.sum()) + np.repeat(ends - lengths.cumsum(), lengths)
    return result

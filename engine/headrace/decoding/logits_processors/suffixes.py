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
    def __init__(self, max_length: int) -> None:
        self.max_length = max_length
        self._weights = _weights(1 << max_length.bit_length())

    def hash(self, backward: np.ndarray) -> np.uint64:
        """Hashes a pattern, which is given as `symbols` from its last to its first."""
        return np.uint64(backward @ self._weights[: len(backward)])

    def hash_suffixes(self, backward: np.ndarray) -> np.ndarray:
        """Hashes every suffix of a text, which is given as `symbols` from its last to its first."""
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
        """Returns the values of all those hashes that the table has."""
        if not len(self._hashes):
            return self._values
        indices = self._hashes.searchsorted(hashes)
        indices = indices[self._hashes.take(indices, mode="clip") == hashes]
        if not len(indices):
            return self._values[:0]
        return self._values[spans(self._bounds[indices], self._bounds[indices + 1])]


def spans(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Returns all the integers of each range, one range after another."""
    if len(starts) == 1:
        return np.arange(starts[0], ends[0])
    lengths = ends - starts
    result: np.ndarray = np.arange(lengths.sum()) + np.repeat(ends - lengths.cumsum(), lengths)
    return result

"""Guides that need only token ids."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from headrace.scheduling.step import Ban, Bias, Edit, Mask, Process


class Guide:
    def edits(self, token_ids: list[int]) -> Iterable[Edit]:
        """For the token after these, which begin with the prompt."""
        raise NotImplementedError


class Constant(Guide):
    def __init__(self, edit: Edit) -> None:
        self._edits = [edit]

    def edits(self, token_ids: list[int]) -> Iterable[Edit]:
        return self._edits


def bias(values: Mapping[int, float]) -> Guide:
    return Constant(Bias(np.fromiter(values, np.int64), np.fromiter(values.values(), np.float32)))


def allow_only(token_ids: Sequence[int], vocab_size: int) -> Guide:
    banned = np.ones(vocab_size, np.bool_)
    banned[list(token_ids)] = False
    return Constant(Mask(banned))


class BadSequences(Guide):
    def __init__(self, runs: Iterable[tuple[int, ...]]) -> None:
        # The last ids of runs, by the length and the ids of what precedes them.
        self._endings: dict[int, dict[tuple[int, ...], list[int]]] = defaultdict(dict)
        for run in runs:
            self._endings[len(run) - 1].setdefault(run[:-1], []).append(run[-1])

    def edits(self, token_ids: list[int]) -> Iterable[Edit]:
        for length, endings in self._endings.items():
            if banned := endings.get(tuple(token_ids[-length:] if length else ())):
                yield Ban(banned)


class NoRepeats(Guide):
    def __init__(self, size: int) -> None:
        self._size = size

    def edits(self, token_ids: list[int]) -> Iterable[Edit]:
        history = np.array(token_ids)
        ends = np.arange(self._size - 1, len(history))
        for back in range(1, self._size):
            if not len(ends):
                break
            ends = ends[history[ends - back] == history[-back]]
        return [Ban(history[ends].tolist())] if len(ends) else []


class Processors(Guide):
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def edits(self, token_ids: list[int]) -> Iterable[Edit]:
        return [Process(name, list(token_ids)) for name in self._names]

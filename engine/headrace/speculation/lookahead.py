"""Lookahead decoding: Jacobi iteration on a window of guesses yields n-grams, which later steps verify.

The window's oldest level is a chain, and each column hangs from its token there. So it is a tree like any other.
"""

import weakref
from collections import defaultdict
from collections.abc import Mapping

from headrace.protocol.model_info import LookaheadConfig
from headrace.scheduling.state import Sequence
from headrace.speculation.costs import Prices
from headrace.speculation.guesses import Guess, Guesses
from headrace.speculation.proposer import Proposer

_MAX_WINDOW_PRICE = 0.25
"""The window is seldom accepted itself, so it is verified only while a token costs less than this."""


class _Window:
    def __init__(self, sequence: Sequence, sizes: LookaheadConfig) -> None:
        self.sizes = sizes
        self.pool: dict[int, list[tuple[int, ...]]] = defaultdict(list)
        history = sequence.token_ids
        self._num_read = 0
        # Any tokens serve as first guesses.
        self.columns = [
            [history[-1 - (column + level) % len(history)] for level in range(sizes.ngram_size - 1)]
            for column in range(sizes.window_size)
        ]

    def read(self, history: list[int]) -> None:
        """Adds the sequence's own n-grams to the pool."""
        while len(ngram := history[self._num_read : self._num_read + self.sizes.ngram_size]) == self.sizes.ngram_size:
            self.remember(ngram)
            self._num_read += 1

    def remember(self, ngram: list[int]) -> None:
        rest = tuple(ngram[1:])
        known = self.pool[ngram[0]]
        known[:] = [rest, *(other for other in known if other != rest)][: self.sizes.verification_set_size]

    def branches(self) -> list[list[int]]:
        return [[earlier[0] for earlier in self.columns[:index]] + column for index, column in enumerate(self.columns)]


class LookaheadProposer(Proposer):
    def __init__(self, sizes: LookaheadConfig) -> None:
        super().__init__()
        self._sizes = sizes
        self._windows = weakref.WeakKeyDictionary[Sequence, _Window]()

    def propose(self, batch: Mapping[Sequence, Guesses], prices: Prices) -> None:
        for sequence, guesses in batch.items():
            window = self._advance(sequence)
            node: Guess | None
            for age, ngram in enumerate(window.pool.get(sequence.token_ids[-1], ())):
                node = None
                for depth, token_id in enumerate(ngram):
                    node = guesses.add(node, token_id, self.acceptance.odds_of((age, depth), 0.4))
            if prices.min_chance < _MAX_WINDOW_PRICE:
                trials: dict[tuple[int, ...], Guess] = {}
                for branch in window.branches():
                    for path in (tuple(branch[: depth + 1]) for depth in range(len(branch))):
                        if path not in trials:
                            trials[path] = guesses.add_trial(trials.get(path[:-1]), path[-1], prices.min_chance + 1e-6)

    def _advance(self, sequence: Sequence) -> _Window:
        if sequence not in self._windows:
            self._windows[sequence] = _Window(sequence, sequence.request.params.lookahead or self._sizes)
        window = self._windows[sequence]
        sampled = sequence.draft_result.sampled if sequence.draft_result else {}
        for column, branch in zip(window.columns, window.branches(), strict=True):
            if (guess := sampled.get(tuple(branch), -1)) >= 0:
                window.remember([*column, guess])
                column[:] = [*column[1:], guess]
        window.read(sequence.token_ids)
        return window

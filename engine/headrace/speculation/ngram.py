"""Prompt lookup decoding. It proposes what followed the sequence's last tokens when they occurred before."""

import bisect
import weakref
from collections.abc import Mapping

from headrace.scheduling.state import Sequence
from headrace.speculation.costs import Prices
from headrace.speculation.guesses import Guess, Guesses
from headrace.speculation.proposer import Proposer

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
"""A longer match is surer, so each of these lengths has its own odds."""


def _prior(length: int) -> float:
    return length / (length + 3) if length > 1 else 0.1


class NgramProposer(Proposer):
    def __init__(self) -> None:
        super().__init__()
        # Each token is kept as one character, since `rfind` searches a string at the speed of memory.
        self._texts = weakref.WeakKeyDictionary[Sequence, str]()
        classes = (bisect.bisect_right(_MATCH_LENGTHS, length) - 1 for length in range(_MATCH_LENGTHS[-1] + 1))
        lengths = (_MATCH_LENGTHS[max(index, 0)] for index in classes)
        self._odds_by_length = [self.acceptance.odds_of(length, _prior(length)) for length in lengths]

    def propose(self, batch: Mapping[Sequence, Guesses], prices: Prices) -> None:
        for sequence, guesses in batch.items():
            length, end = self._longest_match(sequence)
            # A match of one token is so seldom right that it is offered only where guesses have a price.
            if length < (1 if prices.min_chance else 2):
                continue
            following = sequence.token_ids[end : end + guesses.max_tokens]
            node: Guess | None = None
            for depth in range(guesses.max_tokens):
                # A match that runs into the sequence's end is a loop, so its tokens repeat.
                token_id = following[depth % len(following)]
                node = guesses.add(node, token_id, self._odds_by_length[min(length + depth, _MATCH_LENGTHS[-1])])
                if node.chance <= prices.min_chance:
                    break

    def _longest_match(self, sequence: Sequence) -> tuple[int, int]:
        """Returns how many of the last tokens have occurred before, or 0, and where they most recently ended."""
        text = self._texts.get(sequence, "")
        if len(text) < len(sequence.token_ids):
            text += "".join(map(chr, sequence.token_ids[len(text) :]))
            self._texts[sequence] = text
        match = 0, len(text) - 1
        for length in _MATCH_LENGTHS:
            start = text.rfind(text[-length:], 0, match[1])
            if start < 0:
                break
            match = length, start + length
        return match
